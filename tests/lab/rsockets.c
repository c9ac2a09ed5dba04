/* What a socket program expects of rsockets, and what they do with a peer that breaks the protocol. */
#include "contracts.h"
#include <endian.h>
#include <netinet/tcp.h>
#include <rdma/rsocket.h>
#include <signal.h>

#define FAILS(call, error) ((call) == -1 && errno == (error))
enum { LONG = 3 << 20, SHORT = 60000 };

static struct sockaddr_in address;
static struct sockaddr *const to = (struct sockaddr *)&address;
static int listener, client, server;
static unsigned char *pattern;

static int listening(void)
{
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);
	address = (struct sockaddr_in){ AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	CHECK(!rbind(fd, to, sizeof address) && !rlisten(fd, 1));
	CHECK(!rgetsockname(fd, to, &(socklen_t){ sizeof address }) && address.sin_port);
	return fd;
}

/* One thread is enough, as a connection comes up before it is accepted. */
static void connect_both(void)
{
	client = rsocket(AF_INET, SOCK_STREAM, 0);
	CHECK(!rconnect(client, to, sizeof address) && (server = raccept(listener, NULL, NULL)) >= 0);
}

static void close_both(void)
{
	CHECK(!rclose(client) && !rclose(server));
}

static int events(int fd, short wanted, int ms)
{
	struct pollfd it = { fd, wanted, 0 };
	CHECK(rpoll(&it, 1, ms) >= 0);
	return it.revents;
}

static void reads_to_the_end(int fd, size_t len)
{
	unsigned char *bytes = malloc(len + 1);
	CHECK(rrecv(fd, bytes, len + 1, MSG_WAITALL) == len && !memcmp(bytes, pattern, len));
	CHECK(rread(fd, bytes, 1) == 0);
	free(bytes);
}

static void refusals(void)
{
	char byte;
	int fd = rsocket(AF_INET, SOCK_STREAM, 0), error;
	CHECK(FAILS(rsocket(AF_INET, SOCK_DGRAM, 0), EOPNOTSUPP));
	CHECK(FAILS(riomap(fd, &byte, 1, PROT_WRITE, 0, 0), EOPNOTSUPP));
	CHECK(FAILS(rread(fd, &byte, 1), ENOTCONN) && FAILS(rread(0, &byte, 1), EBADF));
	struct sockaddr_in nobody = { AF_INET, htons(9), address.sin_addr };
	CHECK(FAILS(rconnect(fd, (void *)&nobody, sizeof nobody), ECONNREFUSED) && !rclose(fd));
	fd = rsocket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
	CHECK(FAILS(rconnect(fd, (void *)&nobody, sizeof nobody), EINPROGRESS));
	CHECK(events(fd, POLLOUT, TIMEOUT_MS) & POLLERR);
	CHECK(!rgetsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof error }));
	CHECK(error == ECONNREFUSED && !rclose(fd) && FAILS(rclose(fd), EBADF));
}

static void vectors_and_half_close(void)
{
	char first[4] = "", second[8] = "";
	struct sockaddr_in peer;
	connect_both();
	CHECK(!rgetpeername(client, (void *)&peer, &(socklen_t){ sizeof peer }) && peer.sin_port == address.sin_port);
	CHECK(FAILS(rrecv(server, first, 1, MSG_DONTWAIT), EAGAIN));
	CHECK(rwritev(client, (struct iovec[]){ { "ab", 2 }, { NULL, 0 }, { "cdefg", 5 } }, 3) == 7);
	CHECK(!rshutdown(client, SHUT_WR) && FAILS(rwrite(client, "x", 1), EPIPE));
	CHECK(events(server, POLLRDHUP, TIMEOUT_MS) == POLLRDHUP && rrecv(server, first, 2, MSG_PEEK) == 2);
	struct msghdr message = { .msg_iov = (struct iovec[]){ { first, 3 }, { second, 7 } }, .msg_iovlen = 2 };
	CHECK(rrecvmsg(server, &message, 0) == 7 && !strcmp(first, "abc") && !strcmp(second, "defg"));
	CHECK(rread(server, first, 1) == 0 && rwrite(server, pattern, SHORT) == SHORT && !rclose(server));
	reads_to_the_end(client, SHORT);
	CHECK(!rclose(client));
}

static void *write_all(void *fd)
{
	/* First enough short writes to use up the credits. */
	for (size_t at = 0, nth = 0, len; at < LONG; at += len, nth++) {
		len = nth < 1000 ? 1 + nth % 7 : LONG - at < 99991 ? LONG - at : 99991;
		CHECK(rwrite(*(int *)fd, pattern + at, len) == len);
	}
	CHECK(!rshutdown(*(int *)fd, SHUT_WR));
	return NULL;
}

static void *read_all(void *fd)
{
	reads_to_the_end(*(int *)fd, LONG);
	return NULL;
}

