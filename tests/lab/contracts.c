/* What the manuals promise and no stock program checks. Its queue pairs talk to each other. */
#include "contracts.h"

static void a_write_lands_with_nobody_polling_and_its_last_byte_last(void)
{
	struct end client, server;
	pair(&client, &server, NULL);
	for (int round = 1; round <= 30; round++) {
		int len = SIZE - round;
		memset(client.bytes, round, len);
		CHECK(!post(&client, round, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, piece(&client, 0, len), &server));
		while (__atomic_load_n(&server.bytes[len - 1], __ATOMIC_ACQUIRE) != round)
			sched_yield();
		CHECK(!memcmp(client.bytes, server.bytes, len) && ends_as(&client, round, IBV_WC_SUCCESS));
	}
	CHECK(post(&server, 0, IBV_WR_SEND, 0, piece(&server, 0, 1), &client) == EINVAL);
}

static long sleeps_of_other_threads(void)
{
	struct rusage all, ours;
	getrusage(RUSAGE_SELF, &all), getrusage(RUSAGE_THREAD, &ours);
	return all.ru_nvcsw - ours.ru_nvcsw;
}

/* A queue pair in error flushes each receive at once, so no poll of its queue is ever empty. The wait
 * is counted in the progress thread's sleeps, which a busy machine does not add to. */
