"""`linproof tune`: comparing settings by shortened solves, within a budget of time."""
