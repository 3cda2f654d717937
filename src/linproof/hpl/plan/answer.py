"""The answer of `linproof plan`: the plan for real or saved nodes, as JSON, an HPL.dat or a job script."""

import math
import os
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from linproof.backends.comm.base import Transport
from linproof.core.children import pass_to_stderr
from linproof.core.files import Document
from linproof.core.finding import Finding, failures
from linproof.hardware.machine import Machine
from linproof.hardware.saved import findings_for_a_plan, load_machine
from linproof.hpl.dat.layout import format_dat
from linproof.hpl.options import PlanOptions, RunOptions
from linproof.hpl.plan.planner import plan_for_nodes
from linproof.hpl.plan.record import Forecast, Plan
from linproof.hpl.problem import Math, Matrix, SolverOptions
from linproof.hpl.start import survey
from linproof.hpl.timed_gpus import with_timed_gpus
from linproof.launch.binding import Placement
from linproof.launch.resources import DeviceKind, identical_nodes, own_resources, saved_resources
from linproof.launch.scripts import SCRIPTS, Job
from linproof.launch.targets import find_target

# A job's time limit allows for generating and checking, a slower machine than the model's, and start-up.
_TIME_FACTOR, _START_UP_MINUTES, _UNKNOWN_MINUTES = 2, 10, 120
# A job's memory allows for the margins with which it plans again, and for each rank's libraries and buffers.
_MEMORY_FACTOR, _HOST_BYTES_PER_GPU_RANK, _HOST_BYTES_PER_CPU_RANK = 1.25, 8 << 30, 2 << 30


class DatValues(msgspec.Struct, frozen=True):
    """The values of an HPL.dat that matter to a plan."""

    ns: tuple[int, ...]
    nbs: tuple[int, ...]
    grids: tuple[tuple[int, int], ...]
    threshold: float
    pmap: Literal["row", "column"]
    output: str


class PlanDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof plan`"
    OPTIONAL_KEYS = ("dat", "emitted", "matrix")

    device: DeviceKind
    math: Math
    # The matrix of HPL-MxP, which is the math "mixed". None for any other run.
    matrix: Matrix | None = None
    transport: Transport | None
    tests: tuple[Forecast, ...]
    ranks: tuple[Placement, ...]
    findings: tuple[Finding, ...]
    machine: Machine
    # This is set only if an HPL.dat was given.
    dat: DatValues | msgspec.UnsetType = msgspec.UNSET
    # The script or HPL.dat, if `emit` asked for one. It is empty if the plan is refused.
    emitted: str | None = None


class Planning(NamedTuple):
    options: RunOptions
    plan: Plan
    # The machine of the first node.
    machine: Machine
    emitted: str | None

    def document(self) -> PlanDocument:
        plan, dat = self.plan, self.options.parsed_dat
        return PlanDocument(
            findings=plan.findings,
            device=plan.device,
            math=self.options.math,
            matrix=self.options.matrix if self.options.is_mixed else None,
            transport=plan.transport,
            tests=plan.forecasts,
            ranks=plan.placements,
            machine=self.machine,
            dat=msgspec.convert(dat, DatValues, from_attributes=True) if dat else msgspec.UNSET,
            emitted=self.emitted,
        )


def plan_run(asked: PlanOptions) -> Planning:
    """Plan for copies of one machine, or else for the nodes that a run from here would use."""
    options = replace(asked.part(RunOptions), json=None).with_dat()
    saved = None if asked.machine is None else load_machine(*asked.machine)
    if saved is None and asked.nodes is None:
        nodes = survey(target := find_target(options, os.environ), options, pass_to_stderr)
        nodes = with_timed_gpus(options, nodes[0], nodes) if target.is_here else nodes
    else:
        node = own_resources(os.environ) if saved is None else saved_resources(saved)
        nodes = with_timed_gpus(options, node, identical_nodes(node, asked.nodes or 1))
    plan = plan_for_nodes(options, nodes)
    if saved:
        notes = tuple(findings_for_a_plan(saved))
        plan = replace(plan, findings=(*notes, *plan.findings), refused=plan.refused or bool(failures(notes)))
    if asked.emit == "dat" and not plan.refused:
        plan = replace(plan, findings=(*plan.findings, *_flags_beside_dat(plan.solver)))
    return Planning(
        options, plan, nodes[0].machine, asked.emit and _emitted(asked.emit, options, plan, nodes[0].machine)
    )


def _flags_beside_dat(solver: SolverOptions) -> Iterator[Finding]:
    if flags := " ".join(solver.as_words()):
        evidence = f"An HPL.dat cannot hold {flags}. By itself it runs in FP64."
        yield Finding("dat-needs-flags", "warn", "--emit dat", evidence, f"Run it as: linproof run HPL.dat {flags}")


def _host_bytes_per_node(plan: Plan, machine: Machine) -> int:
    """Return the host memory that a job asks for: enough for its largest test, and no more than a node can grant."""
    tests = (test for test in plan.forecasts if test.fits is not False)
    matrix = max((test.host_bytes if plan.device == "gpu" else test.rank_bytes for test in tests), default=0)
    ranks = [each for each in plan.placements if each.node == plan.placements[0].node]
    reserve = _HOST_BYTES_PER_GPU_RANK if plan.device == "gpu" else _HOST_BYTES_PER_CPU_RANK
    wanted = len(ranks) * (int(_MEMORY_FACTOR * matrix) + reserve)
    return min(wanted, machine.available_bytes or wanted)


def _emitted(kind: str, options: RunOptions, plan: Plan, machine: Machine) -> str:
    if plan.refused or plan.dat is None:
        return ""
    if kind == "dat":
        return format_dat(plan.dat, plan.solver)

    def arguments(in_container: bool, launched: bool) -> list[str]:
        """Return the arguments of the job. Unset sizes stay unset, so the job adapts to the memory that it gets."""
        dat = options.dat and (f"./{os.path.basename(options.dat)}" if in_container else os.path.abspath(options.dat))
        # A scheduler's single task starts ranks of its own, unless --ranks forbids it.
        ranks = None if launched and len(plan.placements) > 1 else options.ranks
        trace = options.trace and (f"./{os.path.basename(options.trace)}" if in_container else options.trace)
        job = replace(
            options, dat=dat, trace=trace, device=plan.device, ranks=ranks, hosts=None, hostfile=None, here=False
        )
        return ["run", *job.as_words()]

    times = [forecast.seconds for forecast in plan.forecasts if forecast.seconds is not None]
    minutes = math.ceil(_TIME_FACTOR * plan.dat.repeats * sum(times) / 60) if times else _UNKNOWN_MINUTES
    job = Job(
        ranks=len(plan.placements),
        nodes=plan.nodes,
        gpus_per_node=plan.gpus_per_node,
        cores_per_node=sum(each.threads for each in plan.placements if each.node == 0),
        host_bytes_per_node=_host_bytes_per_node(plan, machine),
        minutes=minutes + _START_UP_MINUTES,
        folder=os.path.dirname(os.path.abspath(options.dat or "HPL.dat")),
        arguments=arguments,
    )
    return SCRIPTS[kind](job)
