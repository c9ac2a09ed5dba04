/* Prints what rdma_cm does, for comparison with Linux's. Nothing printed depends on the host.
 *
 * Usage: rdma_cm server ADDRESS, and rdma_cm client SERVER SOURCE, where SOURCE is the client's
 * second address. 192.0.2.99 is on the link and absent, and 198.51.100.9 has no route. */
#include "contracts.h"
#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>

enum { CONTROL_PORT = 6999, QUIET_MS = 500 };
#define SAY(call) say(#call, call)

static int is_server, other, port = 7000;
static const char *server, *source;
static struct rdma_event_channel *channel;
static struct rdma_cm_event last;
/* What the peer has said that its next event will hold. */
static uint32_t peer_qp;
/* The source port of the request that was last refused. */
static uint16_t refused_port;

/* Waits for the other end to get here too, and swaps a number with it. */
static uint32_t meet(uint32_t number)
{
	CHECK(write(other, &number, sizeof number) == sizeof number && readable(other, TIMEOUT_MS));
	CHECK(recv(other, &number, sizeof number, MSG_WAITALL) == sizeof number);
	return number;
}

static struct sockaddr *at(const char *host, int number)
{
	struct addrinfo *found;
	CHECK(!getaddrinfo(host, NULL, &(struct addrinfo){ .ai_flags = AI_NUMERICHOST }, &found));
	((struct sockaddr_in *)found->ai_addr)->sin_port = htons(number);
	return found->ai_addr;
}

static int say(const char *call, int outcome)
{
	printf("  %s: %s\n", call, outcome ? strerrorname_np(errno) : "ok");
	return outcome;
}

static struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(channel, &id, NULL, space));
	return id;
}

static int set(struct rdma_cm_id *id, int option, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value);
}

static struct rdma_cm_id *with(int option, int value)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	CHECK(!set(id, option, value));
	return id;
}

/* Linux forgets a request that it has refused, so a copy that was already on its way looks new. */
static int is_late_copy_on_linux(void)
{
	return last.event == RDMA_CM_EVENT_CONNECT_REQUEST && rdma_get_dst_port(last.id) == refused_port &&
	       !strncmp(ibv_get_device_name(last.id->verbs->device), "rxe", 3) && !rdma_destroy_id(last.id);
}

/* Takes the next event into `last`. We have no TIMEWAIT_EXIT. */
static int take(int ms)
{
	static char data[256];
	struct rdma_cm_event *event;
	do {
		if (!readable(channel->fd, ms))
			return 0;
		CHECK(!rdma_get_cm_event(channel, &event));
		last = *event;
		memset(data, 0, sizeof data);
		last.param.conn.private_data = memcpy(data, event->param.conn.private_data ?: "", event->param.conn.private_data_len);
		CHECK(!rdma_ack_cm_event(event));
	} while (last.event == RDMA_CM_EVENT_TIMEWAIT_EXIT || is_late_copy_on_linux());
	return 1;
}

static const char *whose(uint32_t qp)
{
	return !qp ? "0" : qp == peer_qp ? "the peer's" : "another";
}

static struct rdma_cm_id *show_within(int ms)
{
	if (!take(ms))
		return puts("  no event"), NULL;
	struct rdma_conn_param *conn = &last.param.conn;
	struct rdma_ud_param *ud = &last.param.ud;
	printf("  %s %d, data %d '%s'", rdma_event_str(last.event), last.status, conn->private_data_len, (char *)conn->private_data);
	if (last.id->ps == RDMA_PS_UDP)
		printf(", qp %s, qkey %#x, global %d\n", whose(ud->qp_num), ud->qkey, ud->ah_attr.is_global);
	else
		printf(", qp %s, responder %d, initiator %d, flow %d, retry %d, rnr %d, srq %d\n", whose(conn->qp_num),
		       conn->responder_resources, conn->initiator_depth, conn->flow_control, conn->retry_count,
		       conn->rnr_retry_count, conn->srq);
	return last.id;
}

static struct rdma_cm_id *show(void)
{
	return show_within(TIMEOUT_MS);
}

static void show_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_attr qp;
	int mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC |
		   IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_QKEY;
	CHECK(!ibv_query_qp(id->qp, &qp, mask, &(struct ibv_qp_init_attr){}));
	printf("  QP state %d", qp.qp_state);
	if (id->ps == RDMA_PS_UDP)
		printf(", qkey %#x", qp.qkey);
	else if (qp.qp_state != IBV_QPS_ERR)
		printf(", access %#x", qp.qp_access_flags & ALL);
	if (id->ps == RDMA_PS_TCP && qp.qp_state == IBV_QPS_RTS)
		printf(", reads %d, serves %d, retry %d, rnr %d", qp.max_rd_atomic, qp.max_dest_rd_atomic, qp.retry_cnt, qp.rnr_retry);
	puts("");
}

