/* Each call of enara.h, used as its comment says. */
#include "enara_checks.h"

static void settings_reach_the_device(void)
{
	enara_config config = { .queues = 2, .mtu = 3000, .rx_ring = 512, .tx_ring = 256, .buffer_size = 4000,
				.buffers = 1300, .tx_mode = ENARA_TX_LLQ_128, .flags = ENARA_NO_PAGE_CACHE };
	enara_port *port;
	enara_info info;
	OK(enara_port_open("model:nitro-v5", &config, sizeof config, &port));
	OK(enara_port_info(port, &info, sizeof info));
	CHECK(!strcmp(info.name, "model:nitro-v5") && info.carrier == ENARA_CARRIER_MODEL);
	CHECK(info.queues == 2 && info.mtu == 3000 && info.rx_ring == 512 && info.tx_ring == 256);
	CHECK(info.buffer_size >= 4000 && info.buffers == 1300 && info.lpc_buffers == 0);
	CHECK(info.llq_entry_size == 128 && info.max_mtu == 9216 && info.steering_slots > 0);
	CHECK((info.features & ENARA_HAS_CLOCK) && !(info.features & ENARA_HAS_TSO_IPV4));

	uint64_t now, bound;
	UNTIL(enara_port_read_clock(port, &now, &bound) == 0);
	CHECK(llabs((long long)(now / 1000000000) - time(NULL)) < 60 && bound < MINUTE);

	config.mtu = 0;
	config.tx_mode = ENARA_TX_LLQ_256;
	OK(enara_port_reconfigure(port, &config, sizeof config));
	OK(enara_port_info(port, &info, sizeof info));
	CHECK(info.mtu == 1500 && info.llq_entry_size == 256);
	OK(enara_port_close(port));
}

static void accessors_agree_with_the_library(void)
{
	struct rig rig = open_rig("model", small(), "192.0.2.2");
	enara_packet packet;
	CHECK(sizeof packet == 16 && enara_alloc(rig.queue, &packet, 1) == 1);
	const int room = enara_packet_tailroom(&packet);
	CHECK(room >= 1514 && enara_packet_headroom(&packet) == 120 && enara_packet_len(&packet) == 0);

	memcpy(enara_packet_append_stale(&packet, 7), "payload", 7);
	memcpy(enara_packet_prepend(&packet, 4), "head", 4);
	CHECK(enara_packet_append(&packet, 2) == enara_packet_data(&packet) + 11);
	CHECK(enara_packet_len(&packet) == 13 && !memcmp(enara_packet_data(&packet), "headpayload\0", 13));
	enara_packet_truncate(&packet, 14);
	enara_packet_truncate(&packet, 7);
	OK(enara_packet_trim_front(&packet, 2));
	CHECK(enara_packet_len(&packet) == 5 && !memcmp(enara_packet_data(&packet), "adpay", 5));
	CHECK(enara_packet_headroom(&packet) == 118 && enara_packet_tailroom(&packet) == room - 3);

	/* Wherever a frame starts, appending stops exactly at the buffer's end. */
	const size_t starts[] = { 0, 63, 64, 1000 };
	for (int i = 0; i < 4; i++) {
		OK(enara_packet_clear(&packet));
		CHECK(enara_packet_append(&packet, starts[i]));
		OK(enara_packet_trim_front(&packet, starts[i]));
		while (enara_packet_append(&packet, 1))
			;
		SAYS("room for 0 more bytes");
		CHECK(enara_packet_len(&packet) == room - starts[i]);
	}
	OK(enara_packet_drop(&packet));
	close_rig(rig);
}

