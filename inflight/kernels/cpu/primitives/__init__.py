"""What the kernels are built from: compilation, pointers, vectors, threads and job records."""
