"""A burn's verdicts on the workloads that it shares with `bench`: on simulated fleets, and on stand-ins for GPUs."""

import pytest
from burns import burning, failures, stored_runs
from fleets import Fleet, named, saved, unmet
from msgspec.structs import replace
from nodes import TINY, Node
from support import ON_CPU, finding, in_process

from linproof.burnin.loads import Load
from linproof.burnin.records import Incident
from linproof.burnin.report.report import Report
from linproof.burnin.runs import RunTable
from linproof.cluster.records import hosts_finding
from linproof.health.site_policy import site_policy
from linproof.policy.site import ClusterPolicy, Floor, GpuPolicy, Policy


def full(gpus=16, **options):
    return Fleet(gpus, between_runs=0.005, **options).with_benchmarks()


def slowed(share):
    return lambda run, _: {"rate": run.rate * share}


def test_a_sound_fleet_meets_a_requirement_for_each_figure():
    report = full().report(3, joint_rounds=3)
    assert (report.verdict, report.findings) == ("passed", [])
    names = {"gemm-fp8", "gemm-fp8-speed", "memory-speed", "peer-bandwidth", "power-swing", "cluster-all-to-all"}
    assert names <= {each.name for each in report.requirements}


def test_a_board_that_is_slow_in_every_load_is_one_finding_and_a_retest_clears_them_all():
    fleet = full()
    slow = fleet.units[3]
    fleet.speeds[slow[1]] = 0.7
    first = fleet.burn(3)
    assert named(Report([first])) == [("slow-unit", *slow)]
    assert {("gemm-int8", "failed"), ("gemm-bf16-speed", "failed"), ("gpu-speed", "failed")} <= set(
        unmet(Report([first]))
    )
    fleet.speeds[slow[1]] = 1
    assert Report([first, fleet.burn(3)]).verdict == "passed"
    assert Report([first, Fleet(16).burn(3)]).verdict == "failed"


def test_a_board_that_is_slow_in_one_precision_is_named_with_it():
    fleet = full()
    slow = fleet.units[9]
    fleet.fault(lambda run: (run.gpu, run.variant) == (slow[1], "fp8"), slowed(0.9))
    report = fleet.report(3)
    assert (named(report), unmet(report)) == ([("slow-unit", *slow)], [("gemm-fp8-speed", "failed")])
    assert "GEMM on each GPU (fp8) gave 1.1" in report.findings[0].finding.evidence


def test_a_board_that_slows_as_it_warms_in_one_precision_has_a_cooling_fault():
    fleet = full()
    hot = fleet.units[2]

    def warming(run, number):
        share = 1 - 0.03 * min(number, 4)
        return {"rate": run.rate * share, "temperature": 60 + 6 * min(number, 4), "clock_mhz": 1700 * share}

    fleet.fault(lambda run: (run.gpu, run.variant) == (hot[1], "bf16"), warming)
    assert named(fleet.report()) == [("cooling", *hot)]


def test_a_node_whose_gpus_are_all_slow_is_one_finding_and_no_board_is_pulled():
    fleet = full(24)
    fleet.speeds |= {key: 0.7 for host, key in fleet.units if host == "node0002"}
    report = fleet.report(3)
    assert (named(report), report.to_pull) == ([("slow-unit", "node0002", "")], [])


@pytest.mark.parametrize("change", [{"wrong": "a bit, with seed 2"}, {"digest": "odd"}])
def test_a_board_that_is_wrong_in_two_precisions_is_one_finding_that_no_retest_clears(change):
    fleet = full()
    bad = fleet.units[5]
    fleet.fault(lambda run: run.gpu == bad[1] and run.variant in ("tf32", "int8") and run.seed == 2, lambda *_: change)
    first = fleet.burn(3)
    [found] = Report([first]).findings
    assert (found.finding.id, found.gpu) == ("silent-corruption", bad[1])
    assert all(words in found.finding.evidence for words in ("in TF32", "in INT8", "with seed 2"))
    assert "--precision tf32 --seed 2" in found.finding.fix
    fleet.faults.clear()
    assert unmet(Report([first, fleet.burn(3)])) == [("gemm-int8", "failed"), ("gemm-tf32", "failed")]


def test_a_gpus_slow_links_explain_its_nodes_collectives_its_linpack_and_its_groups():
    fleet = full(32)
    host, key = fleet.units[10]
    fleet.fault(lambda run: run.load is Load.PEER and key in (run.gpu, run.peer), slowed(0.4))
    fleet.fault(lambda run: run.hosts == (host,) and run.load in (Load.NODE, Load.NODE_COLLECTIVES), slowed(0.4))
    fleet.fault(lambda run: run.load is Load.COLLECTIVES, slowed(0.4))
    fleet.begin(27)
    fleet.run_loads(3, joint_rounds=3)
    fleet.add(Incident(hosts_finding((host,), "collective-slow", "fail", "It slows its groups.")))
    report = Report([fleet.end()])
    assert (named(report), named(report, "warn")) == ([("peer-bandwidth-low", host, key)], [])
    assert {("all-reduce", "failed"), ("node-speed", "failed"), ("collective-speed", "failed")} <= set(unmet(report))


