/* Prints the 64-byte sends a second of N threads, each with two queue pairs that are connected to each other. */
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK(it) ((it) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #it), exit(1)))
enum { MOST_THREADS = 8, DEPTH = 32, SIZE = 64, WARM_UP_US = 100000, RUN_US = 500000 };

static struct worker {
	_Alignas(128) atomic_long done;
	struct ibv_qp *qps[2];
	struct ibv_mr *mr;
	char bytes[2][SIZE];
} workers[MOST_THREADS];

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer)
{
	struct ibv_qp_attr to = { .qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024,
				  .dest_qp_num = peer->qp_num, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
				  .min_rnr_timer = 1, .ah_attr = { .is_global = 1, .port_num = 1 } };
	CHECK(!ibv_query_gid(qp->context, 1, 0, &to.ah_attr.grh.dgid));
	CHECK(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	to.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					      IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static int completed(struct ibv_cq *cq)
{
	struct ibv_wc wc[DEPTH];
	int count = ibv_poll_cq(cq, DEPTH, wc);
	CHECK(count >= 0);
	for (int at = 0; at < count; at++)
		CHECK(wc[at].status == IBV_WC_SUCCESS);
	return count;
}

static void *work(void *argument)
{
	struct worker *it = argument;
	struct ibv_sge from = { (uintptr_t)it->bytes[0], SIZE, it->mr->lkey }, to = from;
	struct ibv_send_wr *bad_send, send = { .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND };
	struct ibv_recv_wr *bad_receive, receive = { .sg_list = &to, .num_sge = 1 };
	to.addr += SIZE;
	for (int sends = DEPTH, receives = 2 * DEPTH;;) {
		while (receives--)
			CHECK(!ibv_post_recv(it->qps[1], &receive, &bad_receive));
		while (sends--)
			CHECK(!ibv_post_send(it->qps[0], &send, &bad_send));
		sends = completed(it->qps[0]->send_cq);
		it->done += receives = completed(it->qps[1]->recv_cq);
	}
}

static long total(void)
{
	long sum = 0;
	for (int at = 0; at < MOST_THREADS; at++)
		sum += workers[at].done;
	return sum;
}

int main(int count, char **arguments)
{
	int threads = count == 2 ? atoi(arguments[1]) : 0;
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_pd *pd;
	CHECK(0 < threads && threads <= MOST_THREADS && context && (pd = ibv_alloc_pd(context)));
	for (struct worker *it = workers; it < workers + threads; it++) {
		CHECK(it->mr = ibv_reg_mr(pd, it->bytes, sizeof it->bytes, IBV_ACCESS_LOCAL_WRITE));
		for (int end = 0; end < 2; end++) {
			struct ibv_cq *cq = ibv_create_cq(context, 4 * DEPTH, NULL, NULL, 0);
			struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .sq_sig_all = 1,
							   .cap = { DEPTH, 2 * DEPTH, 1, 1 }, .qp_type = IBV_QPT_RC };
			CHECK(it->qps[end] = ibv_create_qp(pd, &wanted));
		}
		connect_to(it->qps[0], it->qps[1]), connect_to(it->qps[1], it->qps[0]);
		CHECK(!pthread_create(&(pthread_t){ 0 }, NULL, work, it));
	}
	struct timespec start, end;
	usleep(WARM_UP_US);
	long before = total();
	clock_gettime(CLOCK_MONOTONIC, &start);
	usleep(RUN_US);
	clock_gettime(CLOCK_MONOTONIC, &end);
	printf("%.0f\n", (total() - before) / (end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9));
	fflush(stdout);
	_exit(0);
}