static void show_port(struct rdma_cm_id *id)
{
	int number = ntohs(rdma_get_src_port(id));
	printf("  the port is %s\n", number >= 32768 && number <= 60999 ? "ephemeral" : number == port ? "as named" : "neither");
}

static struct rdma_cm_id *listening(struct rdma_cm_id *id, const char *host)
{
	CHECK(!rdma_bind_addr(id, at(host, port)) && !rdma_listen(id, 4));
	return id;
}

static struct rdma_cm_id *resolved(enum rdma_port_space space, struct sockaddr *from)
{
	struct rdma_cm_id *id = new_id(space);
	CHECK(!rdma_resolve_addr(id, from, at(server, port), TIMEOUT_MS));
	CHECK(take(TIMEOUT_MS) && last.event == RDMA_CM_EVENT_ADDR_RESOLVED && !rdma_resolve_route(id, TIMEOUT_MS));
	CHECK(take(TIMEOUT_MS) && last.event == RDMA_CM_EVENT_ROUTE_RESOLVED);
	return id;
}

static uint32_t add_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr wanted = { .cap = { 4, 4, 1, 1 }, .qp_type = id->qp_type };
	CHECK(!rdma_create_qp(id, NULL, &wanted));
	return id->qp->qp_num;
}

static struct rdma_conn_param *text(const char *data, struct rdma_conn_param param)
{
	static struct rdma_conn_param copy;
	copy = param;
	copy.private_data = data, copy.private_data_len = strlen(data);
	return &copy;
}

/* Linux takes a number that it has seen lately for a stale connection. */
static struct rdma_conn_param *no_qp(const char *data)
{
	peer_qp = port << 8 | !is_server;
	return text(data, (struct rdma_conn_param){ .qp_num = port << 8 | is_server });
}

static void addresses_share_a_port(void)
{
	struct rdma_cm_id *first = new_id(RDMA_PS_TCP), *any = new_id(RDMA_PS_TCP);
	SAY(rdma_bind_addr(first, at(source, port)));
	SAY(rdma_bind_addr(first, at(source, port + 100)));
	SAY(rdma_bind_addr(new_id(RDMA_PS_TCP), at(source, port)));
	SAY(rdma_bind_addr(with(RDMA_OPTION_ID_REUSEADDR, 1), at(source, port)));
	SAY(rdma_bind_addr(any, at("0.0.0.0", port)));
	SAY(rdma_bind_addr(new_id(RDMA_PS_UDP), at(source, port)));
	SAY(rdma_bind_addr(new_id(RDMA_PS_UDP), at(source, port)));
	SAY(rdma_destroy_id(first));
	SAY(rdma_bind_addr(any, at("0.0.0.0", port)));
	SAY(rdma_bind_addr(new_id(RDMA_PS_TCP), at(source, port)));
	SAY(rdma_bind_addr(new_id(RDMA_PS_TCP), at("192.0.2.99", port + 100)));
	printf("  a wildcard has %s device\n", any->verbs ? "a" : "no");
}

static void families_share_a_port(void)
{
	struct rdma_cm_id *four = listening(new_id(RDMA_PS_TCP), "0.0.0.0"), *six = with(RDMA_OPTION_ID_AFONLY, 1);
	SAY(rdma_bind_addr(new_id(RDMA_PS_TCP), at("::", port)));
	SAY(rdma_bind_addr(six, at("::", port)));
	SAY(rdma_listen(six, 1));
	SAY(set(six, RDMA_OPTION_ID_AFONLY, 0));
	SAY(rdma_destroy_id(four));
	SAY(rdma_bind_addr(with(RDMA_OPTION_ID_AFONLY, 0), at("0.0.0.0", port)));
	SAY(rdma_set_option(new_id(RDMA_PS_TCP), RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, "", 1));
}

static void an_address_is_reused_until_it_listens(void)
{
	struct rdma_cm_id *first = with(RDMA_OPTION_ID_REUSEADDR, 1), *second = with(RDMA_OPTION_ID_REUSEADDR, 1);
	SAY(rdma_bind_addr(first, at(source, port)));
	SAY(rdma_bind_addr(second, at(source, port)));
	SAY(rdma_bind_addr(new_id(RDMA_PS_TCP), at(source, port)));
	SAY(set(first, RDMA_OPTION_ID_REUSEADDR, 0));
	SAY(rdma_listen(second, 1));
	SAY(rdma_destroy_id(first));
	SAY(rdma_listen(second, 1));
	SAY(rdma_listen(second, 2));
	SAY(rdma_bind_addr(with(RDMA_OPTION_ID_REUSEADDR, 1), at(source, port)));
}

