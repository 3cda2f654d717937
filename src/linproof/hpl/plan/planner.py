"""The planner: a pure function of the options and of the resources of the ranks."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from linproof.core.finding import Finding, failures
from linproof.core.text import count_of
from linproof.hardware.machine import Gpu
from linproof.hpl.dat.record import check_dat
from linproof.hpl.nvidia_variables import unmet_settings
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.checks import check_modes, check_ranks
from linproof.hpl.plan.folding import fold_findings
from linproof.hpl.plan.record import Plan, Rank
from linproof.hpl.plan.routes import expected_route, plan_routing, route_findings
from linproof.hpl.plan.shortage import shortage
from linproof.hpl.plan.sizing import Sizer
from linproof.hpl.plan.speed import speed_findings, timed_gflops
from linproof.hpl.problem import SolverOptions
from linproof.launch.affinity import check_affinity
from linproof.launch.binding import assign_gpus, binding_warnings, node_gpus, place_node
from linproof.launch.gpu_access import gpu_evidence, gpu_obstacle
from linproof.launch.resources import DeviceKind, RankResources, cores_within

# The most threads that the embedded OpenBLAS runs.
_MOST_THREADS = 64
# The limit for CPU ranks on a node: two for each core, but at least 32.
_MOST_RANKS_PER_CORE, _MOST_RANKS_ANYWAY = 2, 32


def choose_device(options: RunOptions, resources: Sequence[RankResources]) -> DeviceKind:
    if options.device == "auto":
        return "gpu" if any(map(gpu_evidence, resources)) else "cpu"
    return options.device


def plan_for_nodes(options: RunOptions, nodes: Sequence[RankResources]) -> Plan:
    """Plan for ranks that are not started yet. Each item of `nodes` holds all that one node offers."""
    on_gpus = choose_device(options, nodes) == "gpu"
    natural = [_natural_gpu_ranks(options, node) if on_gpus else natural_cpu_ranks(node) for node in nodes]
    wanted = options.ranks or options.ranks_needed or min(natural) * len(nodes)
    if on_gpus:
        # A number of ranks that the user gave is laid out even if too large, so that the refusal can describe it.
        most = _MOST_RANKS_ANYWAY * max(natural) if options.ranks else min(natural)
    else:
        most = max(_MOST_RANKS_ANYWAY, _MOST_RANKS_PER_CORE * min(len(node.cpus) for node in nodes))
    # A grid that needs only some of the GPUs fills whole nodes. A number of ranks that the user gave is spread.
    spread = min(len(nodes), math.ceil(wanted / most)) if on_gpus and not options.ranks else len(nodes)
    per_node = min(math.ceil(wanted / spread), most)
    resources = [node for node in nodes for _ in range(per_node)][:wanted]
    plan = make_plan(options, resources, nodes)
    if plan.dat and plan.nodes < len(nodes):
        evidence = f"It uses {plan.nodes} of the {len(nodes)} nodes."
        idle = Finding("nodes-idle", "warn", "the job", evidence, "Choose a larger grid, or leave it to linproof.")
        plan = replace(plan, findings=(*plan.findings, idle))
    if on_gpus and min(natural) < max(natural):
        poorest = nodes[natural.index(min(natural))]
        evidence = f"It has {count_of(len(poorest.gpus), 'GPU')} and other nodes have more, which they cannot use."
        uneven = Finding("uneven-nodes", "warn", poorest.host, evidence, "Look for its missing GPUs, or leave it out.")
        plan = replace(plan, findings=(*plan.findings, uneven))
    return plan


def _natural_gpu_ranks(options: RunOptions, node: RankResources) -> int:
    if options.affinity.gpus:
        return len(options.affinity.gpus)
    return max(len(node.gpus), 1) * options.ranks_per_gpu


def natural_cpu_ranks(node: RankResources) -> int:
    """Return one rank for each NUMA node if they are equal, and more if OpenBLAS could not use all their cores."""
    sizes = Counter(core.numa for core in cores_within(node, node.cpus))
    groups = len(sizes) if len(set(sizes.values())) == 1 else 1
    return groups * max(math.ceil(sizes.total() / groups / _MOST_THREADS), 1)


def make_plan(options: RunOptions, resources: Sequence[RankResources], nodes: Sequence[RankResources] = ()) -> Plan:
    """Plan for one rank on each item of `resources`. `nodes` are the whole nodes, if they are known."""
    device = choose_device(options, [*resources, *nodes])
    findings: list[Finding] = []
    if options.parsed_dat:
        findings += check_dat(options.parsed_dat, options.dat or "HPL.dat", is_mixed=options.is_mixed)
    findings += unmet_settings(options)
    if device == "gpu":
        findings += filter(None, map(gpu_obstacle, nodes or resources))
    elif options.device == "auto":
        evidence = "No NVIDIA GPU was found, so this runs on the CPU."
        findings.append(Finding("no-gpu", "info", resources[0].host, evidence))

    wanted = options.ranks_needed or options.ranks or len(resources)
    by_node: dict[int, list[int]] = {}
    for rank, each in enumerate(resources[:wanted]):
        by_node.setdefault(each.node, []).append(rank)
    node_resources = [[resources[rank] for rank in members] for members in by_node.values()]
    if not failures(findings):
        findings += (finding for node in node_resources for finding in check_affinity(options.affinity, node))
    if failures(findings):
        return Plan(device, "", fold_findings(findings))

    ranks, warnings = _place(options, resources, list(by_node.values()), device)
    routing = plan_routing(options, ranks)
    if len(ranks) < wanted:
        findings.append(shortage(options, node_resources, ranks, wanted, routing))
        return Plan(device, _hardware(ranks), fold_findings(findings))

    sizer = Sizer(options, ranks, routing)
    transport = expected_route(routing, ranks)
    dat = sizer.complete_dat()
    forecasts = tuple(map(sizer.forecast, dict.fromkeys(dat.shapes())))
    findings += warnings
    findings += _spare_ranks(options, resources, wanted)
    findings += route_findings(options, ranks, routing)
    findings += check_modes(options, ranks)
    findings += check_ranks(options, ranks, transport)
    # A size that does not fit is skipped, as netlib skips it, and the others run. Anything else stops all.
    refused = bool(failures(findings)) or all(forecast.fits is False for forecast in forecasts)
    findings += sizer.findings(forecasts)
    findings += speed_findings(ranks, sizer.rates(dat.grids[0]), options.part(SolverOptions))
    placements = tuple(rank.placement for rank in ranks)
    # A dgemm's rate is no measure for HPL-MxP.
    timed = None if options.is_mixed else timed_gflops(ranks)
    modes = options.part(SolverOptions), options.split if device == "gpu" else None, routing, timed
    return Plan(
        device, _hardware(ranks), fold_findings(findings), placements, transport, dat, forecasts, refused, *modes
    )


def _place(
    options: RunOptions, resources: Sequence[RankResources], nodes: Sequence[Sequence[int]], device: DeviceKind
) -> tuple[list[Rank], list[Finding]]:
    """Return the ranks that get a device, and the warnings about their binding."""
    ranks: list[Rank] = []
    warnings: list[Finding] = []
    for members in nodes:
        gpus: list[Gpu | None] = [None] * len(members)
        if device == "gpu":
            gpus = assign_gpus([resources[rank] for rank in members], options.ranks_per_gpu, options.affinity.gpus)
            members = [rank for rank, gpu in zip(members, gpus, strict=True) if gpu]
            gpus = [gpu for gpu in gpus if gpu]
        own = [resources[rank] for rank in members]
        placements = place_node(members, own, gpus, options.affinity)
        ranks += map(Rank, own, placements, gpus)
        warnings += binding_warnings(own, gpus, placements)
        if device == "gpu" and (idle := len(node_gpus(own)) - len({gpu.key for gpu in gpus if gpu})):
            evidence = f"{count_of(idle, 'GPU')} of this node will stay idle."
            fix = "Run one rank per GPU, as `linproof run` does."
            warnings.append(Finding("gpus-idle", "warn", own[0].host, evidence, fix))
    return sorted(ranks, key=lambda rank: rank.placement.rank), warnings


def _spare_ranks(options: RunOptions, resources: Sequence[RankResources], wanted: int) -> Iterator[Finding]:
    if len(resources) > wanted:
        evidence = f"{len(resources)} ranks were started and the largest grid takes {wanted}: the rest stay idle."
        nodes = len({each.node for each in resources[:wanted]})
        command = replace(options, ranks=None).command(resources[0].launcher, wanted, nodes)
        yield Finding("grid-rank-mismatch", "warn", "the job", evidence, f"Choose a larger grid, or run: {command}")


def _hardware(ranks: Sequence[Rank]) -> str:
    if ranks[0].gpu:
        gpus = {(rank.resources.node, rank.gpu.key): rank.gpu.name or "GPU" for rank in ranks if rank.gpu}
        return ", ".join(f"{count} x {name}" for name, count in Counter(gpus.values()).items())
    cpus = {(rank.resources.node, cpu) for rank in ranks for cpu in rank.placement.cpus}
    cores = min(sum(rank.placement.threads for rank in ranks), len(cpus) or 1)
    return f"{count_of(cores, 'core')} of {ranks[0].resources.machine.cpu_model or 'an unnamed CPU'}"
