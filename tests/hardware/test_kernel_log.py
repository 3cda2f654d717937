"""Reading Xids from the kernel's log."""

import json
from pathlib import Path

import pytest
from nodes import Node, xid
from saved_files import KERNEL_LOG

from linproof.hardware import kernel_log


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
    log = kernel_log.parse_lines(form.replace("{}", line) for line in KERNEL_LOG.splitlines())
    assert [(each.address, each.code) for each in log.xids] == [("0000:e0:00.0", 48)]
    assert [(board.uuid, board.serial) for board in log.boards] == [("GPU-12ab", "77")]


def test_a_logs_text_cannot_drive_the_terminal():
    Path("log").write_text(xid(0, 79, "name=\x1b[2J\x1bcapp"))
    done = Node().linproof("check", "--kernel-log=log")
    assert (done.returncode, "\x1b" in done.stdout, "name=\\x1bcapp" in done.stdout) == (1, False, True)
