"""`check` and `inventory` of many nodes, live or saved."""