static void ports_are_ephemeral(void)
{
	struct rdma_cm_id *bound = new_id(RDMA_PS_UDP), *listener = new_id(RDMA_PS_TCP), *id = resolved(RDMA_PS_TCP, NULL);
	SAY(rdma_bind_addr(bound, at(source, 0)));
	SAY(rdma_listen(listener, 1));
	show_port(bound), show_port(listener), show_port(id);
	SAY(rdma_bind_addr(new_id(RDMA_PS_TCP), rdma_get_local_addr(id)));
}

static void addresses_do_not_resolve(void)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	SAY(rdma_resolve_addr(new_id(RDMA_PS_TCP), NULL, at("198.51.100.9", port), 300));
	show_within(QUIET_MS);
	SAY(rdma_resolve_addr(new_id(RDMA_PS_TCP), at("::", 0), at(server, port), 300));
	SAY(rdma_resolve_addr(id, NULL, at("192.0.2.99", port), 300));
	show();
	SAY(rdma_resolve_addr(id, NULL, at(server, port), TIMEOUT_MS));
	show();
}

static void calls_are_out_of_turn_or_range(void)
{
	struct rdma_cm_id *id = resolved(RDMA_PS_TCP, NULL), *datagram = resolved(RDMA_PS_UDP, NULL);
	static char data[255];
	SAY(rdma_connect(id, NULL));
	SAY(rdma_connect(id, &(struct rdma_conn_param){ .responder_resources = 200 }));
	SAY(rdma_connect(id, &(struct rdma_conn_param){ .initiator_depth = 200 }));
	SAY(rdma_connect(new_id(RDMA_PS_UDP), no_qp("")));
	SAY(rdma_listen(id, 1));
	SAY(rdma_establish(id));
	SAY(rdma_reject(id, NULL, 0));
	SAY(rdma_disconnect(id));
	SAY(rdma_connect(id, &(struct rdma_conn_param){ .private_data = data, .private_data_len = 57 }));
	SAY(rdma_connect(datagram, &(struct rdma_conn_param){ .private_data = data, .private_data_len = 181 }));
}

/* Connects two queue pairs, and has the client read if it may. */
static void connect_and_read(struct rdma_conn_param *request, struct rdma_conn_param *reply)
{
	struct rdma_cm_id *id;
	if (is_server) {
		listening(new_id(RDMA_PS_TCP), server);
		meet(0), peer_qp = meet(0);
		meet(add_qp(id = show()));
		show_qp(id);
		SAY(rdma_accept(id, reply));
	} else {
		meet(0), meet(add_qp(id = resolved(RDMA_PS_TCP, NULL)));
		show_qp(id);
		SAY(rdma_connect(id, request));
		peer_qp = meet(0);
	}
	show(), show_qp(id);
	static uint64_t word;
	struct ibv_mr *mr = ibv_reg_mr(id->pd, &word, sizeof word, ALL);
	struct ibv_sge into = { (uintptr_t)&word, sizeof word, mr->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &into, .num_sge = 1, .opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED };
	wr.wr.rdma.rkey = meet(mr->rkey), wr.wr.rdma.remote_addr = meet(into.addr);
	wr.wr.rdma.remote_addr |= (uint64_t)meet(into.addr >> 32) << 32;
	if (!is_server && last.param.conn.initiator_depth) {
		CHECK(!ibv_post_send(id->qp, &wr, &bad));
		printf("  a read: %s\n", ibv_wc_status_str(next(&(struct end){ .cq = id->send_cq }).status));
	}
	meet(0);
	if (is_server)
		show();
	SAY(rdma_disconnect(id));
	if (!is_server)
		show();
}

static void each_end_sees_the_parameters_of_the_other(void)
{
	struct rdma_conn_param request = { "request", 7, .responder_resources = 8, .initiator_depth = 4, .flow_control = 1,
					   .retry_count = 5, .rnr_retry_count = 200 };
	struct rdma_conn_param reply = { "reply", 5, .responder_resources = 2, .initiator_depth = 1, .rnr_retry_count = 3 };
	connect_and_read(&request, &reply);
}

static void a_server_takes_the_depths_of_the_request(void)
{
	connect_and_read(&(struct rdma_conn_param){ .initiator_depth = 2, .retry_count = 7 }, NULL);
}

static void a_server_has_no_responder_resources(void)
{
	connect_and_read(&(struct rdma_conn_param){ .initiator_depth = 1, .retry_count = 7 }, &(struct rdma_conn_param){});
}

