"""Pure rules from what a campaign recorded to its culprits."""
