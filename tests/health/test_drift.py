"""Nodes that differ from their peers, and the policy's demand that they do not."""

import random
from pathlib import Path

import pytest
from fleets import board
from machines import platform
from msgspec.structs import replace
from nodes import Node, faults, policy, requirement, skipped

from linproof.core.errors import UsageError
from linproof.hardware.machine import Core, Machine
from linproof.hardware.readings import Adapter, System
from linproof.health.drift import differences, judge_drift
from linproof.health.rules.judge import drains, judge
from linproof.health.rules.views import NodeView
from linproof.health.site_policy import lenient_policy, site_policy

A100 = "NVIDIA A100-SXM4-80GB"


def node(gpus=4, model=None, driver="580.65.06", cpu="Xeon 8480C", readings=None, **changes):
    boards = [board(index, index) for index in range(gpus)]
    boards = [replace(gpu, name=model or gpu.name, readings=replace(gpu.readings, **readings or {})) for gpu in boards]
    driver = driver if gpus else None
    machine = Machine(None, cpu, cores=(Core((0, 1), 0, 0),), gpus=tuple(boards), driver_version=driver)
    return replace(machine, system=System(), platform=platform(**changes))


def with_one_board(machine, **readings):
    last = machine.gpus[-1]
    return replace(machine, gpus=(*machine.gpus[:-1], replace(last, readings=replace(last.readings, **readings))))


def fleet(*machines, usual=5):
    """Return some usual nodes, n1 to n5, and then the given ones as odd1, odd2 and so on."""
    odd = {f"odd{number}": each for number, each in enumerate(machines, 1)}
    return {f"n{number + 1}": node() for number in range(usual)} | odd


def loaded(text):
    Path("policy.toml").write_text(text)
    return site_policy("policy.toml")


def same(*names):
    return f"[cluster]\nsame = {list(names)}\n"


def judged(machines, text=""):
    """Return each finding's id, severity and hosts, and the hosts of each requirement that is not met."""
    drift, unmet = judge_drift(machines, loaded(text)), {}
    for host, outcome in drift.outcomes:
        if outcome.status != "met":
            unmet.setdefault(f"{outcome.name} {outcome.status}", []).append(host)
    return [(each.id, each.severity, *hosts) for hosts, each in drift.findings], unmet


def evidence(machines):
    return [finding.evidence for _, finding in judge_drift(machines, loaded("")).findings]


@pytest.mark.parametrize(
    ("name", "odd", "value", "usual"),
    [
        ("driver", node(driver="570.1"), "570.1", "580.65.06"),
        ("vbios", with_one_board(node(), vbios="96.00.74.00.01"), "GPU 3 is 96.00.74.00.01", "96.00.99.00.01"),
        ("bios", node(bios_version="2.3.0"), "2.3.0", "2.4.1"),
        ("bmc", node(bmc_firmware="6.90"), "6.90", "7.10"),
        ("board", node(board="MB-2"), "MB-2", "MB-1"),
        ("nic-firmware", node(nic_firmware="28.39.1002"), "mlx5_0, mlx5_1 is 28.39.1002", "28.41.1000"),
        ("nics", node(adapters=()), "none", "2 x MT4129"),
        ("ofed", node(ofed="inbox"), "inbox", "24.10-1.1.4"),
        ("kernel", node(kernel="6.5.0"), "6.5.0", "6.8.0"),
        ("kernel-options", node(kernel_options=("iommu=on", "ro")), "is with iommu=on,", "is with iommu=pt."),
        ("kernel-options", node(kernel_options=("ro",)), "is without iommu=pt,", "is with iommu=pt."),
        ("cpu", node(cpu="Xeon 8468", microcode="0x1"), "Xeon 8468", "Xeon 8480C"),
        ("microcode", node(microcode="0x2b000461"), "0x2b000461", "0x2b000603"),
        ("governor", node(governor="powersave"), "powersave", "performance"),
        ("memory", node(memory_bytes=1983 << 30), "1,983.0 GiB", "2,015.0 GiB"),
        ("cpu-count", replace(node(), cores=(Core((0,), 0, 0),)), "1 thread,", "2 threads"),
        ("gpu-count", node(gpus=3), "3", "4"),
        ("power-limit", node(readings={"power_limit_watts": 650}), "650 W", "700 W"),
        ("ecc", node(readings={"ecc": False}), "off", "on"),
    ],
)
def test_an_odd_node_is_named_with_both_values_and_fails_only_if_the_policy_says(name, odd, value, usual):
    machines = fleet(odd)
    assert judged(machines) == ([(f"drift-{name}", "warn", "odd1")], {})
    assert judged(machines, same(name)) == ([(f"drift-{name}", "fail", "odd1")], {f"same-{name} failed": ["odd1"]})
    assert judged(machines, f'[cluster]\nmay_differ = ["{name}"]') == ([], {})
    [text] = evidence(machines)
    assert value in text and usual in text and "5 like nodes" in text
    assert [(each.name, each.hosts) for each in differences(machines)] == [(name, ("odd1",))]


