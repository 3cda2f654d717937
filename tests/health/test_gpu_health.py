"""Health checks on a real GPU, which must be idle and healthy. Nothing here changes a setting."""

import re

import pytest
from nodes import passed, unmet
from support import BIN, command, document, linproof

pytestmark = pytest.mark.gpu
# How far each of these readings may change between two readings of an idle GPU.
TOLERANCES = {"temperature": 5, "memory_temperature": 5, "margin": 5, "power_watts": 60}
STEADY = """vbios bar1_bytes persistence accounting mig ecc ecc_after_reset uncorrected_errors corrected_rows
uncorrected_rows remap_pending remap_failed pcie_width pcie_max_width pcie_max_generation power_limit_watts
default_power_limit_watts min_power_limit_watts max_power_limit_watts slowdown_margin max_memory_temperature
recovery_action fabric_state"""


def test_the_readings_agree_with_nvidia_smi(program):
    assert command(program("nvidia-smi"), "-q", "-x", "-f", "smi.xml").returncode == 0
    ours, theirs = (document("inventory", *source)["machine"]["gpus"] for source in ((), ("--machine=smi.xml",)))
    for own, other in zip(ours, theirs, strict=True):
        identity = ("uuid", "serial", "name", "pci_address", "minor", "compute_mode")
        assert [own[key] for key in identity] == [other[key] for key in identity]
        given = {name: value for name, value in other["readings"].items() if value is not None}
        assert {"temperature", "power_watts", "pcie_width"} <= set(given)
        for name, slack in (dict.fromkeys(STEADY.split(), 0) | TOLERANCES).items():
            if name in given:
                assert own["readings"][name] == (pytest.approx(given[name], abs=slack) if slack else given[name]), name


@pytest.mark.parametrize(
    ("level", "checks"),
    [
        ("passive", {"driver", "temperature", "clock-events"}),
        ("quick", {"host-bandwidth", "pcie-under-load", "solve"}),
        pytest.param("extended", {"gemm", "memory-patterns", "memory-bandwidth", "linpack"}, marks=pytest.mark.slow),
    ],
)
def test_each_level_passes(level, checks):
    report = document("check", f"--level={level}", timeout=600)
    assert (report["verdict"], unmet(report)) == ("passed", [])
    assert checks <= set(passed(report))
    free = {gpu["uuid"]: gpu["free_bytes"] for gpu in report["machine"]["gpus"]}
    for each in (each for each in report["measurements"] if each["test"] == "memory-patterns"):
        assert each["value"] * 1e9 > free[each["gpus"][0]] - 2e9


def test_the_pattern_kernels_find_one_flipped_bit():
    script = """import cupy
from linproof.backends.cuda.patterns import count_wrong, fill
words = cupy.empty(1 << 22, "uint64")
fill(words, 3)
print(*count_wrong(words, 3), len(set(words.tolist())))
words[-1:] ^= cupy.uint64(1 << 40)
print(*count_wrong(words, 3))"""
    assert command(BIN / "python", "-c", script).stdout.split() == ["0", "0", str(1 << 22), "1", str(1 << 40)]


def test_healthmon_as_nhc_calls_it():
    done = command(BIN / "nvidia-healthmon", "-e", "-v")
    assert (done.returncode, bool(re.search(r"^passed: .*solve", done.stdout, re.MULTILINE))) == (0, True)


def test_the_exporter_has_what_dashboards_read():
    text = linproof("monitor", "--once").stdout
    for name in ("GPU_TEMP", "POWER_USAGE", "SM_CLOCK", "GPU_UTIL", "FB_USED"):
        assert f"\nDCGM_FI_DEV_{name}{{" in text
