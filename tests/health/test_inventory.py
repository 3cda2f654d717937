"""`linproof inventory` and `linproof usage`."""

import csv
import io
import os
from pathlib import Path

import pytest
from nodes import Node, add_pci_device, faults
from support import BIN, command, document, finding, linproof, shared


def two_sockets():
    """GPUs 0 and 1 share a switch with the only NIC, and GPU 2 is on the other socket."""
    node, switch = (
        Node({"island": 1, "MinorNumber": 2}, {"island": 1}, {"MinorNumber": 0, "p2p": False}, on_bus=0),
        "pci0000:10/0000:10:01.0/0000:11:00.0",
    )
    gpu = {"vendor": "0x10de", "class": "0x030200", "numa_node": 0, "local_cpulist": "0-3"}
    for number in (0, 1):
        add_pci_device(node.root, f"{switch}/0000:12:0{number}.0/0000:e{number}:00.0", gpu)
    add_pci_device(node.root, "pci0000:80/0000:80:01.0/0000:e2:00.0", gpu | {"numa_node": 1, "local_cpulist": "4-7"})
    nic = add_pci_device(node.root, f"{switch}/0000:12:02.0/0000:15:00.0", {"numa_node": 0})
    node.write({"sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE"})
    (node.root / "sys/class/infiniband/mlx5_0/device").symlink_to(nic.resolve())
    return node


@pytest.mark.slow
def test_the_boards_their_tree_and_the_layouts_that_cost_speed():
    text = two_sockets().linproof("inventory", "--json=saved.json").stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "0 0 2 NVIDIA H100 80GB HBM3 85.0 GB 1650000 0000:e0:00.0 GPU-00000000-aaaa" in lines
    assert {"1 gen 5 x16 18 0 0-3 mlx5_0 (PIX)", "2 gen 5 x16 18 1 4-7 mlx5_0 (SYS)", "GPU 0 - NV SYS"} <= set(lines)
    assert "`- switch 0000:11:00.0\n      |- port 0000:12:00.0\n      |  `- GPU 0 0000:e0:00.0\n" in text
    assert faults(document("inventory", "--machine=saved.json")) == ["nic-far-from-gpu warn", "p2p-across-sockets warn"]
    assert [rank["gpu"] for rank in document("plan", "--machine=saved.json")["ranks"]] == [0, 1, 2]


def test_a_lost_gpu_is_listed_and_fails():
    report = Node({}, {"lost": True}).document("inventory", status=1)
    assert [gpu["pci_address"] for gpu in report["machine"]["gpus"]] == ["0000:e0:00.0", "0000:e1:00.0"]


@pytest.mark.slow
def test_every_real_machine_can_be_listed():
    folder = shared("samples/machines")
    for path in (path for kind in ("hwloc", "topo") for path in folder.glob(f"{kind}/*")):
        done = linproof("inventory", "--machine", path)
        assert (done.returncode, "NVML  CUDA" in done.stdout) == (0, True), path


@pytest.mark.slow
def test_real_mpis_say_whether_they_are_cuda_aware(program):
    Path("mpirun").symlink_to(program("mpirun.openmpi"))
    mpi = document("inventory", env={"PATH": f"{Path.cwd()}:/usr/bin"})["mpi"]
    build = command(program("ompi_info"), "--parsable", "--all").stdout
    assert mpi["name"].startswith("Open MPI ")
    assert mpi["cuda_aware"] is (":mpi_built_with_cuda_support:value:true" in build)
    assert document("inventory", env={"PATH": f"{BIN}:{Path.cwd()}:/usr/bin"})["mpi"] == mpi
    Path("mpirun").unlink()
    Path("mpirun").symlink_to(BIN / "mpirun")
    assert document("inventory", env={"PATH": f"{Path.cwd()}:/usr/bin"})["mpi"]["name"].startswith("MPICH ")


@pytest.mark.parametrize(("options", "aware"), [("--with-cuda=/opt", True), ("--without-cuda", False), ("", None)])
def test_an_mpich_by_how_it_was_built(options, aware):
    for name in ("mpirun", "mpichversion"):
        Path(name).write_text(f"#!/bin/sh\necho 'MPICH Version:  4.2'\necho 'MPICH configure: {options}'\n")
        os.chmod(name, 0o755)
    assert document("inventory", env={"PATH": str(Path.cwd())})["mpi"]["cuda_aware"] is aware


ENDED = {"startTime": 1_700_000_000_000_000, "time": 2500, "gpuUtilization": 97, "maxMemoryUsage": 10**9}
RUNNING = {"startTime": 1_800_000_000_000_000, "isRunning": 1, "gpuUtilization": 2**32 - 1, "maxMemoryUsage": 2**64 - 1}
ACCOUNTING = {"AccountingMode": 1, "accounted": {"12": RUNNING, "11": ENDED}}


def test_usage_as_json_csv_and_a_table():
    node = Node(ACCOUNTING | {"Serial": "=1+1"}, {})
    report = node.document("usage")
    keys = ("pid", "started", "seconds", "gpu_percent", "max_memory_bytes")
    assert [[each[key] for key in keys] for each in report["processes"]] == [
        [11, 1.7e9, 2.5, 97, 10**9],
        [12, 1.8e9, None, None, None],
    ]
    assert faults(report) == ["accounting-off warn 1"]
    [row] = csv.DictReader(io.StringIO(node.linproof("usage", "--csv", "--since=2026-01-01", "--gpus=0").stdout))
    assert (row["pid"], row["serial"]) == ("12", "'=1+1")
    assert "running" in node.linproof("usage").stdout


def test_usage_says_how_to_switch_accounting_on():
    assert "nvidia-smi -am 1" in finding(Node({}).document("usage", status=1), "accounting-off")["fix"]
    assert faults(Node().document("usage", status=1)) == ["no-gpu fail"]
    assert Node({}).linproof("usage", "--since=yesterday").returncode == 2
