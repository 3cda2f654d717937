"""Running the rules, and ordering the diagnoses: root causes, then advice, then what can be ignored."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from linproof.doctor.causes import (
    binding,
    build,
    gpu_access,
    gpu_stack,
    hpl,
    launching,
    memory,
    mpi_startup,
    network,
    rank_count,
    script_faults,
)
from linproof.doctor.diagnosis import Diagnosis
from linproof.doctor.facts import Facts
from linproof.doctor.harmless import harmless
from linproof.doctor.job_files import JobFiles
from linproof.doctor.masking import Masking
from linproof.doctor.patterns import Quote

# In the order in which a job would run into these faults.
_MODULES = (
    build,
    script_faults,
    launching,
    mpi_startup,
    rank_count,
    gpu_access,
    gpu_stack,
    binding,
    memory,
    network,
    hpl,
)
_BROKEN_LINE = {"shell-line-continuation", "typographic-characters"}
_SINGLETONS = {"mpi-library-mismatch", "built-without-mpi", "pmi-mismatch"}
_NO_GPU = {"container-without-gpus", "gpu-not-requested"}
_BAD_DRIVER = {"driver-library-mismatch", "driver-too-old", "fabric-manager-down", "container-persistenced-socket"}
_BAD_CHOICE = {"shell-quoting", "wrong-local-rank-variable"}
_DEAD_RANK = {
    *("gpu-out-of-memory", "host-out-of-memory", "shm-too-small", "memlock-limit", "gpu-arch-mismatch"),
    *("more-ranks-than-gpus", "ranks-share-one-gpu", "shared-library-missing", *_NO_GPU, *_BAD_DRIVER),
}
# A diagnosis is only a consequence, and is left out, if one of its causes here is found too.
_FOLLOWS_FROM = {
    "one-task-only": {"dat-malformed", "shell-line-continuation"},
    "grid-rank-mismatch": {"one-task-only", "dat-malformed", "not-enough-slots", "shell-quoting", *_BROKEN_LINE},
    "not-enough-slots": _BROKEN_LINE,
    "shell-line-continuation": {"typographic-characters"},
    "more-ranks-than-gpus": {"uneven-ranks-per-node", *_NO_GPU, *_BAD_DRIVER},
    "ranks-share-one-gpu": {"uneven-ranks-per-node", *_SINGLETONS},
    "no-gpu": {"more-ranks-than-gpus", *_BAD_DRIVER, *_BAD_CHOICE, *_BROKEN_LINE},
    "container-without-gpus": _BAD_DRIVER - {"driver-too-old"},
    "gpu-not-requested": {"driver-library-mismatch", "fabric-manager-down", *_BROKEN_LINE},
    "driver-too-old": {"driver-library-mismatch", *_NO_GPU},
    "gpu-out-of-memory": {"more-ranks-than-gpus", "ranks-share-one-gpu", *_BAD_CHOICE, *_SINGLETONS},
    "host-out-of-memory": {"memlock-limit", "shm-too-small", *_SINGLETONS},
    "mpi-not-gpu-aware": {"gpu-isolation-breaks-ipc", "memlock-limit", "shm-too-small"},
    "mpi-library-mismatch": {"remote-launch-failed", "shared-library-missing", "memlock-limit", *_BROKEN_LINE},
    "pmi-mismatch": {"shell-quoting", *_BROKEN_LINE},
    "remote-launch-failed": {"wrong-network-interface"},
    "no-rdma": {"wrong-network-interface"},
    "tcp-fallback": {"wrong-network-interface", "memlock-limit", "rdma-wrong-device-or-gid"},
    "dat-missing": {"shell-quoting", *_BROKEN_LINE},
    # The peers of a rank that has died cannot reach it.
    "wrong-network-interface": _DEAD_RANK,
    "rdma-wrong-device-or-gid": _DEAD_RANK,
    "pcie-acs": _DEAD_RANK,
}
_ERROR = re.compile(r"\b(?:ERROR|Error|FATAL|Fatal|Segmentation fault)\b|\berror:| failed\b")
# These guesses come last: a script may have passed through Windows after it ran, many good jobs lack an optional
# library, and a job that hangs for any reason runs out of time.
_WEAKEST_GUESSES = {"dos-line-ends": 1, "shared-library-missing": 2, "time-limit": 3}


class Examination(NamedTuple):
    diagnoses: list[Diagnosis]
    # What to collect next, if the job did not pass and no cause was found.
    next_steps: list[str]
    passed: bool
    # The first line that reports an error, if no cause was found.
    unexplained: Quote | None = None


def examine(files: JobFiles, environment: Iterable[tuple[str, str]] = ()) -> Examination:
    """Diagnose a job. Credentials from the files and from `environment` are masked in the result."""
    facts, masking = Facts(files), Masking(files, environment)
    found = [each for module in _MODULES for rule in module.RULES for each in rule(facts)]
    causes = _root_causes([each for each in found if each.severity == "fail"])
    ids = {each.id for each in causes}
    warnings = _without_consequences([each for each in found if each.severity == "warn"], ids)
    first_of_id: dict[str, Diagnosis] = {}
    for each in (*causes, *warnings, *harmless(facts, ids)):
        first_of_id.setdefault(each.id, each)
    diagnoses = [masking.diagnosis(each) for each in first_of_id.values()]
    if causes or facts.finished:
        return Examination(diagnoses, [], not causes)
    explained = {quote.text for each in first_of_id.values() for quote in each.quotes}
    errors = (each for each in files.log_lines if _ERROR.search(each.text) and each.text not in explained)
    return Examination(diagnoses, _next_steps(facts), False, next(map(masking.quote, errors), None))


def _root_causes(found: list[Diagnosis]) -> list[Diagnosis]:
    proved = [each for each in found if not each.is_guess]
    ids = {each.id for each in proved}
    guesses = sorted((each for each in found if each.is_guess), key=lambda each: _WEAKEST_GUESSES.get(each.id, 0))
    return _without_consequences(proved, ids) or guesses[:1]


def _without_consequences(diagnoses: list[Diagnosis], causes: set[str]) -> list[Diagnosis]:
    return [each for each in diagnoses if not causes & _FOLLOWS_FROM.get(each.id, set())]


def _next_steps(facts: Facts) -> list[str]:
    empty = [f"{name} again: it is empty." for name, kinds in facts.files.kinds.items() if not kinds]
    if not facts.has_log:
        return empty or ["If the job fails all the same, its whole output, stdout and stderr."]
    steps = {
        "The job script, or the command that started the job.": not facts.scripts,
        "The HPL.dat, if this is HPL.": not facts.files.dats,
        "From inside the job: nvidia-smi; free -g; ulimit -l; which mpirun; ldd PROGRAM": True,
        "The whole output, stdout and stderr, of a run with NCCL_DEBUG=INFO and UCX_LOG_LEVEL=info.": True,
        "From each node: dmesg | grep -iE 'xid|oom'": True,
    }
    return empty + [step for step, wanted in steps.items() if wanted]
