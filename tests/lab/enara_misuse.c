/* A program's mistakes with enara.h. Each must give an error that names it, and do no harm. */
#include "enara_checks.h"

#define NO(call, name) FAILS(call, EINVAL, "`" name "` is NULL")
#define SPENT(call) FAILS(call, EINVAL, "sent or freed already")

static struct rig rig;

static void null_pointers(void)
{
	enara_packet packet = numbered(rig, 1, 0);
	const enara_sockaddr peer = address("192.0.2.2", 1);
	enara_port *port;
	enara_host *host;
	enara_udp *udp;
	uint8_t mac[6];
	uint64_t value;
	int (*const bursts[])(enara_queue *, enara_packet *, int) = { enara_recv, enara_send, enara_alloc,
								      enara_free, enara_recv_chain };
	for (int i = 0; i < 5; i++) {
		NO(bursts[i](NULL, &packet, 1), "queue");
		NO(bursts[i](rig.queue, NULL, 1), "packets");
		FAILS(bursts[i](rig.queue, &packet, -ESHUTDOWN), EINVAL, "check the call that gave it");
		CHECK(i == 4 || bursts[i](rig.queue, NULL, 0) == 0);
	}
	NO(enara_port_open(NULL, NULL, 0, &port), "device");
	NO(enara_port_open("model", NULL, 0, NULL), "port");
	NO(enara_port_info(rig.port, NULL, sizeof(enara_info)), "info");
	NO(enara_port_next_event(rig.port, NULL, sizeof(enara_event)), "event");
	NO(enara_port_add_rule(rig.port, NULL, sizeof(enara_rule), &value), "rule");
	NO(enara_port_read_clock(rig.port, NULL, NULL), "time_ns");
	NO(enara_port_counter(rig.port, "rx_cnt", NULL), "value");
	NO(enara_port_counters(rig.port, NULL, 1), "counters");
	NO(enara_queue_counter(rig.queue, NULL, &value), "name");
	NO(enara_queue_wait(NULL, 0, 0), "queue");
	NO(enara_packet_headroom(NULL), "packet");
	NO(enara_host_open(rig.port, NULL, NULL, &host), "addresses");
	NO(enara_host_reflect(NULL, &packet), "host");
	NO(enara_host_datagram(rig.host, &packet, NULL), "datagram");
	NO(enara_host_try_resolve(rig.host, rig.queue, NULL, mac), "to");
	NO(enara_udp_open(rig.host, 1, &peer.any, NULL, &udp), "next_hop");
	CHECK(!enara_udp_write(NULL, &packet, 1));
	SAYS("`udp` is NULL");
	OK(enara_port_close(NULL) | enara_queue_close(NULL) | enara_host_close(NULL) | enara_udp_close(NULL));
	OK(enara_free(rig.queue, &packet, 1));
}

static void refused_config(enara_config config, int code, const char *words)
{
	enara_port *port = rig.port;
	FAILS(enara_port_open("model", &config, sizeof config, &port), code, words);
	CHECK(!port);
}

static void wrong_settings(void)
{
	const uint32_t table[] = { 5 };
	refused_config((enara_config){ .flags = 1 << 20 }, EINVAL, "`flags` cannot be 0x100000");
	refused_config((enara_config){ .tx_mode = 9 }, EINVAL, "`tx_mode`");
	refused_config((enara_config){ .interrupts = 9 }, EINVAL, "`interrupts`");
	refused_config((enara_config){ .rss_function = 9 }, EINVAL, "`rss_function`");
	refused_config((enara_config){ .interrupt_delay_us = 5 }, EINVAL, "ENARA_INTERRUPTS_FIXED");
	refused_config((enara_config){ .flags = ENARA_NO_PAGE_CACHE, .lpc_size = 1 }, EINVAL, "leave one out");
	refused_config((enara_config){ .rss_table_len = 1 }, EINVAL, "`rss_table` is NULL");
	refused_config((enara_config){ .rss_table = table, .rss_table_len = 1 }, EINVAL, "each below 1");
	refused_config((enara_config){ .mtu = UINT32_MAX }, EINVAL, "to 9216");
	refused_config((enara_config){ .queues = UINT32_MAX }, EINVAL, "choose from 1");

	enara_port *port;
	FAILS(enara_port_open("wrong", NULL, 0, &port), EINVAL, "is not a device");
	FAILS(enara_port_open("\xff", NULL, 0, &port), EINVAL, "not UTF-8");
	FAILS(enara_pin_to_core(1 << 20), EINVAL, "cannot run on core");
	FAILS(enara_queue_arm(rig.queue), EOPNOTSUPP, "turn interrupts on");
	uint64_t value;
	FAILS(enara_port_counter(rig.port, "rx_packets", &value), ENOENT, "enara_port_counters lists them");
}

