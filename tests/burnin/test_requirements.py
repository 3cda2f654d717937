"""What a burn must show to pass: simulated campaigns that lack one thing each, and complete ones that pass."""

from pathlib import Path

import pytest
from fleets import MODEL, RATE, SECONDS, Fleet, named, saved, unmet
from msgspec.structs import replace
from nodes import policy
from support import document, finding, linproof

from linproof.burnin.loads import Load
from linproof.burnin.records import Ending, StoredRun, Trace
from linproof.burnin.report.report import Report
from linproof.cluster.records import Point
from linproof.policy.site import ClusterPolicy, Floor, GpuPolicy, Learned, NodePolicy, Policy
from linproof.workloads.measurement import Measurement


def row(report, name):
    return next(each for each in report.requirements if each.name == name)


def test_a_sound_fleet_meets_every_default_requirement_and_each_names_its_evidence():
    report = Fleet(32).report(joint_rounds=3)
    assert (report.verdict, named(report, "warn")) == ("passed", [])
    assert {each.name for each in report.requirements} >= {
        *("gpu-solves", "node-solves", "pair-solves", "cluster-solves", "host-memory", "link-data"),
        *("gpu-linpack", "link-bandwidth", "gpu-speed", "node-scaling", "gpu-count", "health", "sensors", "xids"),
        *("node-stays-up", "time-under-load", "stored-entries"),
    }
    assert all(each.evidence and each.required and each.measured != "nothing" for each in report.requirements)
    assert (row(report, "gpu-solves").asked_of, row(report, "node-solves").asked_of) == (32, 4)


def test_what_the_hardware_does_not_have_is_not_asked():
    names = {each.name for each in Fleet(1).report(joint_rounds=1).requirements}
    assert names.isdisjoint(("node-solves", "node-scaling", "pair-solves", "link-bandwidth", "cluster-solves"))


@pytest.mark.parametrize("test", ["host-bandwidth", "peer-bandwidth", "memory-bandwidth", "all-reduce"])
@pytest.mark.parametrize(("value", "status"), [(None, "not-shown"), (299, "failed"), (300, "met")])
def test_a_floor_for_bandwidth_needs_a_measurement(test, value, status):
    floor = Floor(fail=300)
    of_gpus = {} if test == "all-reduce" else {test.replace("-", "_"): floor}
    of_node = NodePolicy(all_reduce_bandwidth=None if of_gpus else floor)
    fleet = Fleet(2, policy=Policy(node=of_node, gpu=GpuPolicy(**of_gpus)))
    one, other = keys = tuple(key for _, key in fleet.units)
    groups = {"all-reduce": [keys], "peer-bandwidth": [keys, (other, one)]}.get(test, [(one,), (other,)])
    fleet.measurements["node0001"] = tuple(
        Measurement(test, each, value=value, unit="GB/s") for each in groups if value
    )
    report = fleet.report()
    assert unmet(report) == ([] if status == "met" else [(test, status)])
    found = row(report, test)
    assert (found.required, found.source) == ("at least 300.0 GB/s", "policy")
    assert ("--resume" in (found.command or "")) == (status == "not-shown")


@pytest.mark.parametrize(
    ("name", "table", "key", "sound", "other"),
    [
        ("driver-version", "node", "driver", "580", "570"),
        ("vbios", "gpu", "vbios", "96.00.99.00.01", "96.00.74.00.01"),
        ("power-limit", "gpu", "power_limit_watts", 700, 650),
        ("gpu-count", "node", "gpus", 8, 9),
    ],
)
def test_a_setting_of_the_policy_is_a_requirement(name, table, key, sound, other):
    def report(value):
        return Fleet(
            8, policy=Policy(**{table: (GpuPolicy if table == "gpu" else NodePolicy)(**{key: value})})
        ).report()

    assert (report(sound).verdict, row(report(sound), name).source) == ("passed", "policy")
    assert (unmet(report(other)), report(other).to_pull) == ([(name, "failed")], [])


