"""Options records, and the one parser of sizes."""

import random

import numpy as np
import pytest
from support import ON_CPU, TESTS, document, in_process, linproof, write_dat

from linproof import UsageError
from linproof.core.units import parse_bytes
from linproof.hpl.options import RunOptions

VALUES = {
    "dat": ("HPL.dat", "it's here.dat"),
    "size": ("0", "5000", "12.5%", "max"),
    "nb": ("64", "64,128", [8, 192]),
    "grid": ("2x3", "1 X 1", "2x2,1x4", [(1, 2), "2x1"]),
    "pmap": ("row", "column"),
    "math": ("emulated",),
    "hybrid": (True,),
    "ranks": ("6",),
    "device": ("cpu", "gpu"),
    "gpu_memory": ("40GB", "1GiB", "1.5g"),
    "ranks_per_gpu": ("2",),
    "transport": ("mpi",),
    "hosts": ("a,n[1-2]",),
    "timeout": ("2m", "0.5s"),
    "gpu_affinity": ("1:0",),
    "cpu_affinity": ("0-3,8:9",),
    "mem_affinity": ("0:1",),
    "ucx_affinity": ("mlx5_0:mlx5_1",),
    "json": ("run.json",),
}


def test_a_corrected_command_and_a_corrected_call_give_the_same_record():
    from command_reference import commands

    chance, run = random.Random(1), commands()["linproof run"]
    for _ in range(200):
        options = RunOptions.parse(
            **{name: chance.choice(each) for name, each in VALUES.items() if chance.random() < 0.4}
        )
        given = run.make_context("run", options.as_words()).params
        assert RunOptions.from_command_line(given) == options
        assert eval(f"RunOptions.parse({options.as_keywords()})") == options


@pytest.mark.parametrize(
    ("message", "in_python"),
    [
        ("--ranks-per-gpu", "ranks_per_gpu"),
        ("--here", "here"),
        ("Use --ranks-per-gpu 4, or pass --device cpu.", "Use ranks_per_gpu=4, or pass device='cpu'."),
        ("Give --gpu-memory SIZE, or add --hybrid too.", "Give gpu_memory, or add hybrid=True too."),
        (
            "Run: srun --ntasks=2 linproof run --nb 64. Or drop --nb and go on.",
            "Run: srun --ntasks=2 linproof run --nb 64. Or drop nb and go on.",
        ),
        ("Slurm takes --gpus-per-node=N.", "Slurm takes --gpus-per-node=N."),
    ],
)
def test_flags_become_arguments_but_not_in_a_shell_command(message, in_python):
    assert RunOptions.with_argument_names(message) == in_python


@pytest.mark.parametrize(
    ("given", "nbs", "grids"),
    [
        ({"nb": 128, "grid": (2, 4)}, (128,), ((2, 4),)),
        ({"nb": "128", "grid": [2, 4]}, (128,), ((2, 4),)),
        ({"nb": np.array(128), "grid": np.array([2, 4])}, (128,), ((2, 4),)),
        ({"nb": "64,128", "grid": "2x2, 1x4"}, (64, 128), ((2, 2), (1, 4))),
        ({"nb": range(8, 200, 184), "grid": [(2, 2), "1x4"]}, (8, 192), ((2, 2), (1, 4))),
        ({"nb": ["512,1024", 64], "grid": np.array([[2, 2], [1, 4]])}, (512, 1024, 64), ((2, 2), (1, 4))),
    ],
)
def test_block_sizes_and_grids_are_single_or_lists(given, nbs, grids):
    options = RunOptions.parse(**given)
    assert (options.nbs, options.grids) == (nbs, grids)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --nb 1,024", "Write 1024 without the comma"),
        ("plan --nb 512,8,192", "Write 8192 without the comma"),
        ("plan --nb 12,032", "may be one number or two"),
        ("plan --nb 64,", "'' is not a whole number"),
        ("plan --nb " + ",".join(["64"] * 21), "It has 21 values."),
        ("plan --grid 2,4", "'2' is not a grid"),
        ("plan --grid 2 --grid 4", "'2' is not a grid"),
        ("run --size 1000 --size 2000", "--size: It is given as '1000' and as '2000'"),
        ("plan --dat a --dat b", "--dat: It is given as 'a' and as 'b'"),
        ("check --level quick --level passive", "--level: It is given as"),
        ("burn --out a --out b", "--out: It is given as"),
    ],
)
def test_no_value_is_dropped_or_misread(words, message):
    status, error = in_process(*words.split())
    assert (status, message in error) == (2, True), error


def test_bind_drops_no_value_either():
    done = linproof("bind", "--ranks-per-gpu=1", "--ranks-per-gpu=2", "--", "true")
    assert (done.returncode, "It is given as '1' and as '2'" in done.stderr) == (2, True)


def test_a_flag_may_be_repeated_with_the_same_value(capfd):
    words = "--timeout=2m", "--timeout=120s", "--nb=64", "--nb=128,256", "--pmap=column", "--emit=dat"
    dat = write_dat()
    assert in_process("plan", dat, "--machine", TESTS / "stored/inventory-format-1.json", *words) == (0, "")
    lines = capfd.readouterr().out.splitlines()
    assert (lines[7].split()[:4], lines[8].split()[:2]) == (["64", "128", "256", "NBs"], ["1", "PMAP"])


@pytest.mark.slow
def test_all_combinations_run():
    run = document("run", "--size=100", "--nb=16", "--nb=32", "--grid=1x2,2x1", "--pmap=column", *ON_CPU)
    tests = [(each["nb"], each["p"], each["q"], each["variant"][:2], each["passed"]) for each in run["results"]]
    assert tests == [(nb, p, q, "WC", True) for p, q in ((1, 2), (2, 1)) for nb in (16, 32)]


def test_sizes():
    assert [parse_bytes(each) for each in ("40GB", "2 GiB", "2g", "512MiB", "7b", "7")] == [
        4e10,
        2**31,
        2**31,
        2**29,
        7,
        None,
    ]
    assert [parse_bytes(each, "m", all_binary=True) for each in ("2gb", "3", "1,5G", "x")] == [
        2**31,
        3 << 20,
        3 << 29,
        None,
    ]
    with pytest.raises(UsageError, match="not an amount of memory"):
        RunOptions.parse(gpu_memory="40,000MB")
