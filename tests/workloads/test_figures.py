"""Judging the figures of simulated nodes: by which standard, and with one finding for one fault."""

import pytest
from figures import linked, sound_figures
from fleets import Fleet
from msgspec.structs import replace

from linproof.policy.requirement import requirements_of, verdict_on
from linproof.policy.site import ClusterPolicy, Floor, GpuPolicy, LearnedRate, Policy
from linproof.workloads.measurement import Measurement
from linproof.workloads.power_swing import idle_seconds, phase_of
from linproof.workloads.verdicts.figures import judge_figures
from linproof.workloads.verdicts.records import Node

COPIES = ("host-bandwidth", "peer-bandwidth")
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all")


def findings_of(judged):
    return list(dict.fromkeys(each.fault.finding for each in judged if each.fault))


def verdicts(change=lambda made, gpus: {}, nodes=1, policy=None, more=()):
    """`change` gets each measurement and the numbers of its GPUs. It returns other fields, or a share of its value."""
    fleet, known, measured = Fleet(8 * nodes), {}, []
    for host in fleet.hosts:
        node = known[host] = Node.of(host, fleet.machine(host), gpus := linked(fleet.boards[host]))
        for made in sound_figures(host, gpus):
            new = change(made, [node.gpu(key).index for key in made.gpus])
            measured.append(replace(made, **new) if isinstance(new, dict) else replace(made, value=made.value * new))
    return judge_figures([*measured, *more], known, policy or Policy(), "again")


def found(*arguments, **options):
    findings = findings_of(verdicts(*arguments, **options))
    return [(each.id, each.severity, each.subject.partition(" (")[0]) for each in findings]


def test_sound_nodes_pass_and_each_figure_has_a_standard():
    judged = verdicts(nodes=2)
    assert (findings_of(judged), verdict_on(requirements_of(each.outcome for each in judged))) == ([], "passed")
    bases = {(each.made.test, each.made.variant): [limit.basis for limit in each.limits] for each in judged}
    assert {key for key, own in bases.items() if own != ["reference", "peers"]} == {
        ("host-bandwidth", "to-gpu-at-once"),
        ("host-bandwidth", "from-gpu-at-once"),
    }


def test_a_node_wide_fault_is_one_finding_and_fails_every_figure_that_shows_it():
    judged = verdicts(lambda made, gpus: 0.2 if made.test in COPIES + COLLECTIVES else 1)
    [finding] = findings_of(judged)
    assert (finding.subject, "GPUs 0-7" in finding.evidence, "ACS" in finding.fix) == ("node0001", True, True)
    assert sum(each.outcome.status == "failed" for each in judged) == 16 + 56 + 1


