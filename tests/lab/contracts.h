/* What the C programs that check our library share. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(it) ((it) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #it), _exit(1)))
#define ALL (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define RUN(test) (puts(#test), fflush(stdout), test())
enum { SIZE = 1 << 16, THREADS = 4, ADDS = 100, TIMEOUT_MS = 60000 };

struct end {
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	unsigned char *bytes;
	int serves_no_reads;
};

static struct ibv_context *context;
static struct ibv_pd *pd;

static inline struct end make(struct ibv_srq *srq)
{
	struct end end = { .channel = ibv_create_comp_channel(context), .bytes = calloc(1, SIZE) };
	end.cq = ibv_create_cq(context, 64, NULL, end.channel, 0);
	end.mr = ibv_reg_mr(pd, end.bytes, SIZE, ALL);
	struct ibv_qp_init_attr wanted = { .send_cq = end.cq, .recv_cq = end.cq, .srq = srq,
					   .cap = { 16, 16, 2, 2, 64 }, .qp_type = IBV_QPT_RC };
	CHECK(end.mr && (end.qp = ibv_create_qp(pd, &wanted)));
	return end;
}

/* With no `psn` it stops at "ready to receive". */
static inline void aim(struct end *end, struct end *peer, uint32_t psn, uint32_t peer_psn)
{
	struct ibv_qp_attr to = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL,
				  .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp->qp_num,
				  .rq_psn = peer_psn, .sq_psn = psn, .max_rd_atomic = 4,
				  .max_dest_rd_atomic = end->serves_no_reads ? 0 : 4,
				  .min_rnr_timer = 12, .ah_attr = { .is_global = 1, .port_num = 1 } };
	CHECK(!ibv_query_gid(context, 1, 0, &to.ah_attr.grh.dgid));
	CHECK(ibv_modify_qp(end->qp, &to, IBV_QP_STATE | IBV_QP_PORT) == EINVAL);
	CHECK(!ibv_modify_qp(end->qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	int sending = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		      IBV_QP_MAX_QP_RD_ATOMIC;
	to.qp_state = IBV_QPS_RTS;
	CHECK(ibv_modify_qp(end->qp, &to, sending) == EINVAL);
	to.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(end->qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
					    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	CHECK(!psn || !ibv_modify_qp(end->qp, &to, sending));
}

static inline void pair(struct end *client, struct end *server, struct ibv_srq *srq)
{
	*client = make(NULL), *server = make(srq);
	aim(client, server, 0xfffffe, 0), aim(server, client, 0, 0xfffffe);
}

static inline struct ibv_sge piece(struct end *end, size_t at, uint32_t len)
{
	return (struct ibv_sge){ (uintptr_t)end->bytes + at, len, end->mr->lkey };
}

static inline int post(struct end *end, uint64_t id, int opcode, int flags, struct ibv_sge from, struct end *peer)
{
	struct ibv_send_wr *bad, wr = { .wr_id = id, .sg_list = &from, .num_sge = 1, .opcode = opcode, .send_flags = flags };
	wr.wr.rdma.remote_addr = (uintptr_t)peer->bytes;
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.atomic.compare_add = 1, wr.wr.atomic.rkey = peer->mr->rkey;
	else
		wr.wr.rdma.rkey = peer->mr->rkey;
	return ibv_post_send(end->qp, &wr, &bad);
}

static inline void offer(struct end *end, uint64_t id)
{
	struct ibv_sge halves[] = { piece(end, 100, 3), piece(end, 0, 100) };
	struct ibv_recv_wr *bad, wr = { .wr_id = id, .sg_list = halves, .num_sge = 2 };
	CHECK(!ibv_post_recv(end->qp, &wr, &bad));
}

static inline struct ibv_wc next(struct end *end)
{
	struct ibv_wc wc;
	for (int count; (count = ibv_poll_cq(end->cq, 1, &wc)) != 1; sched_yield())
		CHECK(count == 0);
	return wc;
}

static inline int ends_as(struct end *end, uint64_t id, enum ibv_wc_status status)
{
	struct ibv_wc wc = next(end);
	return wc.wr_id == id && wc.status == status && wc.qp_num == end->qp->qp_num;
}

static inline int readable(int fd, int ms)
{
	return poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, ms);
}

static inline long now_ms(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static inline int raised(enum ibv_event_type type, struct end *end)
{
	struct ibv_async_event event;
	CHECK(readable(context->async_fd, TIMEOUT_MS) && !ibv_get_async_event(context, &event));
	ibv_ack_async_event(&event);
	return event.event_type == type && event.element.qp == end->qp;
}

static inline struct rdma_cm_event *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	static struct rdma_cm_event copy;
	static char data[256];
	struct rdma_cm_event *event;
	CHECK(readable(channel->fd, TIMEOUT_MS) && !rdma_get_cm_event(channel, &event) && event->event == type);
	copy = *event;
	copy.param.conn.private_data = memcpy(data, event->param.conn.private_data ?: "", event->param.conn.private_data_len);
	CHECK(!rdma_ack_cm_event(event));
	return &copy;
}

static inline struct end adopt(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr wanted = { .cap = { 32, 32, 2, 2 }, .qp_type = IBV_QPT_RC };
	struct end end = { .bytes = calloc(1, SIZE) };
	CHECK(!rdma_create_qp(id, NULL, &wanted) && (end.mr = ibv_reg_mr(id->pd, end.bytes, SIZE, ALL)));
	end.qp = id->qp, end.cq = id->recv_cq;
	return end;
}

static inline struct rdma_cm_id *dial(struct rdma_event_channel *channel, struct sockaddr *to, struct end *end)
{
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, to, 1000));
	CHECK(expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED) && !rdma_resolve_route(id, 1000));
	expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	*end = adopt(id);
	CHECK(!rdma_connect(id, &(struct rdma_conn_param){ .private_data = "hi", .private_data_len = 3, .initiator_depth = 1 }));
	return id;
}

static sem_t stopped, resumed;

/* The thread has faulted in the middle of a post, and so holds that queue's lock. */
static inline void wait_in_the_call(int number, siginfo_t *fault, void *unused)
{
	sem_post(&stopped), sem_wait(&resumed);
	mprotect(fault->si_addr, 1, PROT_READ);
}

static inline void *post_from_a_closed_page(void *end)
{
	struct ibv_sge from = { (uintptr_t)mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 8 };
	CHECK(!post(end, 1, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE | IBV_SEND_SIGNALED, from, (struct end *)end + 1));
	return NULL;
}

/* Starts a thread that keeps the shard of the first of two `ends` until `resumed`. */
static inline pthread_t hold_shard(struct end *ends)
{
	pthread_t thread;
	sem_init(&stopped, 0, 0), sem_init(&resumed, 0, 0);
	sigaction(SIGSEGV, &(struct sigaction){ .sa_sigaction = wait_in_the_call, .sa_flags = SA_SIGINFO | SA_RESETHAND }, NULL);
	CHECK(!pthread_create(&thread, NULL, post_from_a_closed_page, ends) && !sem_wait(&stopped));
	return thread;
}