def test_a_setting_that_was_not_read_is_not_shown():
    assert unmet(Fleet(8, policy=Policy(gpu=GpuPolicy(persistence=True))).report()) == [("persistence", "not-shown")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "floor", "expected"),
    [(86_016, 45_000, []), (86_016, 56_000, ["failed"]), (16_384, 45_000, []), (16_384, 56_000, ["not-shown"])],
)
def test_runs_that_are_too_small_can_meet_a_linpack_floor_but_are_never_passed_over(order, floor, expected):
    fleet = Fleet(8)
    fleet.order = order
    stricter = policy(f"[gpu]\nlinpack_gflops = {{ fail = {floor} }}")
    report = document("report", saved(fleet), stricter, status=len(expected))
    rows = [each for each in report["requirements"] if each["status"] != "met"]
    assert [(each["name"], each["status"], len(each["subjects"])) for each in rows] == [
        ("gpu-linpack", status, 8) for status in expected
    ]
    if expected == ["not-shown"]:
        assert rows[0]["command"] == f"linproof burn --resume --out out --policy {Path('policy.toml').resolve()}"


def test_runs_that_are_smaller_than_a_learned_limit_do_not_show_it():
    fleet = Fleet(8, policy=Policy(learned=(Learned(f"1 x {MODEL}", 86_016, Floor(1.2 * RATE, 1.1 * RATE)),)))
    fleet.order = 16_384
    assert unmet(fleet.report()) == [("gpu-linpack", "not-shown")]


@pytest.mark.parametrize(("words", "expected"), [("H100", []), ("H100 SXM", [("model-tables", "not-shown")])])
def test_a_table_of_the_policy_must_match_a_gpu(words, expected):
    assert unmet(Fleet(8, policy=Policy(model={words: GpuPolicy(ecc=True)})).report()) == expected


@pytest.mark.parametrize(
    ("name", "demand", "given"),
    [
        ("node-linpack", lambda rate: Policy(node=NodePolicy(linpack_gflops=Floor(fail=rate))), 0.9 * 8 * RATE),
        ("cluster-linpack", lambda rate: Policy(cluster=ClusterPolicy(None, Floor(fail=rate))), 0.9 * 24 * RATE),
        ("link-bandwidth", lambda rate: Policy(node=NodePolicy(link_bandwidth=Floor(fail=rate))), 46),
    ],
)
def test_the_policy_can_demand_linpack_of_a_node_and_the_cluster_and_bandwidth_of_a_link(name, demand, given):
    assert unmet(Fleet(24, policy=demand(0.9 * given)).report(joint_rounds=3)) == []
    assert unmet(Fleet(24, policy=demand(1.1 * given)).report(joint_rounds=3)) == [(name, "failed")]
    assert unmet(Fleet(24, policy=demand(0.9 * given)).report()) == [(name, "not-shown")]


def test_the_clusters_linpack_is_that_of_all_its_nodes():
    demand = Policy(cluster=ClusterPolicy(nodes=4, linpack_gflops=Floor(fail=RATE)))
    assert unmet(Fleet(32, policy=demand).report(joint_rounds=1)) == []
    short = [("cluster-linpack", "not-shown"), ("cluster-nodes", "not-shown")]
    assert unmet(Fleet(24, policy=demand).report(joint_rounds=1)) == short


def test_the_policy_can_demand_hours_with_no_failure():
    fleet = Fleet(2, policy=Policy(node=NodePolicy(hours_under_load=0.1)))
    assert unmet(fleet.report(40)) == []
    report = fleet.report(39)
    assert unmet(report) == [("hours-under-load", "not-shown")]
    assert row(report, "hours-under-load").command.endswith("--duration 0.1h")
    fleet.fault(lambda run: run.gpu == fleet.units[0][1], lambda run, number: {"error": "x"} if number == 9 else {})
    assert unmet(fleet.report(40)) == [("gpu-solves", "failed"), ("hours-under-load", "not-shown")]


