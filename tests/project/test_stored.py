"""What release 0.1 wrote. The stored policies, restore point and campaign are opened beside their readers' tests."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from manual import DOCS, schema_errors
from nodes import Node, faults
from support import TESTS, assert_netlib_norms

import linproof
from linproof.core.files import from_json
from linproof.hardware.saved import load_machine

STORED = TESTS / "stored"
DOCUMENTS = sorted({path.stem for path in (DOCS / "schemas").iterdir()} - {"records", "policy"})


def stored(kind):
    return STORED / f"{kind}-format-1.json"


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_no_key_of_a_document_has_gone_or_changed_its_type(kind):
    assert schema_errors(kind, json.loads(stored(kind).read_text())) == []


@pytest.mark.parametrize(("kind", "gpus"), [("check", 1), ("plan", 2)])
def test_a_document_is_still_a_machine_file(kind, gpus):
    assert [gpu.serial for gpu in load_machine(str(stored(kind))).gpus] == ["1650000", "1650001"][:gpus]


def test_a_runs_results_are_still_results():
    [result] = json.loads(stored("run").read_text())["results"]
    assert_netlib_norms(result)
    assert from_json(json.dumps(result), linproof.Result).gpus[1].serial == "1650001"


def test_counters_xids_and_acknowledgements_outlive_an_upgrade():
    """Both GPUs had a hardware Xid, which the kernel's log has since lost. GPU 1 was then repaired."""
    node, folder = Node({}, {}), Path("state", socket.gethostname())
    node.become({"field 162": 6}, {}, seconds_later=300)
    folder.mkdir(parents=True)
    for kind in ("history", "acknowledged"):
        shutil.copy(stored(kind), folder / f"{kind}.json")
    assert faults(node.document("check", status=1)) == ["nvlink-errors fail 0", "xid-hardware fail 0"]
