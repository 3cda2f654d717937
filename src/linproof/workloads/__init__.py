"""The workloads: each puts some hardware to work and checks its answer."""
