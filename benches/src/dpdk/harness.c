/* DPDK's side of the comparison: the loops that a program would write, at DPDK's best settings. */

#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <rte_bus_pci.h>
#include <rte_dev.h>
#include <rte_eal.h>
#include <rte_ethdev.h>
#include <rte_ip.h>
#include <rte_mbuf.h>
#include <rte_memory.h>
#include <rte_udp.h>

enum { PORT = 0, QUEUE = 0, HEAD = 64, MAX_BURST = 32, MBUFS = 4095, HUGE_PAGE = 2 << 20 };
enum { IMIX = 0, MIX = 12, LOCAL_PORT = 9 };

enum work { TX, RX, FORWARD };
enum extra { NOTHING, CHECKSUMS, READ };

struct template {
    uint8_t head[HEAD];
    uint16_t len;
};

struct headers {
    struct rte_ether_hdr ethernet;
    struct rte_ipv4_hdr ip;
    struct rte_udp_hdr udp;
};

struct job {
    uint8_t head[HEAD];
    enum work work;
    uint16_t len, burst;
    enum extra extra;
    uint32_t calls, first_number, queue;
    struct template mix[MIX];
};

struct setup {
    const char *folder, *address;
    void *bar0, *model;
    void (*map_dma)(void *model, void *start, size_t len);
    uint32_t core, ring, round, mtu, entry_bytes;
};

typedef void see_fn(void *expected, const void *frame, size_t len);

static const struct setup *starting;
static struct rte_mempool *pool;

