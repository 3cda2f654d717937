"""A burn reports the kernel log's faults that come under load."""

import pytest
from burns import burning, stored_incidents, stored_runs
from nodes import SMALL, Node, faults
from support import wait_for


@pytest.mark.slow
@pytest.mark.timing
def test_a_lost_link_and_each_failed_dimm_are_reported():
    node = Node(SMALL, SMALL).with_solver()
    with burning("--here", "--duration=1h", env=node.env) as burn:
        wait_for(stored_runs)
        dimms = (f"EDAC MC1: 1 UE memory read error on DIMM_{name} (channel:1 slot:0)" for name in ("A1", "B2"))
        node.log("pcieport 0000:d0:01.0: pciehp: Slot(2): Link Down", *dimms)
        wait_for(lambda: len(stored_incidents()) == 3)
        burn.process.terminate()
        burn.ending()
    failed = [each for each in faults(node.document("report", "out", status=1)) if " fail" in each]
    assert failed == ["host-memory-uncorrected fail", "host-memory-uncorrected fail", "pcie-link-down fail 1"]
