"""`linproof bench`: running the workloads once on this node, a job or a list of hosts, and judging their figures."""
