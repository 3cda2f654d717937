"""A coordinator, and an agent on each node that checks its health and runs workloads there."""
