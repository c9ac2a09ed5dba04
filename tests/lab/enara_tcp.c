/* The TCP calls of enara.h, on the device in argv[1]. The kernel at 192.0.2.2 runs `tcp_server` of
 * peers.py on PEER_PORT. */
#include "enara_checks.h"

#define MILLISECOND UINT64_C(1000000)
enum { WINDOW = 8192, FIRST_PORT = 50000, LAST_PORT = 50099 };

static enara_port *port;
static enara_host *host;
static enara_tcp *tcp;

static enara_stream *dial(void)
{
	const enara_sockaddr peer = address("192.0.2.2", PEER_PORT);
	enara_stream *stream;
	OK(enara_tcp_connect(tcp, &peer.any, MINUTE, &stream));
	return stream;
}

static enara_connection connection(enara_stream *stream)
{
	enara_connection it;
	OK(enara_stream_connection(stream, &it, sizeof it));
	return it;
}

static void a_stream_is_read_by_copy_and_in_place(void)
{
	enara_stream *stream = dial();
	const enara_connection ends = connection(stream);
	const uint16_t own_port = ntohs(ends.local.v4.sin_port);
	const uint8_t *data;
	char copy[3];
	uint64_t value;

	CHECK(ends.state == ENARA_TCP_ESTABLISHED && ntohs(ends.peer.v4.sin_port) == PEER_PORT);
	CHECK(own_port >= FIRST_PORT && own_port <= LAST_PORT);
	FAILS(enara_stream_read(stream, copy, sizeof copy, 0), EAGAIN, "timeout");
	OK(enara_stream_read(stream, NULL, 0, MINUTE));
	CHECK(enara_stream_timestamp(stream, &value) == ENARA_CLOCK_NONE);

	CHECK(enara_stream_write(stream, "one ", 4, 0) == 4);
	CHECK(enara_stream_peek(stream, 4, MINUTE, &data) == 4);
	CHECK(enara_stream_peek(stream, 7, MILLISECOND, &data) == -EAGAIN);
	CHECK(enara_stream_write(stream, "two", 3, 0) == 3);
	CHECK(enara_stream_peek(stream, 7, MINUTE, &data) == 7 && !memcmp(data, "one two", 7));
	OK(enara_stream_consume(stream, 4));
	CHECK(enara_stream_read(stream, copy, sizeof copy, 0) == 3 && !memcmp(copy, "two", 3));
	CHECK(enara_stream_timestamp(stream, &value) > ENARA_CLOCK_NONE && value > 0);
	OK(enara_stream_counter(stream, "bytes_received", &value));
	CHECK(value == 7);

	CHECK(enara_stream_write(stream, "end", 3, 0) == 3 && connection(stream).unacknowledged == 3);
	OK(enara_stream_finish(stream, MINUTE));
	CHECK(connection(stream).unacknowledged == 0);
	FAILS(enara_stream_write(stream, "x", 1, 0), EPIPE, "after shutting");
	CHECK(enara_stream_peek(stream, 100, MINUTE, &data) == 3);
	OK(enara_stream_consume(stream, SIZE_MAX));
	OK(enara_stream_read(stream, copy, sizeof copy, MINUTE));
	OK(enara_stream_close(stream));
	FAILS(enara_stream_close(stream), EBADF, "enara_stream");
}

static void an_event_loop_carries_many_windows(void)
{
	static uint8_t sent[20 * WINDOW], echoed[sizeof sent + 1];
	const enara_sockaddr peer = address("192.0.2.2", PEER_PORT);
	struct pollfd readable = { .fd = enara_tcp_fd(tcp), .events = POLLIN };
	enara_stream *stream;
	size_t written = 0, received = 0;
	int len = -EAGAIN;

	for (size_t at = 0; at < sizeof sent; at++)
		sent[at] = (uint8_t)(at % 251);
	OK(enara_tcp_start_connect(tcp, &peer.any, &stream));
	OK(enara_stream_is_connected(stream));
	for (const time_t start = time(NULL); len == -EAGAIN;) {
		enara_ready ready;
		uint64_t timeout_ns;

		CHECK(time(NULL) - start < 60);
		if (enara_tcp_arm(tcp, &timeout_ns) == 1)
			poll(&readable, 1, (int)((timeout_ns < MINUTE ? timeout_ns : MINUTE) / MILLISECOND));
		CHECK(enara_tcp_poll(tcp) >= 0);
		while (enara_tcp_next_ready(tcp, 0, &ready) == 1) {
			CHECK(ready.kind == ENARA_READY_STREAM && (int)ready.id == enara_stream_id(stream));
			CHECK(enara_stream_is_connected(stream) == 1);
			while (written < sizeof sent &&
			       (len = enara_stream_write(stream, sent + written, sizeof sent - written, 0)) > 0) {
				CHECK(len <= WINDOW);
				if ((written += (size_t)len) == sizeof sent)
					OK(enara_stream_shutdown(stream));
			}
			while ((len = enara_stream_read(stream, echoed + received, sizeof echoed - received, 0)) > 0)
				received += (size_t)len;
		}
	}
	CHECK(len == 0 && received == sizeof sent && !memcmp(sent, echoed, sizeof sent));
	OK(enara_stream_close(stream));
}