def test_a_figure_that_a_burn_lacks_is_not_shown_and_neither_is_a_floor_that_it_did_not_measure():
    fleet = full()
    fleet.burn(3)
    fleet.log.runs = RunTable(run for run in fleet.log.runs if (run.gpu, run.variant) != (fleet.units[0][1], "fp16"))
    assert unmet(Report([fleet.log])) == [("gemm-fp16", "not-shown")]
    floors = Policy(gpu=GpuPolicy(gemm_fp8_gflops=Floor(fail=1)), cluster=ClusterPolicy(all_gather_bandwidth=Floor(1)))
    assert unmet(Fleet(16, policy=floors).report()) == [("cluster-all-gather", "not-shown"), ("gemm-fp8", "not-shown")]
    assert full(policy=floors).report(3, joint_rounds=1).verdict == "passed"


def test_nodes_that_were_not_halved_to_the_end_have_not_shown_their_speed():
    log = full(32).burn(3, joint_rounds=1)
    log.runs = RunTable(run for run in log.runs if run.load is not Load.HALVING)
    assert unmet(Report([log])) == [("collective-speed", "not-shown")]


def test_a_workload_that_was_chosen_and_never_ran_is_not_shown():
    log = Fleet(1).burn()
    log.campaign = replace(log.campaign, workloads=("linpack", "peer"), is_chosen=True)
    assert unmet(Report([log])) == [("workloads", "not-shown")]


def test_limits_are_learned_for_each_figure_only_tighten_and_fail_a_fleet_that_has_declined(capfd):
    fleet = full()
    assert in_process("report", saved(fleet, repeats=3, joint_rounds=3), "--learn=site.toml") == (0, "")
    policy = site_policy("site.toml")
    assert len({(each.test, each.variant) for each in policy.learned_rate}) == 7 + 1 + 4 + 2 + 4
    assert "gemm bf16" in capfd.readouterr().out
    fleet.fault(lambda run: run.load is Load.HOST, slowed(0.88))
    assert in_process("report", saved(fleet, "later", repeats=3), "--learn=site.toml") == (0, "")
    hosts = [
        [each for each in own.learned_rate if each.test == "host-bandwidth"]
        for own in (policy, site_policy("site.toml"))
    ]
    assert hosts[0] == hosts[1]
    fleet.policy = policy
    assert named(fleet.report(3)) == [("host-bandwidth-low", "node0001", "")]


@pytest.mark.slow
def test_a_real_burn_runs_each_workload_on_stand_ins_and_names_a_flipped_bit():
    node = Node(TINY, TINY).with_cupy({1: "flips fp8"})
    chosen = "--workloads=gemm,memory,host,peer,all-reduce,all-to-all,power-swing"
    with burning("--here", "--duration=1s", chosen, env=node.env | {"STAND_IN_LIVE": "1"}) as burn:
        report = burn.report(1)
    assert [each.split()[::2] for each in failures(report)] == [["silent-corruption", "GPU-10000000-aaaa"]]
    assert f"with seed {stored_runs(variant='fp8')[0]['seed']}" in finding(report, "silent-corruption")["evidence"]
    assert [each["name"] for each in report["requirements"] if each["status"] == "failed"] == ["gemm-fp8"]
    assert {each["load"] for each in stored_runs()} == {
        "gemm",
        "gpu-memory",
        "host",
        "peer",
        "node-collectives",
        "power-swing",
    }
    assert {each["variant"] for each in stored_runs(load="node-collectives")} == {"all-reduce", "all-to-all"}
    assert all(each["rate"] >= 10 for each in stored_runs(load="power-swing"))
    assert len({each["seed"] for each in stored_runs(variant="fp64", gpu="GPU-00000000-aaaa")}) >= 3


@pytest.mark.timing
def test_linpacks_matrix_changes_by_round_and_a_resume_keeps_the_workloads():
    with burning(*ON_CPU, "--duration=4s", "--workloads=linpack") as burn:
        report = burn.report(0)
    solves = stored_runs()
    assert ({each["load"] for each in solves}, report["campaigns"][0]["workloads"]) == ({"cpu"}, ["linpack"])
    assert len({each["digest"] for each in solves}) == len({each["numerics"] for each in solves}) > 1
    status, error = in_process("burn", "--out=out", "--resume", "--workloads=gemm")
    assert (status, "Its load is linpack" in error) == (2, True)
