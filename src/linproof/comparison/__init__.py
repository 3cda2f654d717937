"""`linproof compare`: what has changed between two runs, benches, checks, inventories or burns."""
