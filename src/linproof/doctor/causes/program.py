"""Programs that cannot be executed: they or their modules are missing, or they were built for another processor."""

import re
from collections.abc import Iterator

from linproof.doctor.diagnosis import Diagnosis, advice, cause, guess
from linproof.doctor.evidence import not_saying, saying
from linproof.doctor.facts import Facts
from linproof.doctor.patterns import Match
from linproof.doctor.script import LAUNCHER, base_name

# Scripts often call optional tools that are missing, but they cannot do without these.
_ESSENTIAL = re.compile(
    rf"{LAUNCHER.pattern}|torchrun|sbatch|apptainer|singularity|enroot|\w+_perf|gpu_burn"
    r"|xhpl\w*|hpl(?:-mxp)?\.sh|\w*rochpl"
)


def _not_executed(facts: Facts) -> list[Match]:
    """Return the shell's errors about a program that the job needs."""
    launched = {base_name(each.args.rest[0]) for each in facts.launches if each.args.rest}
    daemons = {each.quote for each in facts.seen("daemon-not-found")}
    errors = [each for each in facts.seen("not-executed") if each.quote not in daemons]
    named = ((each, each.values["program"].rpartition("/")[2]) for each in errors)
    needed = [each for each, name in named if name in launched or _ESSENTIAL.fullmatch(name)]
    # The exit status is that of the last command.
    return needed or (errors[-1:] if facts.seen("exit-not-executed") else [])


def missing(facts: Facts) -> Iterator[Diagnosis]:
    if facts.finished or not (seen := facts.seen("no-program") + _not_executed(facts)):
        return
    why = "The launcher cannot find or execute the program."
    fix = "Give its full path, which must exist on every node and inside any container, and run: chmod +x PROGRAM"
    if saying(seen, "permission denied"):
        why = "The program may not be executed."
        fix = (
            "Run `chmod +x PROGRAM`. Check that the path is no folder, and that its file system is not mounted noexec."
        )
    elif saying(seen, "bad interpreter|required file"):
        why = "The program exists, but the interpreter or the loader that it names does not."
        fix = "Correct the #! line of a script. For a binary, `file PROGRAM` shows the loader that it needs."
    elif saying(seen, "not found|no such file"):
        program = seen[0].values.get("program", "the program")
        why = f"The job does not find {program}."
        fix = "Load its module in the job, or give its full path, which must exist on every node and in any container."
    if no_modules := saying(facts.seen("not-executed"), r"\bmodule: (?:command )?not found"):
        fix = "The script's shell has no `module` command, so it loads nothing. Start the script with `#!/bin/bash -l`."
    yield guess("program-missing", why, fix, seen, no_modules, facts.launch_quotes)


def module(facts: Facts) -> Iterator[Diagnosis]:
    if seen := facts.seen("module-not-loaded"):
        why = "A module did not load, so the job may lack a program or a library, or use another version of it."
        fix = "Find its name with `module avail`, or what it needs with Lmod's `module spider NAME`."
        yield advice("module-not-loaded", why, fix, seen)


def other_processor(facts: Facts) -> Iterator[Diagnosis]:
    if facts.finished:
        return
    lacking = facts.seen("cpu-lacks-instructions")
    crashed = not_saying(facts.seen("illegal-instruction"), "xid|warp|cuda")
    # A kernel module of another kernel gets the same error.
    unreadable = not_saying(facts.seen("wrong-format"), "modprobe|insmod|could not insert")
    if lacking or crashed:
        why = "The program, or a library of it, was built for instructions that this node's CPU does not have."
        fix = (
            "Compare `lscpu` here and where it was built. Rebuild it and its BLAS on this kind of node, or without "
            "-march=native and -xHost. Build OpenBLAS with DYNAMIC_ARCH=1."
        )
        yield (cause if lacking else guess)("cpu-arch-mismatch", why, fix, lacking or crashed)
    elif scripts := saying(unreadable, r"\.(?:sh|py)\b\W{0,3} ?\(?exec format"):
        fix = "Start it with a line such as `#!/bin/bash`. If it has one, compare `uname -m` with the image's platform."
        yield guess("program-missing", "The kernel cannot execute a script that does not start with #!.", fix, scripts)
    elif unreadable:
        why = "The program or the image is for another architecture than this node's, such as x86-64 on Arm."
        fix = "Compare `file PROGRAM` with `uname -m` on the node, and use the build or the image for that."
        yield guess("cpu-arch-mismatch", why, fix, unreadable)


RULES = (other_processor, missing, module)