static void a_write_lands_while_the_program_works_through_a_backlog(void)
{
	struct end client, server, busy = make(NULL);
	pair(&client, &server, NULL), aim(&busy, &busy, 0, 0);
	CHECK(!ibv_modify_qp(busy.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	for (int round = 1; round <= 4; round++) {
		/* It stays on the wire for a while after each write. */
		for (long start = now_ms(); now_ms() < start + 30;)
			offer(&busy, 1), CHECK(ends_as(&busy, 1, IBV_WC_WR_FLUSH_ERR));
		client.bytes[0] = round;
		CHECK(!post(&client, 0, IBV_WR_RDMA_WRITE, 0, piece(&client, 0, 1), &server));
		long start = sleeps_of_other_threads();
		for (long slept = 0; __atomic_load_n(server.bytes, __ATOMIC_ACQUIRE) != round;) {
			offer(&busy, 1), CHECK(ends_as(&busy, 1, IBV_WC_WR_FLUSH_ERR) && slept < 100);
			slept = sleeps_of_other_threads() - start;
		}
	}
}

static void only_a_solicited_message_wakes_a_queue_armed_for_one(void)
{
	struct end client, server;
	struct ibv_cq *cq;
	void *unused;
	pair(&client, &server, NULL);
	offer(&server, 1), offer(&server, 2);
	CHECK(!ibv_req_notify_cq(server.cq, 1) && !fcntl(server.channel->fd, F_SETFL, O_NONBLOCK));
	char text[] = "inline";
	struct ibv_sge keyless = { (uintptr_t)text, sizeof text, 0 };
	CHECK(!post(&client, 0, IBV_WR_SEND, IBV_SEND_INLINE, keyless, &server));
	memset(text, 0, sizeof text);
	CHECK(ends_as(&server, 1, IBV_WC_SUCCESS) && !memcmp(server.bytes + 100, "inl", 3) && !memcmp(server.bytes, "ine", 4));
	CHECK(ibv_get_cq_event(server.channel, &cq, &unused) == -1 && errno == EAGAIN);
	CHECK(!post(&client, 0, IBV_WR_SEND, IBV_SEND_SOLICITED, piece(&client, 0, 1), &server));
	CHECK(readable(server.channel->fd, TIMEOUT_MS) && !ibv_get_cq_event(server.channel, &cq, &unused));
	CHECK(cq == server.cq && ends_as(&server, 2, IBV_WC_SUCCESS));
	ibv_ack_cq_events(cq, 1);
	CHECK(ibv_destroy_cq(cq) == EBUSY && ibv_dealloc_pd(pd) == EBUSY && ibv_destroy_comp_channel(server.channel) == EBUSY);
	CHECK(!ibv_destroy_qp(server.qp) && !ibv_destroy_qp(client.qp));
	CHECK(!ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(server.channel));
}

static void a_bad_request_fails_in_its_turn_and_flushes_the_rest(void)
{
	struct end client, server;
	pair(&client, &server, NULL);
	offer(&client, 9);
	memset(client.bytes, 7, SIZE);
	CHECK(!post(&client, 1, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, piece(&client, 0, SIZE), &server));
	CHECK(!post(&client, 2, IBV_WR_RDMA_WRITE, 0, piece(&client, 1, SIZE), &server));
	CHECK(!post(&client, 3, IBV_WR_RDMA_WRITE, 0, piece(&client, 0, 1), &server));
	CHECK(ends_as(&client, 1, IBV_WC_SUCCESS) && server.bytes[SIZE - 1] == 7);
	CHECK(ends_as(&client, 2, IBV_WC_LOC_PROT_ERR));
	struct ibv_wc flushed[] = { next(&client), next(&client) };
	CHECK(flushed[0].wr_id * flushed[1].wr_id == 3 * 9);
	CHECK(flushed[0].status == IBV_WC_WR_FLUSH_ERR && flushed[1].status == IBV_WC_WR_FLUSH_ERR);
	offer(&client, 10);
	CHECK(ends_as(&client, 10, IBV_WC_WR_FLUSH_ERR));
}

static void a_bad_request_has_its_own_status_behind_unsignalled_ones(void)
{
	struct end client, server;
	pair(&client, &server, NULL);
	client.bytes[0] = 7;
	CHECK(!post(&client, 1, IBV_WR_RDMA_WRITE, 0, piece(&client, 0, 1), &server));
	CHECK(!post(&client, 2, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, piece(&client, 8, 4), &server));
	CHECK(ends_as(&client, 2, IBV_WC_LOC_LEN_ERR) && server.bytes[0] == 7);
}

static void a_responder_with_no_resources_refuses_reads_and_atomics(void)
{
	int opcodes[] = { IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD };
	for (int nth = 0; nth < 2; nth++) {
		struct end client = make(NULL), server = make(NULL);
		server.serves_no_reads = 1;
		aim(&client, &server, 5, 0), aim(&server, &client, 0, 5);
		CHECK(!post(&client, 1, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, piece(&client, 0, 8), &server));
		CHECK(!post(&client, 2, opcodes[nth], IBV_SEND_SIGNALED, piece(&client, 0, 8), &server));
		CHECK(ends_as(&client, 1, IBV_WC_SUCCESS) && ends_as(&client, 2, IBV_WC_REM_INV_REQ_ERR));
		CHECK(raised(IBV_EVENT_QP_REQ_ERR, &server) && !server.bytes[0]);
	}
}

enum { FEW = 500, MANY = 16000 };

/* This thread's CPU time for destroying the last FEW of `count` sets of objects. The rest follow. */
static long cost_of_destroying(int count)
{
	static struct ibv_qp *qps[MANY];
	static struct ibv_mr *mrs[MANY];
	static char byte;
	struct timespec start, end;
	for (int nth = 0; nth < count; nth++) {
		struct ibv_pd *own = ibv_alloc_pd(context);
		struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
		struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
		CHECK((mrs[nth] = ibv_reg_mr(own, &byte, 1, 0)) && (qps[nth] = ibv_create_qp(own, &wanted)));
	}
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
	for (int nth = count - 1; nth >= 0; nth--) {
		struct ibv_pd *own = qps[nth]->pd;
		struct ibv_cq *cq = qps[nth]->send_cq;
		CHECK(!ibv_destroy_qp(qps[nth]) && !ibv_destroy_cq(cq) && !ibv_dereg_mr(mrs[nth]) && !ibv_dealloc_pd(own));
		if (nth == count - FEW)
			clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
	}
	return (end.tv_sec - start.tv_sec) * 1000000000 + end.tv_nsec - start.tv_nsec;
}

/* A scan of the others would cost some fifty times as much. Any one of three tries will do. */
static void destroying_an_object_costs_the_same_however_many_there_are(void)
{
	for (int tries = 1;; tries++) {
		long alone = cost_of_destroying(FEW);
		if (cost_of_destroying(MANY) < 8 * alone)
			return;
		CHECK(tries < 3);
	}
}

static void deregistered_memory_is_left_alone(void)
{
	struct end client, server;
	pair(&client, &server, NULL);
	offer(&server, 1);
	client.bytes[0] = 1;
	CHECK(!ibv_dereg_mr(server.mr));
	CHECK(!post(&client, 2, IBV_WR_SEND, IBV_SEND_SIGNALED, piece(&client, 0, 1), &client));
	CHECK(ends_as(&client, 2, IBV_WC_REM_OP_ERR) && ends_as(&server, 1, IBV_WC_LOC_PROT_ERR) && !server.bytes[100]);

	void *fixed = mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(!ibv_reg_mr(pd, NULL, SIZE, 0) && errno == EFAULT && ibv_reg_mr(pd, fixed, SIZE, 0));
	if (!madvise(fixed, 0, MADV_POPULATE_READ))
		CHECK(!ibv_reg_mr(pd, fixed, SIZE, ALL) && errno == EFAULT);
}

static void the_target_of_a_bad_write_hears_of_it(void)
{
	struct end client, server;
	pair(&client, &server, ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1 } }));
	server.bytes++;
	CHECK(!post(&client, 1, IBV_WR_RDMA_WRITE, 0, piece(&client, 0, SIZE), &server));
	CHECK(ends_as(&client, 1, IBV_WC_REM_ACCESS_ERR));
	CHECK(raised(IBV_EVENT_QP_ACCESS_ERR, &server) && raised(IBV_EVENT_QP_LAST_WQE_REACHED, &server));
	CHECK(!readable(context->async_fd, 0));
}