static void datagrams_come_back(const char *own_ip, const char *peer_ip)
{
	enum { COUNT = 20 };
	struct rig rig = open_rig("model:nitro-v5", small(), peer_ip);
	const enara_sockaddr own = address(own_ip, OWN_PORT), peer = address(peer_ip, PEER_PORT);
	const size_t size = own.any.sa_family == AF_INET ? sizeof own.v4 : sizeof own.v6;
	enara_packet packets[COUNT];
	for (int i = 0; i < COUNT; i++)
		packets[i] = numbered(rig, 70 * i, i);
	CHECK(enara_send(rig.queue, packets, COUNT) == COUNT);
	int received = 0;
	UNTIL((received += enara_recv(rig.queue, packets + received, COUNT - received)) == COUNT);
	for (int i = 0; i < COUNT; i++) {
		const enara_datagram datagram = check_numbered(rig, &packets[i], 70 * i, i);
		CHECK(!memcmp(&datagram.source, &peer, size) && !memcmp(&datagram.destination, &own, size));
		CHECK(enara_packet_checksums_valid(&packets[i]) == 1);
		CHECK(enara_host_answer(rig.host, &packets[i]) == 0);
		CHECK(enara_host_reflect(rig.host, &packets[i]) == 1);
	}

	/* A changed payload is accepted only with new checksums. */
	enara_packet_data(&packets[1])[enara_packet_len(&packets[1]) - 1] ^= 1;
	enara_packet_truncate(&packets[2], enara_packet_len(&packets[2]) - 1);
	CHECK(enara_packet_checksums_valid(&packets[2]) == 0);
	enara_packet_request_checksums(&packets[1]);
	CHECK(enara_send(rig.queue, packets, 2) == 2);
	OK(enara_free(rig.queue, packets + 2, COUNT - 2));
	expect_numbered(rig, 0, 0);
	enara_datagram datagram;
	packets[0] = next_packet(rig.queue);
	CHECK(enara_host_datagram(rig.host, packets, &datagram) == 1 && datagram.payload[69] == (70 ^ 1));

	const uint8_t *zeros = enara_udp_write(rig.udp, packets, 70);
	CHECK(zeros && zeros[0] == 0 && !memcmp(zeros, zeros + 1, 69));
	OK(enara_free(rig.queue, packets, 1));
	UNTIL(enara_queue_poll_sent(rig.queue) == 0);
	close_rig(rig);
}

static void udp_works_in_both_families(void)
{
	datagrams_come_back("192.0.2.1", "192.0.2.2");
	datagrams_come_back("2001:db8::1", "2001:db8::2");
	datagrams_come_back("192.0.2.1", "198.51.100.9"); /* Through the gateway. */
}

static uint32_t toeplitz(const uint8_t *key, const uint8_t *input, int len)
{
	uint32_t hash = 0, window = (uint32_t)key[0] << 24 | key[1] << 16 | key[2] << 8 | key[3];
	for (int bit = 0; bit < 8 * len; bit++) {
		if (input[bit / 8] << bit % 8 & 0x80)
			hash ^= window;
		window = window << 1 | (key[4 + bit / 8] >> (7 - bit % 8) & 1);
	}
	return hash;
}

static void packets_carry_the_devices_findings(void)
{
	uint8_t key[ENARA_RSS_KEY_SIZE];
	for (size_t at = 0; at < sizeof key; at++)
		key[at] = (uint8_t)(at * 37 + 11);
	enara_config config = small();
	config.flags = ENARA_TIMESTAMPS;
	config.rss_key = key;
	config.rss_function = ENARA_RSS_TOEPLITZ;
	struct rig rig = open_rig("model:nitro-v5", config, "192.0.2.2");
	uint64_t arrival;
	enara_packet packet = numbered(rig, 10, 0);
	CHECK(!enara_packet_has_rss_hash(&packet) && !enara_packet_checksum_verified(&packet));
	CHECK(enara_packet_timestamp(&packet, &arrival) == ENARA_CLOCK_NONE);
	CHECK(enara_send(rig.queue, &packet, 1) == 1);

	packet = next_packet(rig.queue);
	CHECK(enara_packet_has_rss_hash(&packet) && enara_packet_checksum_verified(&packet));
	CHECK(enara_packet_rss_hash(&packet) == toeplitz(key, enara_packet_data(&packet) + 26, 12));
	CHECK(enara_packet_timestamp(&packet, &arrival) == ENARA_CLOCK_HARDWARE);
	CHECK(llabs((long long)(arrival / 1000000000) - time(NULL)) < 60);
	OK(enara_free(rig.queue, &packet, 1));
	close_rig(rig);
}

