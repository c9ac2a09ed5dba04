/* What the manuals promise between two processes. The argument is the device, udp or tcp. */
#include "contracts.h"
#include <arpa/inet.h>
#include <sys/prctl.h>
#include <sys/socket.h>

enum { SERVER = 1, CLIENT = 2, PORT = 7471, FOR_EVER = 7 };

static const char *device;
static struct rdma_event_channel *channel;
static struct rdma_cm_id *id;
/* This process's end of a socket pair, by which the two keep in step. */
static int other;

static void tell(int number)
{
	CHECK(write(other, &number, sizeof number) == sizeof number);
}

static int hear(void)
{
	int number;
	CHECK(readable(other, TIMEOUT_MS) && read(other, &number, sizeof number) == sizeof number);
	return number;
}

static struct sockaddr *address(int host, int port)
{
	static struct sockaddr_in addresses[4];
	addresses[host] = (struct sockaddr_in){ AF_INET, htons(port), { htonl(0x7f000000 + host) } };
	return (void *)&addresses[host];
}

static void open_channel(void)
{
	CHECK((channel = rdma_create_event_channel()) && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
}

/* Runs each role in a process of its own, on its own address. */
static void play(void (*server)(void), void (*client)(void))
{
	int sockets[2], status;
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
	for (int host = SERVER; host <= CLIENT; host++) {
		if (fork())
			continue;
		char name[64];
		snprintf(name, sizeof name, "%s,address=127.0.0.%d/8", device, host);
		setenv("ENARA_DEVICE", name, 1);
		other = sockets[host - 1], close(sockets[2 - host]);
		alarm(TIMEOUT_MS / 1000);
		open_channel();
		(host == SERVER ? server : client)();
		exit(0);
	}
	close(sockets[0]), close(sockets[1]);
	while (wait(&status) > 0)
		CHECK(status == 0);
}

static struct end accept_client(int rnr_retries)
{
	CHECK(!rdma_bind_addr(id, address(SERVER, PORT)) && !rdma_listen(id, 1));
	tell(0);
	struct end end = adopt(id = expect(channel, RDMA_CM_EVENT_CONNECT_REQUEST)->id);
	CHECK(!rdma_accept(id, &(struct rdma_conn_param){ .rnr_retry_count = rnr_retries }));
	expect(channel, RDMA_CM_EVENT_ESTABLISHED);
	return end;
}

static struct end connect_from(struct sockaddr *source, int rnr_retries)
{
	hear();
	CHECK(!rdma_resolve_addr(id, source, address(SERVER, PORT), 1000));
	CHECK(expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED) && !rdma_resolve_route(id, 1000));
	expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	struct end end = adopt(id);
	CHECK(!rdma_connect(id, &(struct rdma_conn_param){ .rnr_retry_count = rnr_retries }));
	expect(channel, RDMA_CM_EVENT_ESTABLISHED);
	return end;
}

static struct ibv_wc next_send(void)
{
	return next(&(struct end){ .cq = id->send_cq });
}

static struct ibv_wc receive(struct end *end, uint32_t len)
{
	struct ibv_sge whole = piece(end, 0, len);
	struct ibv_recv_wr *bad, wr = { .sg_list = &whole, .num_sge = 1 };
	CHECK(!ibv_post_recv(end->qp, &wr, &bad));
	return next(end);
}

static void grow(struct end *end, size_t len, int byte)
{
	end->bytes = memset(malloc(len), byte, len);
	CHECK((end->mr = ibv_reg_mr(id->pd, end->bytes, len, ALL)));
}

static void send_and_exit(int count, uint32_t len)
{
	struct end end = connect_from(NULL, FOR_EVER);
	for (int nth = 0; nth < count; nth++) {
		memset(end.bytes, nth, len);
		CHECK(!post(&end, nth, IBV_WR_SEND, IBV_SEND_SIGNALED, piece(&end, 0, len), &end));
		CHECK(next_send().status == IBV_WC_SUCCESS);
	}
	CHECK(!rdma_disconnect(id));
}

static void send_much(void)
{
	send_and_exit(100, SIZE);
}

