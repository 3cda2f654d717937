"""Linpack's rates against the absolute floors of a GPU, a node and the cluster."""

import math
import shlex
from collections.abc import Collection, Iterator
from statistics import median_high

from linproof.burnin.analysis.outcomes import NODE_SCALING, Asked, Found, Judged, Suspect, command_for
from linproof.burnin.analysis.outliers import level
from linproof.burnin.analysis.peers import SHORTEST_SECONDS, Causes, Peers, Unit
from linproof.burnin.loads import Load, Scope
from linproof.burnin.log import Log
from linproof.burnin.records import CLUSTER, StoredRun, UnitName
from linproof.burnin.runs import Runs
from linproof.cluster.records import hosts_finding
from linproof.core.finding import Severity
from linproof.core.text import count_of
from linproof.core.units import format_rate
from linproof.hardware.machine import Gpu
from linproof.policy.floors import Expectation, default_expectation, with_default
from linproof.policy.requirement import Status
from linproof.policy.site import Floor, highest_floor, stated
from linproof.workloads.linpack import Linpack

CLUSTER_NODES = "cluster-nodes"
# A run is also of full size if its matrix fills this much of the GPUs' memory, or if it takes this long.
_FULL_SHARE, _FULL_SECONDS = 0.6, 30
# A node's floor as a share of its GPUs' summed rates, and the N per GPU below which messages dominate.
_SHARE_OF_SUM, _LEAST_ORDER_PER_GPU = Floor(warn=0.7, fail=0.5), 32_768
# A solve of a smaller order is far from the data sheet's peak, even if no larger one fits.
_LEAST_ORDER_FOR_A_PEAK = 8192
# The median of this many units is the fleet's. A good GPU loses up to this share of its rate as it warms.
_LEAST_TO_SHARE, _LEAST_SHARED_LOSS = 4, 0.02
_FLEET_FIX = "Look for what they have in common: a power cap, locked clocks, the BIOS profile, the driver, the cooling."
_NODE_FIX = "Check NVLink, the Fabric Manager, ACS and the IOMMU: linproof check --level extended"
FABRIC_FIX = "Check GPUDirect RDMA and ACS (linproof config), and the routes that NCCL_DEBUG=INFO shows."


def _gpus_of(log: Log, run: StoredRun) -> list[Gpu]:
    if run.gpu:
        return [gpu] if (gpu := log.gpus.get((run.hosts[0], run.gpu))) else []
    return [gpu for host in run.hosts for gpu in log.gpus_of(host) if run.load.scope is not Scope.HOST]


def _is_full_size(log: Log, run: StoredRun) -> bool:
    memory = sum(gpu.memory_bytes or 0 for gpu in _gpus_of(log, run))
    return run.is_full_size or 8 * (run.n or 0) ** 2 >= _FULL_SHARE * memory > 0 or run.seconds >= _FULL_SECONDS


def _whole_node_load(log: Log, host: str) -> Load | None:
    """Return the load that gives the node's rate, or None if only the CPUs of a node with GPUs were loaded."""
    if gpus := log.gpus_of(host):
        return Load.NODE if gpus[1:] else Load.GPU
    return None if host in log.first and log.first[host].machine.gpus else Load.CPU


def expectation_of(log: Log, run: StoredRun, own: Floor | None = None) -> Expectation | None:
    """Return the rate expected of a solve: the site's `own` floor at full size, a learned limit or the default."""
    if run.load.workload is not Linpack or run.n is None:
        return None
    site, gpus, is_full_size = log.campaign.policy, _gpus_of(log, run), _is_full_size(log, run)
    if run.gpu and gpus and own is None:
        own = site.for_gpu(gpus[0]).linpack_gflops
    default = default_expectation(site, gpus, run.n, is_full_size=is_full_size and run.n >= _LEAST_ORDER_FOR_A_PEAK)
    return with_default(own if is_full_size else None, site.learned_for(run.hardware, run.n), default)


def below_floor(rate: float, expected: Expectation | None) -> tuple[Severity, str] | None:
    if expected and (low := expected.floor.missed_by(rate)):
        return low[0], f"below the floor of {format_rate(low[1])}, from {expected.source}"
    return None


def _held_to(log: Log, runs: Runs, own: Floor | None) -> Expectation | None:
    """Return the rate expected of these runs, or None if they are too short to be timed."""
    return expectation_of(log, runs[0], own) if runs[0].seconds >= SHORTEST_SECONDS else None


