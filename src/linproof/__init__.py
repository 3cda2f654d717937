"""linproof: a GPU-native High-Performance Linpack that proves a node or cluster fast and correct.

The names in `__all__` are the public interface. The submodules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from linproof.api.reading import read_results
    from linproof.core.errors import LinproofError, UsageError
    from linproof.core.finding import Finding
    from linproof.hpl.result import Result
    from linproof.hpl.run import run

__version__ = "0.1.0"
__all__ = ["Finding", "LinproofError", "Result", "UsageError", "__version__", "read_results", "run"]
# Each is loaded on first use, so that a command pays only for what it needs.
_HOMES = {
    "Finding": "core.finding",
    "LinproofError": "core.errors",
    "Result": "hpl.result",
    "UsageError": "core.errors",
    "read_results": "api.reading",
    "run": "hpl.run",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'linproof' has no attribute {name!r}")
    return getattr(import_module(f"linproof.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