static void receive_slowly_and_write(void)
{
	struct end end = accept_client(FOR_EVER);
	for (int nth = 0; nth < 100; nth++) {
		CHECK(receive(&end, SIZE).status == IBV_WC_SUCCESS && end.bytes[SIZE - 1] == nth);
		/* Once the peer has left, these are flushed or find the queue full. */
		post(&end, 0, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, piece(&end, 0, 0), &end);
		ibv_poll_cq(id->send_cq, 1, &(struct ibv_wc){});
		usleep(2000);
	}
}

static void what_completed_before_an_exit_arrives(void)
{
	play(receive_slowly_and_write, send_much);
}

static void send_little(void)
{
	send_and_exit(10, 100);
}

static void receive_late(void)
{
	struct end end = accept_client(FOR_EVER);
	usleep(1500000);
	for (int nth = 0; nth < 10; nth++)
		CHECK(receive(&end, 100).status == IBV_WC_SUCCESS && end.bytes[99] == nth);
	expect(channel, RDMA_CM_EVENT_DISCONNECTED);
}

static void a_late_receiver_gets_every_message(void)
{
	play(receive_late, send_little);
}

static void send_and_disconnect(void)
{
	struct end end = connect_from(NULL, FOR_EVER);
	hear();
	CHECK(!post(&end, 0, IBV_WR_SEND, IBV_SEND_SIGNALED, piece(&end, 0, 5), &end));
	CHECK(next_send().status == IBV_WC_SUCCESS && !rdma_disconnect(id));
}

static void await_the_event_first(void)
{
	struct end end = accept_client(FOR_EVER);
	offer(&end, 1);
	long start = now_ms();
	tell(0);
	expect(channel, RDMA_CM_EVENT_DISCONNECTED);
	CHECK(now_ms() - start >= 200 && ends_as(&end, 1, IBV_WC_SUCCESS));
}

static void a_disconnection_gives_the_program_time_to_poll(void)
{
	play(await_the_event_first, send_and_disconnect);
}

/* Twenty of these are more than TCP's buffers hold. */
enum { LONG = 1 << 20 };

static void send_and_deregister(void)
{
	struct end end = connect_from(NULL, FOR_EVER);
	grow(&end, LONG, 7);
	for (int nth = 0; nth < 20; nth++)
		CHECK(!post(&end, nth, IBV_WR_SEND, 0, piece(&end, 0, LONG), &end));
	CHECK(!ibv_dereg_mr(end.mr));
	tell(0);
	struct ibv_wc failed = next_send();
	CHECK(failed.status == IBV_WC_LOC_PROT_ERR);
	for (uint64_t nth = failed.wr_id + 1; nth < 20; nth++)
		CHECK(next_send().status == IBV_WC_WR_FLUSH_ERR);
	tell(failed.wr_id);
	hear();
}

static void receive_only_true_messages(void)
{
	struct end end = accept_client(FOR_EVER);
	struct ibv_wc wc;
	int count = 0;
	grow(&end, LONG, 1);
	hear();
	for (int nth = 0; nth < 20; nth++) {
		struct ibv_sge whole = piece(&end, 0, LONG);
		struct ibv_recv_wr *bad, wr = { .sg_list = &whole, .num_sge = 1 };
		CHECK(!ibv_post_recv(end.qp, &wr, &bad));
	}
	expect(channel, RDMA_CM_EVENT_DISCONNECTED);
	while (ibv_poll_cq(end.cq, 1, &wc))
		count += wc.status == IBV_WC_SUCCESS;
	CHECK(count == hear() && !memchr(end.bytes, 0, LONG));
	tell(0);
}

static void a_send_on_deregistered_memory_fails_and_carries_nothing(void)
{
	play(receive_only_true_messages, send_and_deregister);
}

static void post_no_receive(void)
{
	accept_client(0);
	expect(channel, RDMA_CM_EVENT_DISCONNECTED);
}

static void send_in_vain(void)
{
	struct end end = connect_from(NULL, FOR_EVER);
	CHECK(!post(&end, 0, IBV_WR_SEND, IBV_SEND_SIGNALED, piece(&end, 0, 1), &end));
	/* On TCP the send completes as it leaves. */
	context = id->verbs;
	if (context->device->transport_type == IBV_TRANSPORT_IWARP)
		CHECK(raised(IBV_EVENT_QP_FATAL, &end));
	else
		CHECK(next_send().status == IBV_WC_RNR_RETRY_EXC_ERR);
}