def _against(
    log: Log, name: str, unit: UnitName, runs: Runs, own: Floor | None, expected: Expectation | None
) -> Iterator[Found]:
    """Yield the outcome of these like runs, if a floor applies. `own` is the policy's floor."""
    sample, rate = runs[0], level(runs.rates)
    limits = log.campaign.policy.learned if len(sample.hosts) == 1 else ()
    learned = sorted((each for each in limits if each.hardware == sample.hardware), key=lambda each: each.n)
    evidence, measured = f"From {count_of(len(runs), 'run')} of N = {sample.n or 0:,}.", format_rate(rate)
    # The rate rises with N. So a run that is too short for the policy's floor can still meet it, but cannot fail it.
    unreached = own if own and not (expected and _is_full_size(log, sample)) else None
    if learned and not (expected and learned[0].n <= (sample.n or 0)):
        unreached = highest_floor(unreached, learned[0].linpack_gflops)
    has_failed = expected is not None and rate < (expected.floor.fail or 0)
    if unreached and not has_failed:
        asked = Asked(log, name, unreached.words(format_rate), by_policy=True)
        if rate >= (unreached.fail or unreached.warn or 0):
            yield asked.judged(unit, "met", measured, evidence, rate)
        else:
            reason = "Its runs were too small to be held to this floor."
            yield asked.not_shown(unit, reason, measured=f"{measured} at N = {sample.n or 0:,}")
    elif expected:
        asked = Asked(log, name, expected.floor.words(format_rate), by_policy=bool(own or learned))
        evidence += f" The floor is from {expected.source}."
        judged = asked.judged(unit, "failed" if has_failed else "met", measured, evidence, rate)
        yield judged._replace(limits=(expected,))


def _gpu_floor(log: Log, unit: UnitName) -> Floor | None:
    return stated(log.campaign.policy.for_gpu(gpu).linpack_gflops) if (gpu := log.gpu(unit)) else None


def _node_floor(log: Log, host: str) -> Floor | None:
    return stated(log.campaign.policy.for_host(host).linpack_gflops)


def unmeasured_floors(log: Log) -> Iterator[Judged]:
    """Yield every floor of the policy as not shown. The outcomes of runs replace these."""
    for host, checkup in log.first.items():
        units = [(host, gpu.key) for gpu in log.gpus_of(host) or checkup.machine.gpus]
        gpu_floors = [(Load.GPU.floor, unit, _gpu_floor(log, unit)) for unit in units]
        for name, unit, floor in (*gpu_floors, (Load.NODE.floor, (host, None), _node_floor(log, host))):
            if floor:
                asked = Asked(log, name, floor.words(format_rate), by_policy=True)
                yield asked.not_shown(unit, "No such run of Linpack is on record.", command_for(log))


def _floors_of(log: Log, load: Load, unit: UnitName) -> Iterator[tuple[str, UnitName, Floor | None]]:
    """Yield the requirements that apply to a unit's runs of this load, each with the policy's floor."""
    is_whole_node, node_floor = _whole_node_load(log, unit[0]) == load, _node_floor(log, unit[0])
    if load is Load.GPU:
        yield Load.GPU.floor, unit, _gpu_floor(log, unit)
    if load is Load.NODE or (is_whole_node and node_floor):
        yield Load.NODE.floor, (unit[0], None), node_floor
    elif load is Load.CPU:
        yield Load.CPU.floor, unit, None


def _since_learned(log: Log, peers: Peers) -> tuple[float, str]:
    """Return the share of their learned median that peers have kept. If they have all lost speed, add a sentence."""
    learned = log.campaign.policy.learned_for(peers.hardware, peers.n or 0)
    if not (learned and learned.median_gflops and len(peers.units) >= _LEAST_TO_SHARE):
        return 1, ""
    if (kept := peers.level / learned.median_gflops) > 1 - _LEAST_SHARED_LOSS:
        return 1, ""
    checkup = log.first.get(peers.units[0].name[0])
    now = checkup and checkup.machine.driver_version
    is_updated = learned.driver and now and now != learned.driver
    driver = f" The driver was {learned.driver}, and is {now}." if is_updated else ""
    return kept, f" The median of all is {1 - kept:.1%} lower than when the limit was learned.{driver}"


def unit_floors(log: Log, peers: Peers) -> Iterator[Found]:
    """Judge each unit's rate. If most are below a floor, or a loss of all has put some there, that is one finding."""
    lows: dict[tuple[str, Severity], list[tuple[Unit, str]]] = {}
    kept, loss = _since_learned(log, peers)
    by_the_loss: set[tuple[str, UnitName]] = set()
    for unit in peers.units:
        for name, whose, own in _floors_of(log, peers.load, unit.name):
            if own or not peers.overlap:
                expected = _held_to(log, unit.own_runs, own)
                yield from _against(log, name, whose, unit.own_runs, own, expected)
                if low := below_floor(unit.level, expected):
                    lows.setdefault((name, low[0]), []).append((unit, low[1]))
                    if loss and not below_floor(unit.level / kept, expected):
                        by_the_loss.add((name, unit.name))
    causes, title = Causes(log, peers), peers.load.label
    for (name, severity), found in lows.items():
        if len(found) > 1 and 2 * len(found) > len(peers.units):
            rate = format_rate(median_high(unit.level for unit, _ in found))
            evidence = f"{title} ({peers.title}) gave {rate} as the median of {len(found):,}, {found[0][1]}.{loss}"
            hosts = tuple(dict.fromkeys(unit.name[0] for unit, _ in found))
            yield hosts_finding(hosts, "fleet-slow", severity, evidence, _FLEET_FIX, name)
            continue
        if shared := [(unit, how) for unit, how in found if (name, unit.name) in by_the_loss]:
            evidence = f"{title} ({peers.title}) is {shared[0][1]}, on {len(shared):,} of {len(peers.units):,}.{loss}"
            hosts = tuple(sorted({unit.name[0] for unit, _ in shared}))
            yield hosts_finding(hosts, "fleet-slow", severity, evidence, _FLEET_FIX, name)
        for unit, how in (each for each in found if (name, each[0].name) not in by_the_loss):
            cause, whose = causes.explain(unit), unit.name if name == Load.GPU.floor else (unit.name[0], None)
            runs = count_of(len(unit.own_runs), "run")
            evidence = f"{title} gave {format_rate(unit.level)} over {runs}, {how}.{cause.evidence}"
            yield log.unit_finding(whose, cause.id, severity, evidence, cause.fix, name)
            if not unit.rerun_level:
                yield Suspect(peers.load, unit.name[0])