/* As a program that was built against a later header would pass them. */
static void sizes_of_structs(void)
{
	struct { enara_config known; uint64_t added; } config = { small(), 1 };
	struct { enara_info known; uint32_t added; } info = { .added = 1 };
	enara_port *port;
	FAILS(enara_port_open("model", &config.known, sizeof &config, &port), EINVAL, "pass sizeof *config");
	FAILS(enara_port_open("model", &config.known, SIZE_MAX, &port), EINVAL, "pass sizeof *config");
	FAILS(enara_port_open("model", &config.known, sizeof config, &port), EOPNOTSUPP, "upgrade the library");
	config.added = 0;
	OK(enara_port_open("model", &config.known, sizeof config, &port));
	FAILS(enara_port_info(port, &info.known, sizeof info.known - 1), EINVAL, "pass sizeof *info");
	OK(enara_port_info(port, &info.known, sizeof info));
	CHECK(info.known.rx_ring == 256 && info.added == 0);
	OK(enara_port_close(port));
}

static void wrong_addresses(void)
{
	enara_host *host;
	uint8_t mac[6];
	uint64_t id;
	enara_sockaddr to = address("198.51.100.1", 1);
	FAILS(enara_host_open(rig.port, "192.0.2.1", NULL, &host), EINVAL, "prefix length");
	FAILS(enara_host_open(rig.port, "192.0.2.1/24", "router", &host), EINVAL, "is not a gateway");
	OK(enara_host_open(rig.port, "192.0.2.1/24", "", &host));
	FAILS(enara_host_resolve(host, rig.queue, &to.any, 0, mac), EINVAL, "give an IPv4 gateway");
	FAILS(enara_port_predict_queue(rig.port, IPPROTO_ICMP, &to.any, &to.any), EINVAL, "IPPROTO_UDP");
	to.any.sa_family = AF_UNSPEC;
	FAILS(enara_host_resolve(host, rig.queue, &to.any, 0, mac), EINVAL, "set AF_INET or AF_INET6");
	OK(enara_host_close(host));

	enara_rule rule = { .source = { 192 } };
	FAILS(enara_port_add_rule(rig.port, &rule, sizeof rule, &id), EINVAL, "set AF_INET or AF_INET6");
	rule.family = AF_INET;
	FAILS(enara_port_add_rule(rig.port, &rule, sizeof rule, &id), EINVAL, "set its prefix length");
	rule.source_prefix = 200;
	FAILS(enara_port_add_rule(rig.port, &rule, sizeof rule, &id), EINVAL, "prefix");
}

static void packets_that_were_given_up(void)
{
	enara_packet packets[ENARA_MAX_SEGMENTS + 1] = { numbered(rig, 5, 1), numbered(rig, 5, 2) };
	CHECK(enara_send(rig.queue, packets, 2) == 2);
	SPENT(enara_send(rig.queue, packets, 2));
	SPENT(enara_free(rig.queue, packets, 2));
	SPENT(enara_host_serve(rig.host, rig.queue, packets, 2));
	SPENT(enara_send_chain(rig.queue, packets, 2, 0));
	SPENT(enara_packet_drop(packets));
	SPENT(enara_host_reflect(rig.host, packets));
	expect_numbered(rig, 5, 1);
	expect_numbered(rig, 5, 2);

	for (int count = 1; count <= 9; count += 8) {
		CHECK(enara_alloc(rig.queue, packets, count) == count);
		OK(enara_free(rig.queue, packets, count));
		SPENT(enara_free(rig.queue, packets, count));
	}

	/* After a short send, freeing the whole array and not its tail. */
	packets[0] = numbered(rig, 5, 3);
	CHECK(enara_alloc(rig.queue, packets + 1, 1) == 1 && enara_send(rig.queue, packets, 2) == 1);
	SPENT(enara_free(rig.queue, packets, 2));
	OK(enara_free(rig.queue, packets + 1, 1));
	expect_numbered(rig, 5, 3);

#ifdef DEBUG_LIBRARY
	CHECK(enara_alloc(rig.queue, packets, 3) == 3);
	OK(enara_free(rig.queue, packets + 1, 2));
	SPENT(enara_free(rig.queue, packets + 2, 1));
	SPENT(enara_free(rig.queue, packets, 3));
	OK(enara_free(rig.queue, packets, 1));
#endif
}

