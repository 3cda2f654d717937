"""The health checks: pure rules over a snapshot, the policy, and what earlier checks saw."""
