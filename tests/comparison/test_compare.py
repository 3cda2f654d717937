"""`linproof compare`, on each command's JSON and on burns."""

import copy
import json
import shutil
from pathlib import Path

import pytest
from figures import linked, sound_figures
from fleets import Fleet
from msgspec.structs import replace
from support import TESTS, in_process

import linproof
from linproof.benchmark.options import BenchOptions
from linproof.benchmark.record import Bench
from linproof.cli.compare import comparison_text
from linproof.comparison.answer import Comparison
from linproof.comparison.reading import read_sides
from linproof.core.finding import Finding
from linproof.hardware.recorded import recorded_node
from linproof.health.fleet.records import CheckedNode, FleetCheckDocument, FleetInventoryDocument, InventoriedNode
from linproof.health.results import Health
from linproof.policy.site import Policy
from linproof.workloads.verdicts.records import Node

STORED = TESTS / "stored"
RUN = json.loads((STORED / "run-format-1.json").read_text())
NEW_DRIVER = {"driver_version": "590.44.01"}


def write(name, document):
    Path(name).write_text(json.dumps(document, indent=2) if isinstance(document, dict) else document.to_json())
    return name


def compared(before, after, **options):
    return linproof.compare(write("before.json", before), write("after.json", after), **options)


def text(before="before.json", after="after.json"):
    return comparison_text(Comparison(*read_sides(before, after)))


def ids(found, *severities):
    return [each.id for each in found.findings if each.severity in (severities or ("fail", "warn"))]


def only(found, name):
    [finding] = [each for each in found.findings if each.id == name]
    return finding


def run(*rates, driver="580.65.06", limit=700.0, **changes):
    """Return the JSON of a run on two GPUs, with a result for each rate."""
    first = RUN["results"][0] | {"seconds": 10.0} | changes
    first["gpus"] = [gpu | {"driver_version": driver, "power_limit_watts": limit} for gpu in first["gpus"]]
    return copy.deepcopy(RUN | {"results": [first | {"gflops": rate} for rate in rates]})


def measured(fleet, host):
    for made in sound_figures(host, linked(fleet.boards[host])):
        speed = fleet.speeds[made.gpus[0]] if made.test == "gemm" else 1
        yield replace(made, value=made.value * speed * fleet.random.gauss(1, 0.004), digest=None)


def bench(fleet):
    found = Bench(BenchOptions(), Policy(), 1)
    for host in fleet.hosts:
        machine = replace(fleet.machine(host), gpus=tuple(linked(fleet.boards[host])))
        found.nodes[host] = Node.of(host, machine)
        found.configuration.append(recorded_node(host, machine))
        found.measurements += measured(fleet, host)
    return found.document()


def check(fleet, *, level="extended", findings=(), failed=(), silent=()):
    def node(host):
        if host in silent:
            return CheckedNode(host=host, verdict="incomplete")
        made = tuple(each for each in measured(fleet, host) if each.test == "gemm") if level == "extended" else ()
        verdict = "failed" if host in failed else "passed"
        return CheckedNode(host=host, machine=fleet.machine(host), verdict=verdict, measurements=made)

    verdict, nodes = "failed" if failed else "passed", tuple(map(node, fleet.hosts))
    return FleetCheckDocument(verdict=verdict, requirements=(), level=level, findings=findings, nodes=nodes)


def inventory(fleet):
    nodes = tuple(InventoriedNode(host=host, machine=fleet.machine(host)) for host in fleet.hosts)
    return FleetInventoryDocument(findings=(), nodes=nodes)


def update(fleet, hosts, factor=0.95, changes=NEW_DRIVER):
    for host in hosts:
        fleet.machines[host] = changes
        fleet.speeds |= {gpu.key: fleet.speeds[gpu.key] * factor for gpu in fleet.boards[host]}