static void ask_for_a_reset(const enara_datagram *datagram, void *stream)
{
	CHECK(datagram->len == 3 && !memcmp(datagram->payload, "udp", 3));
	CHECK(ntohs(datagram->destination.v4.sin_port) == OWN_PORT);
	CHECK(enara_stream_write(stream, "rst", 3, 0) == 3);
}

static void a_datagram_is_answered_on_a_stream_and_the_peer_resets(void)
{
	enara_stream *stream = dial();
	char byte;

	CHECK(enara_stream_write(stream, "udp", 3, 0) == 3);
	UNTIL(enara_tcp_poll(tcp) >= 0 && enara_tcp_datagrams(tcp, ask_for_a_reset, stream) == 1);
	FAILS(enara_stream_read(stream, &byte, 1, MINUTE), ECONNRESET, "192.0.2.2:7");
	CHECK(connection(stream).state == ENARA_TCP_CLOSED);
	OK(enara_stream_abort(stream));
}

static void mistakes_are_named(void)
{
	const enara_sockaddr closed = address("192.0.2.2", 9), absent = address("192.0.2.99", 7);
	enara_tcp_config config = { .flags = 0x8 };
	enara_listener *listener, *second;
	enara_stream *stream;
	enara_tcp *other;
	uint64_t value;

	FAILS(enara_tcp_connect(tcp, &closed.any, MINUTE, &stream), ECONNREFUSED, "listens");
	CHECK(!stream);
	FAILS(enara_tcp_connect(tcp, &absent.any, MILLISECOND, &stream), EHOSTUNREACH, "ARP");
	FAILS(enara_tcp_listen(tcp, 0, 1, &listener), EINVAL, "other than 0");
	OK(enara_tcp_listen(tcp, 80, 1, &listener));
	FAILS(enara_tcp_listen(tcp, 80, 1, &second), EADDRINUSE, "already listens");
	FAILS(enara_listener_accept(listener, MILLISECOND, &stream), EAGAIN, "timeout");
	FAILS(enara_stream_close((enara_stream *)listener), EBADF, "enara_stream");
	OK(enara_listener_close(listener));

	FAILS(enara_tcp_open(port, 0, host, NULL, 0, &other), EBUSY, "queue");
	FAILS(enara_tcp_open(port, 0, host, &config, sizeof config, &other), EINVAL, "flags");
	config = (enara_tcp_config){ .first_source_port = 2, .last_source_port = 1 };
	FAILS(enara_tcp_open(port, 0, host, &config, sizeof config, &other), EINVAL, "source ports");
	config = (enara_tcp_config){ .flags = ENARA_TCP_NO_KEEP_ALIVE, .keep_alive_ns = 1 };
	FAILS(enara_tcp_open(port, 0, host, &config, sizeof config, &other), EINVAL, "leave one out");
	FAILS(enara_tcp_counter(tcp, "none", &value), ENOENT, "monitoring.md");
	FAILS(enara_tcp_datagrams(tcp, NULL, NULL), EINVAL, "handler");
	FAILS(enara_stream_write(NULL, "x", 1, 0), EINVAL, "stream");
}

static void a_stream_outlives_its_stack_and_fails_with_its_port(void)
{
	enara_stream *stream = dial();
	char byte;

	CHECK(enara_tcp_linger(tcp, MINUTE) == 1);
	OK(enara_tcp_close(tcp));
	CHECK(enara_stream_write(stream, "x", 1, 0) == 1);
	CHECK(enara_stream_read(stream, &byte, 1, MINUTE) == 1 && byte == 'x');
	OK(enara_host_close(host));
	OK(enara_port_close(port));
	CHECK(enara_stream_read(stream, &byte, 1, MINUTE) == -ESHUTDOWN);
	OK(enara_stream_close(stream));
}

int main(int argc, char **argv)
{
	const enara_config config = { .flags = ENARA_TIMESTAMPS, .interrupts = ENARA_INTERRUPTS_IMMEDIATE };
	const enara_tcp_config settings = {
		.window = WINDOW, .first_source_port = FIRST_PORT, .last_source_port = LAST_PORT
	};

	CHECK(argc == 2);
	OK(enara_port_open(argv[1], &config, sizeof config, &port));
	OK(enara_host_open(port, "192.0.2.1/24", NULL, &host));
	OK(enara_tcp_open(port, 0, host, &settings, sizeof settings, &tcp));
	RUN(a_stream_is_read_by_copy_and_in_place);
	RUN(an_event_loop_carries_many_windows);
	RUN(a_datagram_is_answered_on_a_stream_and_the_peer_resets);
	RUN(mistakes_are_named);
	RUN(a_stream_outlives_its_stack_and_fails_with_its_port);
	puts("passed");
	return 0;
}
