"""Seeded campaigns with random faults. Less evidence or a stricter policy never gives a better verdict."""

import random
from pathlib import Path

import pytest
from burns import stored
from fleets import MODEL, ORDER, PORTS, RATE, SECONDS, Fleet
from msgspec.structs import replace

from linproof.burnin import store
from linproof.burnin.log import Log
from linproof.burnin.records import Checkup, Incident, StoredRun, Trace
from linproof.burnin.report.report import Report
from linproof.cluster.records import AttributedFinding, Point
from linproof.core.finding import Finding
from linproof.policy.site import Floor, GpuPolicy, Learned, Policy

pytestmark = pytest.mark.slow

RANK = {"failed": 0, "incomplete": 1, "passed": 2}
ROUNDS = 6


def once(fleet, concerns, **change):
    fleet.fault(concerns, lambda run, number: change if number == 1 else {})


def in_the_middle(fleet, entry):
    """Have the entry stored after the second round."""
    solve = fleet.solve_alone

    def solving(**options):
        solve(**options)
        if fleet.clock == 2 * SECONDS:
            fleet.add(entry)

    fleet.solve_alone = solving


def incident(kind, host, key):
    return Incident(
        AttributedFinding(Finding(kind, "fail", key, "It happened under load.", "Replace it."), (host,), key)
    )


# Each plants one fault on a GPU or its host.
FAULTS = {
    "slow": lambda fleet, host, key: fleet.speeds.update({key: 0.8}),
    "other bits": lambda fleet, host, key: once(fleet, lambda run: run.gpu == key, digest="1"),
    "crash": lambda fleet, host, key: once(fleet, lambda run: run.gpu == key, error="status 139"),
    "memory": lambda fleet, host, key: once(
        fleet, lambda run: (run.load, run.hosts) == ("memory", (host,)), wrong="1 changed word"
    ),
    "link": lambda fleet, host, key: fleet.fault(
        lambda run: run.port == PORTS[0] and host in run.hosts, lambda run, _: {"rate": 12}
    ),
    "xid": lambda fleet, host, key: in_the_middle(fleet, incident("xid-hardware", host, key)),
    "heat": lambda fleet, host, key: in_the_middle(fleet, incident("gpu-throttled", host, key)),
    "ecc": lambda fleet, host, key: in_the_middle(fleet, Trace({host: (Point(key, 60, uncorrected_errors=2),)})),
    "capped": lambda fleet, host, key: fleet.change((host, key), power_limit_watts=400),
    "gone": lambda fleet, host, key: fleet.boards[host].pop(),
}
CASES = [(fault, seed) for fault in (None, *FAULTS) for seed in range(2)]


