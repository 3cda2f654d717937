"""The JSON documents of `check` and `inventory` over many nodes."""

import contextlib
import json

import msgspec

from linproof.core.files import Document, to_json
from linproof.core.finding import Finding
from linproof.hardware.machine import Machine
from linproof.launch.mpi_library import MpiBuild
from linproof.policy.requirement import FinalVerdict, Requirement
from linproof.workloads.base import Level
from linproof.workloads.measurement import Measurement


class SlurmState(msgspec.Struct, frozen=True):
    """What sinfo says of a node that takes no jobs."""

    # Such as "drained", "draining" or "down".
    state: str
    reason: str
    # The node's name in Slurm.
    name: str = ""


class ListedNode(msgspec.Struct, frozen=True, kw_only=True):
    # The name by which it was asked for, or that its files give. No two nodes of a document have the same.
    host: str
    findings: tuple[Finding, ...] = ()
    # None for a node that is in service, and where Slurm was not asked.
    slurm: SlurmState | None = None
    # The files of a saved node.
    files: tuple[str, ...] = ()
    # None if the node did not answer, or if none of its files could be read.
    machine: Machine | None = None


class CheckedNode(ListedNode, frozen=True, kw_only=True):
    verdict: FinalVerdict
    requirements: tuple[Requirement, ...] = ()
    measurements: tuple[Measurement, ...] = ()


class InventoriedNode(ListedNode, frozen=True, kw_only=True):
    mpi: MpiBuild | None = None


def _line_of(node: ListedNode) -> str:
    # Few nodes have a NaN or a byte that is not UTF-8, and `to_json` takes four times as long in looking for them.
    with contextlib.suppress(ValueError):
        if r"\ud" not in (line := json.dumps(msgspec.to_builtins(node), allow_nan=False)):
            return line
    return to_json(node, as_unicode=True)


class _FleetDocument(Document, frozen=True, kw_only=True):
    def to_json(self) -> str:
        """Return the text that `--json` writes. Each node takes one line, since indenting would double the size."""
        fields = msgspec.structs.asdict(self)
        nodes = ",\n".join(f"    {_line_of(node)}" for node in fields.pop("nodes"))
        start = to_json(fields, indent=2, as_unicode=True).removesuffix("\n}")
        return f'{start},\n  "nodes": [\n{nodes}\n  ]\n}}\n'


class FleetCheckDocument(_FleetDocument, frozen=True, kw_only=True):
    COMMANDS = "`linproof check` of many nodes"

    verdict: FinalVerdict
    requirements: tuple[Requirement, ...]
    level: Level
    # Those of all nodes and of the fleet, the worst first.
    findings: tuple[Finding, ...]
    nodes: tuple[CheckedNode, ...]


class FleetInventoryDocument(_FleetDocument, frozen=True, kw_only=True):
    COMMANDS = "`linproof inventory` of many nodes"

    findings: tuple[Finding, ...]
    nodes: tuple[InventoriedNode, ...]
