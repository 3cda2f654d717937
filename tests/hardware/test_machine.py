"""Reading machines: a live one from a small /sys of our own, and saved ones."""

import json
import random
import sys
from pathlib import Path

import pytest
from machines import resources, server, stand_in_gpus, with_gpu
from msgspec.structs import replace
from saved_files import HWLOC, MATRIX, SMI
from support import TESTS, command, document, finding, linproof, shared

from linproof import UsageError
from linproof.core.files import to_json
from linproof.core.units import format_cpus, parse_cpus
from linproof.hardware import limits
from linproof.hardware.machine import Distance, MigDevice
from linproof.hardware.nvidia.visibility import visible_gpus
from linproof.hardware.saved import load_machine
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import plan_for_nodes
from linproof.launch.resources import identical_nodes


def tree(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    return Path.cwd()


def loaded(text):
    Path("machine").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_machine("machine")


def test_a_live_machine_is_put_together_from_sysfs_and_nvml():
    switch = "sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0"
    devices = {
        f"{switch}/0000:12:00.0/0000:1a:00.0": ("0x10de", "0x030200", 0, "0,2"),
        f"{switch}/0000:12:01.0/0000:1b:00.0": ("0x15b3", "0x020700", 0, "0,2"),
        "sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0": ("0x10de", "0x030200", 1, "1,3"),
        "sys/devices/pci0000:80/0000:80:02.0/0000:82:00.0": ("0x10de", "0x068000", 1, "1,3"),
        "sys/devices/pci0000:80/0000:80:03.0/0000:83:00.0": ("0x10de", "0x030200", -1, "0-3"),
    }
    files = {
        f"{path}/{name}": value
        for path, values in devices.items()
        for name, value in zip(("vendor", "class", "numa_node", "local_cpulist"), values, strict=True)
    }
    files |= {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": ("0,2", "1,3")[cpu % 2] for cpu in range(4)
    }
    files |= {f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id": str(cpu % 2) for cpu in range(4)}
    files |= {f"sys/devices/system/node/node{node}/cpulist": cpus for node, cpus in ((0, "0,2"), (1, "1,3"), (255, ""))}
    ports = "sys/class/infiniband/mlx5_0/ports"
    tree(
        files
        | {
            f"{ports}/1/state": "1: DOWN",
            f"{ports}/2/state": "4: ACTIVE",
            f"{ports}/2/rate": "400 Gb/sec (4X NDR)",
        }
    )
    Path("sys/bus/pci/devices").mkdir(parents=True)
    for path in map(Path, devices):
        Path("sys/bus/pci/devices", path.name).symlink_to(path.resolve())
    Path("sys/class/infiniband/mlx5_0/device").symlink_to(Path(list(devices)[1]).resolve())

    script = (
        "import pathlib, linproof.hardware.live as live, linproof.core.files as files; "
        "print(files.to_json(live.read_machine(pathlib.Path.cwd())))"
    )
    gpus = stand_in_gpus(
        {"bus": "00000000:1A:00.0", "island": 1},
        {"lost": True},
        {"bus": "00000000:81:00.0", "island": 1, "mig": 2, "Serial": None},
    )
    machine = json.loads(command(sys.executable, "-c", script, env=gpus).stdout)
    assert machine["cores"] == [{"cpus": [0, 2], "numa": 0, "socket": 0}, {"cpus": [1, 3], "numa": 1, "socket": 1}]
    [nic] = machine["nics"]
    assert [nic[key] for key in ("name", "port", "active", "gigabits", "link_layer")] == ["mlx5_0", 2, True, 400, None]
    assert machine["pci_gpus"] == ["0000:1a:00.0", "0000:81:00.0", "0000:83:00.0"]
    assert [
        [gpu[key] for key in ("index", "numa", "cpus", "nic_distances", "nvlink_domain", "serial")]
        for gpu in machine["gpus"]
    ] == [
        [0, 0, [0, 2], {"mlx5_0": Distance.PIX}, 0, "1650000"],
        [2, 1, [1, 3], {"mlx5_0": Distance.SYS}, 0, None],
    ]
    assert (len(machine["gpus"][1]["mig_devices"]), machine["available_bytes"]) == (2, None)


def test_cgroup_v2_limits_hold_from_above_and_the_page_cache_counts_as_free():
    job = "sys/fs/cgroup/job"
    root = tree(
        {
            "proc/self/cgroup": "0::/job/step",
            f"{job}/step/memory.max": "max",
            f"{job}/step/cpu.max": "max 100000",
            f"{job}/memory.max": 1000,
            f"{job}/memory.current": 700,
            f"{job}/memory.stat": "anon 400\ninactive_file 200\nactive_file 100",
            f"{job}/cpu.max": "250000 100000",
        }
    )
    assert (limits.cgroup_available_bytes(root), limits.cpu_quota(root)) == (600, 2.5)


def test_cgroup_v1_in_a_container_that_sees_only_its_own_group():
    root = tree(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 1000,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 100,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
        }
    )
    assert (limits.cgroup_available_bytes(root), limits.cpu_quota(root)) == (900, None)


@pytest.mark.parametrize(
    ("variable", "keys"),
    [
        (None, "GPU-0abc GPU-1abc MIG-x MIG-y GPU-3abc"),
        ("3, 0", "GPU-3abc GPU-0abc"),
        ("GPU-1,GPU-0abc", "GPU-1abc GPU-0abc"),
        ("MIG-y", "MIG-y"),
        ("1,9,0", "GPU-1abc"),
        ("GPU-", ""),
        ("", ""),
        ("-1", ""),
        ("NoDevFiles", ""),
    ],
)
def test_cuda_visible_devices(variable, keys):
    machine = with_gpu(server(4), 2, mig_devices=(MigDevice("MIG-x"), MigDevice("MIG-y")))
    assert [gpu.key for gpu in visible_gpus(machine, variable)] == keys.split()


def test_visible_numbers_skip_gpus_that_cannot_be_opened():
    machine = server(4)
    assert [gpu.index for gpu in visible_gpus(replace(machine, gpus=machine.gpus[2:]), "0,1")] == [2, 3]


def test_visible_numbers_follow_cudas_order_and_not_nvmls():
    machine = server(2)
    machine = replace(machine, gpus=tuple(replace(gpu, cuda_index=1 - gpu.index) for gpu in machine.gpus))
    assert [gpu.index for gpu in visible_gpus(machine, "0")] == [1]


def test_a_topology_matrix_however_it_was_pasted():
    machine = loaded(MATRIX)
    assert [(gpu.numa, gpu.nvlink_domain, gpu.nic_distances["mlx5_7"].name) for gpu in machine.gpus] == [
        *((0, 0, "PXB"), (0, 0, "NODE"), (1, 2, "SYS"))
    ]
    assert [core.cpus for core in machine.cores] == [(0, 4), (1, 5), (2, 6), (3, 7)]
    for pasted in (
        MATRIX.replace("\x1b", "").expandtabs(),
        "$ nvidia-smi topo -m\n" + MATRIX,
        MATRIX.replace("\n", "\r\n").encode("utf-8-sig"),
    ):
        assert loaded(pasted) == machine


def test_hwloc_and_nvidia_smi_xml():
    machine = loaded(HWLOC)
    [gpu] = machine.gpus
    assert (gpu.numa, gpu.cpus, gpu.nic_distances, gpu.memory_bytes) == (
        3,
        (0, 1, 2, 3),
        {"mlx5_0": Distance.PIX},
        None,
    )
    assert [(core.cpus, core.socket) for core in machine.cores] == [((0, 2), 0), ((1, 3), 0)]
    [gpu] = loaded(SMI).gpus
    assert (gpu.pci_address, gpu.serial, gpu.memory_bytes, gpu.free_bytes, gpu.processes) == (
        "0000:3b:00.0",
        None,
        24 << 30,
        None,
        (6,),
    )


def test_a_pasted_no_break_space_does_not_change_a_gpus_name():
    assert loaded(SMI.replace("NVIDIA A30", "NVIDIA\xa0A30")) == loaded(SMI)


def test_plans_json_is_a_machine_file_even_if_the_node_was_busy():
    linproof("plan", "--json", "here.json", env=stand_in_gpus({"pids": [999_999_999]}, {}))
    assert [rank["gpu"] for rank in document("plan", "--machine", "here.json", "--nodes", 2)["ranks"]] == [
        0,
        1,
        0,
        1,
    ]


def test_every_value_of_a_format_1_machine_file_is_read():
    """Never edit that file: it stands for what users have stored."""
    stored = TESTS / "stored/machine-format-1.json"
    assert_holds(json.loads(to_json(load_machine(str(stored)))), json.loads(stored.read_text())["machine"])


def assert_holds(read, stored):
    """Assert that every stored value was read. Later releases may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(read[key], value)
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("hello", "its format is unknown"),
        (HWLOC[:300], "line 4"),
        ("<html/>", "its format is unknown"),
        ('{"format": 2, "machine": {}}', "newer linproof"),
        ('{"format": 1}', "machine"),
        (MATRIX.partition("\n")[2], "names the columns"),
        (MATRIX.partition("GPU2\tSYS")[0], "one row for each GPU"),
        ("<topology>" + "<object>" * 5000 + "</object>" * 5000 + "</topology>", "nested too deeply"),
    ],
    ids=range(8),
)
def test_a_file_that_describes_no_machine_is_refused(text, words):
    with pytest.raises(UsageError, match=words):
        loaded(text)


@pytest.mark.slow
@pytest.mark.parametrize("text", [MATRIX, HWLOC, SMI], ids=["matrix", "hwloc", "smi"])
def test_mangled_machine_files_read_or_are_refused(text):
    rng, outcomes = random.Random(2), set()
    for _ in range(600):
        at = rng.randrange(len(text))
        try:
            loaded(text[:at] + rng.choice(["", "9", "-", " ", "\n", "NV1 "]) + text[at + rng.randint(0, 6) :])
            outcomes.add("read")
        except UsageError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


EVEN, ODD = (format_cpus(range(first, 24, 2)) for first in (0, 1))
POWER8 = [(2, 0, "0-1,8-9,16-17,24-25", None), (2, 1, "80-81,88-89,96-97,104-105", None)]
# Runs of GPUs: how many, their NUMA node, their CPUs, and the NICs nearest to them.
LOCALITY = {
    "hwloc/dgx2h-16xv100.xml": [(8, 0, "0-1", None), (8, 1, "24-25", None)],
    "hwloc/power8-4xp100.xml": POWER8,
    "hwloc/power8-4xp100.v3.xml": POWER8,
    "hwloc/sl390s-3xm2070.xml": [(1, 0, EVEN, "mlx4_0"), (2, 1, ODD, "mlx4_0")],
    "topo/8xv100-1nic.txt": [(4, None, "0-11,24-35", "mlx5_0"), (4, None, "12-23,36-47", "mlx5_0")],
    "topo/8xv100-2nic.txt": [(4, 0, "0-23,48-71", "mlx5_0"), (4, 1, "24-47,72-95", "mlx5_1")],
    "topo/esc8000-4xrtx6000ada.txt": [(2, 0, "0-31", "mlx5_0 mlx5_1"), (2, 1, "32-63", "mlx5_2 mlx5_3")],
    "topo/1xh100-raw.txt": [(1, 0, "0-19", None)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOCALITY)
def test_plans_for_real_machines_agree_with_their_locality(name):
    ranks = document("plan", "--machine", shared(f"samples/machines/{name}"))["ranks"]
    assert [rank["gpu"] for rank in ranks] == list(range(sum(count for count, *_ in LOCALITY[name])))
    for count, numa, cpus, nics in LOCALITY[name]:
        group, ranks = ranks[:count], ranks[count:]
        assert {rank["numa"] for rank in group} == {numa}
        assert {rank["nic"] for rank in group} == (set(nics.split()) if nics else {None})
        used = [cpu for rank in group for cpu in rank["cpus"]]
        assert set(used) == set(parse_cpus(cpus))
        assert len(used) == max(count, len(set(used)))


def test_nvlink_domains_of_real_machines():
    names = (
        "hwloc/dgx2h-16xv100.xml",
        "hwloc/power8-4xp100.xml",
        "topo/8xv100-1nic.txt",
        "topo/esc8000-4xrtx6000ada.txt",
    )
    machines = (load_machine(str(shared(f"samples/machines/{name}"))) for name in names)
    assert [len({gpu.nvlink_domain for gpu in machine.gpus}) for machine in machines] == [1, 2, 1, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"), [("8xh100", 8), ("8xb200", 8), ("4xgb200", 4), ("1xt4", 1), ("1xa100-mig", 4)]
)
def test_real_nvidia_smi_files(name, ranks):
    plan = document("plan", "--machine", shared(f"samples/machines/smi-xml/{name}.xml"))
    assert (len(plan["ranks"]), plan["tests"][0]["fits"]) == (ranks, True)


@pytest.mark.slow
def test_a_dgx_preset_on_a_four_gpu_node():
    machine = ("--machine", shared("samples/machines/topo/esc8000-4xrtx6000ada.txt"))
    dat = shared("samples/hpl-dat/nvidia-sample-dgx-a100-1n.dat")
    refusal = finding(document("plan", dat, *machine, "--gpu-memory", "40GB", status=1), "more-ranks-than-gpus")
    assert "The 4x2 grid needs 8 GPUs for N = 200,960" in refusal["evidence"]
    options = refusal["fix"].partition(f"linproof run {dat}")[2].partition(". ")[0].split()
    [test] = document("plan", dat, *machine, *options)["tests"]
    assert (test["p"], test["q"], test["fits"]) == (2, 2, True)
    assert 0.85 * 160e9 < 8 * test["n"] ** 2 < 160e9


def test_an_nvlink_fabric_beyond_the_node_is_named_by_its_cluster_and_clique():
    joined = {"state": 3, "clusterUuid": [0] * 15 + [0xAB], "cliqueId": 2}
    fabrics = joined, joined | {"state": 2}, joined | {"status": 999}, {"state": 3}
    plan = document("plan", "--device=cpu", env=stand_in_gpus(*({"GpuFabricInfoV": each} for each in fabrics)))
    named = [gpu["nvlink_fabric"] for gpu in plan["machine"]["gpus"]]
    assert named == ["00000000-0000-0000-0000-0000000000ab.2", None, None, None]


def test_nvlink_between_the_nodes_of_one_fabric_counts_in_the_model():
    def in_rack(rack, node):
        return resources(
            replace(four := server(4), gpus=tuple(replace(gpu, nvlink_fabric=rack) for gpu in four.gpus)), node
        )

    def plan(nodes):
        return plan_for_nodes(RunOptions.parse(size=500_000), nodes)

    apart, joined = (plan([in_rack(rack, node) for node in range(18)]) for rack in (None, "a"))
    assert joined.forecasts[0].efficiency > apart.forecasts[0].efficiency
    two_racks = plan([in_rack("ab"[node // 9], node) for node in range(18)])
    assert two_racks.forecasts[0].efficiency == apart.forecasts[0].efficiency
    assert plan(identical_nodes(in_rack("a", 0), 18)).dat.grids == apart.dat.grids


def test_a_driver_that_never_answers_stops_a_run_with_the_cause():
    script = (
        "import linproof.hardware.live as live, linproof.cli.main as main; live._DRIVER_SECONDS = 0.2; main.linproof()"
    )
    done = command(sys.executable, "-c", script, "run", "--here", env=stand_in_gpus({}, STAND_IN_ERROR="hang"))
    assert (done.returncode, "driver gave no answer" in done.stderr) == (1, True), done.stderr


def test_gpus_of_one_nvlink_fabric_have_one_name_for_it():
    names = {gpu.nvlink_fabric for gpu in load_machine(str(shared("samples/machines/smi-xml/4xgb200.xml"))).gpus}
    assert names == {"00000001-0000-0000-0000-000000000001.2"}