/* Moves DPDK's memory onto transparent huge pages, as enara's is, and shows it to the model. */
static int share_memory(const struct rte_memseg_list *list, void *unused __rte_unused)
{
    char *spare = mmap(NULL, list->len + 2 * HUGE_PAGE, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (spare == MAP_FAILED)
        return -1;
    char *copy = RTE_PTR_ALIGN_CEIL(spare, HUGE_PAGE) + (uintptr_t)list->base_va % HUGE_PAGE;
    madvise(copy, list->len, MADV_HUGEPAGE);
    memcpy(copy, list->base_va, list->len);
    if (mremap(copy, list->len, list->len, MREMAP_MAYMOVE | MREMAP_FIXED, list->base_va) == MAP_FAILED)
        return -1;
    starting->map_dma(starting->model, list->base_va, list->len);
    return 0;
}

/* The one function of DPDK's that is replaced. The device's layout is private, so its BARs are
 * found by the address that the fake sysfs gave the first. */
int rte_pci_map_device(struct rte_pci_device *device)
{
    enum { WORDS_SEARCHED = 32, BARS = 6 };
    uint64_t *words = (uint64_t *)device;
    for (int word = 0; word < WORDS_SEARCHED; word++) {
        if (words[word] != (uintptr_t)starting->bar0)
            continue;
        struct rte_mem_resource *bars = (struct rte_mem_resource *)&words[word];
        for (int bar = 0; bar < BARS; bar++)
            bars[bar].addr = (void *)(uintptr_t)bars[bar].phys_addr;
        return rte_memseg_list_walk(share_memory, NULL);
    }
    return -1;
}

static int start_eal(const struct setup *setup)
{
    char cores[32], device[96];
    snprintf(cores, sizeof cores, "--lcores=0@%u", setup->core);
    /* The model has no interrupt line here, so the driver polls for admin replies. */
    snprintf(device, sizeof device, "%s,control_path_poll_interval=1000,llq_policy=%d", setup->address,
             setup->entry_bytes == 128 ? 2 : 3);
    char *arguments[] = {"harness", cores, "-a", device, "--no-huge", "-m", "64", "--iova-mode=va",
                         "--no-shconf", "--no-telemetry", "--log-level=error"};
    setenv("SYSFS_PCI_DEVICES", setup->folder, 1);
    setenv("RUNTIME_DIRECTORY", setup->folder, 1);
    starting = setup;
    return rte_eal_init(RTE_DIM(arguments), arguments);
}

/* Returns NULL, or the step that failed. */
const char *harness_start(const struct setup *setup)
{
    const struct rte_eth_conf port = {
        .rxmode.mtu = setup->mtu,
        .txmode.offloads = RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE | RTE_ETH_TX_OFFLOAD_IPV4_CKSUM |
                           RTE_ETH_TX_OFFLOAD_UDP_CKSUM,
    };
    const unsigned room = RTE_MAX((unsigned)RTE_MBUF_DEFAULT_DATAROOM, RTE_ALIGN(setup->mtu + 64, 64));
    /* It looks for completions once a round, exactly when they are ready. */
    const struct rte_eth_txconf tx = {.tx_free_thresh = setup->ring - setup->round};

    if (start_eal(setup) < 0 || rte_eth_dev_count_avail() != 1)
        return "probe the model";
    pool = rte_pktmbuf_pool_create("mbufs", MBUFS, RTE_MEMPOOL_CACHE_MAX_SIZE, 0,
                                   RTE_PKTMBUF_HEADROOM + room, SOCKET_ID_ANY);
    if (!pool)
        return "make a pool";
    if (rte_eth_dev_configure(PORT, 1, 1, &port) || rte_eth_dev_set_mtu(PORT, setup->mtu) ||
        rte_eth_rx_queue_setup(PORT, QUEUE, setup->ring, SOCKET_ID_ANY, NULL, pool) ||
        rte_eth_tx_queue_setup(PORT, QUEUE, setup->ring, SOCKET_ID_ANY, &tx))
        return "configure the port";
    return rte_eth_dev_start(PORT) ? "start the port" : NULL;
}

/* The device needs the pseudo-header's sum. Storing it here is cheaper than rte_eth_tx_prepare. */
static __rte_always_inline void request_checksums(struct rte_mbuf *mbuf, struct headers *headers)
{
    mbuf->ol_flags = RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_UDP_CKSUM;
    mbuf->tx_offload = rte_mbuf_tx_offload(sizeof headers->ethernet, sizeof headers->ip, 0, 0, 0, 0, 0);
    headers->ip.hdr_checksum = 0;
    headers->udp.dgram_cksum = rte_ipv4_phdr_cksum(&headers->ip, 0);
}

static __rte_always_inline size_t transmit(const struct job *restrict job, bool checksums, bool mixed)
{
    struct rte_mbuf *batch[MAX_BURST + 4]; /* The driver prefetches four ahead. */
    uint32_t number = job->first_number;
    size_t sent = 0, next = 0;
    for (uint32_t call = 0; call < job->calls; call++) {
        if (rte_pktmbuf_alloc_bulk(pool, batch, job->burst))
            break;
        for (uint16_t i = 0; i < job->burst; i++) {
            if (next == MIX)
                next = 0;
            const struct template *template = mixed ? &job->mix[next++] : NULL;
            char *frame = rte_pktmbuf_append(batch[i], mixed ? template->len : job->len);
            if (frame) {
                memcpy(frame, mixed ? template->head : job->head, HEAD);
                memcpy(frame + HEAD - sizeof number, &number, sizeof number);
                number++;
                if (checksums)
                    request_checksums(batch[i], (struct headers *)frame);
            }
        }
        sent += rte_eth_tx_burst(PORT, QUEUE, batch, job->burst);
    }
    return sent;
}

static __rte_always_inline bool accepts(const struct rte_mbuf *mbuf, enum extra extra)
{
    const struct headers *headers = rte_pktmbuf_mtod(mbuf, const struct headers *);
    if (extra == CHECKSUMS)
        return (mbuf->ol_flags & RTE_MBUF_F_RX_L4_CKSUM_MASK) == RTE_MBUF_F_RX_L4_CKSUM_GOOD;
    return extra == NOTHING ||
           (mbuf->data_len >= sizeof *headers && headers->ethernet.ether_type == RTE_BE16(RTE_ETHER_TYPE_IPV4) &&
            headers->ip.next_proto_id == IPPROTO_UDP && headers->udp.dst_port == RTE_BE16(LOCAL_PORT));
}

/* Starts to fetch a burst's headers together, as DPDK's own examples do. */
static __rte_always_inline void prefetch_headers(struct rte_mbuf *const *batch, uint16_t count)
{
    for (uint16_t i = 0; count > 1 && i < count; i++)
        rte_prefetch0(rte_pktmbuf_mtod(batch[i], void *));
}

static __rte_always_inline size_t receive(const struct job *restrict job, enum extra extra, see_fn *see,
                                          void *expected)
{
    struct rte_mbuf *batch[MAX_BURST];
    size_t accepted = 0;
    for (uint32_t call = 0; call < job->calls; call++) {
        uint16_t count = rte_eth_rx_burst(PORT, QUEUE, batch, job->burst);
        if (extra == READ)
            prefetch_headers(batch, count);
        for (uint16_t i = 0; i < count; i++) {
            accepted += accepts(batch[i], extra);
            if (see)
                see(expected, rte_pktmbuf_mtod(batch[i], void *), batch[i]->data_len);
        }
        /* The cheapest free there is: it trusts that each mbuf is whole, unshared and ours. */
        if (count)
            rte_mempool_put_bulk(pool, (void **)batch, count);
    }
    return accepted;
}

static __rte_always_inline size_t forward(const struct job *restrict job, bool checksums)
{
    struct rte_mbuf *batch[MAX_BURST + 4];
    size_t sent = 0;
    for (uint32_t call = 0; call < job->calls; call++) {
        uint16_t count = rte_eth_rx_burst(PORT, QUEUE, batch, job->burst);
        prefetch_headers(batch, count);
        for (uint16_t i = 0; i < count; i++) {
            struct headers *headers = rte_pktmbuf_mtod(batch[i], struct headers *);
            struct rte_ether_addr to = headers->ethernet.dst_addr;
            headers->ethernet.dst_addr = headers->ethernet.src_addr;
            headers->ethernet.src_addr = to;
            if (checksums)
                request_checksums(batch[i], headers);
        }
        sent += rte_eth_tx_burst(PORT, QUEUE, batch, count);
    }
    return sent;
}

/* Each call has constant arguments, so that each case gets a loop of its own. */
size_t harness_run(const struct job *job)
{
    bool checksums = job->extra == CHECKSUMS;
    switch (job->work) {
    case TX:
        if (job->len == IMIX)
            return checksums ? transmit(job, true, true) : transmit(job, false, true);
        return checksums ? transmit(job, true, false) : transmit(job, false, false);
    case RX:
        if (job->extra == READ)
            return receive(job, READ, NULL, NULL);
        return checksums ? receive(job, CHECKSUMS, NULL, NULL) : receive(job, NOTHING, NULL, NULL);
    default:
        return checksums ? forward(job, true) : forward(job, false);
    }
}

size_t harness_inspect(const struct job *job, see_fn *see, void *expected)
{
    return receive(job, NOTHING, see, expected);
}