static void a_reader_and_a_writer_at_each_end(void)
{
	pthread_t threads[4];
	client = rsocket(AF_INET, SOCK_STREAM, 0);
	CHECK(!rsetsockopt(client, SOL_SOCKET, SO_RCVBUF, &(int){ 20011 }, sizeof(int)));
	CHECK(!rsetsockopt(client, SOL_RDMA, RDMA_RQSIZE, &(int){ 16 }, sizeof(int)));
	CHECK(!rsetsockopt(client, SOL_RDMA, RDMA_SQSIZE, &(int){ 16 }, sizeof(int)));
	CHECK(!rconnect(client, to, sizeof address) && (server = raccept(listener, NULL, NULL)) >= 0);
	for (int i = 0; i < 4; i++)
		CHECK(!pthread_create(&threads[i], NULL, i < 2 ? read_all : write_all, i % 2 ? &client : &server));
	for (int i = 0; i < 4; i++)
		CHECK(!pthread_join(threads[i], NULL));
	close_both();
}

static void a_full_peer_stops_the_writer(void)
{
	size_t sent = 0;
	connect_both();
	CHECK(!rfcntl(client, F_SETFL, O_NONBLOCK) && rfcntl(client, F_GETFL) & O_NONBLOCK);
	for (ssize_t len; events(client, POLLOUT, 200); sent += len)
		CHECK((len = rwrite(client, pattern + sent, LONG - sent)) > 0);
	CHECK(sent && sent <= 128 << 10 && FAILS(rwrite(client, "x", 1), EAGAIN) && !rclose(client));
	reads_to_the_end(server, sent);
	CHECK(FAILS(rwrite(server, "x", 1), EPIPE) && !rclose(server));
}

static void *write_later(void *fd)
{
	usleep(100000);
	CHECK(rwrite(*(int *)fd, "x", 1) == 1);
	return NULL;
}

static void select_and_epoll(void)
{
	int ends[2], set = repoll_create(0);
	char byte;
	fd_set in;
	pthread_t thread;
	struct epoll_event found[2];
	connect_both();
	CHECK(!pipe(ends) && !repoll_ctl(set, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){ EPOLLIN, { .u32 = 1 } }));
	CHECK(!repoll_ctl(set, EPOLL_CTL_ADD, server, &(struct epoll_event){ EPOLLIN, { .u32 = 2 } }));
	CHECK(repoll_wait(set, found, 2, 20) == 0 && !pthread_create(&thread, NULL, write_later, &client));
	CHECK(repoll_wait(set, found, 2, TIMEOUT_MS) == 1 && found->data.u32 == 2 && !pthread_join(thread, NULL));
	CHECK(write(ends[1], "x", 1) == 1 && repoll_wait(set, found, 2, 0) == 2);
	FD_ZERO(&in);
	FD_SET(client, &in);
	FD_SET(server, &in);
	FD_SET(ends[0], &in);
	CHECK(rselect(FD_SETSIZE, &in, NULL, NULL, NULL) == 2 && FD_ISSET(server, &in) && FD_ISSET(ends[0], &in));
	CHECK(read(ends[0], &byte, 1) == 1);

	/* An edge is reported for each arrival, and at most a few times for control messages. */
	CHECK(!repoll_ctl(set, EPOLL_CTL_MOD, server, &(struct epoll_event){ EPOLLIN | EPOLLET }));
	int edges = 0;
	while (repoll_wait(set, found, 2, 50))
		CHECK(++edges < 5);
	CHECK(edges && rwrite(client, "y", 1) == 1 && repoll_wait(set, found, 2, TIMEOUT_MS) == 1);
	CHECK(!repoll_ctl(set, EPOLL_CTL_MOD, server, &(struct epoll_event){ EPOLLIN | EPOLLONESHOT }));
	CHECK(repoll_wait(set, found, 2, 0) == 1 && repoll_wait(set, found, 2, 0) == 0 && !rclose(set));
	close_both();
}

static void ignore(int signal)
{
}

static void *read_one(void *fd)
{
	char byte;
	return (void *)rread(*(int *)fd, &byte, 1);
}

static void signals_and_cancellation(void)
{
	pthread_t thread;
	void *outcome;
	connect_both();
	CHECK(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL));
	ualarm(10000, 10000);
	CHECK(FAILS((long)read_one(&server), EINTR));
	CHECK(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_RESTART }, NULL));
	CHECK(!pthread_create(&thread, NULL, write_later, &client) && (long)read_one(&server) == 1);
	ualarm(0, 0);
	CHECK(!pthread_join(thread, NULL) && !pthread_create(&thread, NULL, read_one, &server));
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &outcome) && outcome == PTHREAD_CANCELED);
	CHECK(!pthread_create(&thread, NULL, read_one, &server) && !usleep(50000) && !rshutdown(server, SHUT_RD));
	CHECK(!pthread_join(thread, &outcome) && outcome == 0);
	close_both();
}

