"""Communication between ranks, over MPI."""
