/* `mpi-echo BYTES COUNT`: rank 0 prints the nanoseconds of each round trip, and checks each echo. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WARM_UP = 50 };

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int rank, len = atoi(argv[1]), count = atoi(argv[2]);
    char *message = malloc(len), *echo = malloc(len);
    double *times = calloc(count, sizeof *times);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int trip = -WARM_UP; trip < count; trip++) {
        if (rank == 1) {
            MPI_Recv(echo, len, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            MPI_Send(echo, len, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
            continue;
        }
        memset(message, trip, len);
        double start = MPI_Wtime();
        MPI_Send(message, len, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(echo, len, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (trip >= 0) times[trip] = MPI_Wtime() - start;
        if (memcmp(message, echo, len)) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    for (int trip = 0; rank == 0 && trip < count; trip++) printf("%.0f\n", times[trip] * 1e9);
    return MPI_Finalize();
}
