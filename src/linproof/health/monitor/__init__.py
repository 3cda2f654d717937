"""A node's readings and health as metrics, for Prometheus and Ganglia."""