def put(fleet, host, index, board):
    """Put a board in a slot."""
    slot = fleet.boards[host][index]
    fleet.boards[host][index] = replace(board, index=slot.index, pci_address=slot.pci_address)
    fleet.speeds.setdefault(board.key, 1)


def test_a_slower_run_is_set_beside_its_changed_settings():
    found = compared(run(100_000), run(95_000, driver="590.44.01", limit=600.0))
    assert (found.verdict, ids(found), found.figures[0].change) == ("worse", ["slower"], -0.05)
    assert "driver 580.65.06 -> 590.44.01, power limit 700 W -> 600 W" in only(found, "slower").evidence
    assert "scatter is assumed" in text()
    assert in_process("compare", "before.json", "after.json", "--json=out.json") == (1, "")
    assert Path("out.json").read_text() == found.to_json()


@pytest.mark.parametrize(
    ("before", "after", "options", "verdict"),
    [
        ([100], [98], {}, "unchanged"),
        ([100], [95], {"scatter": 3}, "unchanged"),
        ([100], [105], {}, "better"),
        ([100, 92, 107, 101], [95, 103, 88, 94], {}, "unchanged"),
        ([100, 100.1, 99.9] * 3, [97, 97.1, 96.9] * 3, {}, "worse"),
    ],
)
def test_a_run_is_judged_by_its_repeats_or_by_the_assumed_scatter(before, after, options, verdict):
    assert compared(run(*before), run(*after), **options).verdict == verdict


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"n": 300}, "N 257 against 300 in AFTER"),
        ({"nb": 32}, "NB 64 against 32"),
        ({"p": 2, "q": 1}, "grid 1x2 against 2x1"),
        ({"math": "emulated", "moduli": 14}, "math fp64 against emulated with 14 moduli"),
        ({"gpus": []}, "against CPUs"),
    ],
)
def test_unlike_runs_are_not_compared_and_that_is_no_pass(changes, reason):
    found = compared(run(100), run(100, **changes))
    assert (found.verdict, found.figures, reason in found.not_compared[0].reason) == ("not-comparable", (), True)
    assert in_process("compare", "before.json", "after.json")[0] == 1


@pytest.mark.parametrize(
    ("changes", "name"), [({"passed": False}, "finding-new"), ({"digest": "0"}, "silent-corruption")]
)
def test_a_wrong_answer_is_worse_at_any_speed(changes, name):
    found = compared(run(100), run(120, **changes))
    assert (found.verdict, name in ids(found, "fail")) == ("worse", True)


def test_a_run_of_the_first_release_is_compared_and_its_missing_settings_are_named():
    found = compared(RUN, run(RUN["results"][0]["gflops"] * 0.9))
    assert "BEFORE does not record: driver, power limit." in only(found, "slower").evidence


@pytest.mark.parametrize("make", [bench, check])
def test_all_boards_losing_with_the_driver_is_one_finding_and_a_board_that_lost_more_is_another(make):
    fleet = Fleet(16)
    before = make(fleet)
    update(fleet, fleet.hosts)
    fleet.speeds[fleet.units[3][1]] *= 0.95
    found = compared(before, make(fleet))
    assert ids(found) == ["shared-loss", "board-slower"]
    shared, own = found.findings[:2]
    assert (shared.hosts, "Suspect the driver" in shared.fix, "swap" in shared.fix.lower()) == (
        fleet.hosts,
        True,
        False,
    )
    assert "serial 1650000000003" in own.subject
    assert [(each.name, each.hosts) for each in found.configuration] == [("driver", fleet.hosts)]


