"""linproof: a GPU-native High-Performance Linpack that proves a node or cluster fast and correct.

The names in `__all__` are the public interface. The submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from linproof.api.reading import read_results
    from linproof.api.running import run
    from linproof.records.errors import LinproofError, UsageError
    from linproof.records.finding import Finding
    from linproof.records.result import Result

__version__ = "0.1.0"
__all__ = ["Finding", "LinproofError", "Result", "UsageError", "__version__", "read_results", "run"]
# Each is loaded on first use, so that a command pays only for what it needs.
_HOMES = {
    "Finding": "records.finding",
    "LinproofError": "records.errors",
    "Result": "records.result",
    "UsageError": "records.errors",
    "read_results": "api.reading",
    "run": "api.running",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'linproof' has no attribute {name!r}")
    return getattr(import_module(f"linproof.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
