"""A comparison as JSON. Each change in a rate is a share: -0.05 is a loss of 5%."""

from typing import Literal, TypeAlias

import msgspec

from linproof.changes.scatter import Basis
from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.policy.requirement import FinalVerdict

ComparisonVerdict: TypeAlias = Literal["worse", "not-comparable", "better", "changed", "unchanged"]
Direction: TypeAlias = Literal["slower", "faster", "same"]


class ComparedSide(msgspec.Struct, frozen=True):
    file: str
    version: str
    started: float | None
    verdict: FinalVerdict | None
    nodes: int
    gpus: int


class ComparedRate(msgspec.Struct, frozen=True):
    """One GPU, link, node or group, where it is in AFTER."""

    hosts: tuple[str, ...]
    gpus: tuple[str, ...]
    serial: str | None
    port: str | None
    before: float
    after: float
    change: float
    direction: Direction


class ComparedFigure(msgspec.Struct, frozen=True, kw_only=True):
    """One kind of figure. Its values are medians over all that were compared."""

    workload: str
    variant: str | None
    parameters: dict[str, str]
    unit: str
    count: int
    before: float
    after: float
    change: float
    # How many of them have really moved.
    slower: int
    faster: int
    # The least loss that counts, for all together and for one alone, and what the scatter is known from.
    limit: float
    limit_of_one: float
    basis: Basis
    # Each of these is before and after.
    watts: tuple[float, float] | None
    clock_mhz: tuple[float, float] | None
    # Links between GPUs or nodes are listed only if they have moved.
    rates: tuple[ComparedRate, ...] = ()
    # In a run of HPL-MxP: the steps of refinement, before and after.
    iterations: tuple[int, int] | None = None


class NotCompared(msgspec.Struct, frozen=True):
    workload: str
    variant: str | None
    parameters: dict[str, str]
    # The side that has these figures.
    side: Literal["before", "after"]
    count: int
    reason: str


class ChangedSetting(msgspec.Struct, frozen=True):
    name: str
    label: str
    before: str
    after: str
    hosts: tuple[str, ...]
    # How many GPUs it changed on, if it is a GPU's setting.
    gpus: int | None


class PlacedBoard(msgspec.Struct, frozen=True):
    host: str
    gpu: int | None
    pci_address: str | None
    serial: str | None
    uuid: str | None


class ChangedBoard(msgspec.Struct, frozen=True):
    change: Literal["replaced", "moved", "gone", "new"]
    before: PlacedBoard | None
    after: PlacedBoard | None


class CompareFinding(Finding, frozen=True, kw_only=True):
    """A finding of a comparison, with the nodes that it is about."""

    hosts: tuple[str, ...] = ()


class CompareDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof compare`"

    verdict: ComparisonVerdict
    command: str
    before: ComparedSide
    after: ComparedSide
    findings: tuple[CompareFinding, ...]
    configuration: tuple[ChangedSetting, ...]
    boards: tuple[ChangedBoard, ...]
    not_compared: tuple[NotCompared, ...]
    figures: tuple[ComparedFigure, ...]