/* Takes two identifiers with no queue pairs as far as CONNECT_RESPONSE. */
static struct rdma_cm_id *respond(struct sockaddr *from)
{
	struct rdma_cm_id *id;
	struct rdma_conn_param *param = no_qp("hello");
	param->srq = 1;
	if (is_server) {
		listening(new_id(RDMA_PS_TCP), "0.0.0.0");
		meet(0);
		SAY(rdma_accept(id = show(), param));
	} else {
		meet(0);
		SAY(rdma_connect(id = resolved(RDMA_PS_TCP, from), param));
		show();
	}
	meet(0);
	return id;
}

static void the_server_waits_for_rdma_establish(void)
{
	struct rdma_cm_id *id = respond(NULL);
	show_within(QUIET_MS), meet(0);
	if (is_server) {
		show();
		SAY(rdma_disconnect(id));
	} else {
		SAY(rdma_establish(id));
		show();
		SAY(rdma_disconnect(id));
	}
	show_within(is_server ? TIMEOUT_MS : QUIET_MS);
}

static void the_client_rejects_the_reply(void)
{
	struct rdma_cm_id *id = respond(NULL);
	if (!is_server)
		SAY(rdma_reject(id, "no", 2));
	show_within(is_server ? TIMEOUT_MS : QUIET_MS);
}

static void the_client_leaves_after_the_reply(void)
{
	struct rdma_cm_id *id = respond(NULL);
	if (is_server)
		show();
	else
		SAY(rdma_destroy_id(id));
}

static void the_client_leaves_before_the_reply(void)
{
	struct rdma_conn_param *param = no_qp("");
	struct rdma_cm_id *id = is_server ? listening(new_id(RDMA_PS_TCP), server) : NULL;
	meet(0);
	if (is_server) {
		id = show();
		meet(0), meet(0), show_within(QUIET_MS);
		SAY(rdma_accept(id, param));
		show_within(QUIET_MS);
	} else {
		SAY(rdma_connect(id = resolved(RDMA_PS_TCP, NULL), param));
		meet(0), SAY(rdma_destroy_id(id)), meet(0);
	}
}

static void compare_addresses(struct sockaddr *from)
{
	struct rdma_cm_id *id = respond(from);
	struct sockaddr_in *own = &id->route.addr.src_sin, *peer = &id->route.addr.dst_sin;
	printf("  the peer's address is as it says: %d\n", meet(own->sin_addr.s_addr) == peer->sin_addr.s_addr);
	printf("  and its port: %d\n", meet(own->sin_port) == peer->sin_port);
	if (from)
		printf("  our address is as named: %d\n", own->sin_addr.s_addr == inet_addr(source));
}

static void the_server_sees_an_ephemeral_port(void)
{
	compare_addresses(NULL);
}

static void the_server_sees_the_source_that_is_named(void)
{
	compare_addresses(is_server ? NULL : at(source, port + 100));
	if (!is_server)
		printf("  and our port: %d\n", ntohs(rdma_get_src_port(last.id)) == port + 100);
}

/* The client asks once. The server rejects any request, or destroys it if `data` is null. */
static void be_refused(enum rdma_port_space space, int is_heard, const char *data)
{
	struct rdma_cm_id *id = is_server ? NULL : resolved(space, NULL);
	peer_qp = meet(id ? add_qp(id) : 0);
	if (id) {
		SAY(rdma_connect(id, text("please", (struct rdma_conn_param){})));
		show(), show_qp(id);
	} else if (is_heard) {
		refused_port = rdma_get_dst_port(id = show());
		SAY(data ? rdma_reject(id, data, strlen(data)) : rdma_destroy_id(id));
	}
	meet(0);
}

static void refuse_in(enum rdma_port_space space)
{
	struct rdma_cm_id *id = new_id(space);
	if (is_server)
		listening(new_id(space == RDMA_PS_TCP ? RDMA_PS_UDP : RDMA_PS_TCP), server);
	be_refused(space, 0, NULL);
	CHECK(!is_server || !rdma_bind_addr(id, at(server, port)));
	be_refused(space, 0, NULL);
	CHECK(!is_server || !rdma_listen(id, 1));
	be_refused(space, 1, "no"), be_refused(space, 1, NULL);
	CHECK(!rdma_destroy_id(id));
	be_refused(space, 0, NULL);
}

static void connections_are_refused(void)
{
	refuse_in(RDMA_PS_TCP);
}

static void datagram_services_are_refused(void)
{
	refuse_in(RDMA_PS_UDP);
}

