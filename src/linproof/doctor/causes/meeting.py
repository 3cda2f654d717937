"""Ranks that were started, but never met."""

import re
from collections.abc import Iterator

from linproof.doctor.copies import each_has_first_gpu, lone_copies, most_repeated, printed_by_every_rank
from linproof.doctor.diagnosis import Diagnosis, cause, guess
from linproof.doctor.facts import Facts
from linproof.doctor.patterns import Match
from linproof.doctor.remedies import launch_with

_OF_MPICH = re.compile(r"(?i)mpich|impi|intel|mvapich|libmpi\.so\.12")


def ranks_never_met(facts: Facts) -> Iterator[Diagnosis]:
    copies = lone_copies(facts)
    # A program that is started alone finds no process manager either.
    is_alone = facts.starts_one_process or (facts.finished and not facts.launches)
    foreign = [] if is_alone else facts.seen("foreign-launcher")
    libraries = [each for each in facts.seen("linked-library") if "mpi" in each.values["library"].lower()]
    init_failed = facts.seen("mpi-init-failed")
    of_stores = {each.quote for each in facts.seen("pmix-store")}
    pmix_errors = [each for each in facts.seen("pmix-error") if each.quote not in of_stores]
    pmi_failed = facts.seen("pmi-failed") or (pmix_errors if init_failed else [])
    by_mpirun = facts.launcher in ("Open MPI", "Hydra", "mpirun") and not facts.variable("I_MPI_PMI_LIBRARY")
    symptom = "MPI cannot start"
    if copies:
        symptom = f"{facts.ranks or len(copies)} processes were started, but each is rank 0 of a world of 1"

    if not libraries and (without := _built_without_mpi(facts, copies)):
        yield without
    elif (pmi_failed and not by_mpirun) or ((copies or foreign) and facts.launcher == "srun"):
        why = f"{symptom}: srun and this MPI share no working PMI or PMIx."
        proofs = (copies, pmi_failed or foreign, libraries, facts.launch_quotes)
        yield cause("pmi-mismatch", why, _other_pmi(facts, libraries), *proofs)
    elif (told := foreign or facts.seen("mpi-symbol-missing") or pmi_failed) or copies:
        why = f"{symptom}: the launcher belongs to another MPI than the program was linked with."
        fix = _own_launcher(libraries, facts.ranks or len(copies))
        yield cause("mpi-library-mismatch", why, fix, copies, told, libraries, facts.launch_quotes)
    elif init_failed and (facts.launcher == "srun" or (of_stores and not by_mpirun)):
        why = "MPI cannot start under srun. Most often the two share no working PMI or PMIx."
        fix = _other_pmi(facts, libraries) + (" Or: export PMIX_MCA_gds=hash" if of_stores else "")
        yield guess("pmi-mismatch", why, fix, init_failed, facts.seen("pmix-store"), facts.launch_quotes)


def _built_without_mpi(facts: Facts, copies: list[Match]) -> Diagnosis | None:
    why = "Several processes were started, but the program has no MPI in it, so they never meet."
    fix = "Rebuild it with mpicc, mpicxx or mpifort, and its MPI option on. `ldd PROGRAM` then lists libmpi."
    told, linked = facts.seen("no-mpi-build"), facts.seen("linked-library")
    if told and ((facts.ranks or 1) > 1 or len(most_repeated(told)) > 1):
        return cause("built-without-mpi", why, fix, told, copies, facts.launch_quotes)
    # Without libc, the listing may have been cut or filtered.
    is_whole_listing = any(each.values["library"].startswith("libc.so") for each in linked)
    if is_whole_listing and (repeated := copies or printed_by_every_rank(facts)):
        return cause("built-without-mpi", why, fix, repeated, linked, facts.launch_quotes)
    if copies and each_has_first_gpu(facts) and not re.search(r"MPI=1|_perf_mpi", facts.script_text):
        fix = "Rebuild nccl-tests with `make MPI=1 MPI_HOME=FOLDER`. If they were built so, use that MPI's own mpirun."
        return cause("built-without-mpi", why, fix, copies, facts.launch_quotes)
    return None


def _own_launcher(libraries: list[Match], ranks: int) -> str:
    if libraries and (home := re.match(r"(.*?)/lib(?:64)?/[^/]*/?[^/]*$", libraries[0].values["path"])):
        launcher = f"{home[1] or '/usr'}/bin/mpirun"
        return f"Use the launcher of the program's own MPI: `{launcher} -np {ranks or 'RANKS'} PROGRAM`"
    fix = "Load the MPI that `ldd PROGRAM | grep libmpi` shows, and use its own mpirun. Compare `which mpirun`."
    return fix if libraries else f"{fix} If ldd shows no libmpi, rebuild the program with MPI."


def _other_pmi(facts: Facts, libraries: list[Match]) -> str:
    launch = facts.launch if facts.launch and facts.launch.line.tool == "srun" else None
    tried = (launch and launch.line.value("mpi")) or ""
    named = " ".join([facts.script_text, *(each.quote.text for each in libraries)])
    is_mpich = _OF_MPICH.search(named) or facts.seen("mpich-spoke")
    protocol = "pmi2" if tried.startswith("pmix") or (is_mpich and tried != "pmi2") else "pmix"
    command = launch_with(launch, f"--mpi={protocol}", instead_of="mpi") if launch else f"`srun --mpi={protocol} ...`"
    fix = f"Run: {command} (`srun --mpi=list` shows what Slurm has: Open MPI needs pmix, MPICH and Intel MPI pmi2)."
    if tried.startswith("pmix") and not is_mpich:
        fix = f"Choose from `srun --mpi=list` the PMIx that this MPI was built for, or try {command}."
    if re.search("(?i)impi|intel", named) or any("I_MPI" in each.quote.text for each in facts.seen("foreign-launcher")):
        fix += " Intel MPI also needs: export I_MPI_PMI_LIBRARY=/usr/lib64/libpmi2.so, or wherever Slurm has that."
    return f"{fix} Or start it with the MPI's own mpirun inside the job."


RULES = (ranks_never_met,)