static void a_shared_queue_gets_its_receives_back_from_a_destroyed_queue_pair(void)
{
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1 } });
	struct end client, server;
	struct ibv_wc wc;
	pair(&client, &server, srq);
	struct ibv_sge room = piece(&server, 0, 8);
	struct ibv_recv_wr *bad, wr = { .wr_id = 5, .sg_list = &room, .num_sge = 1 };
	CHECK(!ibv_post_srq_recv(srq, &wr, &bad));
	CHECK(!post(&client, 1, IBV_WR_SEND, IBV_SEND_SIGNALED, piece(&client, 0, 8), &server));
	CHECK(ends_as(&client, 1, IBV_WC_SUCCESS) && !ibv_destroy_qp(server.qp));
	CHECK(ibv_poll_cq(server.cq, 1, &wc) == 1 && wc.wr_id == 5);
}

static void a_shared_queue_can_be_resized(void)
{
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 2, 1 } });
	struct ibv_srq_attr now;
	struct end client, server;
	pair(&client, &server, srq);
	struct ibv_sge room = piece(&server, 0, 8);
	struct ibv_recv_wr *bad, wr = { .sg_list = &room, .num_sge = 1 };
	for (; !ibv_post_srq_recv(srq, &wr, &bad); wr.wr_id++)
		;
	CHECK(wr.wr_id == 2 && ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 1 }, IBV_SRQ_MAX_WR) == EINVAL);
	CHECK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ 9, 0, 10 }, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) == EINVAL);
	CHECK(!ibv_query_srq(srq, &now) && now.max_wr == 2);
	CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 5 }, IBV_SRQ_MAX_WR));
	for (; !ibv_post_srq_recv(srq, &wr, &bad); wr.wr_id++)
		;
	CHECK(wr.wr_id == 5 && !ibv_query_srq(srq, &now) && now.max_wr == 5);
	for (int nth = 0; nth < 5; nth++)
		CHECK(!post(&client, 0, IBV_WR_SEND, 0, piece(&client, 0, 8), &server) && ends_as(&server, nth, IBV_WC_SUCCESS));
	CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 1 }, IBV_SRQ_MAX_WR));
	CHECK(!ibv_post_srq_recv(srq, &wr, &bad) && ibv_post_srq_recv(srq, &wr, &bad) == ENOMEM);
}

static void *add(void *ends)
{
	struct end *client = ends;
	for (int count = 0; count < ADDS; count++) {
		CHECK(!post(client, 0, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_SEND_SIGNALED, piece(client, 0, 8), client + 1));
		CHECK(ends_as(client, 0, IBV_WC_SUCCESS));
	}
	return NULL;
}

