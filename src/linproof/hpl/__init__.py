"""High-Performance Linpack: its options, HPL.dat, the plan, the solver and netlib's report."""
