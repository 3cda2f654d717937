"""`linproof config`, against stand-ins alone: no test may change a real card or host."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from machines import server
from nodes import Node, add_pci_device, faults, policy, write_tree
from support import command, finding, linproof

from linproof.core.files import document as stored

SETTINGS = """[gpu]\npersistence = true\npower_limit_watts = 500\nclock_mhz = 1410
compute_mode = "exclusive"\naccounting = true"""
BUSY = {"pids": [999_999_999]}


def flags(node):
    return [" ".join(line.split()[3:]) for line in node.commands]


def test_without_apply_it_prints_the_changes_and_makes_none():
    node = Node({"PersistenceMode": 0})
    done = node.linproof("config", policy(SETTINGS + "\necc = false"))
    lines = [line.removeprefix("nvidia-smi -i GPU-00000000-aaaa ") for line in done.stdout.splitlines()]
    changes = [line for line in lines if line.startswith("-")]
    assert changes == ["-pm 1", "-e 0", "-c EXCLUSIVE_PROCESS", "-pl 500", "-lgc 1410,1410", "-am 1"]
    assert (done.stdout.count("[needs a reboot]"), done.stdout.count("[lost at reboot]")) == (1, 5)
    assert (done.returncode, node.commands) == (1, [])


def test_a_node_that_is_as_it_should_be_needs_no_change():
    assert Node({}).document("config")["changes"] == []


@pytest.mark.slow
def test_apply_can_be_repeated_and_restore_brings_the_first_values_back():
    node = Node({"PersistenceMode": 0})
    report = node.document("config", policy(SETTINGS), "--apply")
    assert (len(report["made"]), len(node.commands), report["changes"], report["findings"]) == (5, 5, [], [])
    assert (node.document("config", policy(SETTINGS), "--apply")["made"], node.commands) == ([], [])
    node.document("config", policy(SETTINGS.replace("500", "400")), "--apply")
    assert flags(node) == ["-pl 400"]
    node.document("config", policy("not = a policy"), "--restore")
    assert flags(node) == ["-am 0", "-rgc", "-pl 700", "-c DEFAULT", "-pm 0"]
    assert node.linproof("config", "--restore").stdout == "There is nothing to restore.\n"


@pytest.mark.slow
def test_restoring_a_jobs_clocks_brings_back_the_sites_clocks():
    node = Node({}, {})
    node.document("config", policy("[gpu]\nclock_mhz = 1410"), "--apply")
    assert flags(node) == ["-lgc 1410,1410"] * 2
    node.document("config", policy("[gpu]\nclock_mhz = 900"), "--apply", "--gpus=1", "--name=job-7")
    node.document("config", "--restore", "--name=job-7")
    assert node.commands == [f"nvidia-smi -i GPU-10000000-aaaa -lgc {mhz},{mhz}" for mhz in (900, 1410)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "text", "refusal"),
    [
        (BUSY, SETTINGS, "gpu-in-use"),
        ({"ComputeRunningProcesses": None}, SETTINGS, "gpu-in-use"),
        ({"PowerManagementLimitConstraints": [100_000, 350_000]}, SETTINGS, "out-of-range"),
        ({"MaxClockInfo 1": 1395}, SETTINGS, "out-of-range"),
    ],
)
def test_one_refusal_leaves_every_gpu_as_it_was(gpu, text, refusal):
    node = Node({}, gpu)
    assert "GPU 1" in finding(node.document("config", policy(text), "--apply", status=1), refusal)["subject"]
    assert node.commands == []


def test_what_was_changed_before_a_failure_can_be_restored():
    node = Node({})
    report = node.document("config", policy(SETTINGS), "--apply", env={"STAND_IN_REFUSES": "-pl"}, status=1)
    assert "Insufficient Permissions" in finding(report, "change-failed")["evidence"]
    assert flags(node) == ["-c EXCLUSIVE_PROCESS", "-pl 500"]
    node.document("config", "--restore")
    assert flags(node) == ["-c DEFAULT"]


def test_nothing_is_changed_unless_the_old_value_is_saved():
    node = Node({})
    report = node.document("config", policy(SETTINGS), "--apply", env={"LINPROOF_STATE": "/proc/none"}, status=1)
    assert (faults(report).count("state-unwritable fail"), node.commands) == (1, [])


@pytest.mark.slow
def test_a_gpu_that_is_busy_or_lost_keeps_its_saved_values_for_later():
    node, lowered = Node({}, {}), {"PowerManagementLimit": 500_000}
    node.document("config", policy("[gpu]\npower_limit_watts = 500"), "--apply")
    assert len(node.commands) == 2
    node.become(lowered | BUSY, lowered)
    assert (faults(node.document("config", "--restore", status=1)), node.commands) == (["gpu-in-use fail 0"], [])
    node.become(lowered, {"lost": True})
    assert faults(node.document("config", "--restore", status=1)) == ["restore-incomplete fail"]
    node.become({}, lowered)
    node.document("config", "--restore")
    assert node.commands == [f"nvidia-smi -i GPU-{gpu}0000000-aaaa -pl 700" for gpu in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "initramfs", "boot_loader"),
    [
        ("ID=ubuntu", "update-initramfs -u -k all", "update-grub"),
        ('ID="rocky"\nID_LIKE="rhel centos fedora"', "dracut --force --regenerate-all", "grubby"),
        ('ID="sles"', "dracut --force --regenerate-all", "grub2-mkconfig"),
    ],
)
def test_the_hosts_changes_suit_its_distribution(release, initramfs, boot_loader):
    node = Node({}, {})
    node.write({"etc/os-release": release, "proc/cmdline": "ro", "proc/modules": "nouveau 1 0"})
    (node.root / "dev/nvidia1").unlink()
    unassigned = "0x1000 0x1fff 0x40200\n0x0 0x0 0x0\n0x0 0x0 0x0"
    add_pci_device(
        node.root, "pci0000:f0/0000:f1:00.0", {"vendor": "0x10de", "class": "0x030200", "resource": unassigned}
    )
    write_tree(node.root / "sys/bus/pci/devices/0000:e0:00.0", {"iommu_group/type": "DMA"})
    report = node.document("config", policy("[node]\ngpudirect_rdma = true"), "--apply", status=1)
    by_hand = {each["setting"]: each for each in report["changes"] if each["by_hand"]}
    assert (by_hand["bars"]["needs"], by_hand["error-reporting"]["needs"]) == ("bios", "bios")
    if os.uname().machine == "x86_64":
        assert by_hand["iommu"]["commands"][-1].startswith(boot_loader)
    else:
        assert "iommu" not in by_hand
    nodes = ["nvidia-modprobe -c 255 -c 0 -c 1", "nvidia-modprobe -u -c 0"]
    assert node.commands == [initramfs, "modprobe nvidia_uvm", *nodes, "modprobe nvidia_peermem"]
    blocked = node.root / "etc/modprobe.d/linproof-forbidden.conf"
    assert blocked.read_text() == "blacklist nouveau\noptions nouveau modeset=0\n"
    node.document("config", "--restore")
    assert (list(node.root.glob("etc/*/linproof*")), node.commands) == ([], [initramfs])


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["--apply --restore", "--apply --machine=x", "--name=../x", "--emit=cron"])
def test_bad_usage(arguments):
    node = Node({})
    assert (node.linproof("config", *arguments.split()).returncode, node.commands) == (2, [])


def test_systemd_accepts_the_units(program):
    node, odd = (
        Node({}, {"Name": "NVIDIA L40S"}),
        policy(SETTINGS + "\n[model.L40S]\npower_limit_watts = 300", "50% $a b.toml"),
    )
    units = {
        kind: node.linproof("config", f"--emit={kind}-unit", odd).stdout for kind in ("settings", "mps", "monitor")
    }
    assert "ExecStart=nvidia-smi -pm 1\n" in units["settings"]
    assert "ExecStart=nvidia-smi -i 0 -pl 500\nExecStart=nvidia-smi -i 1 -pl 300\n" in units["settings"]
    assert '/50%% $$a b.toml"\n' in units["monitor"]
    for kind, text in units.items():
        # systemd-analyze also checks that the programs exist.
        text = re.sub(r"(ExecStart=-?)nvidia-\S+", r"\1true", text)
        Path(f"{kind}.service").write_text(text)
        done = command(program("systemd-analyze"), "verify", f"./{kind}.service")
        assert (done.returncode, f"{kind}.service" in done.stderr) == (0, False), done.stderr


@pytest.mark.parametrize("kind", ["prolog", "epilog", "healthcheck", "usage-epilog", "load-sensor"])
def test_the_scripts_pass_shellcheck(program, kind):
    Path("script").write_text(linproof("config", f"--emit={kind}", policy("", "it's $(here).toml")).stdout)
    done = command(program("shellcheck"), "--severity=warning", "script")
    assert done.returncode == 0, done.stdout


def test_a_prolog_whose_installation_is_broken_drains_nothing():
    script = linproof("config", "--emit=prolog").stdout.replace(sys.executable, shutil.which("false"))
    assert command("sh", "-c", script, env={"SLURM_JOB_GPUS": "0"}).returncode == 0


def test_gres_conf_counts_cores_as_slurm_does_and_lists_whole_sockets():
    machine = json.loads(stored(machine=server(2)))
    for gpu, minor in zip(machine["machine"]["gpus"], (1, 0), strict=True):
        # Only part of a socket is local, as when a socket has several NUMA nodes.
        gpu["minor"], gpu["cpus"] = minor, gpu["cpus"][4:8]
    Path("machine.json").write_text(json.dumps(machine))
    assert linproof("config", "--emit=gres", "--machine=machine.json").stdout.splitlines() == [
        "# In slurm.conf: GresTypes=gpu, and Gres=gpu:nvidia_h100_80gb_hbm3:2",
        "# The device files are not in bus order: add AutoDetect=nvml, or Slurm's numbers will differ.",
        "NodeName=n1 Name=gpu Type=nvidia_h100_80gb_hbm3 File=/dev/nvidia1 Cores=0-15",
        "NodeName=n1 Name=gpu Type=nvidia_h100_80gb_hbm3 File=/dev/nvidia0 Cores=16-31",
    ]
