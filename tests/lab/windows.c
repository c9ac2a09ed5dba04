/* Memory windows on our library. */
#include "contracts.h"
#include <signal.h>

enum { START = 1000, LEN = 64 };

/* Its region is open only through windows. */
static struct end make_for_windows(void)
{
	struct end end = make(NULL);
	CHECK(!ibv_dereg_mr(end.mr));
	CHECK((end.mr = ibv_reg_mr(pd, end.bytes, SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)));
	return end;
}

static void pair_for_windows(struct end *client, struct end *server)
{
	*client = make(NULL), *server = make_for_windows();
	aim(client, server, 5, 7), aim(server, client, 7, 5);
	memset(client->bytes, 'c', SIZE);
}

static struct ibv_mw_bind_info part(struct end *end, int access)
{
	return (struct ibv_mw_bind_info){ end->mr, (uintptr_t)end->bytes + START, LEN, access };
}

static void submit(struct end *end, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;
	wr.send_flags = IBV_SEND_SIGNALED;
	CHECK(!ibv_post_send(end->qp, &wr, &bad));
}

static uint32_t bind2(struct end *end, struct ibv_mw *mw, struct ibv_mw_bind_info to)
{
	mw->rkey = ibv_inc_rkey(mw->rkey);
	submit(end, (struct ibv_send_wr){ .wr_id = 8, .opcode = IBV_WR_BIND_MW, .bind_mw = { mw, mw->rkey, to } });
	return mw->rkey;
}

static int finishes(struct end *end, enum ibv_wc_opcode opcode)
{
	struct ibv_wc wc = next(end);
	return wc.status == IBV_WC_SUCCESS && wc.opcode == opcode;
}

static enum ibv_wc_status reach(struct end *from, int opcode, uint32_t rkey, uint64_t address, uint32_t len)
{
	struct ibv_sge bytes = piece(from, 0, len);
	submit(from, (struct ibv_send_wr){ .sg_list = &bytes, .num_sge = 1, .opcode = opcode, .wr.rdma = { address, rkey } });
	return next(from).status;
}

static void a_window_opens_only_its_range_with_its_rights(void)
{
	struct { int opcode, at, len, status; } cases[] = {
		{ IBV_WR_RDMA_WRITE, 0, LEN, IBV_WC_SUCCESS },
		{ IBV_WR_RDMA_WRITE, 1, LEN, IBV_WC_REM_ACCESS_ERR },
		{ IBV_WR_RDMA_WRITE, -1, 2, IBV_WC_REM_ACCESS_ERR },
		{ IBV_WR_RDMA_READ, 0, 8, IBV_WC_REM_ACCESS_ERR },
	};
	for (int nth = 0; nth < 8; nth++) {
		struct end client, server;
		pair_for_windows(&client, &server);
		int is_zero_based = nth & 1;
		typeof(cases[0]) it = cases[nth / 2];
		struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
		struct ibv_mw_bind_info to = part(&server, IBV_ACCESS_REMOTE_WRITE | is_zero_based * IBV_ACCESS_ZERO_BASED);
		uint32_t rkey = bind2(&server, mw, to);
		CHECK(finishes(&server, IBV_WC_BIND_MW));
		CHECK(reach(&client, it.opcode, rkey, (is_zero_based ? 0 : to.addr) + it.at, it.len) == it.status);
		for (int at = START - 8; at < START + LEN + 8; at++)
			CHECK(server.bytes[at] == (!it.status && at >= START && at < START + LEN ? 'c' : 0));
		CHECK(ibv_dereg_mr(server.mr) == EBUSY && !ibv_dealloc_mw(mw) && !ibv_dereg_mr(server.mr));
	}
}