static void an_ipv6_wildcard_takes_ipv4_unless_afonly(void)
{
	if (is_server)
		listening(with(RDMA_OPTION_ID_AFONLY, 0), "::");
	be_refused(RDMA_PS_TCP, 1, "heard");
	port++;
	struct rdma_cm_id *id = is_server ? listening(with(RDMA_OPTION_ID_AFONLY, 1), "::") : resolved(RDMA_PS_TCP, NULL);
	meet(0);
	/* Linux's reason is 28 if the port has a listener for another address, and ours is 8. */
	if (!is_server && !SAY(rdma_connect(id, no_qp(""))) && take(TIMEOUT_MS))
		printf("  %s\n", rdma_event_str(last.event));
}

static void a_datagram_service_is_resolved(void)
{
	struct rdma_cm_id *id = is_server ? listening(new_id(RDMA_PS_UDP), "0.0.0.0") : resolved(RDMA_PS_UDP, NULL);
	meet(0);
	if (is_server) {
		meet(add_qp(id = show()));
		/* The client repeats its request meanwhile. */
		show_within(1500);
		SAY(rdma_accept(id, text("here", (struct rdma_conn_param){})));
	} else {
		add_qp(id);
		SAY(rdma_connect(id, text("where", (struct rdma_conn_param){})));
		peer_qp = meet(0);
		show();
		printf("  the vector leads to the server: %d\n", !memcmp(&last.param.ud.ah_attr.grh.dgid.raw[12], &id->route.addr.dst_sin.sin_addr, 4));
	}
	show_qp(id), show_within(QUIET_MS);
}

/* As UCX does, for a number that is unique. */
static void a_datagram_queue_pair_lends_its_number(void)
{
	struct rdma_cm_id *id = is_server ? listening(new_id(RDMA_PS_TCP), server) : resolved(RDMA_PS_TCP, NULL);
	struct ibv_cq *cq = ibv_create_cq(id->verbs, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .cap = { 2, 2, 1, 1 }, .qp_type = IBV_QPT_UD };
	struct ibv_qp *dummy = ibv_create_qp(ibv_alloc_pd(id->verbs), &wanted);
	struct rdma_conn_param param = { .qp_num = dummy->qp_num };
	peer_qp = meet(dummy->qp_num);
	SAY(is_server ? rdma_accept(show(), &param) : rdma_connect(id, &param));
	show();
	if (!is_server)
		SAY(rdma_establish(id));
}

/* Each case has its own port and channel, and leaves its identifiers behind. */
static void run(const char *name, void (*test)(void))
{
	puts(name);
	CHECK((channel = rdma_create_event_channel()));
	port++, peer_qp = 0;
	test();
	meet(0);
}

static void nothing(void)
{
}

#define BOTH(test) run(#test, test)
#define CLIENT(test) run(#test, is_server ? nothing : test)

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	CHECK(argc >= 3 && argc == 4 - (is_server = !strcmp(argv[1], "server")));
	server = argv[2], source = argv[3];
	struct sockaddr *control = at(server, CONTROL_PORT);
	other = socket(AF_INET, SOCK_STREAM, 0);
	CHECK(!setsockopt(other, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
	CHECK(!setsockopt(other, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	if (is_server) {
		CHECK(!bind(other, control, sizeof *control) && !listen(other, 1) && puts("listening") > 0);
		CHECK(readable(other, TIMEOUT_MS) && (other = accept(other, NULL, NULL)) >= 0);
	} else {
		CHECK(!connect(other, control, sizeof *control));
	}
	CLIENT(addresses_share_a_port);
	CLIENT(families_share_a_port);
	CLIENT(an_address_is_reused_until_it_listens);
	CLIENT(ports_are_ephemeral);
	CLIENT(addresses_do_not_resolve);
	CLIENT(calls_are_out_of_turn_or_range);
	BOTH(each_end_sees_the_parameters_of_the_other);
	BOTH(a_server_takes_the_depths_of_the_request);
	BOTH(a_server_has_no_responder_resources);
	BOTH(the_server_waits_for_rdma_establish);
	BOTH(the_client_rejects_the_reply);
	BOTH(the_client_leaves_after_the_reply);
	BOTH(the_client_leaves_before_the_reply);
	BOTH(the_server_sees_an_ephemeral_port);
	BOTH(the_server_sees_the_source_that_is_named);
	BOTH(connections_are_refused);
	BOTH(datagram_services_are_refused);
	BOTH(an_ipv6_wildcard_takes_ipv4_unless_afonly);
	BOTH(a_datagram_service_is_resolved);
	BOTH(a_datagram_queue_pair_lends_its_number);
	return 0;
}