/* The buffers take the whole write at once, so most of it is still to be sent when the child leaves. */
static void close_and_exit_lose_nothing(void)
{
	CHECK(!rsetsockopt(listener, SOL_SOCKET, SO_RCVBUF, &(int){ LONG }, sizeof(int)));
	for (int closes = 0, status; closes < 2; closes++) {
		if (!fork()) {
			int fd = rsocket(AF_INET, SOCK_STREAM, 0);
			CHECK(!rsetsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){ LONG }, sizeof(int)));
			CHECK(FAILS(raccept(listener, NULL, NULL), EBADF) && !rconnect(fd, to, sizeof address));
			CHECK(rwrite(fd, pattern, LONG) == LONG && !(closes && rclose(fd)));
			exit(0);
		}
		CHECK(wait(&status) > 0 && status == 0 && (server = raccept(listener, NULL, NULL)) >= 0);
		reads_to_the_end(server, LONG);
		CHECK(!rclose(server));
	}
	CHECK(!rsetsockopt(listener, SOL_SOCKET, SO_RCVBUF, &(int){ 64 << 10 }, sizeof(int)));
}

/* rs_conn_data, as a peer that is written on verbs sends it. */
struct offer {
	uint8_t version, flags;
	uint16_t credits;
	uint32_t reserved;
	struct { uint64_t addr; uint32_t key, length; } sgl, data;
};

static struct rdma_cm_id *raw_connect(uint8_t version, uint32_t entries, uint8_t len, struct end *end)
{
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, to, 1000));
	CHECK(!rdma_resolve_route(id, 1000));
	*end = adopt(id);
	for (int i = 0; i < 16; i++) {
		struct ibv_sge word = piece(end, 64, 4);
		CHECK(!ibv_post_recv(end->qp, &(struct ibv_recv_wr){ 0, NULL, &word, 1 }, &(struct ibv_recv_wr *){ 0 }));
	}
	uint64_t start = (uintptr_t)end->bytes;
	uint32_t key = htonl(end->mr->rkey);
	struct offer ours = { version, 0, htons(16), 0, { htobe64(start), key, htonl(entries) },
			      { htobe64(start + 1024), key, htonl(1024) } };
	struct rdma_conn_param param = { &ours, len, .retry_count = 7, .rnr_retry_count = 7 };
	return rdma_connect(id, &param) ? NULL : id;
}

/* Sends `message`, `count` times, to a socket with 16 credits, and returns what a read then gives. */
static ssize_t after(uint32_t message, int count)
{
	struct end end;
	char bytes[64];
	CHECK(!rsetsockopt(listener, SOL_RDMA, RDMA_RQSIZE, &(int){ 16 }, sizeof(int)));
	struct rdma_cm_id *id = raw_connect(1, 2, sizeof(struct offer), &end);
	CHECK(id && (server = raccept(listener, NULL, NULL)) >= 0);
	/* The socket's first grant shows that it is up. It makes no other until it is read. */
	CHECK(next(&end).status == IBV_WC_SUCCESS);
	memcpy(end.bytes + 128, &message, sizeof message);
	for (int i = 0; i < count; i++)
		CHECK(!post(&end, 0, IBV_WR_SEND, IBV_SEND_SIGNALED, piece(&end, 128, sizeof message), &end));
	/* A read between them would renew the credits. On iWARP a completion precedes the arrival. */
	end.cq = id->send_cq;
	for (int i = 0; i < count; i++)
		CHECK(next(&end).status == IBV_WC_SUCCESS);
	usleep(count > 1 ? 500000 : 0);
	ssize_t len = rread(server, bytes, sizeof bytes);
	int error = errno;
	CHECK(!rclose(server));
	rdma_destroy_ep(id);
	errno = error;
	return len;
}

static void a_peer_that_breaks_the_protocol(void)
{
	struct end end;
	CHECK(!raw_connect(2, 2, sizeof(struct offer), &end) && errno == ECONNREFUSED);
	CHECK(!raw_connect(1, 0, sizeof(struct offer), &end) && errno == ECONNREFUSED);
	CHECK(!raw_connect(1, 2, 20, &end) && errno == ECONNREFUSED);
	CHECK(after(5, 1) == 5);
	CHECK(FAILS(after((128 << 10) + 1, 1), EPROTO)); /* More than the ring holds. */
	CHECK(FAILS(after(4u << 29 | 17, 1), EPROTO)); /* More credits than it has receives. */
	CHECK(FAILS(after(5u << 29, 1), EPROTO)); /* A reserved type. */
	CHECK(FAILS(after(0, 17), EPROTO)); /* More messages than credits. */
}

int main(void)
{
	pattern = malloc(LONG);
	for (int i = 0; i < LONG; i++)
		pattern[i] = random();
	listener = listening();
	RUN(refusals);
	RUN(vectors_and_half_close);
	RUN(a_reader_and_a_writer_at_each_end);
	RUN(a_full_peer_stops_the_writer);
	RUN(select_and_epoll);
	RUN(signals_and_cancellation);
	RUN(close_and_exit_lose_nothing);
	RUN(a_peer_that_breaks_the_protocol);
	return 0;
}
