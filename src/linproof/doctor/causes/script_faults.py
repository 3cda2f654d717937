"""Faults in a script's text: pasted characters, broken lines, quotes, and the variable that chooses a rank's GPU."""

import re
from collections.abc import Iterator
from itertools import pairwise

from linproof.doctor.command_line import read_options
from linproof.doctor.diagnosis import Diagnosis, advice, cause, guess
from linproof.doctor.facts import Facts
from linproof.doctor.fixes import LOCAL_RANK, as_code, own_gpu_each
from linproof.doctor.patterns import Quote
from linproof.doctor.script import (
    ASSIGNMENT,
    DIRECTIVE,
    LAUNCHER,
    SHELL,
    Launch,
    Script,
    base_name,
    is_stray_option,
    retyped,
    starts_a_job,
)
from linproof.doctor.shell import Command, split_script

_PASTED = re.compile(r"(?:^|(?<=\s))-?[\u2010-\u2014\u2212]|[\u2018\u2019\u201c-\u201e\xa0\u200b]")
_GLUED = re.compile(r"\w\\\n(?:-|\.?/|\w)")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_DOS_WHY = "The script has Windows line ends: a carriage return is part of each last word, and follows each backslash."
_DOS_FIX = r"Run: sed -i 's/\r$//' SCRIPT"
# The launchers that set each variable for each rank. "mpirun" is a launcher whose MPI is unknown.
_SET_BY = {
    "SLURM_LOCALID": {"srun"},
    "SLURM_PROCID": {"srun"},
    "OMPI_COMM_WORLD_LOCAL_RANK": {"Open MPI", "mpirun", "jsrun"},
    "OMPI_COMM_WORLD_NODE_RANK": {"Open MPI", "mpirun"},
    "OMPI_COMM_WORLD_RANK": {"Open MPI", "mpirun", "jsrun"},
    "MPI_LOCALRANKID": {"Hydra", "mpirun"},
    "MV2_COMM_WORLD_LOCAL_RANK": {"Hydra", "mpirun"},
    "PMI_LOCAL_RANK": {"Hydra", "mpirun", "aprun"},
    "PALS_LOCAL_RANKID": {"Hydra", "mpirun", "aprun"},
    "JSM_NAMESPACE_LOCAL_RANK": {"jsrun"},
}
_RANK_VARIABLE = re.compile(rf"\b(?:{'|'.join(_SET_BY)})\b")
# A rank's number in the whole job is used directly as a GPU's number.
_JOB_WIDE_CHOICE = re.compile(r"VISIBLE_DEVICES=\W?\$\{?(SLURM_PROCID|OMPI_COMM_WORLD_RANK|PMIX?_RANK)\b")
# Only torchrun, similar tools and Enroot's hook for them set this variable.
_TORCH_CHOICE = re.compile(r"VISIBLE_DEVICES=\W?\$\{?(LOCAL_RANK)\b")
_SETS_TORCH_RANK = re.compile(r"\bLOCAL_RANK:?=|torchrun|torch\.distributed|deepspeed|container-image")
_PRINTING = re.compile(r"(?<![(`\w])(?:echo|printf) [^;&|>\n]*+(?![|>])")
_GPU_CHOICE = re.compile(r"VISIBLE_DEVICES|(?i:gpu|device|local_?rank|lrank)\w*[= ]")


def _pasted_lines(script: Script) -> Iterator[Quote]:
    """Yield the lines with typographic characters. These do no harm in comments, in quotes or in printed text."""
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
        why = "Long dashes, curly quotes or no-break spaces came in with pasted text. The shell treats them as letters."
        lines = "; ".join(f"line {quote.line}: {as_code(retyped(quote.uncut))}" for quote in quotes[:6])
        fix = f"Retype them. {lines}" if lines else "Retype the dashes as - or --, and the quotes as ' or \"."
        yield cause("typographic-characters", why, fix, quotes, facts.seen("typographic-word"))


def _breaks(script: Script) -> Iterator[tuple[int, str]]:
    """Yield the line of each broken continuation, and what to do there."""
    commands, reported = split_script(retyped(script.text))[0], set()
    trailed = {number for number, line in enumerate(script.lines, 1) if re.search(r"\\[ \t]++(?:#|$)", line)}
    for command in commands:
        is_launch = starts_a_job(command)
        for word in command.words:
            ends_line = word.line in trailed
            starts_gap = word.raw.startswith(("\\ ", "\\\t")) and is_launch
            if starts_gap or (ends_line and re.search(r"\\[ \t]#?\S*$", word.raw)):
                reported.add(word.line)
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
        if in_launch and cut and last not in reported and before.end == "\n":
            if continued:
                yield last + 1, "delete this blank or comment line, which ends the command"
            else:
                yield last, "end it with a backslash"


