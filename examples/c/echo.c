/* Answers ARP, neighbour discovery and ping, and sends UDP back in the buffer that it came in.
 *
 *     cc echo.c $(pkg-config --cflags --libs enara) -o echo
 *     ./echo -p 192.0.2.2 model 192.0.2.1/24
 *
 * The plain model's far end only answers, so -p starts things off with one datagram to that peer.
 * For the kernel as a peer, use model,tap=tap0.
 */
#define _POSIX_C_SOURCE 200809L
#include <arpa/inet.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <enara.h>

enum { BURST = 32, ECHO_PORT = 7, MICROSECOND = 1000, MILLISECOND = 1000000 };

static volatile sig_atomic_t stopping;

static void stop(int number)
{
    stopping = number;
}

static int check(int result)
{
    if (result < 0) {
        fprintf(stderr, "echo: %s\n", enara_last_error());
        exit(1);
    }
    return result;
}

static void usage(void)
{
    fputs("usage: echo [-n] [-p PEER] [-t SECONDS] DEVICE ADDRESS/PREFIX[,...]\n"
          "  -n  accept a card with no IOMMU, as on all but metal instances\n"
          "  -p  first send a datagram to this IPv4 address\n"
          "  -t  how long to run: 2 by default, and 0 for until Ctrl-C\n",
          stderr);
    exit(2);
}

static void greet(enara_host *host, enara_queue *queue, const struct sockaddr *peer)
{
    uint8_t next_hop[6];
    enara_udp *udp;
    enara_packet packet;

    check(enara_host_resolve(host, queue, peer, UINT64_C(5000) * MILLISECOND, next_hop));
    check(enara_udp_open(host, ECHO_PORT, peer, next_hop, &udp));
    if (check(enara_alloc(queue, &packet, 1)) == 1) {
        uint8_t *payload = enara_udp_write(udp, &packet, 5);
        check(payload ? 0 : -1);
        memcpy(payload, "hello", 5);
        if (check(enara_send(queue, &packet, 1)) == 0)
            check(enara_free(queue, &packet, 1));
    }
    check(enara_udp_close(udp));
}

/* Returns how many packets arrived. */
static int echo(const enara_host *host, enara_queue *queue)
{
    enara_packet packets[BURST], others[BURST];
    const int received = check(enara_recv(queue, packets, BURST));
    int replies = 0, other_count = 0;

    for (int i = 0; i < received; i++) {
        if (check(enara_host_reflect(host, &packets[i])))
            packets[replies++] = packets[i];
        else
            others[other_count++] = packets[i];
    }
    const int sent = check(enara_send(queue, packets, replies));
    check(enara_free(queue, packets + sent, replies - sent)); /* What was refused is dropped. */
    check(enara_host_serve(host, queue, others, other_count));
    return received;
}

int main(int argc, char **argv)
{
    enara_config config = {.interrupts = ENARA_INTERRUPTS_ADAPTIVE};
    struct sockaddr_in peer = {.sin_port = htons(ECHO_PORT)};
    unsigned seconds = 2;

    for (int option; (option = getopt(argc, argv, "np:t:")) != -1;) {
        if (option == 'n')
            config.flags |= ENARA_ALLOW_NO_IOMMU;
        else if (option == 'p' && inet_pton(AF_INET, optarg, &peer.sin_addr) == 1)
            peer.sin_family = AF_INET;
        else if (option != 't' || sscanf(optarg, "%u", &seconds) != 1)
            usage();
    }
    if (argc - optind != 2)
        usage();

    enara_port *port;
    enara_queue *queue;
    enara_host *host;
    check(enara_port_open(argv[optind], &config, sizeof config, &port));
    check(enara_queue_open(port, 0, &queue));
    check(enara_host_open(port, argv[optind + 1], NULL, &host));
    signal(SIGINT, stop);
    signal(SIGALRM, stop);
    printf("listening on %s\n", argv[optind + 1]);
    fflush(stdout);

    if (peer.sin_family)
        greet(host, queue, (struct sockaddr *)&peer);
    alarm(seconds);
    while (!stopping) {
        if (echo(host, queue) == 0)
            check(enara_queue_wait(queue, 50 * MICROSECOND, 100 * MILLISECOND));
    }

    uint64_t received, sent;
    check(enara_queue_counter(queue, "rx_cnt", &received));
    check(enara_queue_counter(queue, "tx_cnt", &sent));
    printf("received %" PRIu64 " packets and sent %" PRIu64 "\n", received, sent);
    check(enara_host_close(host));
    check(enara_queue_close(queue));
    check(enara_port_close(port));
    return 0;
}
