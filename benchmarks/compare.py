"""How often `compare` raises a false alarm on simulated fleets, and how often it finds a loss and its cause."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/helpers"))
from shifts import trials

CASES = {
    "1%, one run": {},
    "2%, one run": {"scatter": 0.02},
    "2%, five runs": {"scatter": 0.02, "runs": 5},
    "1%, and nodes 1%": {"by_node": 0.01},
    "1%, heavy tails": {"tails": 5},
}
print("scatter, GPUs, fleets: false alarms; found: 5% on all, 5% on one node, 10% on one GPU")
for name, options in CASES.items():
    for gpus, fleets in ((1, 1000), (8, 500), (64, 100), (1000, 20)):
        shares = trials(gpus, range(fleets), **options)
        print(f"{name}, {gpus}, {fleets}: " + ", ".join(f"{each:.1%}" for each in shares), flush=True)
