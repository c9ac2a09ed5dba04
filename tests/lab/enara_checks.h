/* What the C programs that check enara.h share. Their peer is the model's reflector. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <enara.h>

#define CHECK(it) \
	((it) ? (void)0 : (fprintf(stderr, "line %d: %s\nlast error: %s\n", __LINE__, #it, enara_last_error()), exit(1)))
#define OK(call) CHECK((call) == 0)
#define SAYS(words) CHECK(strstr(enara_last_error(), words))
#define FAILS(call, code, words) (CHECK((call) == -(code)), SAYS(words))
#define RUN(test) (puts(#test), fflush(stdout), test())
/* Polls, and fails after a minute. */
#define UNTIL(condition) for (time_t start = time(NULL); !(condition);) CHECK(time(NULL) - start < 60)
#define MINUTE UINT64_C(60000000000)
enum { OWN_PORT = 5000, PEER_PORT = 7, UDP_HEADERS = 42 };

struct rig {
	enara_port *port;
	enara_queue *queue;
	enara_host *host;
	enara_udp *udp;
};

static inline enara_sockaddr address(const char *ip, uint16_t port)
{
	enara_sockaddr it;
	memset(&it, 0, sizeof it);
	if (inet_pton(AF_INET, ip, &it.v4.sin_addr) == 1) {
		it.v4.sin_family = AF_INET;
		it.v4.sin_port = htons(port);
	} else {
		CHECK(inet_pton(AF_INET6, ip, &it.v6.sin6_addr) == 1);
		it.v6.sin6_family = AF_INET6;
		it.v6.sin6_port = htons(port);
	}
	return it;
}

/* Few buffers and short rings, which keeps Valgrind quick. */
static inline enara_config small(void)
{
	return (enara_config){ .rx_ring = 256, .tx_ring = 256, .buffers = 900 };
}

static inline struct rig open_rig(const char *device, enara_config config, const char *peer_ip)
{
	struct rig rig;
	const enara_sockaddr peer = address(peer_ip, PEER_PORT);
	uint8_t mac[6];
	OK(enara_port_open(device, &config, sizeof config, &rig.port));
	OK(enara_queue_open(rig.port, 0, &rig.queue));
	OK(enara_host_open(rig.port, "192.0.2.1/24, 2001:db8::1/64", "192.0.2.254", &rig.host));
	OK(enara_host_resolve(rig.host, rig.queue, &peer.any, MINUTE, mac));
	CHECK(!memcmp(mac, "\2\0\0\0\0\xfe", 6));
	OK(enara_udp_open(rig.host, OWN_PORT, &peer.any, mac, &rig.udp));
	return rig;
}

static inline uint64_t counter(enara_port *port, const char *name)
{
	uint64_t value;
	OK(enara_port_counter(port, name, &value));
	return value;
}

static inline void close_rig(struct rig rig)
{
	OK(enara_udp_close(rig.udp));
	OK(enara_host_close(rig.host));
	OK(enara_queue_close(rig.queue));
	OK(enara_port_close(rig.port));
}

/* A datagram for the peer, whose bytes count up from `first`. */
static inline enara_packet numbered(struct rig rig, size_t len, int first)
{
	enara_packet packet;
	CHECK(enara_alloc(rig.queue, &packet, 1) == 1);
	uint8_t *payload = enara_udp_write_stale(rig.udp, &packet, len);
	CHECK(payload);
	for (size_t at = 0; at < len; at++)
		payload[at] = (uint8_t)(first + at);
	return packet;
}

static inline void send_numbered(struct rig rig, size_t len, int first)
{
	enara_packet packet = numbered(rig, len, first);
	CHECK(enara_send(rig.queue, &packet, 1) == 1);
}

static inline enara_packet next_packet(enara_queue *queue)
{
	enara_packet packet;
	UNTIL(enara_recv(queue, &packet, 1) == 1);
	return packet;
}

static inline enara_datagram check_numbered(struct rig rig, const enara_packet *packet, size_t len, int first)
{
	enara_datagram datagram;
	CHECK(enara_host_datagram(rig.host, packet, &datagram) == 1 && datagram.len == len);
	for (size_t at = 0; at < len; at++)
		CHECK(datagram.payload[at] == (uint8_t)(first + at));
	return datagram;
}

static inline void expect_numbered(struct rig rig, size_t len, int first)
{
	enara_packet packet = next_packet(rig.queue);
	check_numbered(rig, &packet, len, first);
	OK(enara_free(rig.queue, &packet, 1));
}
