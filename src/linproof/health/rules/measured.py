"""Judging what the active tests of a check measured."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from linproof.hardware.machine import Gpu
from linproof.health.results import CheckResult
from linproof.health.rules.judge import apply_rule
from linproof.health.rules.pcie import pcie_under_load
from linproof.health.rules.views import GpuView, NodeView, Rule
from linproof.policy.site import Policy
from linproof.workloads.linpack import Linpack
from linproof.workloads.measurement import Measurement
from linproof.workloads.pcie_under_load import PcieUnderLoad
from linproof.workloads.registry import WORKLOADS, workloads_at
from linproof.workloads.verdicts.figures import judge_figures
from linproof.workloads.verdicts.records import Node


def figures_with_floors(host: str, policy: Policy, gpus: Sequence[Gpu]) -> list[Measurement]:
    """Return a blank for each figure of these GPUs that has a floor in the policy. A burn runs Linpack as its load."""
    off, found = (Linpack.name, *(policy.for_host(host).skip or ())), list[Measurement]()
    for kind in (each for each in workloads_at("extended") if policy.has_active_floor and each.name not in off):
        for name in dict.fromkeys(gpu.name for gpu in gpus[: 1 if kind.is_collective else None]):
            # A floor is required even where the hardware has no such test, so these GPUs have every feature.
            [step, *_] = kind().steps([Gpu(0, name=name)] * 2)
            blanks = step.blanks(hosts=(host,), hardware="", detail="")
            stated = [each for each in blanks if kind.stated_floor(each, step.gpus, policy)]
            own = gpus[:1] if kind.is_collective else [gpu for gpu in gpus if gpu.name == name]
            found += (replace(each, gpus=(gpu.key,)) for gpu in own for each in stated)
    return found


def requirement_key(made: Measurement) -> tuple[str, tuple[str, ...]]:
    """Return the name of a measurement's requirement, and the GPU that it is asked of, unless it is the node's."""
    workload = WORKLOADS[made.test]
    return workload.requirement(made), made.gpus[: 0 if workload.is_collective else 1]


def unmeasured(asked: Iterable[Measurement], measurements: Iterable[Measurement], reason: str) -> list[Measurement]:
    """Return the blanks whose requirement has no measurement on their GPU, as skipped for this reason."""
    known = set(map(requirement_key, measurements))
    return [replace(each, skipped=reason) for each in asked if requirement_key(each) not in known]


def judge_measurements(node: NodeView, measurements: Sequence[Measurement], command: str) -> Iterator[CheckResult]:
    """Yield the results of the active tests. `command` is the command that would make a skipped measurement."""
    measured, figures = Node.of(node.host, node.machine), []
    for each in measurements:
        if each.test == PcieUnderLoad.name and not (each.skipped or each.has_failed):
            # A generation is judged against the link, and not against a floor.
            gpu, judge = measured.gpu(each.gpus[0]), partial(pcie_under_load, each.value)
            keys = {"pcie_generation": "generation {} or later"}
            rule = Rule(judge, "at most one generation slower", keys, source=f"the {each.test} test")
            yield from apply_rule(node, each.test, gpu, rule, GpuView(node, gpu))
        else:
            figures.append(replace(each, hosts=(node.host,)))
    # A check is too short to be sure that a GPU is slower than its peers.
    for verdict in judge_figures(figures, {node.host: measured}, node.site_policy, command, lambda made: "warn"):
        if outcome := verdict.outcome:
            board = measured.gpu(verdict.gpu) if verdict.gpu else None
            finding = verdict.fault.finding if verdict.fault else None
            skipped = outcome.evidence if outcome.status == "not-shown" else None
            yield CheckResult(verdict.made.test, outcome.subject, board, finding, skipped, outcome)
