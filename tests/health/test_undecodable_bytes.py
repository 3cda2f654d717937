"""A byte that is not UTF-8 in a host name, a sysfs value, the kernel's log, a tool's output or a file."""

import os
from pathlib import Path

import pytest
from nodes import Node, faults, xid
from support import finding

from linproof.core.text import KEEP_BYTES, decode, encode

HOST = decode(b"n\xff1")


@pytest.fixture
def node():
    """A node with a hardware Xid. Its name, its log and its RDMA port all have such a byte."""
    node = Node({}).named(HOST)
    port = decode(b"sys/class/infiniband/mlx\xfe/ports/1")
    node.write({f"{port}/state": "4: ACTIVE", f"{port}/link_layer": b"Infini\xfd", f"{port}/counters/link_downed": 0})
    node.write({"dev/kmsg": encode(f"4,1,1000000,-;{xid(0, 48, decode(bytes([0xFC])))}\n")})
    return node


def with_program(node, name, script):
    Path(name).write_text(f"#!/bin/sh\n{script}\n")
    os.chmod(name, 0o755)
    return {"PATH": f"{Path.cwd()}:{node.env['PATH']}"}


@pytest.mark.slow
def test_a_check_escapes_them_and_its_history_survives(node):
    assert "on n\\udcff1." in node.linproof("check").stdout
    node.write({"dev/kmsg": ""})
    report = node.document("check", status=1)
    assert (faults(report), report["machine"]["host"]) == (["xid-hardware fail 0"], "n\\udcff1")
    assert "\\udcfc" in finding(report, "xid-hardware")["evidence"]
    assert faults(node.document("check", "--acknowledge")) == faults(node.document("check")) == []


@pytest.mark.slow
def test_prometheus_gets_valid_text(node):
    done = node.linproof("monitor", "--once")
    assert (done.returncode, 'hostname="n\\\\udcff1",id="xid-hardware"' in done.stdout) == (0, True)
    assert node.linproof("monitor", "--once", "--textfile=gpu.prom").returncode == 0
    assert 'id="xid-hardware"' in Path("gpu.prom").read_text(encoding="utf-8")


@pytest.mark.slow
def test_ganglia_gets_its_values_and_its_errors_are_shown(node):
    env = with_program(node, "gmetric", 'echo "$1 $2" >> sent')
    assert node.linproof("monitor", "--once", "--ganglia", env=env).returncode == 0
    assert "--name=gpu0_last_xid --value=48.0" in Path("sent").read_text().splitlines()
    done = node.linproof("monitor", "--once", "--ganglia", env=with_program(node, "gmetric", r"printf 'a\377'; exit 1"))
    assert (done.returncode, "Nothing was sent: a\\udcff" in done.stderr) == (1, True)


def test_nagios_gets_valid_text(node):
    done = node.linproof("check", "--nagios")
    assert (done.returncode, done.stdout.startswith("GPU CRITICAL: n\\udcff1")) == (2, True)


def test_grid_engine_gets_the_host_name_unchanged(node):
    assert f"{HOST}:gpu_fault:1\n" in node.linproof("check", "--load-sensor", input="\n", errors=KEEP_BYTES).stdout


def test_draining_keeps_the_bytes_of_the_node_name_and_of_an_admins_reason(node):
    env = with_program(node, "scontrol", r"""printf '%s\n' "$*" >> calls; printf 'State=IDLE\n Reason=caf\351\n' """)
    done = node.linproof("check", "--drain", env=env)
    assert (done.returncode, "with the reason: caf\\udce9" in done.stderr) == (1, True)
    assert Path("calls").read_bytes() == b"show node n\xff1\nupdate NodeName=n\xff1 State=DRAIN Reason=caf\xe9\n"


@pytest.mark.slow
@pytest.mark.parametrize("old", [b"# caf\xe9\nblacklist x\n", b"# a\r\n\x0c# \xe2\x80\xa8 no end of line", b""])
def test_a_restored_file_has_exactly_its_old_bytes(node, old):
    node.write({"etc/modules-load.d/linproof-uvm.conf": old, "proc/modules": "nvidia 1 0"})
    file = node.root / "etc/modules-load.d/linproof-uvm.conf"
    node.document("config", "--apply")
    assert file.read_bytes() == b"nvidia_uvm\n"
    node.document("config", "--restore")
    assert file.read_bytes() == old