def test_a_board_is_compared_with_itself_wherever_it_is():
    fleet = Fleet(16)
    slow, good, old = fleet.boards["node0001"][0], fleet.boards["node0002"][5], fleet.boards["node0001"][7]
    fleet.speeds[slow.key] = 0.93
    before = check(fleet)
    put(fleet, "node0001", 0, good)
    put(fleet, "node0002", 5, slow)
    put(fleet, "node0001", 7, replace(old, serial="999", uuid="GPU-new"))
    fleet.speeds["GPU-new"] = 0.9
    del fleet.boards["node0002"][7]
    found = compared(before, check(fleet))
    assert ids(found) == ["board-gone"]
    assert [(each.change, each.before.serial[-2:], each.after and each.after.serial[-2:]) for each in found.boards] == [
        ("gone", "15", None),
        ("replaced", "07", "99"),
        ("moved", "00", "00"),
        ("moved", "13", "13"),
    ]
    assert {each.count for each in found.figures} == {14}


@pytest.mark.parametrize(
    "identity",
    [
        lambda gpu: {"serial": "0"},
        lambda gpu: {"serial": "N/A"},
        lambda gpu: {"serial": f"card{gpu.index // 2}"},
        lambda gpu: {"serial": None},
    ],
    ids=["zero", "N/A", "two GPUs a card", "none"],
)
def test_boards_without_a_serial_of_their_own_are_followed_by_uuid(identity):
    fleet = Fleet(4)
    fleet.boards["node0001"] = first = [replace(gpu, **identity(gpu)) for gpu in fleet.boards["node0001"]]
    fleet.speeds[first[0].key], (one, _, other, _) = 0.8, first
    before = check(fleet)
    put(fleet, "node0001", 0, other)
    put(fleet, "node0001", 2, one)
    found = compared(before, check(fleet))
    assert (ids(found), [each.change for each in found.boards]) == ([], ["moved", "moved"])


def test_a_link_that_lost_lanes_is_compared_and_blamed():
    fleet = Fleet(2)
    before = Health("extended", fleet.machine("node0001"), (), tuple(measured(fleet, "node0001"))).document()
    fleet.change(unit := fleet.units[1], pcie_width=8)
    halved = (
        replace(made, value=made.value / 2) if (made.test, made.gpus) == ("host-bandwidth", unit[1:]) else made
        for made in measured(fleet, "node0001")
    )
    found = compared(before, Health("extended", fleet.machine("node0001"), (), tuple(halved)).document())
    assert "PCIe width x16 -> x8" in only(found, "board-slower").evidence


def test_checks_give_changed_verdicts_new_and_cleared_findings_and_silent_nodes():
    fleet, passive = Fleet(4, per_node=1), {"level": "passive"}
    ecc, xid = (
        Finding(name, "fail", host, "So.", "Mend it.") for name, host in (("ecc", "node0001"), ("xid", "node0002"))
    )
    before = check(fleet, **passive, findings=(ecc,), failed=["node0001"])
    found = compared(before, check(fleet, **passive, findings=(xid,), failed=["node0002"], silent=["node0004"]))
    assert [(each.id, each.severity, *each.hosts) for each in found.findings] == [
        ("node-silent", "fail", "node0004"),
        ("verdict-worse", "fail", "node0002"),
        ("finding-new", "fail", "node0002"),
        ("verdict-better", "info", "node0001"),
        ("finding-cleared", "info", "node0001"),
    ]


def test_a_failure_is_not_cleared_by_leaving_out_its_node_or_its_test():
    fleet, slow = Fleet(2, per_node=1), Finding("gemm-low", "fail", "node0002", "So.")
    before = check(fleet, findings=(slow,), failed=["node0002"])
    assert compared(before, check(fleet, level="passive")).verdict == "changed"
    fleet.hosts = fleet.hosts[:1]
    found = compared(before, check(fleet))
    assert (found.verdict, ids(found)) == ("changed", ["node-gone"])


def test_inventories_give_each_changed_setting_once_and_other_nodes_are_not_comparable():
    fleet = Fleet(24)
    before = inventory(fleet)
    assert compared(before, inventory(fleet)).verdict == "unchanged"
    update(fleet, fleet.hosts[1:], changes={"driver_version": "590\x1b[2J"})
    fleet.change(fleet.units[0], vbios="96.00.BC.00.01")
    found = compared(before, inventory(fleet))
    assert [(each.name, len(each.hosts), each.gpus) for each in found.configuration] == [
        ("driver", 2, None),
        ("vbios", 1, 1),
    ]
    assert (found.verdict, "\x1b" in text()) == ("changed", False)
    assert compared(before, inventory(Fleet(0, hosts=("a", "b")))).verdict == "not-comparable"