def test_serials_a_few_megabytes_and_a_nodes_own_number_are_no_drift():
    generator = random.Random(1)
    machines = {
        f"n{at}": node(
            serial=f"S{at}",
            memory_bytes=(2015 << 30) + generator.randrange(-300 << 20, 300 << 20),
            kernel_options=("ro", f"slot={at}"),
        )
        for at in range(50)
    }
    assert judged(machines, same("hardware", "firmware", "software")) == ([], {})


def test_a_mixed_fleet_is_no_flood_and_each_kind_is_compared_with_itself():
    older = {"model": A100, "driver": "535.1", "cpu": "EPYC", "product": "OLD", "readings": {"vbios": "92.00"}}
    other = {"product": "XE-8", "bios_version": "1.0", "bmc_firmware": "1.00", "readings": {"vbios": "96.00.AA"}}
    login = node(gpus=0, product="1U", cpu="Xeon 4410", kernel="5.14", memory_bytes=1 << 37, adapters=())
    machines = fleet(*[node(bios_version="9", **older)] * 4, *[node(**other)] * 4, login, usual=8)
    assert [each[:2] for each in judged(machines)[0]] == [("drift-gpu-model", "info"), ("drift-server", "info")]
    assert judged(machines, same("firmware") + '[host.odd9]\nskip = ["drift"]')[1] == {}
    assert judged(machines, same("bios"))[1] == {"same-bios not-shown": ["odd9"]}
    # No hardware calls for another driver.
    assert judged(machines, same("driver"))[1] == {"same-driver failed": ["odd1", "odd2", "odd3", "odd4"]}
    machines["odd2"] = node(bios_version="8", **older)
    assert judged(machines)[0][2:] == [("drift-bios", "warn", "odd2")]


def test_an_even_split_names_both_values_and_passes_neither_side():
    machines = fleet(node(bios_version="2.3.0"), usual=1)
    assert evidence(machines) == ["The BIOS is 2.3.0, and on n1 it is 2.4.1. Neither is the more common."]
    assert judged(machines, same("firmware"))[1] == {"same-bios failed": ["odd1", "n1"]}


def test_every_odd_node_is_named_however_many_there_are():
    [(_, finding)] = judge_drift(fleet(*[node(kernel="6.5.0")] * 6, usual=9), loaded("")).findings
    assert finding.subject == "odd[1-6]"


def test_only_like_adapters_are_compared():
    storage = Adapter("mlx5_9", "MT41692", "MT_0000000884", "32.38.3056")
    both = replace(node(), platform=replace(platform(), adapters=(*platform().adapters, storage)))
    assert judged({"a": both, "b": both}, same("firmware")) == ([], {})


def test_a_stray_part_number_is_compared_but_a_second_batch_only_on_demand():
    batch = node(readings={"part_number": "B", "vbios": "96.00.BB"})
    usual = {f"n{at}": node(readings={"part_number": "A"}) for at in range(8)}
    assert evidence(usual | {"b": batch})[0].endswith("The part numbers differ too: B and A.")
    machines = usual | dict.fromkeys("bcde", batch)
    assert judged(machines) == ([], {})
    assert judged(machines, same("vbios"))[1] == {"same-vbios failed": list("bcde")}


@pytest.mark.parametrize(
    ("odd", "name"),
    [
        (node(bmc_firmware=None), "bmc"),
        (with_one_board(node(), vbios=None), "vbios"),
        (replace(node(), pci_gpus=tuple("abcde")), "vbios"),
        (replace(node(), gpus=(), pci_gpus=tuple("abcd")), "vbios"),
        (replace(node(), system=None, platform=None), "nic-firmware"),
    ],
)
def test_an_unread_value_is_no_difference_and_never_meets_the_policy(odd, name):
    assert judged(fleet(odd), same(name) + 'may_differ = ["gpu-count"]') == ([], {f"same-{name} not-shown": ["odd1"]})


