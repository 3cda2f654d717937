"""Check that the README and docs/ agree with the product."""

import glob
import re
import shlex
import textwrap
import tomllib
from pathlib import Path
from string import Template

import pytest
from command_reference import commands
from fleets import Fleet, saved
from generate_docs import generated
from manual import DOCS, PAGES, anchors, code_spans, examples, links, schema_errors, shown_commands
from nodes import SMALL, Node
from submitted_runs import result, write_log, write_run
from support import BIN, REPOSITORY, command, strict_json, write_dat

from linproof.burnin.analysis.outcomes import LOAD_OF
from linproof.cli import bind
from linproof.core import options
from linproof.hardware.machine import Gpu
from linproof.hardware.precision import PRECISIONS
from linproof.health.config.emitting import RECIPES
from linproof.health.rules.judge import CHECKS
from linproof.health.site_policy import site_policy
from linproof.hpl.result import Result
from linproof.policy.requirement import Requirement
from linproof.policy.site import ClusterPolicy, GpuPolicy, Learned, LearnedRate, NodePolicy
from linproof.workloads import base

COMMANDS = commands()
POLICY_TABLES = (GpuPolicy, NodePolicy, ClusterPolicy, Learned, LearnedRate)
OTHER_PROGRAMS_FLAGS = {
    "--no-kill",
    "--cpu-bind",
    "--mpi",
    "--bind-to",
    "--nv",
    "--export",
    "--password",
    "--api-key",
    "--max-tokens",
    "--key",
}
# These examples run for hours, never end, or need more of CUDA than the mocks have. Other files test them.
NOT_RUN = re.compile(r"linproof (burn|bench)|linproof monitor$|--level|--ucx-affinity")
ACCOUNTING = {"AccountingMode": 1, "accounted": {"70": {"startTime": 4 * 10**15, "time": 1500}}}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch):
    """Hide any scheduler, because the examples have no --here and would be refused on a login node."""
    monkeypatch.setenv("PATH", str(BIN))


def flags_of(name):
    if name == "linproof bind":
        return set(re.findall(r"--[a-z-]+", bind.parser().format_help()))
    return {"--help", *(flag for each in COMMANDS[name].params for flag in each.opts)}


def named_command(words):
    """Return the command's full name and its arguments. The manual may omit the leading `linproof`."""
    for name, rest in ((" ".join(words[:2]), words[2:]), (words[0], words[1:]), (f"linproof {words[0]}", words[1:])):
        if name in COMMANDS:
            return name, rest
    return None, words


def split(line):
    """Return the words of a command line, and the file to which it redirects stdout."""
    line, _, output = Template(line).substitute(SLURM_JOB_ID="812").partition(" > ")
    return [each for word in shlex.split(line) for each in glob.glob(word) or [word]], output


def test_the_generated_files_are_current():
    stale = [path.name for path, text in generated().items() if path.read_text("utf-8") != text]
    assert not stale, "Run: python tools/generate_docs.py"
    assert set((DOCS / "schemas").iterdir()) <= set(generated())


@each_page
def test_every_link_target_exists(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {REPOSITORY / link for link in links(PAGES[0])}


@each_page
def test_every_file_that_is_named_exists(page):
    roots = (REPOSITORY, REPOSITORY / "src/linproof")
    for path in re.findall(r"(?<![\w/.])[a-z_]+/[\w/*-]+\.(?:py|toml|cu)\b", " ".join(code_spans(page))):
        assert any(list(root.glob(path)) for root in roots), path


@each_page
def test_every_option_in_the_text_exists(page):
    anywhere = OTHER_PROGRAMS_FLAGS.union(*map(flags_of, COMMANDS))
    for span in code_spans(page):
        name, words = named_command(span.split())
        assert name or words[0] != "linproof" or len(words) == 1, span
        if name or span.startswith("--"):
            assert set(re.findall(r"--[a-z][a-z-]*", span)) <= (flags_of(name) if name else anywhere), span


@each_page
def test_every_command_in_an_example_parses(page):
    for line in shown_commands(page):
        name, words = named_command(split(line)[0])
        assert name, line
        if name == "linproof bind":
            assert bind.parser().parse_args(words).program, line
        else:
            assert COMMANDS[name].make_context(name, words).args == [], line


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("health.md", CHECKS),
        ("policy.md", [key for table in POLICY_TABLES for key in table.__struct_fields__]),
        ("interfaces.md", Result.__struct_fields__ + Requirement.__struct_fields__),
        ("verdicts.md", {re.sub("|".join(PRECISIONS), "PRECISION", name) for name in LOAD_OF}),
    ],
    ids=["checks", "policy keys", "result keys", "requirements"],
)
def test_a_page_explains_every_name(page, names):
    assert set(names) - set(code_spans(DOCS / page)) == set()


