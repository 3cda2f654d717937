"""The health files that an earlier release has stored."""

import shutil
from pathlib import Path

from nodes import Node, faults
from support import TESTS, document


def test_an_inventory_of_format_1():
    report = document("check", "--machine", TESTS / "stored/inventory-format-1.json", status=1)
    assert faults(report) == ["ecc-uncorrected fail 1", "xid-hardware fail 1"]


def test_a_restore_point_of_format_1():
    node = Node({"PowerManagementLimit": 500_000})
    node.linproof("check")
    shutil.copy(TESTS / "stored/restore-format-1.json", next(Path("state").iterdir()) / "restore-default.json")
    node.document("config", "--restore")
    assert node.commands == ["nvidia-smi -i GPU-00000000-aaaa -rgc", "nvidia-smi -i GPU-00000000-aaaa -pl 700"]