static void refused_packets_stay_where_they_were(void)
{
	struct rig rig = open_rig("model", small(), "192.0.2.2");
	enara_packet packets[5];
	for (int i = 0; i < 5; i++)
		packets[i] = numbered(rig, i == 3 ? 1600 : 100, i);
	enara_packet_truncate(&packets[2], 5);
	CHECK(enara_queue_refusal(rig.queue) == ENARA_REFUSAL_NONE);
	CHECK(enara_send(rig.queue, packets, 5) == 2);
	CHECK(enara_queue_refusal(rig.queue) == ENARA_REFUSAL_TOO_SHORT);
	SAYS("shorter than an Ethernet header");
	CHECK(enara_send(rig.queue, packets + 3, 2) == 0);
	CHECK(enara_queue_refusal(rig.queue) == ENARA_REFUSAL_TOO_LONG);
	CHECK(!enara_refusal_is_transient(ENARA_REFUSAL_TOO_LONG));
	CHECK(enara_packet_len(&packets[2]) == 5 && enara_packet_len(&packets[3]) == UDP_HEADERS + 1600);
	OK(enara_free(rig.queue, packets + 2, 2));
	CHECK(enara_send(rig.queue, packets + 4, 1) == 1);
	expect_numbered(rig, 100, 0);
	expect_numbered(rig, 100, 1);
	expect_numbered(rig, 100, 4);

	/* More than the ring holds, and then more than the pool does. */
	enara_packet many[900];
	for (int i = 0; i < 300; i++)
		many[i] = numbered(rig, 1, i);
	const int sent = enara_send(rig.queue, many, 300);
	CHECK(sent > 0 && sent < 300 && enara_queue_refusal(rig.queue) == ENARA_REFUSAL_RING_FULL);
	CHECK(enara_refusal_is_transient(ENARA_REFUSAL_RING_FULL));
	for (int i = sent; i < 300; i++)
		CHECK(enara_packet_data(&many[i])[UDP_HEADERS] == (uint8_t)i);
	OK(enara_free(rig.queue, many + sent, 300 - sent));
	const int got = enara_alloc(rig.queue, many, 900);
	CHECK(got > 300 && got < 900);
	OK(enara_free(rig.queue, many, got));
	close_rig(rig);
}

static void chains_carry_a_jumbo_frame(void)
{
	enara_config config = small();
	config.mtu = 9000;
	config.buffer_size = 2000;
	struct rig rig = open_rig("model", config, "192.0.2.2");
	enara_packet chain[ENARA_MAX_SEGMENTS] = { numbered(rig, 0, 0) };
	CHECK(enara_alloc(rig.queue, chain + 1, 3) == 3);
	for (int i = 1; i <= 3; i++)
		memset(enara_packet_append_stale(&chain[i], 1500), i, 1500);
	const uint16_t ip_len = htons(28 + 4500), udp_len = htons(8 + 4500);
	memcpy(enara_packet_data(chain) + 16, &ip_len, 2);
	memcpy(enara_packet_data(chain) + 38, &udp_len, 2);
	CHECK(enara_send_chain(rig.queue, chain, 4, 1000) == 0);
	CHECK(enara_queue_refusal(rig.queue) == ENARA_REFUSAL_CANNOT_SEGMENT);
	CHECK(enara_send_chain(rig.queue, chain, 4, 0) == 1);

	int count, at = -UDP_HEADERS;
	UNTIL((count = enara_recv_chain(rig.queue, chain, ENARA_MAX_SEGMENTS)) > 0);
	CHECK(count == 3 && enara_packet_checksum_verified(chain));
	for (int i = 0; i < count; i++)
		for (size_t byte = 0; byte < enara_packet_len(&chain[i]); byte++, at++)
			CHECK(at < 0 || enara_packet_data(&chain[i])[byte] == 1 + at / 1500);
	CHECK(at == 4500);
	OK(enara_free(rig.queue, chain, count));
	close_rig(rig);
}

