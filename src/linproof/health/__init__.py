"""A node's health: the check and its rules, draining, monitoring and settings."""