def burnt(fault, seed, *, attempts=1):
    """Return the fleet after its burn, and the GPU that has the fault."""
    fleet = Fleet(8, per_node=2, seed=f"{fault} {seed}")
    fleet.repeats_failures, unit = True, fleet.random.choice(fleet.units)
    for host in fleet.hosts:
        fleet.restart(host)
    if fault:
        FAULTS[fault](fleet, *unit)
    fleet.begin(ROUNDS * SECONDS)
    for attempt in range(attempts):
        if attempt:
            fleet.resume()
        fleet.run_loads(ROUNDS // attempts, joint_rounds=3 if attempt == 0 else 0)
    assert Report([fleet.end()]).verdict == ("failed" if fault else "passed")
    return fleet, unit


def replayed(fleet, entries, policy=None):
    log = Log(replace(fleet.log.campaign, policy=policy or fleet.policy), "out")
    for entry in entries:
        log.add(entry)
    return log


@pytest.mark.parametrize(("fault", "seed"), CASES)
@pytest.mark.usefixtures("one_core")
def test_dropping_any_stored_entry_never_improves_a_verdict(fault, seed):
    fleet, _ = burnt(fault, seed, attempts=1 + seed)
    # Each entry has a file of its own, as in format 1, or else a whole batch is lost.
    whole = Report([store.load(fleet.save("out", one_by_one=not seed))]).verdict
    for name, text in stored().items():
        Path(name).unlink()
        verdict = Report([store.load("out")]).verdict
        assert verdict == "failed" if whole == "failed" else verdict != "passed", text
        Path(name).write_text(text)


def tighter(policy, chance):
    """Return the policy with one more requirement, or with a higher floor."""

    def raised(floor, least, most):
        """A site's first floor takes the default's place, so it starts above that."""
        return Floor(fail=chance.uniform(max(floor.fail if floor else 0, least), most))

    node, gpu, cluster = policy.node, policy.gpu, policy.cluster
    learned = Learned(f"1 x {MODEL}", chance.choice((ORDER // 2, ORDER, 2 * ORDER)), raised(None, 1, 1.1 * RATE))
    options = [
        ("node", "gpus", node.gpus or chance.choice((2, 2, 3))),
        ("node", "driver", node.driver or chance.choice(("580", "570"))),
        ("node", "gpu_model", "H100"),
        ("node", "rdma_ports", PORTS),
        ("node", "rdma_gigabits", max(node.rdma_gigabits or 0, chance.choice((200, 400, 800)))),
        ("node", "linpack_gflops", raised(node.linpack_gflops, RATE, 2 * RATE)),
        ("node", "link_bandwidth", raised(node.link_bandwidth, 33, 47)),
        ("node", "all_reduce_bandwidth", Floor(fail=300)),
        ("node", "hours_under_load", max(node.hours_under_load or 0, chance.uniform(0.001, 0.02))),
        ("gpu", "ecc", True),
        ("gpu", "vbios", gpu.vbios or chance.choice(("96.00.99.00.01", "97"))),
        ("gpu", "power_limit_watts", 700),
        ("gpu", "linpack_gflops", raised(gpu.linpack_gflops, 0.8 * RATE, 1.02 * RATE)),
        ("cluster", "nodes", max(cluster.nodes or 0, chance.choice((3, 4, 5)))),
        ("cluster", "linpack_gflops", raised(cluster.linpack_gflops, 4 * RATE, 8 * RATE)),
        ("cluster", "slow_percent", chance.uniform(1, cluster.slow_percent or 8)),
        ("model", None, {"A100": GpuPolicy(ecc=True)}),
        ("learned", None, policy.learned or (learned,)),
    ]
    table, key, value = chance.choice(options)
    return replace(policy, **{table: replace(getattr(policy, table), **{key: value}) if key else value})


@pytest.mark.parametrize(("fault", "seed"), CASES)
def test_tightening_the_policy_never_improves_a_verdict(fault, seed):
    fleet, _ = burnt(fault, seed)
    for _ in range(12):
        policy, before = Policy(), Report([fleet.log]).verdict
        for _ in range(5):
            policy = tighter(policy, fleet.random)
            verdict = Report([replayed(fleet, fleet.entries, policy)]).verdict
            assert RANK[verdict] <= RANK[before], policy
            before = verdict


@pytest.mark.parametrize(("fault", "seed"), CASES)
def test_killing_the_coordinator_never_gives_a_pass_and_a_resume_forgets_nothing(fault, seed):
    fleet, _ = burnt(fault, seed)
    entries, fleet.faults = fleet.entries, []
    for end in fleet.random.sample(range(len(entries)), 12):
        fleet.log, fleet.entries = replayed(fleet, entries[:end]), entries[:end]
        killed = Report([fleet.log]).verdict
        assert killed != "passed", end
        fleet.clock = fleet.log.spent
        fleet.resume()
        fleet.run_loads(ROUNDS, joint_rounds=3)
        assert killed != "failed" or Report([fleet.end()]).verdict == "failed", end


def lost_with(process, host, entry):
    """The entry as it is stored after the death of a process on this host, if it is at all."""
    if isinstance(entry, Trace) and process in ("agent", "sensors"):
        return replace(entry, points={name: points for name, points in entry.points.items() if name != host})
    if isinstance(entry, StoredRun) and host in entry.hosts and process in ("agent", "load"):
        return None if process == "agent" else replace(entry, rate=None, digest=None, wrong=None, error="signal 9")
    if isinstance(entry, Incident) and host in entry.attributed.hosts and process in ("agent", "sensors"):
        return None
    return None if isinstance(entry, Checkup) and entry.host == host and process == "agent" else entry


@pytest.mark.parametrize("process", ["agent", "sensors", "load"])
@pytest.mark.parametrize(("fault", "seed"), CASES)
def test_killing_a_process_on_a_node_never_gives_a_pass(process, fault, seed):
    """This holds even if the death is not noticed, and hides the fault."""
    fleet, (host, _) = burnt(fault, seed)
    for moment in range(1, ROUNDS):
        entries = (each if each.at < moment * SECONDS else lost_with(process, host, each) for each in fleet.entries)
        assert Report([replayed(fleet, filter(None, entries))]).verdict != "passed", moment


def narrower(fleet, fault, unit):
    """Ways to retest less than the fault needs: each changes the fleet, and gives the options of the burn."""
    host, key = unit
    on_a_gpu = fault not in ("memory", "link", "gone")
    yield lambda: {"repeats": fleet.random.randint(1, ROUNDS - 1)}
    yield lambda: {"command": ("./app",)}
    yield lambda: setattr(fleet, "hosts", tuple(each for each in fleet.hosts if each != host))
    if on_a_gpu:
        yield lambda: fleet.hidden.add(key)
        yield lambda: setattr(fleet, "order", int(fleet.random.uniform(0.1, 0.75) * ORDER))
    if fault == "link":
        yield lambda: setattr(fleet, "hosts", (host,))
    if fault == "memory":
        yield lambda: setattr(fleet, "memory_bytes", int(fleet.random.uniform(0, 0.75) * fleet.memory_bytes))
    if fault in ("memory", "link"):
        yield lambda: {"joint_rounds": 0}


def repaired(seed):
    fleet = Fleet(8, per_node=2)
    fleet.random = random.Random(seed)
    return fleet


@pytest.mark.parametrize(("fault", "seed"), [case for case in CASES if case[0]])
def test_a_shorter_or_narrower_retest_never_clears_a_failure(fault, seed):
    first, unit = burnt(fault, seed)
    whole = {"repeats": 3 * ROUNDS, "joint_rounds": 3}
    cleared = Report([first.log, repaired(seed).burn(**whole)]).verdict
    assert cleared == ("failed" if fault == "other bits" else "passed")
    for number, _ in enumerate(narrower(first, fault, unit)):
        retests = []
        for fleet in (repaired(seed), repaired(seed + 1)):
            options = list(narrower(fleet, fault, unit))[number]()
            retests.append(fleet.burn(**whole | (options or {})))
        assert Report([first.log, *retests]).verdict == "failed", number