def _lacks_program(command: Command) -> bool:
    tool, *words = command.words
    if base_name(tool) == "docker" and words and words[0].text == "run":
        return not read_options("docker", words[1:]).rest
    args = read_options(base_name(tool), words)
    asks_only = args.has("version", "V", "help", "h", "info", "app", "configfile") or args.value("mpi") == "list"
    return bool(LAUNCHER.fullmatch(args.tool)) and bool(args.options) and not (args.rest or asks_only)


def _windows_cause(facts: Facts) -> str:
    has_backslash = any(line.endswith("\\") for script in facts.scripts for line in script.lines)
    is_cut = has_backslash and (facts.seen("option-run-as-command") or len(facts.launches) == 1)
    return "shell-line-continuation" if is_cut else "dos-line-ends"


def broken_continuation(facts: Facts) -> Iterator[Diagnosis]:
    found = {script.quote(line): action for script in facts.scripts for line, action in _breaks(script)}
    seen = facts.seen("option-run-as-command")
    if dos := facts.seen("dos-line-ends"):
        yield cause(_windows_cause(facts), _DOS_WHY, _DOS_FIX, dos)
    elif found or (seen and not any(next(_pasted_lines(script), None) for script in facts.scripts)):
        why = "A command is cut in two: a backslash continues a line only as its very last character."
        fix = " ".join(f"Line {quote.line}: {action}." for quote, action in list(found.items())[:6])
        fix = fix or "End the line before that one with a backslash, with no blank or comment after it."
        yield cause("shell-line-continuation", why, fix, list(found), seen, facts.seen("nothing-to-launch"))


def windows_line_ends(facts: Facts) -> Iterator[Diagnosis]:
    """Report Windows line ends, unless the log has them too or the job finished: then they were added later."""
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


def _split_by_quotes(command: Command) -> str | None:
    words = command.words
    if any(word.has_unclosed_quote for word in words):
        return "A quote is never closed, so the shell cannot tell where the command ends."
    for shell, flag, text, *more in (words[at : at + 4] for at in range(len(words) - 2)):
        runs_text = SHELL.fullmatch(base_name(shell)) and re.fullmatch("-[a-z]*c", flag.text)
        is_split = more or (command.end in (";", "&&") and ASSIGNMENT.match(text.text))
        if runs_text and is_split and not re.search("['\"$]", text.raw[:1]):
            return f"Without quotes, `{shell.text} -c` runs only `{text.text}`, and not what follows it."
    return None


def _launch_misquoted(script: Script, launch: Launch) -> str | None:
    if why := _split_by_quotes(launch.command):
        return why
    if launch.args.rest and launch.args.rest[0].text == "export":
        return "`export` is given to the launcher as its program, and the rest of the line runs once, outside it."
    around = (each for each in script.commands if each.line <= launch.quote.line <= each.words[-1].line)
    if early := [name for command in (launch.command, *around) for name in _rank_variables_expanded(command)]:
        return f"The job's own shell expands ${early[0]} before any rank exists, so all get the same value."
    return None


def _rank_variables_expanded(command: Command) -> list[str]:
    return [name for word in command.words for name in word.expands if name in _SET_BY]


def _requoted(facts: Facts, script: Script, command: Command, family: str | None) -> str:
    line = retyped(script.quote(command.words[-1].line).uncut)
    if match := re.fullmatch(r"(.*sh -[a-z]*c) +(.+)", line):
        inner = _RANK_VARIABLE.sub(LOCAL_RANK[family or "mpirun"], match[2].strip("\"'"))
        if "'" not in inner:
            return "Write: " + as_code(f"{match[1]} '{inner}'")
    return f"Put each rank's command in single quotes: {own_gpu_each(facts)}"


