"""docs/schemas: JSON Schemas of the commands' documents and of the policy, from the records.

The commands put documents together from records, and the classes here say how. Tests hold real output to them.
"""

import json
from typing import Literal, get_type_hints

import msgspec
from msgspec import Struct

from linproof.backends.comm.base import Transport
from linproof.burnin.report.tallies import Configuration, LoadTally, UnitTally
from linproof.core.finding import Finding
from linproof.hardware.machine import Machine
from linproof.hardware.nvidia.accounting import Process
from linproof.health.config.changes import Change
from linproof.health.rules.judge import CHECKS
from linproof.health.verdicts import Level
from linproof.hpl.dat.record import Dat
from linproof.hpl.plan.record import Forecast
from linproof.hpl.result import Result
from linproof.launch.binding import Placement
from linproof.launch.mpi_build import MpiBuild
from linproof.launch.resources import DeviceKind
from linproof.policy.requirement import FinalVerdict, Requirement
from linproof.policy.site import Policy
from linproof.workloads.base import Measurement

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_RECORDS = "records.json"
_FLOAT = {"anyOf": [{"type": "number"}, {"enum": ["nan", "inf", "-inf"]}]}


def _record(name, source=Struct, kept="", /, **added):
    """With the fields of `source` that are `kept`, and more."""
    types = get_type_hints(source)
    return msgspec.defstruct(name, [*((key, types[key]) for key in kept.split()), *added.items()])


class Document(Struct, kw_only=True):
    format: Literal[1]
    version: str
    findings: list[Finding]


class Run(Document):
    """`linproof run` and `xhpl`."""

    complete: bool
    results: list[Result]
    ranks: list[Placement]
    rate_verdict: Finding | None


class Plan(Document):
    """`linproof plan`."""

    device: DeviceKind
    math: Literal["fp64", "emulated"]
    transport: Transport | None
    tests: list[Forecast]
    ranks: list[Placement]
    machine: Machine | None
    dat: _record("Dat", Dat, "ns nbs grids threshold pmap output") | msgspec.UnsetType = msgspec.UNSET


class Inventory(Document):
    """`linproof inventory`."""

    machine: Machine
    mpi: MpiBuild | None


Skipped = _record("Skipped", check=str, subject=str, reason=str)


class Check(Document):
    """`linproof check`."""

    level: Level
    skipped: list[Skipped]
    passed: list[_record("Passed", check=str, subject=str)]
    measurements: list[Measurement]
    machine: Machine
    verdict: FinalVerdict | msgspec.UnsetType = msgspec.UNSET
    requirements: list[Requirement] = []


ShownChange = _record("Change", Change, "setting subject what needs lost_at_reboot by_hand", commands=list[str])


class Config(Document):
    """`linproof config`."""

    changes: list[ShownChange]
    made: list[ShownChange]
    skipped: list[Skipped]


class Usage(Document):
    """`linproof usage`."""

    processes: list[Process]


class AttributedFinding(Finding, frozen=True, kw_only=True):
    """A finding of a burn, and whom it is about."""

    hosts: list[str]
    uuid: str | None


class Campaign(Struct):
    id: str
    folder: str
    started: float
    duration: float
    seconds: float
    finished: bool
    command: list[str]
    runs: int
    loads: list[LoadTally]
    configurations: list[Configuration]
    interruptions: list[_record("Interruption", at=float, cause=str, restarted=list[str])] = []


class Board(Struct):
    uuid: str | None
    serial: str | None
    history: list[_record("Stay", UnitTally, "host gpu state n rate", campaign=str)]


class Report(Document):
    """`linproof report` and `linproof burn`."""

    verdict: FinalVerdict
    pull: list[_record("BoardToPull", UnitTally, "host gpu model serial uuid pci_address", reasons=list[str])]
    findings: list[AttributedFinding]
    campaigns: list[Campaign]
    units: list[UnitTally]
    boards: list[Board]
    requirements: list[Requirement] = []


class ReadResult(Result, frozen=True, kw_only=True):
    """A result from the report of any HPL."""

    file: str
    line: int
    verdict: Literal["passed", "failed", "unchecked", "invalid", "mixed-precision", "emulated"]
    best: bool


class Results(Document):
    """`linproof results`."""

    results: list[ReadResult]


class Diagnosis(Finding, frozen=True, kw_only=True):
    """A finding of the doctor, with the lines that show it."""

    proved: bool
    lines: list[_record("Quote", file=str, line=int, text=str)]


class Doctor(Document):
    """`linproof doctor`."""

    findings: list[Diagnosis]
    files: list[_record("FileRead", file=str, holds=list[Literal["log", "script", "dat"]])]
    collect: list[str]


_DOCUMENTS = (Run, Plan, Inventory, Check, Config, Usage, Report, Results, Doctor)


def rewritten(node, change):
    """With `change` applied to every object in it, from the inside out."""
    if isinstance(node, dict):
        return change({key: rewritten(value, change) for key, value in node.items()})
    return [rewritten(each, change) for each in node] if isinstance(node, list) else node


def _bare(node):
    """Without defaults, and without the records' names and docstrings, which speak to maintainers."""
    if "properties" in node:
        return {key: value for key, value in node.items() if key not in ("title", "description")}
    return {key: value for key, value in node.items() if key != "default"}


def _as_written(node):
    """NaN and infinity are strings, and the records write `Any` for a rare null."""
    node = _bare(node)
    if {} in node.get("anyOf", ()):
        return {"anyOf": [each or {"type": "null"} for each in node["anyOf"]]}
    return {"$ref": f"{_RECORDS}#/$defs/Float"} if node == {"type": "number"} else node


def _as_toml(node):
    """TOML has no null, and the policy takes no unknown key."""
    node = _bare(node)
    if "anyOf" in node:
        [node] = [each for each in node["anyOf"] if each != {"type": "null"}]
    return node | {"additionalProperties": False} if "properties" in node else node


def _schemas():
    _, records = msgspec.json.schema_components(_DOCUMENTS, ref_template=_RECORDS + "#/$defs/{name}")
    records = rewritten(records, _as_written)
    documents = {
        f"{kind.__name__.lower()}.json": {"description": kind.__doc__} | records.pop(kind.__name__)
        for kind in _DOCUMENTS
    }
    policy = rewritten(msgspec.json.schema(Policy), _as_toml)
    policy["$defs"]["NodePolicy"]["properties"]["skip"]["items"] = {"enum": list(CHECKS)}
    return {**documents, _RECORDS: {"$defs": {"Float": _FLOAT, **records}}, "policy.json": policy}


def _text(node, indent=""):
    """One line for each property."""
    if not isinstance(node, dict) or not {"properties", "$defs"} & node.keys():
        return json.dumps(node)
    inner = indent + "  "

    def block(lines, margin):
        return "{\n" + ",\n".join(f"{margin}  {json.dumps(key)}: {text}" for key, text in lines) + f"\n{margin}}}"

    def value(key):
        if key in ("properties", "$defs"):
            return block(((name, _text(each, inner + "  ")) for name, each in node[key].items()), inner)
        return json.dumps(node[key])

    return block(((key, value(key)) for key in node), indent)


def schema_texts():
    return {name: _text(_DIALECT | schema) + "\n" for name, schema in _schemas().items()}
