"""The public functions. Each imports its package when called, so that a check loads neither the solver nor a burn."""

from linproof.api.campaigns import burn, report
from linproof.api.comparisons import compare
from linproof.api.functions import Answer
from linproof.api.jobs import diagnose
from linproof.api.linpack import plan, read_results, run, run_with_listener, tune, tune_with_listener
from linproof.api.nodes import bench, check, inventory
from linproof.api.submissions import submit

__all__ = [
    "Answer",
    "bench",
    "burn",
    "check",
    "compare",
    "diagnose",
    "inventory",
    "plan",
    "read_results",
    "report",
    "run",
    "run_with_listener",
    "submit",
    "tune",
    "tune_with_listener",
]
