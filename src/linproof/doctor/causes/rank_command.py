"""The command that each rank runs: its quotes, and the variable by which it chooses a GPU."""

import re
from collections.abc import Iterator

from linproof.doctor.diagnosis import Diagnosis, cause
from linproof.doctor.facts import Facts
from linproof.doctor.remedies import LOCAL_RANK, as_code, own_gpu_each
from linproof.doctor.script import ASSIGNMENT, SHELL, Launch, Script, base_name, retyped, starts_a_job
from linproof.doctor.shell import Command

# Which launchers give each rank its own value. "mpirun" is one whose MPI is not known.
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
# A rank's number in the job, taken for a GPU's number as it is.
_JOB_WIDE_CHOICE = re.compile(r"VISIBLE_DEVICES=\W?\$\{?(SLURM_PROCID|OMPI_COMM_WORLD_RANK|PMIX?_RANK)\b")
# Only torchrun and its kin, and Enroot's hook for them, set this one.
_TORCH_CHOICE = re.compile(r"VISIBLE_DEVICES=\W?\$\{?(LOCAL_RANK)\b")
_SETS_TORCH_RANK = re.compile(r"\bLOCAL_RANK:?=|torchrun|torch\.distributed|deepspeed|container-image")
_PRINTING = re.compile(r"(?<![(`\w])(?:echo|printf) [^;&|>\n]*+(?![|>])")
_GPU_CHOICE = re.compile(r"VISIBLE_DEVICES|(?i:gpu|device|local_?rank|lrank)\w*[= ]")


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
    if launch.line.rest and launch.line.rest[0].text == "export":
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
                why = f"The here-document expands ${early[0]} as the wrapper is written, and not as each rank runs it."
                fix = f"Quote its end marker, as in <<'EOF', or write \\${early[0]}."
                yield cause("shell-quoting", why, fix, [script.quote(document.line - 1)])
    if told := facts.seen("split-device-list"):
        listed = re.search(r"device=[\w,-]+", facts.script_text)
        why = "Docker splits a list of GPUs at its commas, unless quotes reach Docker itself."
        yield cause("shell-quoting", why, f"""Write: --gpus '"{listed[0] if listed else "device=0,1"}"'""", told)
    if told := facts.seen("unbalanced-quotes", "environment-dump"):
        why = "Missing or unbalanced quotes split the command that each rank was to run."
        yield cause("shell-quoting", why, f"Quote it as a whole: {own_gpu_each(facts)}", told)


def _wrong_variable(facts: Facts, launch: Launch, script: Script, text: str) -> Iterator[Diagnosis]:
    """`text` is run by each rank of the launch, and stands in the script."""
    text = _PRINTING.sub("", text)
    family, names = facts.family(launch) or "mpirun", _RANK_VARIABLE.findall(text)
    launcher = launch.line.tool + ("" if family in (launch.line.tool, "mpirun") else f" ({family})")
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
    # Where the quotes are wrong too, the fix for those has the whole line.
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
            why = f"The job's own shell expands ${early[0]} as it stores the command, before any rank exists."
            yield cause(
                "shell-quoting", why, f"Write \\${early[0]}, or use single quotes.", [script.quote(command.line)]
            )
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
            # A script that launches nothing is the wrapper of another's launch.
            yield from _wrong_variable(facts, facts.launch, script, "\n".join(each.raw for each in script.commands))
    if told := facts.seen("no-local-rank"):
        why = "This launcher does not set the rank variable that is read."
        choices = ", ".join(f"${LOCAL_RANK[name]} for {name}" for name in ("srun", "Open MPI", "Hydra"))
        yield cause("wrong-local-rank-variable", why, f"Use the launcher's own: {choices}", told)


RULES = (quoting, rank_variable)
