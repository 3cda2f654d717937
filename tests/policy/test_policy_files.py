"""Reading and writing the site's policy, and nvidia-healthmon's INI file."""

import os
from pathlib import Path

import pytest
from fleets import Fleet, saved
from nodes import Node, faults, policy
from saved_files import INI
from support import TESTS, in_process

from linproof import UsageError
from linproof.core.files import write_atomically
from linproof.hardware.machine import Gpu
from linproof.health.site_policy import lenient_policy, site_policy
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


def test_latin_1_is_kept_in_a_name_and_is_a_mistake_in_a_keyword():
    text = '[node]\ngpus = 8\ngpu_model = "caf\xe9"\n[gpu]\ncompute_mode = "d\xe9faut"\nhost_bandwidth = { "\xe9" = 1 }'
    Path("file").write_bytes(text.encode("latin-1"))
    valid, mistakes = lenient_policy("file")
    assert (valid.node.gpus, os.fsencode(valid.node.gpu_model)) == (8, b"caf\xe9")
    assert ["not UTF-8" in mistakes[0].evidence, "not a key" in mistakes[1].evidence] == [True, True]


def test_the_policy_comes_from_the_option_or_else_the_environment():
    policy("[node]\ngpus = 3", "site.toml")
    node, env = Node({}), {"LINPROOF_POLICY": "site.toml"}
    assert faults(node.document("check", env=env, status=1)) == ["gpus-missing fail"]
    assert faults(node.document("check", policy(""), env=env)) == []


def test_healthmons_megabytes_become_gigabytes():
    file = read(load_healthmon_file, INI)
    assert (file.policy.node.gpus, file.policy.model["Tesla K20m"].host_bandwidth) == (4, Floor(5))


def test_learning_keeps_a_policys_latin_1_comment_and_replaces_no_fifo():
    own = "# Gr\xfc\xdfe\r\n[node]\r\ngpus = 8\r\n".encode("latin-1")
    Path("site.toml").write_bytes(own)
    assert in_process("report", saved(Fleet(8)), "--learn=site.toml")[0] == 0
    assert (Path("site.toml").read_bytes().startswith(own), len(site_policy("site.toml").learned)) == (True, 1)
    os.mkfifo("fifo")
    assert in_process("report", "out", "--learn=fifo")[0] == 2
    with pytest.raises(OSError, match="Not a plain file"):
        write_atomically(Path("fifo"), "")