@pytest.mark.parametrize("page", ["policy.md", "acceptance.md"])
def test_the_example_policies_are_read_and_fit_the_schema(page):
    [text] = examples(DOCS / page, "toml")
    Path("policy.toml").write_text(text)
    assert site_policy("policy.toml").node.gpus == 8
    assert schema_errors("policy", tomllib.loads(text)) == []
    assert len(schema_errors("policy", {"gpu": {"eec": True, "pcie_width": 3}, "node": {"skip": ["hat"]}})) == 3


@pytest.mark.slow
def test_the_python_examples_run(capsys):
    run_code, check_code = examples(DOCS / "interfaces.md", "python")
    exec(run_code, {})
    assert capsys.readouterr().out.split()[1] == "True"
    exec(check_code, {})
    assert capsys.readouterr().out.startswith("reading\n")
    exec(*examples(DOCS / "bench.md", "python"), {})
    assert capsys.readouterr().out.startswith("passed [('fp32', ")


def test_the_examples_for_a_new_option_and_a_new_workload_work():
    names = vars(options) | vars(base)
    for example in examples(DOCS / "extending.md", "python")[:2]:
        exec(example, names)
    assert names["Example"].parse(depth="2").as_words() == ["--depth", "2"]
    assert [step.blanks()[0].test for step in names["HostCopy"]().steps([Gpu(0), Gpu(1)])] == ["host-copy"] * 2


def test_the_example_for_a_new_device_runs():
    names = {}
    exec(textwrap.dedent(examples(DOCS / "extending.md", "python")[-1]), names)
    assert names["problem"].n


def write_example_inputs():
    """Write the files that the examples expect to exist."""
    write_dat([200], [64], [(1, 2)])
    Path("policy.toml").write_text("[node]\ngpus = 2\n[gpu]\npower_limit_watts = 700\n")
    Path("job.toml").write_text("[gpu]\nclock_mhz = 1410\n")
    Path("job.sh").write_text("mpirun -np 2 ./xhpl\n")
    for name in ("job.out", "old.out", "slurm-812.out"):
        Path(name).write_text("WR11C2R4 200 64 1 2 0.01 5.3933e-01\n")
    write_run(result())
    Path("run.json").rename("top500.json")
    write_log()
    Path("my-program").symlink_to("/bin/true")
    saved(Fleet(4, per_node=2), "burn", joint_rounds=1)
    saved(Fleet(4, per_node=2), "burn-2")
    saved(Fleet(4, per_node=2), "burn-3")


def run_example(name, words, node, capfd):
    """Run one example and return its stdout. Commands that read the node run in a subprocess, with the mock driver."""
    reads_only_files = name.endswith(("report", "submit", "results", "doctor"))
    if reads_only_files or "--machine" in words or not {*RECIPES}.isdisjoint(words):
        status, (out, messages) = COMMANDS[name].main(words, standalone_mode=False), capfd.readouterr()
    else:
        node.become(*[SMALL if name in ("linproof run", "linproof tune", "xhpl") else ACCOUNTING] * 2)
        program, *first = name.split()
        done = command(BIN / program, *first, *words, env=node.env)
        status, out, messages = done.returncode, done.stdout, done.stderr
    assert not status, f"{name} {shlex.join(words)}\n{out}{messages}"
    return out


@pytest.mark.slow
def test_the_examples_run_and_their_json_fits_the_schemas(capfd, monkeypatch):
    node, validated = Node({}, {}).with_solver(), set()
    write_example_inputs()
    lines = dict.fromkeys(line for page in PAGES for line in shown_commands(page) if not NOT_RUN.search(line))
    # Other examples read the file that this one writes.
    for line in sorted(lines, key=lambda line: not line.endswith("--json node.json")):
        words, output = split(line)
        name, words = named_command(words)
        if "--json" in flags_of(name) and {"--json", "--emit"}.isdisjoint(words):
            words += ["--json", f"{name.split()[-1]}-document.json"]
        with monkeypatch.context() as prolog:
            if "--gpus job" in line:
                prolog.setenv("SLURM_JOB_GPUS", "0")
            out = run_example(name, words, node, capfd)
        if output:
            assert out, line
            Path(output).write_text(out)
        if "--json" in words:
            schema = name.split()[-1].replace("xhpl", "run")
            document = strict_json(Path(words[words.index("--json") + 1]).read_text())
            assert schema_errors(schema, document, has_every_key=True) == [], line
            validated.add(schema)
    assert validated == {path.stem for path in (DOCS / "schemas").iterdir()} - {"records", "policy", "bench"}
