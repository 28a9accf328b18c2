/* Prints its rank, the size and the sum of the ranks. With an argument, rank 1 misbehaves. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    const char *fault = argc > 1 && strcmp(getenv("RANK"), "1") == 0 ? argv[1] : "";
    int rank, size, sum;
    if (strcmp(fault, "MPI_Init") == 0) return 0;
    MPI_Init(&argc, &argv);
    if (strcmp(fault, "MPI_Finalize") == 0) _Exit(0);
    if (strcmp(fault, "abort") == 0) MPI_Abort(MPI_COMM_WORLD, 7);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d of %d: %d\n", rank, size, sum);
    return MPI_Finalize();
}