static void threads_share_a_queue_pair(void)
{
	struct end ends[2];
	pthread_t threads[THREADS];
	pair(&ends[0], &ends[1], NULL);
	for (int nth = 0; nth < THREADS; nth++)
		CHECK(!pthread_create(&threads[nth], NULL, add, ends));
	for (int nth = 0; nth < THREADS; nth++)
		CHECK(!pthread_join(threads[nth], NULL));
	CHECK(*(uint64_t *)ends[1].bytes == THREADS * ADDS && *(uint64_t *)ends[0].bytes == THREADS * ADDS - 1);
}

static void *await_completion(void *end)
{
	struct ibv_cq *cq;
	ibv_get_cq_event(((struct end *)end)->channel, &cq, &end);
	return NULL;
}

static void *await_connection(void *unused)
{
	struct rdma_cm_event *event;
	rdma_get_cm_event(rdma_create_event_channel(), &event);
	return NULL;
}

static void *spin(void *end)
{
	for (struct ibv_wc wc;; pthread_testcancel())
		CHECK(!ibv_poll_cq(((struct end *)end)->cq, 1, &wc));
}

static void threads_can_be_cancelled(void)
{
	struct end end = make(NULL);
	void *(*jobs[])(void *) = { await_completion, await_connection, spin }, *result;
	for (int nth = 0; nth < 3; nth++) {
		pthread_t thread;
		CHECK(!pthread_create(&thread, NULL, jobs[nth], &end) && !usleep(10000));
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	}
}

static void a_forked_child_leaves_connections_alone(void)
{
	struct rdma_event_channel *near = rdma_create_event_channel(), *far = rdma_create_event_channel();
	struct rdma_cm_id *listener, *id;
	struct end client, server;
	struct sockaddr_in any = { .sin_family = AF_INET };
	CHECK(!rdma_create_id(far, &listener, NULL, RDMA_PS_TCP) && !rdma_bind_addr(listener, (void *)&any));
	CHECK((any.sin_port = rdma_get_src_port(listener)) && !rdma_listen(listener, 1));

	dial(near, (void *)&any, &client);
	CHECK(!rdma_reject(expect(far, RDMA_CM_EVENT_CONNECT_REQUEST)->id, "no", 3));
	CHECK(!strcmp(expect(near, RDMA_CM_EVENT_REJECTED)->param.conn.private_data, "no"));

	struct rdma_cm_id *caller = dial(near, (void *)&any, &client);
	struct rdma_cm_event *request = expect(far, RDMA_CM_EVENT_CONNECT_REQUEST);
	CHECK(request->listen_id == listener && !strcmp(request->param.conn.private_data, "hi"));
	server = adopt(id = request->id);
	offer(&server, 1), offer(&server, 2);
	CHECK(!rdma_accept(id, NULL) && expect(near, RDMA_CM_EVENT_ESTABLISHED) && expect(far, RDMA_CM_EVENT_ESTABLISHED));

	int status;
	if (!fork()) {
		struct rdma_cm_event *event;
		CHECK(post(&client, 0, IBV_WR_SEND, 0, piece(&client, 0, 5), &server) && rdma_disconnect(caller));
		CHECK(rdma_get_cm_event(far, &event) == -1);
		rdma_destroy_ep(id);
		ibv_close_device(context);
		exit(0);
	}
	CHECK(wait(&status) > 0 && status == 0);
	CHECK(!post(&client, 0, IBV_WR_SEND, 0, piece(&client, 0, 9), &server) && next(&server).byte_len == 9);
	CHECK(!readable(near->fd, 0) && !readable(far->fd, 0));

	struct ibv_wc wc;
	CHECK(!rdma_disconnect(caller) && expect(near, RDMA_CM_EVENT_DISCONNECTED) && expect(far, RDMA_CM_EVENT_DISCONNECTED));
	CHECK(context->device->transport_type == IBV_TRANSPORT_IWARP || !ibv_poll_cq(server.cq, 1, &wc));
	CHECK(!rdma_disconnect(id) && ends_as(&server, 2, IBV_WC_WR_FLUSH_ERR));
}

static void *destroy_though_cancelled(void *id)
{
	CHECK(!pthread_cancel(pthread_self()) && !rdma_destroy_id(id));
	return NULL;
}

