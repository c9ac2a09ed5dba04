/* MPI's point-to-point, collective and one-sided calls, with every result checked. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition), \
                    (void)MPI_Abort(MPI_COMM_WORLD, 1)))

enum { MOST = 300001, ADDITIONS = 20 };
static const int LENGTHS[] = {0, 1, 500, 20003, MOST};
static int rank, size, mine[MOST], theirs[MOST];

static int value(int from, int to, int at) { return from * 1000003 + to * 7919 + at; }

static void fill(int to, int len) {
    for (int at = 0; at < len; at++) mine[at] = value(rank, to, at);
}

static void check(const int *got, int from, int to, int len) {
    for (int at = 0; at < len; at++) CHECK(got[at] == value(from, to, at));
}

static void point_to_point(int len) {
    for (int step = 1; step < size; step++) {
        int to = (rank + step) % size, from = (rank + size - step) % size;
        fill(to, len);
        MPI_Sendrecv(mine, len, MPI_INT, to, 0, theirs, len, MPI_INT, from, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        check(theirs, from, rank, len);
    }
}

static void collectives(int len) {
    fill(0, len);
    MPI_Allreduce(mine, theirs, len, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int at = 0; at < len; at++)
        CHECK(theirs[at] == size * (size - 1) / 2 * value(1, 0, 0) + size * at);
    MPI_Bcast(mine, len, MPI_INT, size - 1, MPI_COMM_WORLD);
    check(mine, size - 1, 0, len);

    int share = len / size;
    for (int at = 0; at < share * size; at++) mine[at] = value(rank, at / share, at % share);
    MPI_Alltoall(mine, share, MPI_INT, theirs, share, MPI_INT, MPI_COMM_WORLD);
    for (int from = 0; from < size; from++) check(theirs + from * share, from, rank, share);
}

/* The rank opposite is on the other host. */
static void put_and_get(void) {
    int *memory, opposite = (rank + size / 2) % size;
    MPI_Win window;
    MPI_Win_allocate(sizeof mine, sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
    fill(opposite, MOST);
    MPI_Win_fence(0, window);
    MPI_Put(mine, MOST, MPI_INT, opposite, 0, MOST, MPI_INT, window);
    MPI_Win_fence(0, window);
    check(memory, opposite, rank, MOST);
    MPI_Get(theirs, MOST, MPI_INT, opposite, 0, MOST, MPI_INT, window);
    MPI_Win_fence(0, window);
    check(theirs, rank, opposite, MOST);
    MPI_Win_free(&window);
}

/* Each addition sees another value, and one rank wins the swap. */
static void atomics(void) {
    long *words, one = 1, zero = 0, found, seen[2] = {0, 0}, all[2], count = size * ADDITIONS;
    MPI_Win window;
    MPI_Win_allocate(2 * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &words, &window);
    words[0] = words[1] = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, window);
    for (int nth = 0; nth < ADDITIONS; nth++) {
        MPI_Fetch_and_op(&one, &found, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
        seen[0] += found;
    }
    MPI_Compare_and_swap(&one, &zero, &found, MPI_LONG, 0, 1, window);
    MPI_Win_unlock_all(window);
    seen[1] = found == 0;
    MPI_Allreduce(seen, all, 2, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    CHECK(all[0] == count * (count - 1) / 2 && all[1] == 1);
    MPI_Win_free(&window);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (size_t nth = 0; nth < sizeof LENGTHS / sizeof *LENGTHS; nth++) {
        point_to_point(LENGTHS[nth]);
        collectives(LENGTHS[nth]);
    }
    put_and_get();
    atomics();
    printf("rank %d of %d passed\n", rank, size);
    return MPI_Finalize();
}
