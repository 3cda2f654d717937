"""The readers of policies, INI files and kernel logs, and what an earlier release has stored."""

import contextlib
import json
import random
import shutil
from pathlib import Path

import pytest
from nodes import Node, faults, policy, xid
from support import TESTS, document

from linproof import UsageError
from linproof.api.checking import saved_log
from linproof.machine import kernel_log
from linproof.policy.healthmon_file import load_healthmon_file
from linproof.policy.site import Floor
from linproof.policy.site_file import load_policy
from linproof.records.machine import Gpu
from linproof.rules.health.judge import CHECKS

POLICY = (TESTS / "stored/policy-format-1.toml").read_text()
INI = "[global]\ndevices.tesla.count = 4\ndrivers.blacklist = nouveau\n; site\n[Tesla K20m]\nbandwidth.warn = 5000\n"
LOG = f"NVRM: GPU at PCI:0000:e0:00: GPU-12ab\nNVRM: GPU Board Serial Number: 77\n{xid(0, 48)}\n"
READERS = [(POLICY, lambda: load_policy("file", CHECKS)), (INI, lambda: load_healthmon_file("file"))]
READERS += [(LOG, lambda: saved_log("file"))]


def read(reader, content):
    Path("file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return reader()


def test_a_policy_of_format_1_by_host_and_model():
    site = read(READERS[0][1], POLICY)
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
        read(READERS[0][1], text)
    assert fix in str(refusal.value)


def test_the_policy_comes_from_the_option_or_else_the_environment():
    policy("[node]\ngpus = 3", "site.toml")
    node, env = Node({}), {"LINPROOF_POLICY": "site.toml"}
    assert faults(node.document("check", env=env, status=1)) == ["gpus-missing fail"]
    assert faults(node.document("check", policy(""), env=env)) == []


def test_healthmons_megabytes_become_gigabytes():
    file = read(READERS[1][1], INI)
    assert (file.policy.node.gpus, file.policy.model["Tesla K20m"].host_bandwidth) == (4, Floor(5))


@pytest.mark.parametrize(("text", "reader"), READERS, ids=["policy", "ini", "log"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(text, reader):
    clean = read(reader, text)
    for saved in (text.replace("\n", "\r\n"), "\ufeff" + text, text.rstrip(), text.replace("\n", " \t\n")):
        assert read(reader, saved) == clean
    assert read(reader, "# Gr\xfc\xdfe\n".encode("latin-1") + text.encode()) == clean
    with pytest.raises(UsageError, match="UTF-16"):
        read(reader, text.encode("utf-16"))


@pytest.mark.parametrize(("text", "reader"), READERS, ids=["policy", "ini", "log"])
def test_a_damaged_file_is_read_or_refused_but_never_crashes(text, reader):
    chance, outcomes = random.Random(4), set()
    for _ in range(300):
        at = chance.randrange(len(text))
        damaged = (
            text[:at] + chance.choice(["", "[", '"', "=", "\n", "9" * 30, "-", "."]) + text[at + chance.randrange(4) :]
        )
        with contextlib.suppress(UsageError):
            outcomes.add(repr(read(reader, damaged)))
    assert len(outcomes) > 1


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
    log = kernel_log.tally(form.replace("{}", line) for line in LOG.splitlines())
    assert [(each.address, each.code) for each in log.xids] == [("0000:e0:00.0", 48)]
    assert [(board.uuid, board.serial) for board in log.boards] == [("GPU-12ab", "77")]


def test_a_logs_text_cannot_drive_the_terminal():
    Path("log").write_text(xid(0, 79, "name=\x1b[2J\x1bcapp"))
    done = Node().linproof("check", "--kernel-log=log")
    assert (done.returncode, "\x1b" in done.stdout, "name=\\x1bcapp" in done.stdout) == (1, False, True)