def test_a_node_that_has_lost_all_its_gpus_is_no_login_node_unless_the_policy_says():
    machines = fleet(node(gpus=0))
    assert evidence(machines) == ["The GPU count is 0, and on 5 like nodes it is 4."]
    assert judged(machines, same("vbios"))[1] == {"same-vbios not-shown": ["odd1"]}
    assert judged(machines, same("vbios") + "[host.odd1]\ngpus = 0") == ([], {})


def test_a_node_whose_model_is_unread_is_still_compared():
    odd = replace(node(product=None, bios_version="1.0"), gpus=(), pci_gpus=tuple("abcd"))
    assert judged(fleet(odd))[0] == [("drift-bios", "warn", "odd1")]


def test_the_policys_value_is_the_right_one_and_hosts_with_their_own_are_meant_to_differ():
    machines = fleet(node(bios_version="3.0"))
    assert judged(machines, '[node]\nbios = "3.0"\n' + same("bios"))[1] == {"same-bios failed": list(machines)[:5]}
    assert judged(machines, '[host."odd*"]\nbios = "3.0"') == ([], {})


def test_the_policy_is_met_only_if_all_agree_in_any_order():
    for seed in range(40):
        generator = random.Random(seed)
        versions = generator.choices(["1", "2", "3", None], [12, 2, 1, 1], k=generator.randint(1, 7))
        machines = {f"n{at}": node(bios_version=version) for at, version in enumerate(versions)}
        shuffled = dict(generator.sample(list(machines.items()), len(machines)))
        unmet, again = (
            {key: set(hosts) for key, hosts in judged(each, same("bios"))[1].items()} for each in (machines, shuffled)
        )
        assert unmet == again
        assert (not unmet) == (len(versions) > 1 and len(set(versions)) == 1 and None not in versions)


def own_faults(machine, text):
    results = list(judge(NodeView(machine, loaded(text), is_live=True)))
    assert not any(drains(each.finding) for each in results if each.finding)
    statuses = {each.check: each.outcome.status for each in results if each.outcome and each.outcome.by_policy}
    return statuses, [each.finding for each in results if each.finding and "drift" in each.check + each.finding.id]


def test_the_parts_of_one_node_are_compared_with_each_other():
    adapters = (*platform().adapters, Adapter("mlx5_2", "MT4129", "MT_0000000838", "28.39.1002"))
    mixed = replace(node(), platform=replace(platform(), adapters=adapters))
    [warning] = own_faults(mixed, "")[1]
    assert warning.severity == "warn"
    assert warning.evidence == "The NIC firmware on mlx5_2 is 28.39.1002, and on mlx5_0, mlx5_1 it is 28.41.1000."
    assert own_faults(mixed, same("firmware"))[0] == {"drift": "failed"}
    assert own_faults(node(), same("firmware")) == ({"drift": "met"}, [])


def test_a_plain_check_and_a_prolog_work_under_a_demand_for_sameness():
    server = Node({}, {}).with_platform()
    report = server.document("check", policy(same("bios", "driver")))
    assert report["verdict"] == "passed" and requirement(report, "same-bios") is None
    assert "One node cannot show" in skipped(report, "drift")[0]
    server.become({}, {"VbiosVersion": "96.00.74.00.01"})
    assert "drift-vbios fail" in faults(server.document("check", policy(same("firmware")), status=1))
    assert server.linproof("check", "--prolog", policy(same("firmware"))).returncode == 0


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        (same("firmwear"), "Did you mean firmware?"),
        (same("nic_firmware"), "Did you mean nic-firmware?"),
        ('[cluster]\nmay_differ = ["govenor"]', "Did you mean governor?"),
        ('[cluster]\nsame = "firmware"', "Write a list"),
        ('[node]\nsame = ["bios"]', "Move it under [cluster]."),
        ("[node]\nbios = 2.4", "Put text in quotes"),
    ],
)
def test_a_mistake_is_named_and_an_unattended_check_keeps_the_rest(text, fix):
    with pytest.raises(UsageError) as error:
        loaded(f"{text}\n[gpu]\necc = true")
    assert fix in error.value.findings[0].fix
    salvaged, mistakes = lenient_policy("policy.toml")
    assert mistakes and salvaged.gpu.ecc and not salvaged.cluster.same_settings and salvaged.node.bios is None
