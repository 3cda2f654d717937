"""Options records, and the one parser of sizes."""

import random

import pytest

from linproof import UsageError
from linproof.core.units import parse_bytes
from linproof.hpl.options import RunOptions

VALUES = {
    "dat": ("HPL.dat", "it's here.dat"),
    "size": ("0", "5000", "12.5%", "max"),
    "nb": ("64",),
    "grid": ("2x3", "1 X 1"),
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
        assert RunOptions.parse(**{name: given[name] for name in RunOptions.declared()}) == options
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