def node_scaling(log: Log, groups: list[Peers]) -> Iterator[Found]:
    """Compare each node with the sum of its GPUs. That shows a fault between GPUs even if all nodes have it."""
    alone = {unit.name: unit.level for peers in groups if peers.load is Load.GPU for unit in peers.units}
    asked = Asked(log, NODE_SCALING, _SHARE_OF_SUM.words(lambda share: f"{share:.0%} of its GPUs' sum"))
    lows: dict[Severity, dict[str, float]] = {}
    for unit in (unit for peers in groups if peers.load is Load.NODE for unit in peers.units):
        host, sample = unit.name[0], unit.runs[0]
        rates = [alone.get((host, gpu.key), 0) for gpu in log.gpus_of(host)]
        least_n = _LEAST_ORDER_PER_GPU * math.sqrt(len(rates))
        is_large = (sample.n or 0) >= least_n and sample.seconds >= SHORTEST_SECONDS
        if is_large and rates and all(rates) and not log.skips(host, NODE_SCALING):
            low = _SHARE_OF_SUM.missed_by(share := unit.level / sum(rates))
            status: Status = "failed" if low and low[0] == "fail" else "met"
            yield asked.judged(unit.name, status, f"{share:.0%}", "From Linpack on the node and on each GPU.", share)
            if low:
                lows.setdefault(low[0], {})[host] = share
    for severity, shares in lows.items():
        evidence = f"{Load.NODE.label} gave {median_high(shares.values()):.0%} of what its GPUs give alone."
        yield hosts_finding(tuple(shares), "node-scales-poorly", severity, evidence, _NODE_FIX, NODE_SCALING)


def cluster_floors(log: Log, fleet_nodes: int, explained: Collection[str]) -> Iterator[Found]:
    """Judge the cluster's size and its Linpack. `fleet_nodes` counts the nodes of all burns of the report.

    Unless the policy has a floor, a run with an `explained` host is passed over.
    """
    policy, hosts = log.campaign.policy.cluster, log.campaign.hosts
    if policy.nodes:
        asked = Asked(log, CLUSTER_NODES, f"{policy.nodes:,}", by_policy=True)
        if fleet_nodes >= policy.nodes:
            yield asked.judged(CLUSTER, "met", f"{fleet_nodes:,}", "From the hosts of the burns.")
        else:
            report = f"linproof report OTHERS {shlex.quote(log.folder)}"
            command = f"Name the burns of the other nodes too, oldest first: {report}"
            yield asked.not_shown(CLUSTER, "Not all nodes were burnt.", command, f"{fleet_nodes:,}")
    own, needed = stated(policy.linpack_gflops), policy.nodes or fleet_nodes
    if own:
        reason = f"No run of Linpack on all {count_of(needed, 'node')} is on record."
        command = command_for(log) if len(hosts) >= needed else "On all nodes: linproof burn --out NEW"
        yield Asked(log, Load.ALL.floor, own.words(format_rate), by_policy=True).not_shown(CLUSTER, reason, command)
    load = Load.ALL if hosts[2:] else Load.PAIR if hosts[1:] else _whole_node_load(log, hosts[0]) if hosts else None
    solves = log.runs.series([load] if load and (own or load is Load.ALL) else ())
    good = filter(None, (runs.good() for runs in solves))
    for runs in sorted(good, key=lambda runs: (len(runs.hosts), runs.figure.n or 0, runs.hosts)):
        count, used = len(runs.hosts), runs.hosts
        is_whole = count >= needed and all(_whole_node_load(log, host) for host in used)
        if (own and not is_whole) or (not own and any(host in explained for host in used)):
            continue
        expected = _held_to(log, runs, own)
        yield from _against(log, Load.ALL.floor, CLUSTER, runs, own, expected)
        if low := below_floor(rate := level(runs.rates), expected):
            evidence = f"{Load.ALL.label} gave {format_rate(rate)}, {low[1]}."
            yield hosts_finding((), "fabric-slow", low[0], evidence, FABRIC_FIX, Load.ALL.floor)