static void type_1_serves_the_domain_until_it_is_bound_again(void)
{
	struct end client, server, other, its_peer;
	pair_for_windows(&client, &server), pair_for_windows(&other, &its_peer);
	struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = { 1, IBV_SEND_SIGNALED, part(&server, IBV_ACCESS_REMOTE_WRITE) };
	CHECK(!ibv_bind_mw(server.qp, mw, &bind) && finishes(&server, IBV_WC_BIND_MW));
	uint32_t old = mw->rkey;
	CHECK(!reach(&other, IBV_WR_RDMA_WRITE, old, bind.bind_info.addr, 8));
	CHECK(!ibv_bind_mw(server.qp, mw, &bind) && finishes(&server, IBV_WC_BIND_MW));
	CHECK(!reach(&other, IBV_WR_RDMA_WRITE, mw->rkey, bind.bind_info.addr, 8));
	CHECK(reach(&other, IBV_WR_RDMA_WRITE, old, bind.bind_info.addr, 8) == IBV_WC_REM_ACCESS_ERR);
}

static void type_2_serves_its_queue_pair_until_either_end_invalidates_it(void)
{
	for (int is_local = 0; is_local < 2; is_local++) {
		struct end client, server, other, its_peer;
		pair_for_windows(&client, &server), pair_for_windows(&other, &its_peer);
		struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
		struct ibv_mw_bind_info to = part(&server, IBV_ACCESS_REMOTE_WRITE);
		uint32_t rkey = bind2(&server, mw, to);
		CHECK(finishes(&server, IBV_WC_BIND_MW) && !reach(&client, IBV_WR_RDMA_WRITE, rkey, to.addr, 8));
		CHECK(reach(&other, IBV_WR_RDMA_WRITE, rkey, to.addr, 8) == IBV_WC_REM_ACCESS_ERR);
		if (is_local) {
			submit(&server, (struct ibv_send_wr){ .opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = rkey });
			CHECK(finishes(&server, IBV_WC_LOCAL_INV));
		} else {
			offer(&server, 1);
			submit(&client, (struct ibv_send_wr){ .opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = rkey });
			struct ibv_wc wc = next(&server);
			CHECK(wc.wc_flags & IBV_WC_WITH_INV && wc.invalidated_rkey == rkey && !next(&client).status);
		}
		CHECK(reach(&client, IBV_WR_RDMA_WRITE, rkey, to.addr, 8) == IBV_WC_REM_ACCESS_ERR);
		CHECK(!ibv_dereg_mr(server.mr));
	}
}

static void binds_complete_in_their_turn_and_a_bad_one_fails_the_queue_pair(void)
{
	struct end client = make(NULL), server = make_for_windows();
	aim(&server, &client, 7, 5);
	struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	submit(&server, (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE });
	bind2(&server, mw, part(&server, IBV_ACCESS_REMOTE_READ));
	bind2(&server, mw, part(&server, IBV_ACCESS_REMOTE_READ));
	bind2(&server, ibv_alloc_mw(pd, IBV_MW_TYPE_2), part(&server, IBV_ACCESS_REMOTE_READ));
	CHECK(!ibv_poll_cq(server.cq, 1, &(struct ibv_wc){ 0 }));
	aim(&client, &server, 5, 7);
	CHECK(finishes(&server, IBV_WC_RDMA_WRITE) && finishes(&server, IBV_WC_BIND_MW));
	CHECK(ends_as(&server, 8, IBV_WC_MW_BIND_ERR) && ends_as(&server, 8, IBV_WC_WR_FLUSH_ERR));

	for (int nth = 0; nth < 2; nth++) {
		pair_for_windows(&client, &server);
		struct ibv_mw_bind_info to = part(nth ? &server : &client, IBV_ACCESS_REMOTE_READ);
		to.length += nth * SIZE;
		bind2(&server, ibv_alloc_mw(pd, IBV_MW_TYPE_2), to);
		CHECK(ends_as(&server, 8, IBV_WC_MW_BIND_ERR));
	}
}