static void more_than_fits(void)
{
	enum { COUNT = ENARA_MAX_SEGMENTS + 1 };
	enara_packet packets[COUNT];
	FAILS(enara_recv_chain(rig.queue, packets, 4), EINVAL, "give room for ENARA_MAX_SEGMENTS");
	CHECK(enara_alloc(rig.queue, packets, COUNT) == COUNT);
	FAILS(enara_send_chain(rig.queue, packets, COUNT, 0), EINVAL, "give from 1 to 31");
	FAILS(enara_send_chain(rig.queue, packets, 0, 0), EINVAL, "give from 1 to 31");
	CHECK(!enara_packet_prepend(packets, 121));
	SAYS("room for 120 more bytes, not 121");
	CHECK(!enara_packet_append(packets, SIZE_MAX / 2) && !enara_packet_append_stale(packets, SIZE_MAX));
	CHECK(!enara_udp_write(rig.udp, packets, SIZE_MAX) && enara_packet_len(packets) == 0);
	OK(enara_free(rig.queue, packets, COUNT));
}

static void handles_that_are_not_open(void)
{
	enara_queue *queue;
	FAILS(enara_queue_open(rig.port, 0, &queue), EBUSY, "queue 0");
	FAILS(enara_queue_open(rig.port, 1, &queue), EINVAL, "queue");
	FAILS(enara_port_reset(NULL), EBADF, "is not an open enara_port");
	FAILS(enara_queue_close((enara_queue *)rig.host), EBADF, "is not an open enara_queue");

	enara_packet packets[2] = { numbered(rig, 5, 0) };
	OK(enara_port_close(rig.port));
	FAILS(enara_recv(rig.queue, packets + 1, 1), ESHUTDOWN, "closed");
	FAILS(enara_send(rig.queue, packets, 1), ESHUTDOWN, "closed");
	FAILS(enara_send_chain(rig.queue, packets, 1, 0), ESHUTDOWN, "closed");
	OK(enara_free(rig.queue, packets, 1));
	FAILS(enara_queue_open(rig.port, 0, &queue), EBADF, "after closing it");
	FAILS(enara_port_close(rig.port), EBADF, "enara_port");
	OK(enara_queue_close(rig.queue) | enara_udp_close(rig.udp) | enara_host_close(rig.host));
	FAILS(enara_queue_close(rig.queue), EBADF, "enara_queue");
	FAILS(enara_udp_close(rig.udp), EBADF, "enara_udp");
	FAILS(enara_host_close(rig.host), EBADF, "enara_host");
}

/* The library cannot see this one, but Valgrind must. */
static int write_after_free(void)
{
	enara_packet packet = numbered(rig, 1, 0);
	volatile uint8_t *frame = enara_packet_data(&packet);
	OK(enara_free(rig.queue, &packet, 1));
	frame[0] = 1;
	close_rig(rig);
	return 0;
}

/* No proper call panics. This queue's tag, wherever it lies, is that of `Backend::Returned`. */
static int cause_a_panic(void)
{
	static uint8_t forged[1 << 14] __attribute__((aligned(4096)));
	enara_packet packet;
	memset(forged, 2, sizeof forged);
	FAILS(enara_recv((enara_queue *)forged, &packet, 1), ENOTRECOVERABLE, "enara has a bug");
	return 0;
}

int main(int argc, char **argv)
{
	if (argc > 1 && !strcmp(argv[1], "panic"))
		return cause_a_panic();
	rig = open_rig("model:nitro-v5", small(), "192.0.2.2");
	if (argc > 1 && !strcmp(argv[1], "planted"))
		return write_after_free();
	RUN(null_pointers);
	RUN(wrong_settings);
	RUN(sizes_of_structs);
	RUN(wrong_addresses);
	RUN(packets_that_were_given_up);
	RUN(more_than_fits);
	RUN(handles_that_are_not_open);
	printf("passed on %s\n", enara_version());
	return 0;
}
