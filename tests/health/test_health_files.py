"""The readers of policies, INI files and kernel logs, and what an earlier release has stored."""

import json
import shutil
from pathlib import Path

import pytest
from nodes import Node, faults, policy, xid
from saved_files import INI, KERNEL_LOG
from support import TESTS, document

from linproof import UsageError
from linproof.hardware import kernel_log
from linproof.hardware.machine import Gpu
from linproof.health.site_policy import site_policy
from linproof.policy.healthmon_file import load_healthmon_file
from linproof.policy.site import Floor

POLICY = (TESTS / "stored/policy-format-1.toml").read_text()


def read(reader, text):
    Path("file").write_text(text)
    return reader("file")


def test_a_policy_of_format_1_by_host_and_model():
    site = read(site_policy, POLICY)
    assert [site.for_host(host).gpus for host in ("gpu01", "login2.example", "small")] == [8, 0, 4]
    h100, pcie, a10 = (site.for_gpu(Gpu(0, name=f"NVIDIA {name}")) for name in ("H100 80GB", "H100 PCIe", "A10"))
    assert (h100.nvlinks, pcie.nvlinks, a10.nvlinks) == (18, 12, None)
    assert (pcie.ecc, pcie.host_bandwidth) == (True, Floor(48, 30))


def test_an_inventory_of_format_1():
    report = document("check", "--machine", TESTS / "stored/inventory-format-1.json", status=1)
    assert faults(report) == ["ecc-uncorrected fail 1", "xid-hardware fail 1"]


def test_a_restore_point_of_format_1():
    node = Node({"PowerManagementLimit": 500_000})
    node.linproof("check")
    shutil.copy(TESTS / "stored/restore-format-1.json", next(Path("state").iterdir()) / "restore-default.json")
    node.document("config", "--restore")
    assert node.commands == ["nvidia-smi -i GPU-00000000-aaaa -rgc", "nvidia-smi -i GPU-00000000-aaaa -pl 700"]


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("[gpu]\npersistance = true", "Did you mean persistence?"),
        ("[gpus]\necc = true", "Did you mean gpu?"),
        ("[node]\necc = true", "Move it under [gpu]"),
        ("gpus = 8", "Move it under [node]"),
        ('[model."H100"]\nhost_bandwidth = { warm = 4 }', "Did you mean warn?"),
        ("[gpu]\nhost_bandwidth = 40", "{ warn = 40, fail = 30 }"),
        ("[model]\necc = true", "on a line of its own"),
        ('[node]\nskip = ["tempreture"]', "Did you mean temperature?"),
        ('[gpu]\ncompute_mode = "shared"', "'exclusive'"),
        ('[gpu]\necc = "yes"', "true or false"),
        ("[gpu]\npower_limit_watts = nan", "cannot be"),
        ("[node]\ngpus = \u201c8\u201d", "straight"),
        ("format = 2", "Write one of: 1"),
        ("a = " + "[" * 100_000, "nested too deeply"),
        ("#" * (2 << 20), "limit"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_a_policy_names_its_fix(text, fix):
    with pytest.raises(UsageError) as refusal:
        read(site_policy, text)
    assert fix in str(refusal.value)


def test_the_policy_comes_from_the_option_or_else_the_environment():
    policy("[node]\ngpus = 3", "site.toml")
    node, env = Node({}), {"LINPROOF_POLICY": "site.toml"}
    assert faults(node.document("check", env=env, status=1)) == ["gpus-missing fail"]
    assert faults(node.document("check", policy(""), env=env)) == []


def test_healthmons_megabytes_become_gigabytes():
    file = read(load_healthmon_file, INI)
    assert (file.policy.node.gpus, file.policy.model["Tesla K20m"].host_bandwidth) == (4, Floor(5))


@pytest.mark.parametrize(
    "form",
    [
        "[6781741.548779] {}",
        "[Sun Feb 23 16:24:18 2025] {}",
        "4,1227,437812449932,-;{}",
        "Feb 23 16:24:18 host kernel: {}",
        "2025-02-23T16:24:18+00:00 host kernel: [   12.000001] {}",
        json.dumps({"_BOOT_ID": "a", "MESSAGE": "{}"}),
    ],
)
def test_every_form_of_a_kernel_log(form):
    log = kernel_log.tally(form.replace("{}", line) for line in KERNEL_LOG.splitlines())
    assert [(each.address, each.code) for each in log.xids] == [("0000:e0:00.0", 48)]
    assert [(board.uuid, board.serial) for board in log.boards] == [("GPU-12ab", "77")]


def test_a_logs_text_cannot_drive_the_terminal():
    Path("log").write_text(xid(0, 79, "name=\x1b[2J\x1bcapp"))
    done = Node().linproof("check", "--kernel-log=log")
    assert (done.returncode, "\x1b" in done.stdout, "name=\\x1bcapp" in done.stdout) == (1, False, True)
