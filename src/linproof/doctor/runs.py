"""Splitting a log into runs, so that the lines of one run are not taken as evidence about another."""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from linproof.doctor.error_lines import Source
from linproof.doctor.facts import Facts
from linproof.doctor.job_files import JobFiles
from linproof.doctor.script import LAUNCHER
from linproof.doctor.sections import PROMPT

Outcome = Literal["passed", "failed", "unknown"]

_BEGINNINGS = ("banner", "nvidia-hpl", "linproof-mxp-banner", "gpus-of-a-rank")
_ENDS = ("end-of-tests", "benchmark-ended", "job-died")
_BEFORE_A_PROGRAM = r"(?:\w+=\S* +|sudo |time ){0,9}"
_LAUNCH = re.compile(rf"{_BEFORE_A_PROGRAM}(?:\S{{0,200}}/)?(?:{LAUNCHER.pattern}|torchrun) +[-./$]")
_PROGRAM = re.compile(rf"{_BEFORE_A_PROGRAM}(?:\./\w|python3? \S+\.py)")
_TOOLS = (
    r"nvidia-smi|rocm-smi|hostname|env|printenv|free|ldd|ulimit|ip|ifconfig|lspci|lscpu|nproc|numactl -H|dmesg|which"
    r"|ibstat|ibv_devinfo|show_gids|sinfo|scontrol|ompi_info|ucx_info|cat|tail|grep|module|export|source|nvcc"
)
# What these commands print describes the machine, and so belongs to every run.
_LOOKS_AROUND = re.compile(rf"(?:sudo )?(?:{_TOOLS}|docker|apptainer|singularity|salloc)(?: |$)")
_LAUNCHES_A_TOOL = re.compile(
    r" (?:nvidia-smi|hostname|env|printenv|nproc|ldd|ulimit|--version|--pty|--mpi=list)(?: |$)"
)


class Run(NamedTuple):
    file: str
    lines: range
    outcome: Outcome


class OtherRuns:
    """The lines of a file that belong to other runs than one."""

    def __init__(self, run: Run, runs: list[Run]) -> None:
        self._others = [each.lines for each in runs if each.file == run.file and each is not run]

    def __contains__(self, line: object) -> bool:
        assert isinstance(line, int)
        at = bisect_left(self._others, line, key=lambda lines: lines.stop - 1)
        return at < len(self._others) and line in self._others[at]


def split_into_runs(facts: Facts) -> list[Run]:
    """Return the runs of those logs that hold several."""
    logs = (list(_runs_of(facts, name)) for name, kinds in facts.files.kinds.items() if "log" in kinds)
    return [run for runs in logs if len(runs) > 1 for run in runs]


def _lines_of(facts: Facts, name: str, *messages: str) -> list[int]:
    return sorted(each.quote.line for each in facts.seen(*messages) if each.quote.file == name)


def _runs_of(facts: Facts, name: str) -> Iterator[Run]:
    commands, ends = _commands(facts.files, name), _lines_of(facts, name, *_ENDS)
    results = [each for each in facts.reports if each.file == name]
    good = sorted([each.line for each in results if each.result.passed] + _lines_of(facts, name, "benchmark-ended"))
    bad = _lines_of(facts, name, "job-died", "residual-failed")
    errors = [
        each.quote.line for each in facts.files.errors if each.quote.file == name and each.source < Source.WARNING
    ]
    for start, stop in pairwise([*sorted({1, *commands, *_restarts(facts, name, ends)}), sys.maxsize]):
        lines = range(start, stop)
        passes = _within(good, lines)
        if commands.get(start) or passes or _within(ends, lines):
            # A run that prints an error and goes on to pass has passed.
            has_failed = _within(bad, lines) or _within(errors, range(max(passes, default=start), stop))
            yield Run(name, lines, "failed" if has_failed else "passed" if passes else "unknown")


def _within(numbers: list[int], lines: range) -> list[int]:
    return numbers[bisect_left(numbers, lines.start) : bisect_left(numbers, lines.stop)]


def _commands(files: JobFiles, name: str) -> dict[int, bool]:
    """Return the lines at which a command was typed, and for each whether it starts a run."""
    found: dict[int, bool] = {}
    follows_a_launch = is_continued = False
    for quote in (each for each in files.log_lines if each.file == name):
        prompt = PROMPT.match(quote.text)
        command = quote.text[prompt.end() :] if prompt else quote.text.strip("`")
        # Under `set -x`, each rank shows the commands of its wrapper.
        is_typed = bool(prompt) and not quote.text.startswith(("+", "#"))
        is_launch = bool(_LAUNCH.match(command) or (is_typed and _PROGRAM.match(command)))
        if is_launch and _LAUNCHES_A_TOOL.search(command):
            found[quote.line], is_launch = False, False
        elif is_launch and not (follows_a_launch or is_continued):
            found[quote.line] = True
        elif is_typed and _LOOKS_AROUND.match(command):
            found[quote.line] = False
        follows_a_launch = is_launch or (follows_a_launch and is_continued)
        is_continued = command.endswith("\\")
    return found


def _restarts(facts: Facts, name: str, ends: list[int]) -> list[int]:
    """Return the line after each end of a run that another run follows."""
    beginnings = _lines_of(facts, name, *_BEGINNINGS)
    if len(facts.launches) == 1 and len(beginnings) == facts.ranks:
        # Ranks that have not joined each print a whole report, and may do so in turn.
        return []
    return [ends[before - 1] + 1 for line in beginnings if (before := bisect_left(ends, line))]