@pytest.mark.parametrize(
    ("is_slow", "subjects"),
    [
        (lambda gpus: 3 in gpus, ["GPU 3"]),
        (lambda gpus: gpus[0] == 3, ["GPU 3"]),
        (lambda gpus: gpus[1] == 3, ["GPU 3"]),
        (lambda gpus: 3 in gpus or 6 in gpus, ["GPU 3", "GPU 6"]),
        (lambda gpus: set(gpus) == {2, 5}, ["the link between GPU 2 and GPU 5"]),
        (lambda gpus: 0 in gpus or gpus == [5, 2], ["GPU 0", "the link between GPU 2 and GPU 5"]),
        (lambda gpus: gpus[0] // 4 != gpus[1] // 4, [""]),
    ],
)
def test_low_cells_of_the_matrix_are_explained_by_a_gpu_a_link_or_the_node_and_so_are_its_collectives(
    is_slow, subjects
):
    def change(made, gpus):
        return 0.4 if made.test in COLLECTIVES or (made.test == "peer-bandwidth" and is_slow(gpus)) else 1

    assert found(change) == [("peer-bandwidth-low", "fail", f"node0001, {each}".rstrip(", ")) for each in subjects]


@pytest.mark.parametrize(("share", "expected"), [(0.94, []), (0.9, ["warn"]), (0.86, ["fail"])])
def test_a_gpu_that_is_slow_in_every_precision_is_one_finding(share, expected):
    slow = found(lambda made, gpus: share if made.test == "gemm" and gpus == [5] else 1)
    assert slow == [("gemm-low", severity, "node0001, GPU 5") for severity in expected]


def test_a_fault_of_most_nodes_is_one_finding_and_that_of_one_node_is_its_own():
    def change(made, gpus):
        if made.test == "gemm":
            return 1 if made.hosts == ("node0004",) else 0.5
        return 0.8 if made.test == "all-gather" and made.hosts == ("node0004",) else 1

    most = "node0001, node0002, node0003"
    assert found(change, nodes=4) == [("gemm-low", "fail", most), ("all-gather-low", "fail", "node0004")]


def test_a_gpu_whose_bits_differ_from_its_peers_is_named_with_precision_and_seed():
    [finding] = findings_of(
        verdicts(lambda made, gpus: {"digest": "odd"} if (made.variant, gpus) == ("tf32", [2]) else 1)
    )
    assert (finding.id, "GPU 2 (serial 1650000000002" in finding.subject) == ("data-corrupted", True)
    assert "in TF32 gave wrong data: a different result from 7 identical runs, with seed 1" in finding.evidence
    assert "linproof bench gemm --here --precision tf32 --seed 1" in finding.fix


def test_wrong_copies_of_all_gpus_are_the_nodes_fault_and_wrong_products_each_boards():
    def wrong(test):
        return found(lambda made, gpus: {"wrong": "a bit"} if made.test == test else 1)

    assert (wrong("host-bandwidth"), len(wrong("gemm"))) == ([("data-corrupted", "fail", "node0001")], 8)


def test_the_policy_replaces_reference_and_peers_and_a_learned_limit_raises_the_floor():
    def judged(policy):
        halved = verdicts(lambda made, gpus: 0.5 if gpus == [1] else 1, policy=policy)
        own = [each for each in halved if each.made.variant == "bf16"]
        return [[limit.basis for limit in own[0].limits], own[0].outcome.status, own[1].outcome.status]

    assert judged(Policy(gpu=GpuPolicy(gemm_bf16_gflops=Floor(fail=300e3)))) == [["policy"], "met", "met"]
    learned = LearnedRate("gemm", "1 x NVIDIA H100 80GB HBM3", Floor(fail=700e3), "bf16")
    assert judged(Policy(learned_rate=(learned,))) == [["learned", "peers"], "failed", "failed"]


@pytest.mark.parametrize(
    ("rate", "size", "nodes", "status"),
    [
        (400, 33, 2, "met"),
        (400, 20, 2, "met"),
        (200, 33, 2, "failed"),
        (20, 20, 2, "not-shown"),
        (400, 33, 3, "not-shown"),
    ],
)
def test_the_clusters_floor_needs_all_nodes_to_be_met_and_a_large_size_to_be_failed(rate, size, nodes, status):
    whole = Measurement("all-reduce", ("a",), value=rate, hosts=("node0001", "node0002"), ranks=16, bytes=1 << size)
    policy = Policy(cluster=ClusterPolicy(nodes, all_reduce_bandwidth=Floor(fail=300)))
    outcome = verdicts(nodes=2, policy=policy, more=[whole])[-1].outcome
    assert (outcome.name, outcome.status, outcome.by_policy) == ("cluster-all-reduce", status, True)


@pytest.mark.parametrize(("first", "count"), [(0, 2), (0, 8), (16, 4), (40, 10), (0, 1000)])
def test_about_half_of_any_run_of_nodes_works_at_any_moment_of_the_power_swings(first, count):
    phases = [phase_of(first + each) for each in range(count)]
    for step in range(150):
        now = 1.79e9 + 0.0417 * step
        assert abs(sum(idle_seconds(now, phase) == 0 for phase in phases) - count / 2) <= count.bit_count() // 2
    assert sum(idle_seconds(1.79e9 + step / 100 + 0.001, phases[1]) == 0 for step in range(600)) in range(290, 311)
