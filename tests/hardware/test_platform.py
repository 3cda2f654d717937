"""Reading a server's firmware and system software."""

import json
import os
import random
import time
from pathlib import Path

import pytest
from nodes import Node, platform_files, write_tree
from support import shared

from linproof.hardware.configuration import settings_of
from linproof.hardware.kernel_options import comparable_options
from linproof.hardware.platform import read_bmc_firmware, read_platform
from linproof.hardware.saved import load_machine

ROOT = Path("root")
BMC = "sys/devices/platform/ipmi_bmc.0"


def values(machine):
    return {each.name: each.value for each in settings_of(machine)}


def test_a_check_records_the_platform_and_a_saved_copy_keeps_it():
    node = Node({}).with_platform(adapters=2, options="ro quiet ip=10.1.2.3 api_token=s3cr3tV4lue")
    node.write({f"sys/devices/system/edac/mc/mc{at}/dimm0/size": 65536 for at in range(2)})
    assert node.linproof("check", "--json", "node.json").returncode == 0
    expected = {
        "server": "Example GS-8",
        "serial": "S0001",
        "board": "MB-1",
        "bios": "2.4.1 (03/01/2026)",
        "bmc": "7.10",
        "nics": "2 x MT4129",
        "nic-firmware": "28.41.1000",
        "ofed": "24.10-1.1.4",
        "kernel": "6.8.0",
        "kernel-options": "api_token=*** quiet ro",
        "cpu": "Xeon 8480C",
        "microcode": "0x2b000603",
        "governor": "performance",
        "memory": "2,015.6 GiB",
        "dimms": "2 x 64 GiB",
    }
    assert values(load_machine("node.json")).items() >= expected.items()
    assert "s3cr3t" not in Path("node.json").read_text()


def test_what_cannot_be_read_or_is_a_placeholder_is_unknown():
    write_tree(ROOT, platform_files(product="To Be Filled By O.E.M.", serial="0123456789", bios=None, options=None))
    found = read_platform(ROOT)
    assert (found.product, found.serial, found.bios_version, found.kernel_options, found.dimms) == (None,) * 5


@pytest.mark.parametrize(("version", "expected"), [("5.8-4.1.5", "5.8-4.1.5"), ("5.0-0", "inbox"), ("", "inbox")])
def test_the_kernels_own_driver_is_no_ofed(version, expected):
    write_tree(ROOT, platform_files(ofed=version))
    assert read_platform(ROOT).ofed == expected


def test_virtual_functions_and_the_gpus_memory_are_left_out():
    nodes = "sys/devices/system/node"
    write_tree(ROOT, platform_files(adapters=2) | {"sys/class/infiniband/mlx5_1/device/physfn": ""})
    write_tree(ROOT, {f"{nodes}/node0/cpulist": "0-71", f"{nodes}/node0/meminfo": "Node 0 MemTotal: 1000 kB"})
    write_tree(ROOT, {f"{nodes}/node1/cpulist": "", f"{nodes}/node1/meminfo": "Node 1 MemTotal: 500 kB"})
    found = read_platform(ROOT)
    assert ([each.name for each in found.adapters], found.memory_bytes) == (["mlx5_0"], 1000 << 10)


def test_the_bmcs_version_has_its_auxiliary_bytes():
    write_tree(ROOT, {f"{BMC}/firmware_revision": "7.0", f"{BMC}/aux_firmware_revision": "0xae 0x00 0x1e 0x00"})
    assert read_bmc_firmware(ROOT, 30) == "7.00 (001e00ae)"


def test_a_bmc_that_hangs_is_not_taken_for_a_stuck_driver():
    node = Node({}).with_platform(bmc=None)
    (node.root / BMC).mkdir(parents=True)
    os.mkfifo(node.root / BMC / "firmware_revision")
    began = time.monotonic()
    report = node.document("check", "--timeout", "20")
    platform = report["machine"]["platform"]
    assert (report["verdict"], platform["bios_version"], platform["bmc_firmware"]) == ("passed", "2.4.1", None)
    assert time.monotonic() - began < 20


def test_order_and_what_is_particular_to_a_node_are_no_part_of_the_command_line():
    shared_options = ["ro", "iommu=pt", "pci=realloc=off", "nvidia-drm.modeset=1", "preempt=full", "hugepagesz=1G"]
    lines = set()
    for number in range(20):
        host, generator = f"gpu{number:02}", random.Random(number)
        own = [
            f"BOOT_IMAGE=/vmlinuz-6.8.{number}",
            f"root=UUID={generator.getrandbits(32):08x}-aaaa-bbbb",
            f"ip=10.0.0.{number}::10.0.0.254:255.0.0.0:{host}:eth0:none",
            f"BOOTIF=01-b8-3f-d2-00-00-{number:02x}",
            f"systemd.hostname={host}",
            f"wwid=b8:3f:d2:00:00:{number:02x}",
            f"provision.target={host}.cluster",
            f"rd.lvm.lv=vg{number}/root",
        ]
        words = generator.sample(shared_options + own, len(shared_options + own))
        lines.add(comparable_options(" ".join(words) + f" -- {number}", f"{host}.example.org"))
    assert lines == {("hugepagesz=1G", "iommu=pt", "nvidia_drm.modeset=1", "pci=realloc=off", "preempt=full", "ro")}


@pytest.mark.parametrize(
    "option",
    [
        "rootpw={}",
        "rd.iscsi.password={}",
        "netroot=iscsi:user:{}@storage::::iqn.x",
        "ds=nocloud-net;s=http://user:{}@boot/",
        "k3s.token={}",
        "systemd.set_credential=name:{}",
        'sshkey="ssh-ed25519 {} me"',
        "config=https://boot/?signature={}",
    ],
)
def test_no_credential_is_kept(option):
    for secret in ("swordfish", "Zx81kQ0pLm3vT7"):
        kept = comparable_options(f"ro {option.format(secret)} quiet", "n1")
        assert secret not in " ".join(kept) and {"ro", "quiet"} <= set(kept)


def test_a_token_under_any_name_or_none_is_masked():
    assert comparable_options("join=Zx81kQ0pLm3vT7 Zx81kQ0pLm3vT7", "n1") == ("***", "join=***")


def test_real_adapters_and_an_hwloc_file_give_their_firmware():
    write_tree(ROOT, json.loads(Path(shared("samples/machines/sysfs/h100-infiniband.json")).read_text()))
    kinds = {(each.model, each.board_id, each.firmware) for each in read_platform(ROOT).adapters}
    assert kinds == {("MT4129", "MT_0000000838", "28.41.1000"), ("MT41692", "MT_0000000884", "32.38.3056")}
    found = values(load_machine(str(shared("samples/machines/hwloc/sl390s-3xm2070.xml"))))
    assert (found["server"], found["bios"]) == ("HP ProLiant SL390s G7", "P69 (10/21/2010)")


def test_saved_files_give_what_they_hold():
    infos = '<info name="DMIBIOSVersion" value="1.2"/><info name="OSRelease" value="6.8.0"/>'
    Path("a.xml").write_text(f'<topology version="2.0"><object type="Machine">{infos}</object></topology>')
    Path("b.log").write_text("Start of NVIDIA bug report log file\nuname: Linux n1 5.15.0-91-generic #101 SMP\n")
    assert values(load_machine("a.xml")) == {"bios": "1.2", "kernel": "6.8.0"}
    assert values(load_machine("b.log")) == {"kernel": "5.15.0-91-generic"}
