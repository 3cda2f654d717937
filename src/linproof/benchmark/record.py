"""What a bench has measured, its verdict, and its JSON document."""

import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

import msgspec
from msgspec.structs import asdict, replace

from linproof.backends.comm.collective import SweepRow
from linproof.benchmark.options import BenchOptions
from linproof.cluster.narrowing import COLLECTIVE_SPEED, HALVING_FINDINGS, KEEPS_UP
from linproof.cluster.records import AttributedFinding
from linproof.core.files import Document
from linproof.core.finding import Finding
from linproof.core.text import count_of
from linproof.core.units import format_cpus, format_value
from linproof.hardware.recorded import RecordedNode, merged_nodes
from linproof.policy.floors import Basis
from linproof.policy.requirement import FinalVerdict, Outcome, Requirement, requirements_of, verdict_on
from linproof.policy.site import Policy
from linproof.workloads.gemm import Gemm
from linproof.workloads.host_bandwidth import AT_ONCE, HostBandwidth, sharing_a_link
from linproof.workloads.measurement import Conditions, Measurement
from linproof.workloads.registry import WORKLOADS
from linproof.workloads.verdicts.figures import judge_figures
from linproof.workloads.verdicts.records import Node, Verdict

Rating: TypeAlias = Literal["good", "low", "failed", "unknown"]
# GPUs hold each other up if they get less than this share of their own rate when all copy at once.
_SHARED = 0.75


class Limit(msgspec.Struct, frozen=True):
    """What a figure was held to."""

    basis: Basis
    source: str
    warn: float | None
    fail: float | None


class BenchMeasurement(msgspec.Struct, frozen=True, kw_only=True):
    """One figure. A collective has one for each size, and only the largest is rated."""

    workload: str
    subject: str
    value: float
    unit: str
    correct: bool
    precision: str | None = None
    bytes: int | None = None
    ranks: int | None = None
    variant: str | None = None
    hosts: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    rating: Rating = "unknown"
    limits: tuple[Limit, ...] = ()
    digest: str | None = None
    conditions: Conditions | None = None
    route: str | None = None
    row: SweepRow | None = None


class Halving(msgspec.Struct, frozen=True):
    """The search for a node that slows or breaks a collective."""

    workload: str
    rounds: int
    # The nodes that took part, and those that were found at fault.
    hosts: tuple[str, ...]
    culprits: tuple[str, ...]


class BenchDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof bench`"
    OPTIONAL_KEYS = ("started", "configuration")

    verdict: FinalVerdict
    requirements: tuple[Requirement, ...]
    findings: tuple[Finding, ...]
    seed: int
    measurements: tuple[BenchMeasurement, ...]
    halving: Halving | None
    started: float | None = None
    configuration: tuple[RecordedNode, ...] = ()


def rating_of(verdict: Verdict) -> Rating:
    if verdict.trouble:
        return "failed" if verdict.trouble.severity == "fail" else "low"
    return "good" if verdict.limits and verdict.outcome and verdict.outcome.status == "met" else "unknown"


def _figures(verdict: Verdict, node: Node) -> Iterator[BenchMeasurement]:
    made = verdict.made
    if verdict.outcome is None:
        return
    is_pair, is_gemm = len(made.gpus) == 2 and not made.sweep, made.test == Gemm.name
    figure = BenchMeasurement(
        workload=WORKLOADS[made.test].bench_name or made.test,
        subject=f"{node.describe(made.gpus[0])} {made.detail}" if is_pair else verdict.outcome.subject,
        value=made.value or 0,
        unit=WORKLOADS[made.test].unit,
        correct=not made.wrong,
        precision=made.variant if is_gemm else None,
        ranks=made.ranks,
        variant=None if is_gemm else made.variant or None,
        hosts=made.hosts,
        gpus=() if made.hosts[1:] else made.gpus,
        digest=made.digest,
        conditions=made.conditions,
        route=", ".join(made.sweep.routes) or None if made.sweep else None,
    )
    limits = tuple(Limit(each.basis, each.source, **asdict(each.floor)) for each in verdict.limits)
    rated = replace(figure, rating=rating_of(verdict), limits=limits)
    if made.sweep is None and made.value is not None:
        yield rated
    for row in made.sweep.rows if made.sweep else ():
        own = rated if row.bytes == made.bytes and made.value is not None else figure
        yield replace(own, value=row.out_of_place.bus_bandwidth, correct=not row.wrong, bytes=row.bytes, row=row)


@dataclass
class Bench:
    """Everything that one run of `linproof bench` found. Its verdict is worked out once, at first use."""

    options: BenchOptions
    policy: Policy
    seed: int
    nodes: dict[str, Node] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    # What kept a GPU or node from its load, what happened under load, and what the halving found.
    incidents: list[AttributedFinding] = field(default_factory=list)
    halving: Halving | None = None
    # The settings of the nodes, as they were before the first workload.
    configuration: list[RecordedNode] = field(default_factory=list)
    started: float = field(default_factory=time.time)

    @cached_property
    def verdicts(self) -> list[Verdict]:
        command = shlex.join(["linproof", "bench", *replace(self.options, json=None).as_words()])
        return judge_figures(self.measurements, self.nodes, self.policy, f"Remove that obstacle, and then: {command}")

    def _outcomes(self) -> Iterator[Outcome]:
        yield from (each.outcome for each in self.verdicts if each.outcome)
        broken: dict[str, Finding] = {}
        for finding, hosts in ((each.finding, each.hosts) for each in self.incidents):
            if finding.severity == "fail" and finding.id in HALVING_FINDINGS:
                broken |= dict.fromkeys(hosts, finding)
            elif finding.severity == "fail":
                yield Outcome("health", finding.subject, "failed", "fit for load", finding.id, finding.evidence)
        for host in self.halving.hosts if self.halving else ():
            if found := broken.get(host):
                yield Outcome(COLLECTIVE_SPEED, host, "failed", KEEPS_UP, found.id, found.evidence)
            elif self.halving:
                source = f"From {count_of(self.halving.rounds, 'round')} of halving."
                yield Outcome(COLLECTIVE_SPEED, host, "met", KEEPS_UP, "none", source)

    @cached_property
    def requirements(self) -> list[Requirement]:
        return requirements_of(self._outcomes())

    @property
    def verdict(self) -> FinalVerdict:
        return verdict_on(self.requirements)

    def _shared_links(self) -> Iterator[Finding]:
        """Say which GPUs hold each other up. That is often by design, so it is said once for each kind of node."""
        copies = (each for each in self.measurements if each.test == HostBandwidth.name)
        rates = {(each.hosts, each.gpus, each.variant): each.value for each in copies if each.value}
        held: dict[str, dict[str, tuple[float, float]]] = {}
        for (hosts, keys, variant), rate in rates.items():
            if rate < _SHARED * (single := rates.get((hosts, keys, variant.removesuffix(AT_ONCE)), 0)):
                held.setdefault(hosts[0], {}).setdefault(keys[0], (rate, single))
        said = set()
        for host, own in held.items():
            gpus = list(map(self.nodes[host].gpu, own))
            groups = dict.fromkeys(format_cpus(each.index for each in sharing_a_link(gpu, gpus)) for gpu in gpus)
            cause = "They share a link, or the host's memory limits them."
            if len(groups) < len(gpus):
                cause = f"These groups each share a PCIe link: {'; '.join(groups)}."
            together, alone = (format_value(each, "GB/s") for each in min(own.values()))
            numbers = format_cpus(gpu.index for gpu in gpus)
            evidence = f"With all at once, GPUs {numbers} copy as little as {together} each, against {alone} alone."
            if (numbers, cause) not in said:
                said.add((numbers, cause))
                yield Finding("host-link-shared", "info", host, f"{evidence} {cause}")

    @cached_property
    def findings(self) -> list[Finding]:
        """One finding for each fault. Halving explains a bad collective, and a node's own links explain its groups."""
        faults = list(dict.fromkeys(each.fault for each in self.verdicts if each.fault))
        of_links = {each.fault for each in self.verdicts if len(each.made.gpus) > 1 and not each.made.hosts[1:]}
        failing = (each for each in faults if each in of_links and each.finding.severity == "fail")
        bad_alone = {host for each in failing for host in each.hosts}
        halved = [each for each in self.incidents if each.finding.id in HALVING_FINDINGS]
        is_narrowed = any(each.finding.severity == "fail" for each in halved)
        alone = {each.fault for each in self.verdicts if not each.made.hosts[1:]}
        found = [each.finding for each in self.incidents if not (each in halved and bad_alone.issuperset(each.hosts))]
        found += (each.finding for each in faults if each in alone or not is_narrowed)
        found += self._shared_links()
        return sorted(dict.fromkeys(found), key=lambda each: ("fail", "warn", "info").index(each.severity))

    def document(self) -> BenchDocument:
        figures = (figure for each in self.verdicts for figure in _figures(each, self.nodes[each.made.hosts[0]]))
        return BenchDocument(
            verdict=self.verdict,
            requirements=tuple(self.requirements),
            findings=tuple(self.findings),
            seed=self.seed,
            measurements=tuple(figures),
            halving=self.halving,
            started=self.started,
            configuration=merged_nodes(self.configuration),
        )