/* This thread has seen the event, so the other withdraws it only once the grace is over. */
static void an_identifier_lets_another_thread_take_its_last_event(void)
{
	enum { GRACE_MS = 200 };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct sockaddr_in to = { AF_INET, htons(7), { htonl(INADDR_LOOPBACK) } };
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;
	pthread_t thread;
	void *result;
	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, (void *)&to, 1000));
	CHECK(expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED) && !rdma_resolve_route(id, 1000));
	CHECK(readable(channel->fd, TIMEOUT_MS) && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	long start = now_ms();
	CHECK(!pthread_create(&thread, NULL, destroy_though_cancelled, id) && !usleep(20000));
	CHECK(rdma_get_cm_event(channel, &event) ? now_ms() >= start + GRACE_MS : !rdma_ack_cm_event(event));
	CHECK(!pthread_join(thread, &result) && result != PTHREAD_CANCELED);
}

static void a_look_up_ends_in_an_event(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_addrinfo *info, numeric = { .ai_flags = RAI_NUMERICHOST };
	struct rdma_cm_id *id, *synchronous;
	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && rdma_query_addrinfo(id, &info) && errno == ENOENT);
	CHECK(rdma_resolve_addrinfo(id, "no address", "7", &numeric) == -1 && !readable(channel->fd, 0));
	CHECK(rdma_resolve_addrinfo(id, NULL, "7", &(struct rdma_addrinfo){ .ai_flags = RAI_SA }) && errno == EOPNOTSUPP);
	CHECK(!rdma_resolve_addrinfo(id, "127.0.0.1", "7", &numeric));
	CHECK(rdma_resolve_addrinfo(id, "127.0.0.1", "8", &numeric) && errno == EBUSY);
	CHECK(expect(channel, RDMA_CM_EVENT_ADDRINFO_RESOLVED)->id == id && !rdma_query_addrinfo(id, &info));
	struct sockaddr_in *found = (void *)info->ai_dst_addr;
	CHECK(found->sin_port == htons(7) && found->sin_addr.s_addr == htonl(INADDR_LOOPBACK));
	rdma_freeaddrinfo(info);
	CHECK(rdma_query_addrinfo(id, &info) && errno == ENOENT && !rdma_destroy_id(id));
	CHECK(!rdma_create_id(NULL, &synchronous, NULL, RDMA_PS_TCP) && !rdma_resolve_addrinfo(synchronous, "127.0.0.1", "7", &numeric));
	CHECK(synchronous->event->event == RDMA_CM_EVENT_ADDRINFO_RESOLVED && !rdma_destroy_id(synchronous));
}

static void a_program_may_write_an_event_of_its_own(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	CHECK(rdma_write_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0) && errno == EINVAL);
	CHECK(!rdma_write_cm_event(id, RDMA_CM_EVENT_USER, -3, 1ULL << 40));
	struct rdma_cm_event *event;
	CHECK(!rdma_get_cm_event(channel, &event) && event->event == RDMA_CM_EVENT_USER && event->id == id);
	CHECK(event->status == -3 && event->param.arg == 1ULL << 40 && !rdma_ack_cm_event(event) && !rdma_destroy_id(id));
}

static void what_is_missing_says_so(void)
{
	struct end end = make(NULL);
	struct ibv_qp_init_attr raw = { .send_cq = end.cq, .recv_cq = end.cq, .qp_type = IBV_QPT_RAW_PACKET };
	struct rdma_cm_id *id;
	CHECK(!ibv_create_qp(pd, &raw) && errno == EOPNOTSUPP);
	CHECK(!ibv_reg_dmabuf_mr(pd, 0, 1, 0, 0, 0) && errno == EOPNOTSUPP);
	CHECK(ibv_attach_mcast(end.qp, &(union ibv_gid){}, 0) == EOPNOTSUPP);
	CHECK(rdma_create_id(NULL, &id, NULL, RDMA_PS_IB) == -1 && errno == EOPNOTSUPP);
}

/* In the end a quarter of a second passes in which no thread but this one wakes. */
static void the_progress_thread_sleeps_when_idle(void)
{
	struct rusage before, after;
	do {
		getrusage(RUSAGE_SELF, &before);
		usleep(250000);
		getrusage(RUSAGE_SELF, &after);
		timersub(&after.ru_utime, &before.ru_utime, &after.ru_utime);
	} while (after.ru_nvcsw > before.ru_nvcsw + 1 || after.ru_utime.tv_usec > 10000);
}