static void rules_come_before_the_rss_table(void)
{
	const uint32_t table[] = { 1 };
	enara_config config = small();
	config.queues = 2;
	config.rss_table = table;
	config.rss_table_len = 1;
	struct rig rig = open_rig("model:nitro-v5", config, "192.0.2.2"), second = rig;
	OK(enara_queue_open(rig.port, 1, &second.queue));
	const enara_sockaddr from = address("192.0.2.2", PEER_PORT), to = address("192.0.2.1", OWN_PORT);
	const enara_rule rule = { .family = AF_INET, .protocol = IPPROTO_UDP, .source_port = PEER_PORT,
				  .destination_port = OWN_PORT, .source = { 192, 0, 2, 2 }, .source_prefix = 32,
				  .destination = { 192, 0, 2 }, .destination_prefix = 24 };
	uint64_t id;
	OK(enara_port_add_rule(rig.port, &rule, sizeof rule, &id));
	CHECK(enara_port_predict_queue(rig.port, IPPROTO_UDP, &from.any, &to.any) == 0);
	CHECK(enara_port_predict_queue(rig.port, IPPROTO_TCP, &from.any, &to.any) == 1);
	send_numbered(rig, 30, 1);
	expect_numbered(rig, 30, 1);
	OK(enara_port_remove_rule(rig.port, id));
	send_numbered(rig, 30, 2);
	expect_numbered(second, 30, 2);

	/* The first queue also received the answer to ARP. */
	uint64_t own;
	OK(enara_queue_counter(second.queue, "rx_bytes", &own));
	CHECK(own == UDP_HEADERS + 30 && counter(rig.port, "queue_1_rx_bytes") == own);
	CHECK(counter(rig.port, "rx_cnt") == 3 && counter(rig.port, "queue_0_rx_cnt") == 2);
	const int count = enara_port_counters(rig.port, NULL, 0);
	enara_counter *all = malloc(count * sizeof *all);
	CHECK(count > 50 && enara_port_counters(rig.port, all, count) == count);
	for (int i = 0; i < count; i++)
		CHECK(counter(rig.port, all[i].name) >= all[i].value);
	CHECK(!strcmp(all[0].name, "tx_cnt") && all[0].value == 3);
	free(all);
	OK(enara_queue_close(second.queue));
	close_rig(rig);
}

static enara_event next_reset(enara_port *port)
{
	enara_event event;
	UNTIL(enara_port_tick(port) == 0 && enara_port_next_event(port, &event, sizeof event) == 1 &&
	      event.kind == ENARA_EVENT_RESET);
	return event;
}

static void resets_are_events_and_not_errors(void)
{
	enara_config config = small();
	config.flags = ENARA_MANUAL_WATCHDOG;
	enara_port *failing;
	OK(enara_port_open("model,fault=reset-request", &config, sizeof config, &failing));
	enara_event event = next_reset(failing);
	CHECK(event.code == ENARA_RESET_DEVICE_REQUEST && event.gap_ns > 0 && strstr(event.text, "the device asked"));
	OK(enara_port_close(failing));

	struct rig rig = open_rig("model", small(), "192.0.2.2");
	enara_packet held = numbered(rig, 50, 9);
	OK(enara_port_reset(rig.port));
	CHECK(next_reset(rig.port).code == ENARA_RESET_REQUESTED && counter(rig.port, "total_resets") == 1);
	UNTIL(enara_port_next_event(rig.port, &event, sizeof event) == 0);
	UNTIL(enara_send(rig.queue, &held, 1) == 1);
	expect_numbered(rig, 50, 9);
	close_rig(rig);
}