static void a_flushed_bind_opens_nothing(void)
{
	struct end silent = make(NULL), server = make_for_windows(), other, its_peer;
	aim(&server, &silent, 7, 5), pair_for_windows(&other, &its_peer);
	struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
	struct ibv_mw_bind bind = { 1, 0, part(&server, IBV_ACCESS_REMOTE_WRITE) };
	submit(&server, (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE });
	CHECK(!ibv_bind_mw(server.qp, mw, &bind));
	CHECK(!ibv_modify_qp(server.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	CHECK(ends_as(&server, 0, IBV_WC_WR_FLUSH_ERR) && ends_as(&server, 1, IBV_WC_WR_FLUSH_ERR));
	CHECK(reach(&other, IBV_WR_RDMA_WRITE, mw->rkey, bind.bind_info.addr, 8) == IBV_WC_REM_ACCESS_ERR);
	CHECK(!ibv_dereg_mr(server.mr));
}

/* The reader stops, so that the response is still on its way when the window closes. */
static void a_stalled_read_gets_nothing_that_was_written_after_the_invalidation(void)
{
	enum { BIG = 32 << 20 };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct sockaddr_in address = { AF_INET, htons(7471), { htonl(INADDR_LOOPBACK) } };
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, (void *)&address));
	CHECK(!rdma_listen(id, 1));
	char *bytes = calloc(1, BIG);
	uint32_t rkey;
	int keys[2], status;
	CHECK(!pipe(keys));
	pid_t reader = fork();
	if (!reader) {
		struct end end;
		id = dial(channel = rdma_create_event_channel(), (void *)&address, &end);
		CHECK(expect(channel, RDMA_CM_EVENT_ESTABLISHED) && read(keys[0], &rkey, sizeof rkey) > 0);
		struct ibv_sge room = { (uintptr_t)bytes, BIG, ibv_reg_mr(id->pd, bytes, BIG, ALL)->lkey };
		end.cq = id->send_cq;
		submit(&end, (struct ibv_send_wr){ .sg_list = &room, .num_sge = 1, .opcode = IBV_WR_RDMA_READ, .wr.rdma = { 0, rkey } });
		raise(SIGSTOP);
		next(&end);
		_exit(!memchr(bytes, 'o', BIG) || memchr(bytes, 'n', BIG));
	}
	id = expect(channel, RDMA_CM_EVENT_CONNECT_REQUEST)->id;
	struct end end = adopt(id);
	end.cq = id->send_cq;
	CHECK(!rdma_accept(id, NULL) && expect(channel, RDMA_CM_EVENT_ESTABLISHED));
	struct ibv_mr *mr = ibv_reg_mr(id->pd, memset(bytes, 'o', BIG), BIG, IBV_ACCESS_MW_BIND);
	struct ibv_mw_bind_info all = { mr, (uintptr_t)bytes, BIG, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_ZERO_BASED };
	rkey = bind2(&end, ibv_alloc_mw(id->pd, IBV_MW_TYPE_2), all);
	CHECK(finishes(&end, IBV_WC_BIND_MW) && write(keys[1], &rkey, sizeof rkey) > 0);
	CHECK(waitpid(reader, NULL, WUNTRACED) == reader && !usleep(1000000));
	submit(&end, (struct ibv_send_wr){ .opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = rkey });
	next(&end);
	memset(bytes, 'n', BIG);
	CHECK(!kill(reader, SIGCONT) && waitpid(reader, &status, 0) == reader && !status);
}

int main(void)
{
	CHECK((context = ibv_open_device(ibv_get_device_list(NULL)[0])) && (pd = ibv_alloc_pd(context)));
	if (context->device->transport_type == IBV_TRANSPORT_IWARP) {
		RUN(a_stalled_read_gets_nothing_that_was_written_after_the_invalidation);
		return 0;
	}
	RUN(a_window_opens_only_its_range_with_its_rights);
	RUN(type_1_serves_the_domain_until_it_is_bound_again);
	RUN(type_2_serves_its_queue_pair_until_either_end_invalidates_it);
	RUN(binds_complete_in_their_turn_and_a_bad_one_fails_the_queue_pair);
	RUN(a_flushed_bind_opens_nothing);
	return 0;
}