def test_many_nodes_with_many_faults_fit_on_a_screen():
    fleet = Fleet(400, per_node=2)
    before = check(fleet)
    update(fleet, fleet.hosts[:50])
    for _, key in fleet.units[101::10]:
        fleet.speeds[key] *= 0.8
    found = compared(before, check(fleet))
    assert ids(found) == ["shared-loss", *["board-slower"] * 30]
    assert len(text().splitlines()) <= 30
    assert "and 27 more board-slower" in text()


def test_burns_are_compared_as_folders_or_as_json():
    fleet = Fleet(16, between_runs=0.005)
    for name in ("one", "two"):
        fleet.burn(3, joint_rounds=1)
        write(f"{name}.json", linproof.report(fleet.save(name)))
        update(fleet, fleet.hosts[:1], 0.94)
    for names in (("one", "two"), ("one.json", "two.json"), ("one", "two.json")):
        found = linproof.compare(*names)
        assert ids(found, "fail") == ["shared-loss"], names
        assert (found.findings[0].subject, "590.44.01" in found.findings[0].evidence) == ("node0001, all 8 GPUs", True)
        assert "Swap" not in text(*names)
    assert "order-swapped" in ids(linproof.compare("two", "one"))


@pytest.mark.parametrize(
    "name",
    [*(f"{kind}-format-1.json" for kind in ("run", "bench", "check", "inventory", "report")), "campaign-format-1"],
)
def test_stored_results_are_unchanged_against_themselves_and_that_is_said(name):
    found = linproof.compare(STORED / name, STORED / name)
    assert (found.verdict, ids(found), found.not_compared) == ("unchanged", ["same-result"], ())


def test_a_collective_is_compared_at_the_largest_size_that_both_have():
    before = json.loads((STORED / "bench-format-1.json").read_text())
    [row] = [each for each in before["measurements"] if each["workload"] == "all-reduce"]
    before, after = (
        before | {"measurements": [row | {"bytes": size} for size in sizes]} for sizes in ((256, 512, 1024), (256, 512))
    )
    sizes = [each.parameters["size"] for each in compared(before, after).figures if each.workload == "all-reduce"]
    assert sizes == ["512 B"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (STORED / "bench-format-1.json", "It is from `linproof bench`, and .* is from `linproof run`"),
        (STORED / "plan-format-1.json", "it is that of `linproof plan`"),
        (json.dumps(RUN, indent=2)[:500].encode(), "is cut short"),
        (f"{json.dumps(RUN)}\n".encode() * 2, "It holds 2 JSON documents"),
        (json.dumps(RUN).encode("utf-16"), "UTF-16"),
        (b"WR11C2R4 1000 64 1 1 0.5 1.3e+00\n", "It holds no JSON"),
        (b"", "It holds no JSON"),
    ],
    ids=["another command", "plan", "cut", "two", "UTF-16", "text", "empty"],
)
def test_what_cannot_be_compared_is_refused_with_its_cause(content, words):
    shutil.copy(content, "after") if isinstance(content, Path) else Path("after").write_bytes(content)
    with pytest.raises(linproof.UsageError, match=words):
        linproof.compare(STORED / "run-format-1.json", "after")


def test_wrong_arguments_are_refused_and_an_input_is_never_overwritten():
    before = write("before.json", RUN)
    Path("empty").mkdir()
    for arguments in (
        [before],
        [before] * 3,
        [before, "absent"],
        ["empty", "empty"],
        [before, before, f"--json={before}"],
    ):
        assert in_process("compare", *arguments)[0] == 2, arguments
    assert json.loads(Path(before).read_text()) == RUN
