"""Sorting a job's files into logs, scripts and HPL.dat files by their content. One file may hold all three."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import compress
from typing import Literal, NamedTuple

from linproof.core.errors import UsageError
from linproof.core.finding import Finding
from linproof.core.logs import Block, unpasted, untagged
from linproof.doctor.patterns import Match, Quote, Scanner, quote_of
from linproof.doctor.script import DIRECTIVE, LAUNCHER, Script
from linproof.doctor.shell import split_script
from linproof.hpl.dat.reader import parse_dat
from linproof.hpl.dat.record import Dat
from linproof.hpl.report_reader import Reported, ReportReader

# Scripts, typed commands and HPL.dat files are searched for in this many characters at the top of a file.
HEAD = 1 << 17
_STARTER = (
    rf"(?:sudo |time )?(?:[\w./~$-]{{0,200}}/)?(?:(?:{LAUNCHER.pattern}) +[-./$\u2013\u2014]"
    r"|(?:(?:nvidia-)?docker|podman) (?:container )?run "
    r"|(?:apptainer|singularity|enroot) (?:-\S+ )?(?:run|exec|shell|start) |s(?:batch|alloc) +-)"
)
_COMMAND = re.compile(
    rf"\s*(?:{_STARTER}|(?:export|module|source|cd|set|ulimit|for \w+ in) |free -|\w+=\S*$|\w+=\S* +[\w./]+ )"
)
_PROMPT = re.compile(r"(?:\([\w-]{1,30}\) )?(?:\[[^\]]{1,100}\] ?[$#]|\S{0,100}[$#%>]|\++) ")
_OUTPUT = re.compile(
    r"[=-]{20}|\[[\w.-]{1,64}:\d+\]|\S{1,200}: (?:error|line \d)|slurmstepd|HPL ERROR"
    r"|```|(?:\S{1,100}@\S{1,100})?\$ [\w.]"
    # The headings of nccl-tests and the OSU benchmarks look like comments.
    r"|# +(?:Rank +\d+ +(?:Group|Pid) |nThread \d|OSU MPI.* v\d)"
)
_SHELL_LIKE = re.compile(
    r"\s*(?:#|-|\S*=|(?:echo|printf|if|then|elif|export|module|grep)\b)|.*(?:\$|\\$|\| *[a-z]+ |&&)"
)
# Lines that surround a pasted file, and are no program's output.
_FRAMING = re.compile(r"```|(?:\S{1,100}@\S{1,100})?\$ cat ")
_DAT_LABEL = re.compile(r"\s*\S.{0,200}?\s(?:Ns|NBs|Ps|Qs|PFACTs|NBMINs|NDIVs|# of problems? sizes.*)(?:\s*$| \()")
_DAT_VALUE = re.compile(r"\s*-?[0-9][0-9.,]*(?:\s|$)")


class DatFile(NamedTuple):
    name: str
    first_line: int
    lines: list[str]
    dat: Dat | None
    faults: tuple[Finding, ...]

    def quote(self, line: int) -> Quote:
        """Quote a line by its number within the HPL.dat. A line past the end is empty."""
        text = self.lines[line - 1].strip() if line <= len(self.lines) else ""
        return quote_of(self.name, self.first_line + line - 1, text)


class JobFiles:
    """Everything that was found in the files of one job."""

    def __init__(self) -> None:
        self.matches: defaultdict[str, list[Match]] = defaultdict(list)
        self.reports: list[Reported] = []
        # The first lines of each log, for what no single line shows: tables and repeated output.
        self.log_lines: list[Quote] = []
        self.scripts: list[Script] = []
        self.dats: list[DatFile] = []
        # The kinds of line end that each file uses.
        self.line_ends: dict[str, tuple[str, ...]] = {}
        # What each file holds.
        self.kinds: dict[str, list[Literal["log", "script", "dat"]]] = {}

    def add(self, name: str, blocks: Iterable[Block]) -> None:
        scanner, reports, head = Scanner(name), ReportReader(name), ""
        for block in blocks:
            head += block.text[: HEAD - len(head)]
            self.line_ends[name] = block.line_ends or self.line_ends.get(name, ())
            plain = Block(block.line, unpasted(block.text))
            scanner.feed(plain)
            reports.feed(plain)
        lines, matches = head.split("\n"), scanner.matches()
        known = {each.quote.line for found in matches.values() for each in found}

        dat = _dat_lines(lines)
        script = _script_lines(lines, known, dat)
        if dat:
            self._add_dat(name, lines, dat, is_template=dat[0] in script)
        if script:
            text = "\n" * (script[0] - 1) + "\n".join(lines[script[0] - 1 : script[-1]])
            self.scripts.append(Script(name, text))
        elif (typed := _typed_commands(lines)).strip():
            self.scripts.append(Script(name, typed, typed=True))

        def in_log(line: int) -> bool:
            return line not in script and line not in dat

        for message, found in matches.items():
            self.matches[message] += (each for each in found if in_log(each.quote.line))
        self.reports += (each for each in reports.results() if in_log(each.line))
        logged = ((number, untagged(unpasted(line)).strip()) for number, line in enumerate(lines, 1) if in_log(number))
        log = [quote_of(name, number, text) for number, text in logged if text and not _FRAMING.match(text)]
        self.log_lines += log
        self.kinds[name] = list(compress(("log", "script", "dat"), (log, script, dat)))

    def _add_dat(self, name: str, lines: list[str], place: range, *, is_template: bool) -> None:
        own = lines[place[0] - 1 : place[-1]]
        try:
            self.dats.append(DatFile(name, place[0], own, parse_dat(unpasted("\n".join(own)), name), ()))
        except UsageError as error:
            is_excerpt = place[0] > 1 and "input file" not in own[0]
            if not (is_template or is_excerpt):
                self.dats.append(DatFile(name, place[0], own, None, error.findings))


def _dat_lines(lines: list[str]) -> range:
    """Return the numbers, from 1, of the lines that hold an HPL.dat."""
    labelled = [at for at, line in enumerate(lines) if _DAT_LABEL.match(line) and not line.startswith("#")]
    filled = [line for line in lines if line.strip()]
    if len(labelled) < 3:
        values = [line for line in filled[3:31] if _DAT_VALUE.match(line) and len(line.split()) < 25]
        # An HPL.dat without its labels is known by its shape: a file name, an output device, and then numbers.
        is_dat = len(values) > 20 and len(filled) < 45 and filled[3].split()[0] in "678" and not filled[2][0].isdigit()
        return range(1, len(lines) + 1) if is_dat else range(0)
    above = range(max(labelled[0] - 12, 0), labelled[0])
    titles = [at for at in above if "benchmark input file" in lines[at].lower()]
    first = titles[-1] if titles else max(labelled[0] - 4 - ("# of" not in lines[labelled[0]]), 0)
    if labelled[0] < 12 and not any(_PROMPT.match(line) or "<<" in line or "#!" in line for line in lines[:first]):
        first = 0
    last = labelled[0]
    for at in range(last, min(last + 100, len(lines))):
        if _DAT_VALUE.match(lines[at]) or at in labelled or lines[at].startswith("##"):
            last = at
        elif lines[at].startswith("#!") or _OUTPUT.match(lines[at]) or at > last + 3:
            break
    return range(first + 1, last + 2)


def _script_lines(lines: list[str], known: set[int], dat: range) -> range:
    """Return the numbers of a script's lines, up to the first line of output. `known` lines hold a known message."""
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    opening = [(number, line) for number, line in numbered if not line.startswith("#")][:1]
    starts = [number for number, line in numbered if line.lstrip().startswith("#!/") or DIRECTIVE.match(line)]
    # A log may also begin with NAME=value, but no launcher follows it there.
    launches = any(re.match(rf"\s*(?:.{{0,200}}; do )?{_STARTER}", line) for line in lines)
    starts += [1 for _, line in opening if _COMMAND.match(line) and (launches or not re.fullmatch(r"\w+=[^$]*", line))]
    if not starts:
        return range(0)
    first = min(starts)
    commands, documents = split_script("\n".join(lines[first - 1 :]), first)
    written = {each.line + at for each in documents for at in range(each.text.count("\n"))}
    # A line of output is not inside a command's quotes, and does not follow a backslash.
    beginnings = {command.line for command in commands}
    for number, line in numbered:
        if number <= first or number in written:
            continue
        is_message = number in known and not (_SHELL_LIKE.match(line) or _COMMAND.match(line))
        if number in dat or _OUTPUT.match(line) or (is_message and number in beginnings):
            return range(first, number)
    return range(first, len(lines) + 1)


def _typed_commands(lines: list[str]) -> str:
    """Return the commands that a log shows, each on its original line, and all other lines empty."""
    kept, continued = [], False
    for line in (re.sub(r"^`([^`]+)`\s*$", r"\1", line) for line in lines):
        prompt = _PROMPT.match(line)
        command = line[prompt.end() :] if prompt else line
        is_typed = prompt and (_COMMAND.match(command) or command.startswith("./"))
        keep = bool(continued or is_typed or re.match(rf"{_STARTER}|export \w+=", line))
        kept.append(command if keep else "")
        continued = keep and line.rstrip().endswith("\\")
    return "\n".join(kept)