def quoting(facts: Facts) -> Iterator[Diagnosis]:
    for script in facts.scripts:
        for launch in script.launches:
            if why := _launch_misquoted(script, launch):
                fix = _requoted(facts, script, launch.command, facts.family(launch))
                yield cause("shell-quoting", why, fix, [launch.quote])
        for command in filter(starts_a_job, script.commands):
            if why := _split_by_quotes(command):
                fix = _requoted(facts, script, command, facts.launcher)
                yield cause("shell-quoting", why, fix, [script.quote(command.line)], facts.seen("nothing-to-launch"))
        for document in script.documents:
            if script.launches and (early := [name for name in document.expands if name in _SET_BY]):
                why = f"The here-document expands ${early[0]} when the wrapper is written, not when each rank runs it."
                fix = f"Quote its end marker, as in <<'EOF', or write \\${early[0]}."
                yield cause("shell-quoting", why, fix, [script.quote(document.line - 1)])
    if seen := facts.seen("split-device-list"):
        listed = re.search(r"device=[\w,-]+", facts.script_text)
        why = "Docker splits a list of GPUs at its commas, unless quotes reach Docker itself."
        yield cause("shell-quoting", why, f"""Write: --gpus '"{listed[0] if listed else "device=0,1"}"'""", seen)
    if seen := facts.seen("unbalanced-quotes", "environment-dump"):
        why = "Missing or unbalanced quotes split the command that each rank was to run."
        yield cause("shell-quoting", why, f"Quote it as a whole: {own_gpu_each(facts)}", seen)


def _wrong_variable(facts: Facts, launch: Launch, script: Script, text: str) -> Iterator[Diagnosis]:
    """Check the rank variable in `text`, a part of the script that each rank of the launch runs."""
    text = _PRINTING.sub("", text)
    family, names = facts.family(launch) or "mpirun", _RANK_VARIABLE.findall(text)
    launcher = launch.args.tool + ("" if family in (launch.args.tool, "mpirun") else f" ({family})")
    if not names and not _SETS_TORCH_RANK.search(facts.script_text):
        names = _TORCH_CHOICE.findall(text)
    if names and _GPU_CHOICE.search(text) and not any(family in _SET_BY.get(name, ()) for name in names):
        wrong, fault = names[0], f"which {launcher} does not set for each rank"
    elif facts.several_nodes and (job_wide := _JOB_WIDE_CHOICE.search(text)):
        wrong, fault = job_wide[1], "which counts through the whole job, and so names no GPU on the later nodes"
    else:
        return
    lines = (number for number, line in enumerate(script.lines, 1) if wrong in line.partition("#")[0])
    quote, right = script.quote(next(lines, launch.quote.line)), LOCAL_RANK[family]
    why = f"The GPU is chosen by ${wrong}, {fault}."
    # If the quotes are wrong too, their fix already shows the whole line.
    corrected = "." if _launch_misquoted(script, launch) else f": {as_code(quote.uncut.replace(wrong, right))}"
    fix = f"Use ${right}{corrected}"
    fix += " (with MPICH or Intel MPI: $MPI_LOCALRANKID)" if family == "mpirun" else ""
    yield cause("wrong-local-rank-variable", why, fix, [quote], [launch.quote], facts.seen("no-local-rank"))


def _chosen_once(facts: Facts, script: Script) -> Iterator[Diagnosis]:
    for command in script.commands:
        early = _rank_variables_expanded(command)
        assigns = all(word.text == "export" or ASSIGNMENT.match(word.text) for word in command.words)
        if not (early and assigns and not command.nested and _GPU_CHOICE.search(command.raw)):
            continue
        if any(word.expands and " " in re.sub(r"\$\(.*\)", "", word.text) for word in command.words):
            why = f"The job's own shell expands ${early[0]} when it stores the command, before any rank exists."
            fix = f"Write \\${early[0]}, or use single quotes."
            yield cause("shell-quoting", why, fix, [script.quote(command.line)])
        else:
            why = f"This line runs once, before the ranks exist, so ${early[0]} gives them all the same GPU."
            fix = f"Delete it, and choose in each rank: {own_gpu_each(facts)}"
            yield cause("wrong-local-rank-variable", why, fix, [script.quote(command.line)])


def rank_variable(facts: Facts) -> Iterator[Diagnosis]:
    for script in facts.scripts:
        for launch in script.launches:
            yield from _wrong_variable(facts, launch, script, launch.command.raw)
        if facts.launch is None or facts.ranks == 1:
            continue
        for document in script.documents:
            yield from _wrong_variable(facts, facts.launch, script, document.text)
        if script.launches:
            yield from _chosen_once(facts, script)
        else:
            # A script that launches nothing is a wrapper that another script's launch runs.
            yield from _wrong_variable(facts, facts.launch, script, "\n".join(each.raw for each in script.commands))
    if seen := facts.seen("no-local-rank"):
        why = "This launcher does not set the rank variable that is read."
        choices = ", ".join(f"${LOCAL_RANK[name]} for {name}" for name in ("srun", "Open MPI", "Hydra"))
        yield cause("wrong-local-rank-variable", why, f"Use the launcher's own: {choices}", seen)


RULES = (pasted_characters, broken_continuation, windows_line_ends, late_directives, quoting, rank_variable)
