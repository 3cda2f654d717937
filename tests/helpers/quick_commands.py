"""The commands that give a report from saved files, and so can run in the test's own process."""

from support import TESTS

STORED = TESTS / "stored"
CAMPAIGN = STORED / "campaign-format-1"
MACHINE = f"--machine={STORED / 'inventory-format-1.json'}"
# For the file named "log".
LOG = "WR11C2R4 1000 64 2 2 0.33 2.0247e+00\n"
QUICK = {
    "plan": (MACHINE,),
    "inventory": (MACHINE,),
    "check": (MACHINE,),
    "config": (MACHINE,),
    "report": (CAMPAIGN,),
    "compare": (STORED / "run-format-1.json",) * 2,
    "submit": (STORED / "run-format-1.json",),
    "results": ("log",),
    "doctor": ("log",),
}