static void a_call_on_one_queue_does_not_hold_up_another(void)
{
	struct end held[2], client, server;
	pair(held, held + 1, NULL), pair(&client, &server, NULL);
	CHECK(ibv_poll_cq(held->cq, 1, &(struct ibv_wc){}) == 0);
	pthread_t thread = hold_shard(held);
	offer(&server, 2);
	CHECK(!ibv_req_notify_cq(server.cq, 0));
	CHECK(!post(&client, 3, IBV_WR_SEND, IBV_SEND_SIGNALED, piece(&client, 0, 8), &server));
	CHECK(ends_as(&client, 3, IBV_WC_SUCCESS) && ends_as(&server, 2, IBV_WC_SUCCESS));
	CHECK(!sem_post(&resumed) && !pthread_join(thread, NULL) && ends_as(held, 1, IBV_WC_SUCCESS));
}

/* The two completion queues are in different shards by then, and the second is armed. */
static void a_queue_pair_may_join_any_two_completion_queues(void)
{
	struct end one, other, joined = make(NULL), server = make(NULL);
	pair(&one, &other, NULL);
	struct ibv_qp_init_attr wanted = { .send_cq = other.cq, .recv_cq = one.cq, .cap = { 16, 16, 2, 2 },
					   .qp_type = IBV_QPT_RC };
	CHECK(!ibv_req_notify_cq(other.cq, 0) && (joined.qp = ibv_create_qp(pd, &wanted)));
	joined.cq = other.cq;
	aim(&joined, &server, 1, 0), aim(&server, &joined, 0, 1);
	CHECK(!post(&joined, 1, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, piece(&joined, 0, 8), &server));
	CHECK(readable(other.channel->fd, TIMEOUT_MS) && ends_as(&joined, 1, IBV_WC_SUCCESS));
	offer(&other, 2);
	CHECK(!post(&one, 3, IBV_WR_SEND, 0, piece(&one, 0, 8), &other) && ends_as(&other, 2, IBV_WC_SUCCESS));
	CHECK(!ibv_destroy_qp(other.qp) && ibv_destroy_cq(other.cq) == EBUSY);
	CHECK(!ibv_destroy_qp(joined.qp) && !ibv_destroy_cq(other.cq));
}

int main(void)
{
	CHECK((context = ibv_open_device(ibv_get_device_list(NULL)[0])) && (pd = ibv_alloc_pd(context)));
	if (context->device->transport_type != IBV_TRANSPORT_IWARP) {
		if (sysconf(_SC_NPROCESSORS_ONLN) > 1)
			RUN(a_call_on_one_queue_does_not_hold_up_another);
		RUN(a_queue_pair_may_join_any_two_completion_queues);
		RUN(a_write_lands_with_nobody_polling_and_its_last_byte_last);
		RUN(a_write_lands_while_the_program_works_through_a_backlog);
		RUN(only_a_solicited_message_wakes_a_queue_armed_for_one);
		RUN(a_bad_request_fails_in_its_turn_and_flushes_the_rest);
		RUN(a_bad_request_has_its_own_status_behind_unsignalled_ones);
		RUN(a_responder_with_no_resources_refuses_reads_and_atomics);
		RUN(deregistered_memory_is_left_alone);
		RUN(the_target_of_a_bad_write_hears_of_it);
		RUN(a_shared_queue_gets_its_receives_back_from_a_destroyed_queue_pair);
		RUN(a_shared_queue_can_be_resized);
		RUN(threads_share_a_queue_pair);
	}
	RUN(destroying_an_object_costs_the_same_however_many_there_are);
	RUN(threads_can_be_cancelled);
	RUN(a_forked_child_leaves_connections_alone);
	RUN(an_identifier_lets_another_thread_take_its_last_event);
	RUN(a_look_up_ends_in_an_event);
	RUN(a_program_may_write_an_event_of_its_own);
	RUN(what_is_missing_says_so);
	RUN(the_progress_thread_sleeps_when_idle);
	return 0;
}
