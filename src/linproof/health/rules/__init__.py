"""The health checks. Each is a pure function of a snapshot, the policy, and what earlier checks recorded."""
