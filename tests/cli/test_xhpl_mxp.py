"""`xhpl_mxp`: NVIDIA's flags, corrected commands, and real runs on the CPU."""

import os
import re
import shlex
from pathlib import Path

import pytest
import typer
from machines import server
from msgspec.structs import replace
from support import BIN, ON_CPU, command, finding, hydra, shared, strict_json

from linproof import UsageError, read_results
from linproof.cli import run
from linproof.cli.applications import drop_in_application
from linproof.cli.hpl_mxp_sh import with_switch_values
from linproof.core.files import from_json, to_json
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import plan_for_nodes
from linproof.launch.resources import saved_resources

APPLICATION = typer.main.get_command(drop_in_application(run.xhpl_mxp))
PROBLEM = "--n 300 --nb 32 --nprow 2 --npcol 1 --nporder column"
TUNING = "--u-panel-chunk-nbs 16 --Anq-device=0 --mpi-use-mpi --tolerance 1e-12 --fill-device 1 --skip-tests"


@pytest.fixture
def parsed(monkeypatch):
    """Return a function that gives the options with which a command line would run."""
    asked = []
    monkeypatch.setattr(run, "_run", lambda options: asked.append(options) or 0)
    monkeypatch.setenv("UCX_TLS", "self")

    def parse(line):
        APPLICATION.main(with_switch_values(shlex.split(line)), standalone_mode=False)
        return asked.pop()

    return parse


def plan_of(options, gpus=8):
    return plan_for_nodes(options, [saved_resources(server(gpus))])


@pytest.mark.parametrize("line", [PROBLEM, re.sub(r"(--\w+) ", r"\1=", PROBLEM)])
def test_nvidias_flags_ask_for_the_same_run_as_linproofs(parsed, line):
    own = RunOptions.parse(math="mixed", size=300, nb=32, grid="2x1", pmap="column", gpu_affinity="1:0")
    assert parsed(f"--gpu-affinity 1:0 {line}") == replace(own, program="xhpl_mxp")


@pytest.mark.parametrize("word", ["2", "FP16", "fp16"])
def test_fp16_is_taken_in_the_old_and_the_new_spelling(parsed, word):
    assert parsed(f"--sloppy-type {word}") == parsed("")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--sloppy-type 1", "asks for FP8.*nothing below 16-bit"),
        ("--sloppy-type=FP8", "asks for FP8.*nothing below 16-bit"),
        ("--sloppy-type FP4", "asks for FP4.*nothing below 16-bit"),
        ("--sloppy-type BF16", "Write FP16"),
        ("--n 1e5", "--n: '1e5' is not a size"),
        ("--n 100 --n 200", "--n: It is given as '100' and as '200'"),
        ("--n 100 --size 100", "--n: It sets the same as --size"),
        ("--nprow 2 --npcol 2 --grid 2x2", "It sets the same as --grid"),
        ("--nprow 2", "--nprow: It needs --npcol too"),
        ("--npcol 2", "--npcol: It needs --nprow too"),
        ("--nprow 0 --npcol 2", "--nprow: '0' is not a whole number"),
        ("--nporder diagonal", "--nporder: .*row or column"),
        ("--test-loop 0", "--test-loop: '0' is not a whole number"),
        ("--tolerance --here", "--tolerance: '--here' is not a number"),
        ("--ucx-tls 'rc sm'", "--ucx-tls: 'rc sm' is not a list"),
        ("--exec-name ./xhpl_mxp", "linproof is the program"),
        ("--dat HPL.dat", "xhpl --math mixed HPL.dat"),
    ],
)
def test_a_bad_flag_is_refused_under_its_own_name(parsed, line, words):
    with pytest.raises(UsageError, match=words):
        parsed(line)


def test_one_note_names_the_given_flags_that_have_no_effect(parsed):
    [note] = [each for each in plan_of(parsed(f"{TUNING} {PROBLEM}")).findings if each.id == "flags-ignored"]
    named = note.evidence.partition(". ")[0]
    assert set(re.findall(r"--[\w-]+", named)) == set(re.findall(r"--[\w-]+", TUNING))
    assert "No FP64 copy" in note.evidence and "temperature" not in note.evidence
    assert "flags-ignored" not in [each.id for each in plan_of(parsed(PROBLEM)).findings]


