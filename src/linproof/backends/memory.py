"""The units in which every backend allocates memory."""

WORD = 8
# ALIGNMENT is in words. Rows that start on 128-byte boundaries let cuBLAS use its fastest kernels.
ALIGNMENT = 16
