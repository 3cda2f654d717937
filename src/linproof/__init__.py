"""linproof: a GPU-native High-Performance Linpack that proves a node or cluster fast and correct.

The names in `__all__` are the public interface. The submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from linproof.core.version import __version__

if TYPE_CHECKING:
    from linproof.api import (
        bench,
        burn,
        check,
        compare,
        diagnose,
        inventory,
        plan,
        read_results,
        report,
        run,
        submit,
        tune,
    )
    from linproof.benchmark.record import BenchDocument
    from linproof.burnin.report.document import ReportDocument
    from linproof.comparison.document import CompareDocument
    from linproof.core.errors import LinproofError, UsageError
    from linproof.core.finding import Finding
    from linproof.doctor.answer import DoctorDocument
    from linproof.health.fleet.records import FleetCheckDocument, FleetInventoryDocument
    from linproof.health.inventory import InventoryDocument
    from linproof.health.results import CheckDocument
    from linproof.hpl.plan.answer import PlanDocument
    from linproof.hpl.result import Result, Results
    from linproof.hpl.tune.answer import TuneDocument
    from linproof.policy.requirement import Requirement
    from linproof.submission.document import SubmitDocument
    from linproof.workloads.measurement import Measurement, Progress

__all__ = [
    "BenchDocument",
    "CheckDocument",
    "CompareDocument",
    "DoctorDocument",
    "Finding",
    "FleetCheckDocument",
    "FleetInventoryDocument",
    "InventoryDocument",
    "LinproofError",
    "Measurement",
    "PlanDocument",
    "Progress",
    "ReportDocument",
    "Requirement",
    "Result",
    "Results",
    "SubmitDocument",
    "TuneDocument",
    "UsageError",
    "__version__",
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
    "submit",
    "tune",
]

# Each name is loaded on first use, so that a command imports only what it needs. The functions are in `api`.
_MODULES = {
    "LinproofError": "core.errors",
    "UsageError": "core.errors",
    "Finding": "core.finding",
    "Result": "hpl.result",
    "Results": "hpl.result",
    "Measurement": "workloads.measurement",
    "Progress": "workloads.measurement",
    "Requirement": "policy.requirement",
    "PlanDocument": "hpl.plan.answer",
    "BenchDocument": "benchmark.record",
    "TuneDocument": "hpl.tune.answer",
    "InventoryDocument": "health.inventory",
    "CheckDocument": "health.results",
    "FleetCheckDocument": "health.fleet.records",
    "FleetInventoryDocument": "health.fleet.records",
    "ReportDocument": "burnin.report.document",
    "CompareDocument": "comparison.document",
    "SubmitDocument": "submission.document",
    "DoctorDocument": "doctor.answer",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'linproof' has no attribute {name!r}")
    return getattr(import_module(f"linproof.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
