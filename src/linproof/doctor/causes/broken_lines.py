"""Lines of a script that were damaged by pasting or editing."""

import re
from collections.abc import Iterator
from itertools import pairwise

from linproof.doctor.command_line import read_options
from linproof.doctor.diagnosis import Diagnosis, advice, cause, guess
from linproof.doctor.facts import Facts
from linproof.doctor.patterns import Quote
from linproof.doctor.remedies import as_code
from linproof.doctor.script import DIRECTIVE, LAUNCHER, Script, base_name, is_stray_option, retyped, starts_a_job
from linproof.doctor.shell import Command, split_script

_PASTED = re.compile(r"(?:^|(?<=\s))-?[\u2010-\u2014\u2212]|[\u2018\u2019\u201c-\u201e\xa0\u200b]")
_GLUED = re.compile(r"\w\\\n(?:-|\.?/|\w)")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_DOS_WHY = "The script has Windows line ends: a carriage return is part of each last word, and follows each backslash."
_DOS_FIX = r"Run: sed -i 's/\r$//' SCRIPT"


def _pasted_lines(script: Script) -> Iterator[Quote]:
    """Not in comments, plain quotes or what is only printed: there they do no harm."""
    for number, line in enumerate(script.lines, 1):
        directive = DIRECTIVE.match(line)
        if directive and _PASTED.search(_QUOTED.sub("x", line[directive.end(1) :]).partition("#")[0]):
            yield script.quote(number)
    for command in split_script(script.text)[0]:
        if command.words[0].text not in ("echo", "printf"):
            bare = ((word.line, _QUOTED.sub("x", word.raw)) for word in command.words)
            yield from (script.quote(line) for line, raw in bare if _PASTED.search(raw))


def pasted_characters(facts: Facts) -> Iterator[Diagnosis]:
    quotes = list(dict.fromkeys(quote for script in facts.scripts for quote in _pasted_lines(script)))
    if quotes or facts.seen("typographic-word"):
        why = "Long dashes, curly quotes or no-break spaces came in with pasted text. The shell takes them for letters."
        lines = "; ".join(f"line {quote.line}: {as_code(retyped(quote.uncut))}" for quote in quotes[:6])
        fix = f"Retype them. {lines}" if lines else "Retype the dashes as - or --, and the quotes as ' or \"."
        yield cause("typographic-characters", why, fix, quotes, facts.seen("typographic-word"))


def _breaks(script: Script) -> Iterator[tuple[int, str]]:
    """The line of each broken continuation, and what to do there."""
    commands, blamed = split_script(retyped(script.text))[0], set()
    trailed = {number for number, line in enumerate(script.lines, 1) if re.search(r"\\[ \t]++(?:#|$)", line)}
    for command in commands:
        is_launch = starts_a_job(command)
        for word in command.words:
            ends_line = word.line in trailed
            starts_gap = word.raw.startswith(("\\ ", "\\\t")) and is_launch
            if starts_gap or (ends_line and re.search(r"\\[ \t]#?\S*$", word.raw)):
                blamed.add(word.line)
                yield word.line, "delete all that follows the backslash" if ends_line else "delete the backslash"
            elif _GLUED.search(_QUOTED.sub("", word.raw)) and is_launch:
                yield word.line, "put a blank before the backslash, which now joins two words"
        swallowed = [word for word in command.words if LAUNCHER.fullmatch(word.text) and word.line > command.line]
        if swallowed and command.words[0].text in ("export", "cd", "module", "source", "ulimit"):
            yield swallowed[0].line - 1, "delete the backslash at its end"
    in_launch = False
    for before, command in pairwise(commands):
        in_launch = starts_a_job(before) or (in_launch and is_stray_option(before))
        last = before.words[-1].line
        continued = script.lines[last - 1].endswith("\\")
        cut = is_stray_option(command) or _lacks_program(before) or (continued and before.end == "\n")
        if in_launch and cut and last not in blamed and before.end == "\n":
            if continued:
                yield last + 1, "delete this blank or comment line, which ends the command"
            else:
                yield last, "end it with a backslash"


def _lacks_program(command: Command) -> bool:
    tool, *words = command.words
    if base_name(tool) == "docker" and words and words[0].text == "run":
        return not read_options("docker", words[1:]).rest
    line = read_options(base_name(tool), words)
    asks_only = line.has("version", "V", "help", "h", "info", "app", "configfile") or line.value("mpi") == "list"
    return bool(LAUNCHER.fullmatch(line.tool)) and bool(line.options) and not (line.rest or asks_only)


def _windows_cause(facts: Facts) -> str:
    has_backslash = any(line.endswith("\\") for script in facts.scripts for line in script.lines)
    is_cut = has_backslash and (facts.seen("option-run-as-command") or len(facts.launches) == 1)
    return "shell-line-continuation" if is_cut else "dos-line-ends"


def broken_continuation(facts: Facts) -> Iterator[Diagnosis]:
    found = {script.quote(line): remedy for script in facts.scripts for line, remedy in _breaks(script)}
    told = facts.seen("option-run-as-command")
    if dos := facts.seen("dos-line-ends"):
        yield cause(_windows_cause(facts), _DOS_WHY, _DOS_FIX, dos)
    elif found or (told and not any(next(_pasted_lines(script), None) for script in facts.scripts)):
        why = "A command is cut in two: a backslash continues a line only as its very last character."
        fix = " ".join(f"Line {quote.line}: {remedy}." for quote, remedy in list(found.items())[:6])
        fix = fix or "End the line before that one with a backslash, with no blank or comment after it."
        yield cause("shell-line-continuation", why, fix, list(found), told, facts.seen("nothing-to-launch"))


def windows_line_ends(facts: Facts) -> Iterator[Diagnosis]:
    """Where the log has them too, or the job came to its end, the files took them on their way here."""
    files = facts.files
    windows = {name for name, ends in files.line_ends.items() if "\r\n" in ends}
    if facts.finished or facts.seen("dos-line-ends") or any("log" in files.kinds[name] for name in windows):
        return
    for script in facts.scripts:
        if script.name in windows and script.commands:
            proof = [script.quote(script.commands[0].line)]
            if not facts.has_log and files.line_ends[script.name] == ("\r\n",):
                yield cause(_windows_cause(facts), _DOS_WHY, _DOS_FIX, proof)
            else:
                yield guess("dos-line-ends", _DOS_WHY, _DOS_FIX, proof)


def late_directives(facts: Facts) -> Iterator[Diagnosis]:
    for script in facts.scripts:
        if late := script.late_directives:
            first = script.commands[0].line
            why = f"sbatch stops reading options at the first command, on line {first}."
            yield advice("directive-ignored", why, f"Move these lines above line {first}.", late)


RULES = (pasted_characters, broken_continuation, windows_line_ends, late_directives)
