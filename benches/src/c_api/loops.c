/* The loops of ours.rs, as a C program would write them. Each returns the packets that it moved. */

#include <enara.h>

enum { HEAD = 64, MAX_BURST = 32 };

struct work {
    enara_queue *queue;
    const uint8_t *head;
    uint32_t len, burst, calls, first_number;
};

typedef void see_fn(void *expected, const uint8_t *frame, size_t len);

int loops_transmit(const struct work *given)
{
    const struct work work = *given;
    enara_packet packets[MAX_BURST];
    uint32_t number = work.first_number;
    int sent = 0;
    for (uint32_t call = work.calls; call > 0; call--) {
        const int count = enara_alloc(work.queue, packets, work.burst);
        for (int i = 0; i < count; i++) {
            uint8_t *frame = enara_packet_append_stale(&packets[i], work.len);
            if (frame) {
                memcpy(frame, work.head, HEAD);
                memcpy(frame + HEAD - sizeof number, &number, sizeof number);
                number++;
            }
        }
        const int taken = enara_send(work.queue, packets, count);
        if (taken < 0)
            break;
        sent += taken;
    }
    return sent;
}

static inline __attribute__((always_inline)) int
receive(const struct work work, see_fn *see, void *expected)
{
    enara_packet packets[MAX_BURST];
    int received = 0;
    for (uint32_t call = work.calls; call > 0; call--) {
        const int count = enara_recv(work.queue, packets, work.burst);
        if (count < 0)
            break;
        for (int i = 0; see && i < count; i++)
            see(expected, enara_packet_data(&packets[i]), enara_packet_len(&packets[i]));
        enara_free(work.queue, packets, count);
        received += count;
    }
    return received;
}

int loops_receive(const struct work *work)
{
    return receive(*work, NULL, NULL);
}

int loops_inspect(const struct work *work, see_fn *see, void *expected)
{
    return receive(*work, see, expected);
}

int loops_forward(const struct work *given)
{
    const struct work work = *given;
    enara_packet packets[MAX_BURST];
    int sent = 0;
    for (uint32_t call = work.calls; call > 0; call--) {
        const int count = enara_recv(work.queue, packets, work.burst);
        for (int i = 0; i < count; i++) {
            uint8_t *frame = enara_packet_data(&packets[i]), to[6];
            if (enara_packet_len(&packets[i]) >= 12) {
                memcpy(to, frame, 6);
                memcpy(frame, frame + 6, 6);
                memcpy(frame + 6, to, 6);
            }
        }
        const int taken = enara_send(work.queue, packets, count);
        if (taken < 0)
            break;
        sent += taken;
    }
    return sent;
}
