"""How often halving names just the slow nodes of simulated fleets, and in how many rounds."""

import sys
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/helpers"))
from simulated_pool import halving_trials

for nodes, fleets in ((8, 2000), (64, 1000), (1000, 100)):
    for slow in (0, 1, 2):
        are_right, rounds = zip(*halving_trials(nodes, slow, range(fleets)), strict=True)
        counted = f"{median(rounds):g} rounds, at most {max(rounds)}"
        print(f"{nodes} nodes, {slow} slow: {sum(are_right)} of {fleets} right, {counted}")