def test_every_setting_that_nvidias_program_echoes_is_taken(parsed):
    echoed = dict(re.findall(r"(--[\w-]+) += +(\S+)", shared("samples/hpl-out/nvidia-mxp-25.9.txt").read_text()))
    echoed["--nporder"] = echoed.pop("--order")
    options = parsed(" ".join(map(" ".join, echoed.items())))
    assert (options.n, options.nb, options.grid, len(options.ignored_flags)) == (10000, 256, (1, 1), 17)


def test_the_variables_of_nvidias_fp64_hpl_suggest_no_option_that_it_lacks(parsed, monkeypatch):
    monkeypatch.setenv("HPL_OOC_MODE", "1")
    assert "variable-ignored" not in [each.id for each in plan_of(parsed(PROBLEM)).findings]


def test_ucx_tls_is_set_for_the_ranks(parsed):
    parsed("--ucx-tls rc_x,sm,self")
    assert os.environ["UCX_TLS"] == "rc_x,sm,self"


@pytest.mark.parametrize(
    "line",
    [
        "",
        f"{PROBLEM} --test-loop 3 --ucx-tls rc,sm --matrix dominant --gpu-affinity 0:1",
        "--n 80% --nb 512 --nb 1024 --grid 1x2 --grid 2x1 --json 'a b.json'",
    ],
)
def test_a_rank_writes_the_command_as_it_can_be_typed(parsed, line):
    options = parsed(line)
    written = from_json(to_json(options), RunOptions).shell_command()
    assert sorted(shlex.split(written)) == sorted(["xhpl_mxp", *shlex.split(line)])
    assert parsed(written.removeprefix("xhpl_mxp")) == options


def test_the_corrected_command_for_too_few_gpus_can_run(parsed):
    refused = plan_of(parsed("--n 20000 --nb 1024 --nprow 4 --npcol 2 --nporder row --test-loop 2"), gpus=4)
    [fix] = [each.fix for each in refused.findings if each.severity == "fail"]
    offered = re.search(r"Run: xhpl_mxp (.*?)(?:\. |$)", fix)[1]
    assert offered == "--n 20000 --nb 1024 --nprow 2 --npcol 2 --nporder row --test-loop 2"
    assert not plan_of(parsed(offered), gpus=4).refused


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], hydra(2)], ids=["alone", "mpiexec"])
def test_a_run_prints_its_results_and_notes_once(launcher):
    words = f"{PROBLEM} {TUNING} --sloppy-type 2 --test-loop 2 --json run.json".split()
    done = command(*launcher, BIN / "xhpl_mxp", *words, *ON_CPU)
    assert done.returncode == 0, done.stderr
    assert (done.stderr.count("no effect"), done.stdout.count("PASSED"), done.stdout.count("linproof")) == (1, 2, 1)
    assert "NVIDIA" not in done.stdout and "Passed: 2 tests of HPL-MxP" in done.stderr
    assert re.findall(r"test loop (\d) of 2 done", done.stdout) == ["1", "2"]

    document = strict_json(Path("run.json").read_text())
    assert "not FP64" in finding(document, "mixed-precision")["evidence"]
    Path("run.out").write_text(done.stdout)
    for printed, stored in zip(read_results("run.out"), read_results("run.json"), strict=True):
        assert (stored.n, stored.nb, stored.p, stored.q, stored.variant[:2]) == (300, 32, 2, 1, "WC")
        assert stored.passed and stored.lu_gflops > stored.gflops and stored.iterations >= 1
        for name in ("n", "nb", "p", "q", "passed", "mixed_precision", "math", "matrix", "iterations"):
            assert getattr(printed, name) == getattr(stored, name)
        for name in ("gflops", "lu_gflops", "seconds", "residual"):
            assert getattr(printed, name) == pytest.approx(getattr(stored, name), rel=1e-4)
