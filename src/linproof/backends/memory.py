"""The units in which every backend allocates memory."""

WORD = 8
# In words. Rows that start on 128-byte boundaries let cuBLAS use its fastest kernels.
ALIGNMENT = 16
