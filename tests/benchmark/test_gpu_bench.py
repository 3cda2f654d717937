"""`bench` on a real GPU, which must be idle and sound."""

import re
import shlex
import sys

import pytest
from flipping import flipping
from nodes import unmet
from support import command, document, finding, linproof

from linproof.backends.comm.collective import OPERATIONS

pytestmark = pytest.mark.gpu


def gemms(report):
    return {each["precision"]: each for each in report["measurements"] if each["workload"] == "gemm"}


@pytest.mark.parametrize(("always", "words"), [(False, "different bits"), (True, "1 of")])
def test_one_flipped_bit_in_each_precision_is_named_with_its_board_and_seed(always, words):
    report = document("bench", "gemm", "--here", "--duration=0.8s", env=flipping(always=always), status=1, timeout=120)
    found, measured = finding(report, "data-corrupted"), gemms(report)
    assert {"fp64", "fp32"} <= set(measured) and not any(each["correct"] for each in measured.values())
    assert measured["fp64"]["gpus"][0] in found["subject"]
    for precision in measured:
        assert re.search(
            rf"in {precision.upper()} gave wrong data: [^.]*{words}[^.]*seed {report['seed']}", found["evidence"]
        )
    if not always:
        variable, _, *replay = shlex.split(found["fix"].split("`")[1])
        assert document(*replay, "--duration=0.1s", env=dict([variable.split("=")]))["seed"] == report["seed"]


def test_a_seed_gives_the_same_bits_in_another_process():
    one, other = (gemms(document("bench", "gemm", "--here", "--duration=0.1s", "--seed=5")) for _ in range(2))
    assert [each["digest"] for each in one.values()] == [each["digest"] for each in other.values()]
    assert all(each["digest"] and each["correct"] for each in one.values())


def test_the_collectives_run_over_nccl_with_ranks_that_share_the_card():
    done = linproof("bench", *OPERATIONS, "--here", "--ranks=3", "--ranks-per-gpu=3", "--bytes=1MiB:4MiB", timeout=150)
    print(done.stdout)
    assert (done.returncode, "NCCL 2." in done.stdout, "route: NET/Socket" in done.stdout) == (0, True, True)
    runs = document("results", input=done.stdout)["collectives"]
    assert [(each["collective"], each["ranks"], each["verdict"]) for each in runs] == [
        (name, 3, "passed") for name in OPERATIONS
    ]


def test_one_gpu_cannot_show_what_needs_two():
    report = document("bench", "peer", "all-reduce", "--here", env={"CUDA_VISIBLE_DEVICES": "0"}, status=1)
    assert unmet(report) == ["all-reduce not-shown", "peer-bandwidth not-shown"]


def test_copies_between_gpus_and_all_at_once_run_with_one_gpu_in_place_of_two():
    script = """from linproof.backends.cuda import bandwidth, patterns
from linproof.backends.comm.sweep import Values
from linproof.hardware.machine import Gpu
one, other, runtime, cupy = Gpu(0), Gpu(1), bandwidth.runtime, bandwidth.cupy
bandwidth.cuda_ordinal = patterns.cuda_ordinal = lambda gpu: 0
runtime.deviceCanAccessPeer = lambda *pair: True
runtime.deviceEnablePeerAccess = runtime.deviceDisablePeerAccess = lambda peer: None
copies = [bandwidth.copy_to_peer(one, other, 1, 0.05, both_ways=both) for both in (False, True)]
for to_gpu in (False, True):
    copies += bandwidth.copy_with_host_at_once([one, other], 1, 0.2, to_gpu=to_gpu)
print(*(each.wrong_words for each in copies), all(each.rate > 1 for each in copies))
floats, tally, values = cupy.empty(1 << 20, "f4"), cupy.zeros(1, "u8"), Values(5, piece=1000, stride=3000)
patterns.launch("write_values", floats, *values)
floats.view("u4")[77:78] ^= 1
patterns.launch("verify_values", floats, *values, tally.data.ptr)
print(*tally.tolist())"""
    done = command(sys.executable, "-c", script)
    assert done.stdout.split() == [*"000000", "True", "1"], done.stderr
