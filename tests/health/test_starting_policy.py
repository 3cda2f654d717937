"""`linproof config --emit policy`."""

import re
import tomllib
from pathlib import Path

import pytest
from fleets import board
from machines import platform
from msgspec.structs import replace
from nodes import Node, faults, policy
from support import in_process, shared

from linproof.core.errors import LinproofError
from linproof.hardware.machine import Machine
from linproof.hardware.readings import Port, System
from linproof.health.config.starting_policy import starting_policy
from linproof.health.rules.judge import judge
from linproof.health.rules.views import NodeView
from linproof.health.site_policy import site_policy
from linproof.policy.site import Policy

ADAPTERS = ("mlx5_0", "mlx5_1", "mlx5_2")


def server(gpus=8, last_port=None, everywhere=None, last=None, **changes):
    """Return a saved node. The readings of `everywhere` are those of all GPUs, and those of `last` of only one."""
    usual = {"pcie_max_width": 16, "pcie_max_generation": 5, "persistence": True} | (everywhere or {})
    boards = [board(index, index) for index in range(gpus)]
    boards = [replace(gpu, readings=replace(gpu.readings, **usual)) for gpu in boards]
    boards[-1] = replace(boards[-1], readings=replace(boards[-1].readings, **last or {}))
    ports = [Port(name, 1, "ACTIVE", "LinkUp", 400, "InfiniBand") for name in ADAPTERS]
    system = System(ports=(*ports[:-1], replace(ports[-1], **last_port or {})))
    whole = platform(ADAPTERS, **changes)
    return Machine("n1", "Xeon", gpus=tuple(boards), driver_version="580.65.06", system=system, platform=whole)


def emitted(machine):
    """Return the policy, which must load and must be met by its node, with its text and its warnings."""
    text, warnings = starting_policy(NodeView(machine, Policy()))
    Path("emitted.toml").write_text(text)
    loaded = site_policy("emitted.toml")
    outcomes = [each.outcome for each in judge(NodeView(machine, loaded)) if each.outcome]
    assert {each.status for each in outcomes if each.by_policy} == {"met"}
    return loaded, text, " ".join(each.evidence for each in warnings)


def test_a_good_node_passes_its_own_policy_and_a_changed_one_does_not():
    node = Node({}, {}).with_platform(adapters=2)
    # A broken policy in its usual place must not keep a new one from being written.
    Path("broken.toml").write_text("[")
    done = node.linproof("config", "--emit", "policy", env={"LINPROOF_POLICY": "broken.toml"})
    assert (done.returncode, done.stderr) == (0, "")
    tables = tomllib.loads(done.stdout)
    assert (tables["node"]["gpus"], tables["node"]["rdma_ports"]) == (2, ["mlx5_0:1", "mlx5_1:1"])
    assert {"bios", "bmc", "vbios", "nic-firmware", "driver", "kernel"} <= set(tables["cluster"]["same"])
    assert node.document("check", policy(done.stdout))["verdict"] == "passed"
    node.with_platform(adapters=2, bios="2.3.0", memory_kib=2_047_000_000)
    found = faults(node.document("check", policy(done.stdout), status=1))
    assert found == ["bios-differs fail", "memory-differs fail"]


def test_every_line_that_is_only_suggested_can_be_put_in_force():
    loaded, text, warnings = emitted(server())
    assert (warnings, loaded.gpu.power_limit_watts, loaded.gpu.nvlinks, loaded.node.rdma_gigabits) == ("", 700, 18, 400)
    Path("all.toml").write_text(re.sub(r"(?m)^# (?=\w+ = |\[)", "", text))
    whole = site_policy("all.toml")
    assert (whole.node.kernel, whole.cluster.nodes, whole.for_host("login1").gpus) == ("6.8.0", 64, 0)


@pytest.mark.parametrize(
    ("machine", "key", "words"),
    [
        (server(gpus=7), "gpus", "holds 8"),
        (server(everywhere={"pcie_width": 8}), "pcie_width", "x8 of x16"),
        (server(last={"pcie_width": 8}), "pcie_width", "16, 8"),
        (server(everywhere={"pcie_max_generation": 4}), "pcie_generation", "can do 5"),
        (server(everywhere={"nvlinks_up": 16}), "nvlinks", "16 NVLinks"),
        (server(everywhere={"power_limit_watts": 500}), "power_limit_watts", "default is 700"),
        (server(everywhere={"default_power_limit_watts": None}), "power_limit_watts", "not known"),
        (server(everywhere={"ecc": False}), "ecc", "ECC is off"),
        (server(last={"vbios": "96.00.74.00.01"}), "vbios", "96.00.74.00.01"),
        (server(last_port={"state": "DOWN"}), "rdma_ports", "mlx5_2:1 is DOWN"),
        (server(last_port={"gigabits": 200}), "rdma_ports", "200 Gb/s"),
        (server(dimms=(65536,) * 31), "memory_gib", "31 DIMMs"),
    ],
)
def test_a_fault_does_not_become_the_rule(machine, key, words):
    loaded, text, warnings = emitted(machine)
    assert getattr(loaded.node, key, None) is None and getattr(loaded.gpu, key, None) is None
    assert f"\n# {key} = " in text and words in warnings


def test_a_port_that_no_default_check_minds_is_still_named():
    loaded, _, warnings = emitted(server(last_port={"state": "DOWN", "link_layer": "Ethernet"}))
    assert loaded.node.rdma_ports == ("mlx5_0:1", "mlx5_1:1") and "mlx5_2:1 (DOWN)" in warnings


def test_a_node_with_a_lost_gpu_gives_no_policy():
    machine = server()
    with pytest.raises(LinproofError, match="out of order"):
        emitted(replace(machine, gpus=(replace(machine.gpus[0], error="GPU is lost"), *machine.gpus[1:])))


@pytest.mark.parametrize(
    "odd", ['1"\n[gpu]\necc = false\n#', "a\\b\x1b[2J\x7f\x9b", "é\u2028😀", "x\udcff", "{0} @SKIP@"]
)
def test_odd_text_stays_text(odd):
    machine = replace(server(bios_version=odd, kernel=odd), host=odd)
    second = replace(machine.gpus[-1], name=f"T400 {odd}")
    loaded, text, warnings = emitted(replace(machine, gpus=(*machine.gpus[:-1], second)))
    assert loaded.node.bios == odd or "bios is only a comment" in warnings
    assert loaded.gpu.ecc is None and len(loaded.model) == 2 and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["8xh100.xml", "4xgb200.xml", "1xt4.xml"])
def test_a_real_saved_node_passes_its_own_policy(name, capfd):
    path = str(shared(f"samples/machines/smi-xml/{name}"))
    assert in_process("config", "--emit", "policy", "--machine", path)[0] == 0
    written = capfd.readouterr().out
    assert tomllib.loads(written)["node"]["gpus"] == int(name[0])
    assert in_process("check", "--machine", path, policy(written))[0] == 0