def interrupted(fleet, meanwhile=lambda: None, *, cleanly=False):
    """A burn that is killed or stopped after two of its five rounds, and resumed."""
    fleet.begin(5 * SECONDS)
    fleet.run_loads(2)
    if cleanly:
        fleet.add(Ending("a signal"))
    meanwhile()
    fleet.resume()
    fleet.run_loads(3)
    return Report([fleet.end()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cleanly", "restarts", "expected"),
    [(False, True, [("node-restarted", "node0002", "")]), (False, False, []), (True, True, [])],
)
def test_a_node_that_restarts_under_load_has_failed_and_every_interruption_is_reported(cleanly, restarts, expected):
    fleet = Fleet(16)
    fleet.restart("node0002")
    report = interrupted(fleet, lambda: restarts and fleet.restart("node0002"), cleanly=cleanly)
    assert (named(report), report.verdict) == (expected, "failed" if expected else "passed")
    stored = document("report", fleet.save("out"), status=len(expected))
    [listed] = stored["campaigns"][0]["interruptions"]
    assert (listed["at"], listed["restarted"]) == (2 * SECONDS, ["node0002"] * restarts)
    assert ("a signal" if cleanly else "a kill or a crash") in finding(stored, "interrupted")["evidence"]
    assert "after 18 s of load" in linproof("report", "out").stdout


def test_a_gpu_that_is_gone_after_an_interruption_has_failed():
    fleet = Fleet(3)
    gone = fleet.units[1]
    report = interrupted(fleet, lambda: fleet.boards["node0001"].pop(1), cleanly=True)
    assert named(report) == [("gpus-missing", *gone)]


@pytest.mark.parametrize("errors", [0, 7])
def test_errors_that_only_the_trace_still_shows_count(errors):
    fleet = Fleet(3)
    host, key = fleet.units[2]
    trace = Trace({host: (Point(key, 64, 697, 1700, 100, 0, 0, errors, 1),)})
    report = interrupted(fleet, lambda: fleet.add(trace))
    assert named(report) == [("ecc-uncorrected", host, key)] * bool(errors)
    assert [each.uuid for each in report.to_pull] == [key] * bool(errors)


def test_a_node_that_joins_late_has_not_had_the_whole_time():
    fleet = Fleet(16)
    late = fleet.hosts[1]
    fleet.hidden = {gpu.key for gpu in fleet.boards[late]}
    report = interrupted(fleet, fleet.hidden.clear)
    assert (unmet(report), len(row(report, "time-under-load").subjects)) == ([("time-under-load", "not-shown")], 8)


@pytest.mark.slow
@pytest.mark.parametrize("given", [(), ("[node]\ngpus = 8",)])
def test_seven_of_eight_gpus_fail_with_or_without_a_policy(given):
    fleet = Fleet(24)
    options = [policy(text) for text in given]
    assert document("report", saved(fleet, "sound"), *options)["verdict"] == "passed"
    del fleet.boards["node0002"][5]
    first = document("report", saved(fleet), *options, status=1)["requirements"][0]
    assert (first["name"], first["status"], first["subjects"]) == ("gpu-count", "failed", ["node0002"])


@pytest.mark.parametrize("by_policy", [True, False])
def test_gpus_that_were_hidden_from_the_burn_are_not_shown(by_policy):
    fleet = Fleet(8, per_node=4, policy=Policy(node=NodePolicy(gpus=4 if by_policy else None)))
    assert unmet(fleet.report()) == []
    fleet.hidden = {key for _, key in fleet.units[1:4]}
    report = fleet.report()
    assert (unmet(report), row(report, "gpu-count").measured) == ([("gpu-count", "not-shown")], "1 loaded")


@pytest.mark.parametrize(("ends", "expected"), [(9, []), (1, [("command-runs", "failed")])])
def test_a_command_that_ends_once_and_then_hangs_has_failed(ends, expected):
    fleet = Fleet(1)
    fleet.begin(10 * SECONDS, ("./app",))
    for number in range(10):
        fleet.clock += SECONDS
        fleet.add(Trace({"node0001": (Point(fleet.units[0][1], 64, 697, 1700, 100),)}))
        if number < ends:
            fleet.add(StoredRun(Load.COMMAND, fleet.hosts, seconds=SECONDS, rate=3600 / SECONDS))
    report = Report([fleet.end()])
    assert (unmet(report), named(report)) == (expected, [("command-hung", "node0001", "")] * len(expected))


def without_points(fleet, first, last):
    add = fleet.add
    fleet.add = lambda entry: None if isinstance(entry, Trace) and first <= fleet.clock <= last else add(entry)


@pytest.mark.parametrize(("first", "last"), [(9, 18), (18, 27), (36, 45), (0, 45)])
def test_a_stretch_in_which_the_sensors_were_not_read_is_not_shown(first, last):
    fleet = Fleet(2)
    without_points(fleet, first, last)
    assert unmet(fleet.report()) == [("sensors", "not-shown")]


@pytest.mark.parametrize(("events", "expected"), [(True, []), (None, [("xids", "not-shown")])])
def test_without_the_kernels_log_the_xids_need_nvmls_events(events, expected):
    fleet = Fleet(2)
    fleet.machines["node0001"], add = {"kernel_log": None}, fleet.add

    def with_events(entry):
        if isinstance(entry, Trace):
            entry = Trace({"node0001": tuple(replace(each, xid_events=events) for each in entry.points["node0001"])})
        add(entry)

    fleet.add = with_events
    assert unmet(fleet.report()) == expected


@pytest.mark.parametrize(("share", "expected"), [(1 / 3, "fail"), (0.6, "warn"), (0.85, None)])
def test_nodes_that_all_give_little_of_their_gpus_sum(share, expected):
    fleet = Fleet(32)
    fleet.fault(lambda run: run.load == "node", lambda run, _: {"rate": run.rate / 0.92 * share})
    report = fleet.report(joint_rounds=3)
    found = [each.finding.severity for each in report.findings if each.finding.id == "node-scales-poorly"]
    assert (found, report.verdict) == ([expected] * bool(expected), "failed" if expected == "fail" else "passed")


@pytest.mark.parametrize(("rate", "expected"), [(27, "fail"), (37, "warn"), (46, None)])
def test_links_that_are_all_slow_are_held_to_their_ports_rate(rate, expected):
    fleet = Fleet(32)
    fleet.fault(lambda run: run.load == "link", lambda run, _: {"rate": run.rate / 46 * rate})
    report = fleet.report(joint_rounds=3)
    assert [(each.finding.id, each.finding.severity) for each in report.findings] == [("fabric-slow", expected)] * bool(
        expected
    )
    assert unmet(report) == [("link-bandwidth", "failed")] * (expected == "fail")


@pytest.mark.parametrize("watts", [500, 650])
def test_a_quarter_of_the_gpus_under_a_lower_limit_are_held_against_the_rest(watts):
    fleet = Fleet(32)
    for unit in (capped := fleet.units[::4]):
        fleet.speeds[unit[1]] *= 0.8
        fleet.change(unit, power_limit_watts=watts)
    report = fleet.report()
    assert [each for each in named(report) if each[0] == "slow-by-setting"] == [
        ("slow-by-setting", *unit) for unit in capped
    ]
    assert report.to_pull == []


def with_one_at(share, seed, policy=None):
    """Return a fleet with 3% between boards, with one GPU at this share of the median and the others above 94%."""
    fleet = Fleet(64, seed=seed, between_boards=0.03, policy=policy)
    fleet.speeds = {key: max(speed, 0.95) for key, speed in fleet.speeds.items()}
    fleet.speeds[fleet.units[9][1]] = share * sorted(fleet.speeds.values())[32]
    return fleet


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_gap_of_ten_percent_fails_whatever_the_scatter_between_boards(seed):
    fleet = with_one_at(0.9, seed)
    assert named(fleet.report(60)) == [("slow-unit", *fleet.units[9])]
    assert with_one_at(0.94, seed).report(60).verdict == "passed"


@pytest.mark.parametrize(
    ("percent", "share", "verdict"), [(12, 0.9, "passed"), (12, 0.86, "failed"), (6.5, 0.925, "failed")]
)
def test_the_policy_sets_the_gap(percent, share, verdict):
    fleet = with_one_at(share, 0, Policy(cluster=ClusterPolicy(slow_percent=percent)))
    report = fleet.report(60)
    assert (report.verdict, row(report, "gpu-speed").source) == (verdict, "policy")


def test_the_slowest_and_the_fastest_sound_h100_pass_side_by_side():
    fleet = Fleet(8, between_runs=0.005)
    fleet.speeds = dict(zip(fleet.speeds, [50_600 / RATE, *[53_600 / RATE] * 7], strict=True))
    assert fleet.report(20).verdict == "passed"


def test_runs_that_are_too_short_to_time_do_not_show_the_speed():
    fleet = Fleet(8)
    fleet.order, fleet.seconds = 4096, 0.1
    assert unmet(fleet.report()) == [("gpu-speed", "not-shown")]


def test_a_bad_ports_only_partner_is_not_failed_by_a_burn_that_was_interrupted():
    fleet = Fleet(48, policy=Policy(node=NodePolicy(link_bandwidth=Floor(fail=42))))
    fleet.fault(lambda run: "node0002" in run.hosts and run.port == "mlx5_1", lambda *_: {"rate": 11.4})
    fleet.begin(45)
    fleet.run_loads(3, joint_rounds=1, retries=0)
    fleet.add(Ending("a signal"))
    assert ("link-bandwidth", "not-shown") in unmet(Report([fleet.log]))
    fleet.resume()
    fleet.run_loads(3, joint_rounds=4)
    assert named(Report([fleet.end()])) == [("bad-link", "node0002", "")]
