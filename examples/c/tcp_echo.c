/* A TCP echo server for many clients on one thread. It visits only the streams that have news.
 *
 *     cc tcp_echo.c $(pkg-config --cflags --libs enara) -o tcp_echo
 *     ./tcp_echo model,tap=tap0 192.0.2.1/24
 */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <enara.h>

enum { ECHO_PORT = 7, BACKLOG = 128, MAX_STREAMS = 1 << 16, MILLISECOND = 1000000 };

/* By enara_stream_id. */
static enara_stream *streams[MAX_STREAMS];
static volatile sig_atomic_t stopping;

static void stop(int number)
{
    stopping = number;
}

static int check(int result)
{
    if (result < 0) {
        fprintf(stderr, "tcp_echo: %s\n", enara_last_error());
        exit(1);
    }
    return result;
}

static void usage(void)
{
    fputs("usage: tcp_echo [-n] DEVICE ADDRESS/PREFIX[,...]\n"
          "  -n  accept a card with no IOMMU, as on all but metal instances\n",
          stderr);
    exit(2);
}

/* What cannot be written yet is not consumed, so a client that does not read stalls only itself. */
static void echo(uint32_t id)
{
    const uint8_t *data;
    int len;

    while ((len = enara_stream_peek(streams[id], 1, 0, &data)) > 0 &&
           (len = enara_stream_write(streams[id], data, len, 0)) > 0)
        check(enara_stream_consume(streams[id], len));
    if (len == -EAGAIN)
        return;
    if (len < 0)
        fprintf(stderr, "tcp_echo: %s\n", enara_last_error());
    check(enara_stream_close(streams[id]));
    streams[id] = NULL;
}

static void accept_all(enara_listener *listener)
{
    enara_stream *stream;
    int result;

    while ((result = enara_listener_accept(listener, 0, &stream)) != -EAGAIN) {
        check(result);
        const int id = check(enara_stream_id(stream));
        if (id < MAX_STREAMS) {
            streams[id] = stream;
            echo(id); /* Data may have come before it was accepted. */
        } else {
            check(enara_stream_abort(stream));
        }
    }
}

int main(int argc, char **argv)
{
    enara_config config = {.interrupts = ENARA_INTERRUPTS_ADAPTIVE};

    for (int option; (option = getopt(argc, argv, "n")) != -1;) {
        if (option != 'n')
            usage();
        config.flags |= ENARA_ALLOW_NO_IOMMU;
    }
    if (argc - optind != 2)
        usage();

    enara_port *port;
    enara_host *host;
    enara_tcp *tcp;
    enara_listener *listener;
    check(enara_port_open(argv[optind], &config, sizeof config, &port));
    check(enara_host_open(port, argv[optind + 1], NULL, &host));
    check(enara_tcp_open(port, 0, host, NULL, 0, &tcp));
    check(enara_tcp_listen(tcp, ECHO_PORT, BACKLOG, &listener));
    signal(SIGINT, stop);
    printf("listening on port %d\n", ECHO_PORT);
    fflush(stdout);

    while (!stopping) {
        enara_ready ready;
        if (!check(enara_tcp_next_ready(tcp, 100 * MILLISECOND, &ready)))
            continue;
        if (ready.kind == ENARA_READY_LISTENER)
            accept_all(listener);
        else
            echo(ready.id);
    }

    uint64_t served;
    check(enara_tcp_counter(tcp, "passive_opens", &served));
    printf("served %" PRIu64 "\n", served);
    for (int id = 0; id < MAX_STREAMS; id++)
        check(enara_stream_abort(streams[id]));
    check(enara_listener_close(listener));
    check(enara_tcp_close(tcp));
    check(enara_host_close(host));
    check(enara_port_close(port));
    return 0;
}
