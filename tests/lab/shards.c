/* What holds when queues are in different shards. Each case has a process, and so a device, of its own. */
#include "contracts.h"
#include <dirent.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static void deliver(struct end *client, struct end *server)
{
	offer(server, 1);
	CHECK(!post(client, 2, IBV_WR_SEND, IBV_SEND_SIGNALED, piece(client, 0, 8), server));
	CHECK(ends_as(client, 2, IBV_WC_SUCCESS) && ends_as(server, 1, IBV_WC_SUCCESS));
}

/* Leaves the library's threads only the time that this one does not want. */
static void starve_other_threads(void)
{
	cpu_set_t here = {};
	CPU_SET(sched_getcpu(), &here);
	DIR *tasks = opendir("/proc/self/task");
	for (struct dirent *task; (task = readdir(tasks));) {
		int id = atoi(task->d_name);
		CHECK(!id || !sched_setaffinity(id, sizeof here, &here));
		CHECK(!id || id == gettid() || !sched_setscheduler(id, SCHED_IDLE, &(struct sched_param){}));
	}
	closedir(tasks);
}

/* Polls of the client's queue serve the server's too, and take each packet before its thread sees it. */
static void a_shard_that_was_served_in_passing_wakes_by_itself_again(void)
{
	struct end client, server;
	struct ibv_wc wc;
	pair(&client, &server, NULL);
	starve_other_threads();
	for (int round = 1; round <= 3; round++) {
		CHECK(!ibv_poll_cq(server.cq, 1, &wc) && !usleep(200000));
		for (int nth = 0; nth < 25; nth++) {
			CHECK(!post(&client, 0, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, piece(&client, 0, 1), &server));
			while (!ibv_poll_cq(client.cq, 1, &wc))
				;
			CHECK(wc.status == IBV_WC_SUCCESS);
		}
		client.bytes[0] = round;
		CHECK(!post(&client, 0, IBV_WR_RDMA_WRITE, 0, piece(&client, 0, 1), &server));
		while (__atomic_load_n(server.bytes, __ATOMIC_ACQUIRE) != round)
			usleep(1000);
	}
}

static int events(struct end *end)
{
	struct ibv_cq *cq;
	void *unused;
	int count = 0;
	for (; readable(end->channel->fd, 0); count++)
		CHECK(!ibv_get_cq_event(end->channel, &cq, &unused) && cq == end->cq);
	return count;
}

/* A queue pair that shares the CQ of `with`, in the shard of a new SRQ. It is in error. */
static struct end flushing(struct end with)
{
	struct end peer = make(NULL);
	struct ibv_qp_init_attr wanted = { .send_cq = with.cq, .recv_cq = with.cq, .cap = { 4, 0, 1 }, .qp_type = IBV_QPT_RC,
					   .srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1 } }) };
	CHECK((with.qp = ibv_create_qp(pd, &wanted)));
	aim(&with, &peer, 1, 0);
	CHECK(!ibv_modify_qp(with.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	return with;
}

static void complete(struct end *end)
{
	CHECK(!post(end, 1, IBV_WR_SEND, 0, piece(end, 0, 1), end) && ends_as(end, 1, IBV_WC_WR_FLUSH_ERR));
}

static void arming_a_queue_once_raises_one_event(void)
{
	struct end owner = make(NULL), first = flushing(owner), second = flushing(owner);
	CHECK(!ibv_req_notify_cq(owner.cq, 0));
	complete(&first), complete(&second);
	CHECK(events(&owner) == 1);
	struct end third = flushing(owner);
	complete(&third);
	CHECK(events(&owner) == 0 && !ibv_req_notify_cq(owner.cq, 0));
	complete(&second);
	CHECK(events(&owner) == 1);
}

static void a_new_queue_pair_finds_its_queue_armed_for_the_most_that_was_asked(void)
{
	struct end client = make(NULL), server = make(NULL);
	CHECK(!ibv_destroy_qp(server.qp));
	server.cq = ibv_create_cq(context, 4, NULL, server.channel, 0);
	CHECK(!ibv_req_notify_cq(server.cq, 0) && !ibv_req_notify_cq(server.cq, 1));
	struct ibv_qp_init_attr wanted = { .send_cq = server.cq, .recv_cq = server.cq, .cap = { 4, 4, 2, 2 }, .qp_type = IBV_QPT_RC };
	CHECK((server.qp = ibv_create_qp(pd, &wanted)));
	aim(&client, &server, 1, 0), aim(&server, &client, 0, 1);
	deliver(&client, &server);
	CHECK(events(&server) == 1);
}

static void resume_and_exit(int number)
{
	sem_post(&resumed);
	exit(0);
}

static void *interrupt_soon(void *thread)
{
	CHECK(!usleep(200000) && !pthread_kill(*(pthread_t *)thread, SIGINT));
	return NULL;
}

/* The progress thread is held back, so that this one is usually the first in line. */
static void a_signal_handler_may_exit_from_a_call_that_waits_for_its_shard(void)
{
	struct end held[2];
	pthread_t self = pthread_self(), other;
	pair(held, held + 1, NULL);
	CHECK(ibv_poll_cq(held->cq, 1, &(struct ibv_wc){}) == 0);
	starve_other_threads();
	signal(SIGINT, resume_and_exit);
	CHECK(!usleep(200000) && !pthread_create(&other, NULL, interrupt_soon, &self));
	hold_shard(held);
	ibv_poll_cq(held->cq, 1, &(struct ibv_wc){});
	CHECK(!"the call returned");
}

static void connect_two_pairs(void)
{
	struct end ends[4];
	pair(ends, ends + 1, NULL), pair(ends + 2, ends + 3, NULL);
	deliver(ends, ends + 1), deliver(ends + 2, ends + 3);
}

static void a_low_limit_on_descriptors_does_not_fail_connections(void)
{
	CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 56, 56 }));
	connect_two_pairs();
}

/* As under qemu-user, the option that steers packets among sockets is missing. */
static void queues_connect_where_addresses_cannot_be_shared(void)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_setsockopt, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
		BPF_JUMP(BPF_JMP | BPF_JEQ, SO_ATTACH_REUSEPORT_CBPF, 0, 1),
		BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | ENOPROTOOPT),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { sizeof filter / sizeof *filter, filter };
	CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
	connect_two_pairs();
}

static int failures;

static void run_alone(const char *name, void (*test)(void))
{
	int status;
	if (!fork()) {
		alarm(TIMEOUT_MS / 1000);
		CHECK((context = ibv_open_device(ibv_get_device_list(NULL)[0])) && (pd = ibv_alloc_pd(context)));
		test();
		exit(0);
	}
	CHECK(wait(&status) > 0);
	printf("%s: %s\n", name, status ? "FAILED" : "ok"), fflush(stdout);
	failures += status != 0;
}

#define ALONE(test) run_alone(#test, test)

int main(void)
{
	ALONE(a_shard_that_was_served_in_passing_wakes_by_itself_again);
	ALONE(arming_a_queue_once_raises_one_event);
	ALONE(a_new_queue_pair_finds_its_queue_armed_for_the_most_that_was_asked);
	for (int round = 0; round < 3; round++)
		ALONE(a_signal_handler_may_exit_from_a_call_that_waits_for_its_shard);
	ALONE(a_low_limit_on_descriptors_does_not_fail_connections);
	ALONE(queues_connect_where_addresses_cannot_be_shared);
	return failures;
}
