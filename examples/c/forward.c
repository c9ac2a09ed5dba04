/* Routes IPv4 between the subnets of two ports, until Ctrl-C.
 *
 *     cc forward.c $(pkg-config --cflags --libs enara) -o forward
 *     ./forward model,tap=tap0 192.0.2.1/24 model,tap=tap1 198.51.100.1/24
 *
 * In a VPC, turn off both interfaces' source/destination check.
 */
#define _POSIX_C_SOURCE 200809L
#include <arpa/inet.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include <enara.h>

enum { BURST = 32 };
/* Offsets in a frame. */
enum { SOURCE_MAC = 6, ETHERTYPE = 12, TTL = 22, CHECKSUM = 24, DESTINATION = 30, HEADERS = 34 };

struct side {
    enara_port *port;
    enara_queue *queue;
    enara_host *host;
    enara_info info;
    uint32_t address, mask; /* In network byte order. */
    uint64_t forwarded;
};

static volatile sig_atomic_t stopping;

static void stop(int number)
{
    stopping = number;
}

static int check(int result)
{
    if (result < 0) {
        fprintf(stderr, "forward: %s\n", enara_last_error());
        exit(1);
    }
    return result;
}

static void usage(void)
{
    fputs("usage: forward [-n] DEVICE ADDRESS/PREFIX DEVICE ADDRESS/PREFIX\n"
          "  -n  accept cards with no IOMMU, as on all but metal instances\n",
          stderr);
    exit(2);
}

static struct side open_side(const char *device, const char *subnet, const enara_config *config)
{
    struct side side = {0};
    char ip[INET_ADDRSTRLEN];
    unsigned prefix;

    if (sscanf(subnet, "%15[^/]/%u", ip, &prefix) != 2 || prefix < 1 || prefix > 32 ||
        inet_pton(AF_INET, ip, &side.address) != 1)
        usage();
    side.mask = htonl(UINT32_MAX << (32 - prefix));
    check(enara_port_open(device, config, sizeof *config, &side.port));
    check(enara_port_info(side.port, &side.info, sizeof side.info));
    check(enara_queue_open(side.port, 0, &side.queue));
    check(enara_host_open(side.port, subnet, NULL, &side.host));
    return side;
}

static void close_side(const struct side *side)
{
    enara_event event;
    while (check(enara_port_next_event(side->port, &event, sizeof event)))
        printf("%s: %s\n", side->info.name, event.text);
    printf("%s: forwarded %" PRIu64 " packets\n", side->info.name, side->forwarded);
    check(enara_host_close(side->host));
    check(enara_queue_close(side->queue));
    check(enara_port_close(side->port));
}

/* Readies a packet to leave by `side`. It fails for one whose next hop is not yet known. */
static bool readdress(const struct side *side, const enara_packet *packet)
{
    uint8_t *frame = enara_packet_data(packet);
    struct sockaddr_in to = {.sin_family = AF_INET};

    if (enara_packet_len(packet) < HEADERS || memcmp(frame + ETHERTYPE, "\x08\x00", 2) != 0)
        return false;
    memcpy(&to.sin_addr, frame + DESTINATION, sizeof to.sin_addr);
    if (frame[TTL] <= 1 || ((to.sin_addr.s_addr ^ side->address) & side->mask) != 0)
        return false;
    if (enara_host_try_resolve(side->host, side->queue, (struct sockaddr *)&to, frame) != 1)
        return false;
    memcpy(frame + SOURCE_MAC, side->info.mac, sizeof side->info.mac);
    frame[TTL]--;

    /* The checksum rises by as much as its word fell (RFC 1624), so a bad one stays bad. */
    uint32_t sum = (uint16_t)~(frame[CHECKSUM] << 8 | frame[CHECKSUM + 1]) + 0xfeffu;
    sum = ~(sum + (sum >> 16));
    frame[CHECKSUM] = (uint8_t)(sum >> 8);
    frame[CHECKSUM + 1] = (uint8_t)sum;
    return true;
}

static void forward(struct side *from, const struct side *to)
{
    enara_packet packets[BURST], rest[BURST]; /* The rest are for us, or for nobody. */
    const int received = check(enara_recv(from->queue, packets, BURST));
    int routed = 0, rest_count = 0;

    if (received == 0)
        return;
    for (int i = 0; i < received; i++) {
        if (readdress(to, &packets[i]))
            packets[routed++] = packets[i];
        else
            rest[rest_count++] = packets[i];
    }
    const int sent = check(enara_send(to->queue, packets, routed));
    check(enara_free(from->queue, packets + sent, routed - sent)); /* A router drops these. */
    check(enara_host_serve(from->host, from->queue, rest, rest_count));
    from->forwarded += (uint64_t)sent;
}

int main(int argc, char **argv)
{
    const bool no_iommu = argc > 1 && strcmp(argv[1], "-n") == 0;
    const enara_config config = {.flags = no_iommu ? ENARA_ALLOW_NO_IOMMU : 0};
    char **arguments = argv + 1 + no_iommu;

    if (argc - no_iommu != 5)
        usage();
    struct side left = open_side(arguments[0], arguments[1], &config);
    struct side right = open_side(arguments[2], arguments[3], &config);
    signal(SIGINT, stop);
    printf("listening on %s and %s\n", arguments[1], arguments[3]);
    fflush(stdout);

    while (!stopping) {
        forward(&left, &right);
        forward(&right, &left);
    }
    close_side(&left);
    close_side(&right);
    return 0;
}