static void receive_within_the_retries(void)
{
	struct end end = accept_client(6);
	hear(), usleep(100000);
	CHECK(receive(&end, 1).status == IBV_WC_SUCCESS);
	hear();
}

/* Its own count is for the server's sends. */
static void send_and_wait(void)
{
	struct end end = connect_from(NULL, 0);
	CHECK(!post(&end, 0, IBV_WR_SEND, IBV_SEND_SIGNALED, piece(&end, 0, 1), &end));
	tell(0);
	CHECK(next_send().status == IBV_WC_SUCCESS);
	tell(0);
}

static void each_end_limits_the_rnr_retries_of_the_other(void)
{
	play(post_no_receive, send_in_vain);
	play(receive_within_the_retries, send_and_wait);
}

static void see_the_third_address(void)
{
	accept_client(FOR_EVER);
	CHECK(id->route.addr.dst_sin.sin_addr.s_addr == htonl(0x7f000003));
	CHECK(rdma_get_dst_port(id) == htons(PORT + 1));
	hear();
}

static void connect_from_the_third_address(void)
{
	connect_from(address(3, PORT + 1), FOR_EVER);
	tell(0);
}

/* On udp a process that is given an address has only that one. */
static void a_client_connects_from_the_address_that_it_names(void)
{
	if (!strcmp(device, "tcp"))
		play(see_the_third_address, connect_from_the_third_address);
}

/* Its responder_resources is 0. */
static void serve_no_reads(void)
{
	struct end end = accept_client(FOR_EVER);
	tell(end.mr->rkey), tell((uintptr_t)end.bytes), tell((uintptr_t)end.bytes >> 32);
	hear();
}

static void read_in_vain(void)
{
	struct end end = connect_from(NULL, FOR_EVER), peer = { .mr = &(struct ibv_mr){ .rkey = hear() } };
	uintptr_t low = (uint32_t)hear();
	peer.bytes = (void *)(low | (uintptr_t)hear() << 32);
	CHECK(post(&end, 0, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, piece(&end, 0, 8), &peer) ||
	      next_send().status != IBV_WC_SUCCESS);
	tell(0);
}

static void reads_need_responder_resources(void)
{
	play(serve_no_reads, read_in_vain);
}

static void listen_on_ipv6_and_then_ipv4(void)
{
	struct sockaddr_in6 any = { AF_INET6, htons(PORT) };
	struct rdma_cm_id *six;
	CHECK(!rdma_create_id(channel, &six, NULL, RDMA_PS_TCP));
	CHECK(!rdma_set_option(six, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){ 1 }, sizeof(int)));
	CHECK(!rdma_bind_addr(six, (void *)&any) && !rdma_listen(six, 1));
	accept_client(FOR_EVER);
	hear();
}

static void daemonize_and_serve(void)
{
	CHECK(!rdma_bind_addr(id, address(SERVER, PORT)) && !rdma_listen(id, 1));
	pid_t parent = getpid();
	CHECK(!daemon(1, 1));
	alarm(TIMEOUT_MS / 1000);
	open_channel();
	/* TCP opens without a port, so it has not had to wait for the parent. */
	while (getppid() == parent)
		usleep(1000);
	accept_client(FOR_EVER);
	hear();
}

static void connect_and_leave(void)
{
	connect_from(NULL, FOR_EVER);
	tell(0);
}

static void afonly_leaves_the_port_to_the_other_family(void)
{
	play(listen_on_ipv6_and_then_ipv4, connect_and_leave);
}

static void a_daemon_takes_over_the_address_and_port_of_its_parent(void)
{
	CHECK(!prctl(PR_SET_CHILD_SUBREAPER, 1));
	play(daemonize_and_serve, connect_and_leave);
}

int main(int argc, char **argv)
{
	CHECK(argc == 2 && (device = argv[1]));
	RUN(what_completed_before_an_exit_arrives);
	RUN(a_late_receiver_gets_every_message);
	RUN(a_disconnection_gives_the_program_time_to_poll);
	RUN(a_send_on_deregistered_memory_fails_and_carries_nothing);
	RUN(each_end_limits_the_rnr_retries_of_the_other);
	RUN(a_client_connects_from_the_address_that_it_names);
	RUN(reads_need_responder_resources);
	RUN(afonly_leaves_the_port_to_the_other_family);
	RUN(a_daemon_takes_over_the_address_and_port_of_its_parent);
	return 0;
}
