"""The sizes that the backends and the planner share."""

WORD = 8
# ALIGNMENT is in words. Rows that start on 128-byte boundaries let cuBLAS use its fastest kernels.
ALIGNMENT = 16
# A GPU factors this many columns of a panel in one kernel.
STRIP = 128
# The most channels that NCCL may use in a solve.
NCCL_CHANNELS = 8
# An update of this many entries for each multiprocessor outlasts a distributed panel.
LONG_UPDATE = 3_000_000
# The blocks that move rows between peers. They fill a link, and more would only take multiprocessors from the update.
PEER_BLOCKS = 32
