"""The CPU backend, on OpenBLAS and NumPy."""