static void a_queue_sleeps_until_a_frame_comes(void)
{
	enara_config config = small();
	config.interrupts = ENARA_INTERRUPTS_FIXED;
	config.interrupt_delay_us = 20;
	struct rig rig = open_rig("model", config, "192.0.2.2");
	CHECK(enara_queue_wait(rig.queue, 1000, 2000000) == 0);
	CHECK(enara_queue_arm(rig.queue) == 1);
	send_numbered(rig, 20, 0);
	struct pollfd descriptor = { .fd = enara_queue_fd(rig.queue), .events = POLLIN };
	CHECK(poll(&descriptor, 1, 60000) == 1);
	CHECK(enara_queue_wait(rig.queue, 0, UINT64_MAX) == 1 && enara_queue_arm(rig.queue) == 0);
	expect_numbered(rig, 20, 0);
	close_rig(rig);
}

static void the_host_learns_from_what_it_is_shown(void)
{
	struct rig rig = open_rig("model", small(), "192.0.2.2");
	const enara_sockaddr stranger = address("192.0.2.77", 0);
	uint8_t mac[6] = { 0 };
	CHECK(enara_host_try_resolve(rig.host, rig.queue, &stranger.any, mac) == 0);
	enara_packet packet = next_packet(rig.queue);
	enara_datagram datagram;
	CHECK(enara_host_datagram(rig.host, &packet, &datagram) == 0 && enara_host_reflect(rig.host, &packet) == 0);
	OK(enara_host_serve(rig.host, rig.queue, &packet, 1));
	CHECK(enara_host_try_resolve(rig.host, rig.queue, &stranger.any, mac) == 1 && mac[5] == 0xfe);

	/* The stranger's own request, made from its reply to another host's. */
	enara_host *other;
	OK(enara_host_open(rig.port, "192.0.2.1/24", NULL, &other));
	CHECK(enara_host_try_resolve(other, rig.queue, &stranger.any, mac) == 0);
	packet = next_packet(rig.queue);
	enara_packet_data(&packet)[21] = 1;
	CHECK(enara_host_answer(other, &packet) == 1 && enara_packet_data(&packet)[21] == 2);
	OK(enara_free(rig.queue, &packet, 1));
	OK(enara_host_close(other));
	close_rig(rig);
}

static void *drop_elsewhere(void *packet)
{
	cpu_set_t cores;
	OK(enara_pin_to_core(sched_getcpu()));
	CHECK(!sched_getaffinity(0, sizeof cores, &cores) && CPU_COUNT(&cores) == 1);
	CHECK(!*enara_last_error()); /* The main thread's failures are its own. */
	CHECK(enara_packet_data(packet)[UDP_HEADERS + 9] == 12);
	OK(enara_packet_drop(packet));
	return NULL;
}

static void a_packet_outlives_its_port(void)
{
	struct rig rig = open_rig("model", small(), "192.0.2.2");
	enara_packet packet = numbered(rig, 10, 3);
	close_rig(rig);
	pthread_t thread;
	OK(pthread_create(&thread, NULL, drop_elsewhere, &packet));
	OK(pthread_join(thread, NULL));
}

int main(void)
{
	RUN(settings_reach_the_device);
	RUN(accessors_agree_with_the_library);
	RUN(udp_works_in_both_families);
	RUN(packets_carry_the_devices_findings);
	RUN(refused_packets_stay_where_they_were);
	RUN(chains_carry_a_jumbo_frame);
	RUN(rules_come_before_the_rss_table);
	RUN(resets_are_events_and_not_errors);
	RUN(a_queue_sleeps_until_a_frame_comes);
	RUN(the_host_learns_from_what_it_is_shown);
	RUN(a_packet_outlives_its_port);
	printf("passed on %s\n", enara_version());
	return 0;
}
