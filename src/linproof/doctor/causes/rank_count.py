"""A number of ranks that does not suit the job or its grid."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile

from linproof.doctor import programs
from linproof.doctor.causes.mpi_startup import singletons
from linproof.doctor.diagnosis import Diagnosis, advice, cause, guess
from linproof.doctor.facts import Facts
from linproof.doctor.fixes import as_code, grid_for, in_brackets, launch_of, per_node, problem_for, request_for
from linproof.doctor.patterns import Quote
from linproof.doctor.script import ASSIGNMENT, is_hpl
from linproof.doctor.shell import Word
from linproof.hpl.dat.layout import P, Q, lines_of

_BUILDS = re.compile(r"c?make|ninja|nvcc|mpic(?:c|xx)|\S*/configure")
_COUNT_OPTIONS = ("n", "np", "ntasks")


def _ranks_needed(facts: Facts) -> int | None:
    return max(facts.numbers("ranks", "needs-processes"), default=facts.problem.ranks if facts.problem else None)


def _single_process(facts: Facts) -> tuple[Quote, Sequence[Word]] | None:
    """Return the line and the words of a program that the job starts as one process, perhaps by mistake."""
    if launch := facts.launch:
        is_chosen = launch.args.has(*_COUNT_OPTIONS) and (
            (facts.gpus_per_node or 1) == 1
            or (facts.runs_hpl and not facts.allocation)
            or not facts.seen("needs-processes", "world-of-one")
        )
        is_single = launch.ranks == 1 and (facts.runs_hpl or all(each.ranks == 1 for each in facts.launches))
        return (launch.quote, launch.args.rest) if is_single and not is_chosen else None
    # Without a launcher, linproof starts its own ranks.
    if facts.launch_is_hidden or facts.is_own_mxp:
        return None
    for container in facts.containers:
        if is_hpl(container.args.rest):
            return container.quote, container.args.rest
    for script in facts.scripts:
        for command in reversed(script.plain_commands):
            words = list(dropwhile(lambda word: ASSIGNMENT.match(word.text), command.words))
            program = words[0].text if words else ""
            if _BUILDS.fullmatch(program):
                break
            is_own = program.startswith("./") or ("/" in program and facts.seen("world-of-one"))
            # A bare `xhpl` may be linproof's, which starts its own ranks.
            if is_own or (is_hpl(words) and program != "xhpl" and "VISIBLE_DEV" not in command.raw):
                return None if command.end == "&" or command.nested else (script.quote(command.line), words)
    return None


def _intended_ranks(facts: Facts) -> int:
    """Return the ranks that a job of one process was meant to have, or 1 if nothing shows that it needs more."""
    allocation, needed = facts.allocation, _ranks_needed(facts) or 1
    alone = facts.seen("world-of-one") or [set(ranks) for ranks in facts.rank_gpus.values()] == [{0}]
    if needed > 1:
        # A run that finished with no error must have had its ranks.
        return 1 if facts.finished and not facts.seen("needs-processes") else needed
    size = max((allocation.gpus_per_node or 1) * (allocation.nodes or 1), allocation.tasks or 1) if allocation else 1
    if alone:
        return max(size, facts.gpus_per_node or 1)
    shows_several = facts.seen("later-rank", "world-of-several")
    return size if allocation and allocation.asks_for_gpus and not shows_several else 1


def _leaves_tasks_to_slurm(facts: Facts) -> bool:
    return bool(facts.launch and facts.allocation and facts.allocation.has_default_tasks)


def _chooses_gpu_by_rank(facts: Facts) -> bool:
    return bool(facts.launch and re.search(r"VISIBLE_DEVICES=\S{0,30}LOCAL_?(?:RANK|ID)", facts.launch.command.raw))


def _is_shown_to_need_ranks(facts: Facts, words: Sequence[Word]) -> bool:
    """Tell whether one process must be wrong. Most programs can drive several GPUs from one."""
    launch = facts.launch
    if facts.reports or facts.rank_gpus or facts.seen("needs-processes", "world-of-one", "parameter"):
        return True
    # A script with neither directives nor a launcher may be the wrapper that each rank runs.
    is_certain = launch.is_certain if launch else bool(facts.batch_script or facts.containers)
    chooses_by_rank = _chooses_gpu_by_rank(facts) and (facts.has_log or _leaves_tasks_to_slurm(facts))
    has_grid = facts.problem and facts.problem.ranks > 1 and is_hpl(words)
    return is_certain and bool(has_grid or chooses_by_rank)


def _probably_needs_ranks(facts: Facts, words: Sequence[Word]) -> bool:
    """Tell whether a task count or a launcher seems forgotten. A job that asks for one task means it."""
    if is_hpl(words) or programs.needs_a_gpu_each(words) or _chooses_gpu_by_rank(facts):
        return True
    # With one GPU, a request for several tasks is a way to get cores.
    if facts.gpus_per_node == 1 and facts.nodes == 1:
        return False
    asks_for_tasks = facts.allocation and (facts.allocation.tasks or 1) > 1 and not facts.launch
    return programs.is_binary(words) and bool(asks_for_tasks or _leaves_tasks_to_slurm(facts))


def one_task_only(facts: Facts) -> Iterator[Diagnosis]:
    if (single := _single_process(facts)) is None or (ranks := _intended_ranks(facts)) == 1 or singletons(facts):
        return
    (quote, words), launch = single, facts.launch
    is_proved = _is_shown_to_need_ranks(facts, words)
    if programs.starts_its_own_workers(words) or facts.gpus_per_rank > 1:
        return
    if not (is_proved or _probably_needs_ranks(facts, words)):
        return
    lacks = "has no launcher"
    if launch:
        lacks = "asks for one" if launch.args.has(*_COUNT_OPTIONS) else "names no task count"
    why = f"The job is meant for {ranks} ranks, but starts a single process: this line {lacks}."
    if launch and (launch.args.has(*_COUNT_OPTIONS) or not facts.batch_script):
        fix = f"Run: {launch_of(launch, ranks)}"
    elif facts.allocation and (launch or facts.allocation.scheduler == "Slurm"):
        fix = f"Write {request_for(facts, per_node(facts, ranks))}"
        fix += "." if launch else " and start the program with srun."
    elif facts.containers:
        fix = f"Put `mpirun -np {ranks}` before the program, inside the container."
    else:
        fix = f"Run: {as_code(f'mpirun -np {ranks} {quote.uncut}')}"
    proofs = ([quote], facts.seen("needs-processes", "world-of-one"), facts.gpu_quotes)
    yield (cause if is_proved else advice)("one-task-only", why, fix, *proofs)


def _other_count(facts: Facts, ranks: int) -> str:
    """Return a fix that starts this many ranks, with no more on a node than it has GPUs."""
    each, gpus = per_node(facts, ranks), facts.gpus_per_node
    if gpus and each > gpus and (facts.allocation or facts.script_needs_gpus):
        request = f": {request_for(facts, gpus, gpus, math.ceil(ranks / gpus))}" if facts.allocation else "."
        return f" Or run on {ranks} GPUs{request}"
    launch, ways = facts.launch, [request_for(facts, each)] if facts.allocation and facts.launcher != "jsrun" else []
    if not ways or (launch and launch.args.has(*_COUNT_OPTIONS)):
        ways.append(launch_of(launch, ranks))
    return f" Or start {ranks} ranks: {' and '.join(ways)}"


def grid_against_ranks(facts: Facts) -> Iterator[Diagnosis]:
    needs, ranks, needed = facts.seen("needs-processes"), facts.ranks, _ranks_needed(facts)
    too_few, too_many = (ranks < needed, ranks > needed) if ranks and needed else (False, False)
    is_one_hpl = (facts.runs_hpl or facts.seen("parameter")) and len(facts.launches) == 1
    # A report shows that there were enough ranks, whatever the script seems to say.
    predicted = is_one_hpl and (too_many or (too_few and not facts.reports))
    if not (needs or predicted) or (singletons(facts) and not too_few):
        return
    why = f"The grid needs P x Q = {needed} ranks" if needed else "The grid needs P x Q ranks"
    why += f", and the job starts {ranks}." if ranks else ", and the job started another number."
    place = "in the program's options" if facts.has_no_dat else f"{lines_of(P, Q)} of HPL.dat"
    fix = f"Start {needed or 'P x Q'} ranks, or make P x Q ({place}) the number that you start."
    if ranks and needed:
        why += f" The other {ranks - needed} sit idle, or stop the run." if too_many else ""
        fix = f"Set {problem_for(facts, ranks)}.{_other_count(facts, needed)}"
    # netlib's HPL runs with too many ranks, and leaves the others idle.
    must_show = too_few or facts.has_log or (facts.launch and programs.needs_a_gpu_each(facts.launch.args.rest))
    is_proved = needs or (must_show and facts.launch and facts.launch.is_certain)
    yield (cause if is_proved else advice)(
        "grid-rank-mismatch", why, fix, needs, facts.launch_quotes, facts.problem_quotes(P, Q)
    )


def uneven_nodes(facts: Facts) -> Iterator[Diagnosis]:
    seen, launch = facts.seen("uneven-ranks"), facts.launch
    counts = Counter(facts.processes_of_hosts)
    if launch and launch.hosts and sum(launch.hosts.values()) == launch.ranks:
        counts = Counter(launch.hosts)
    elif facts.ranks != counts.total():
        counts.clear()
    for listed in facts.values("list", "tasks-of-nodes")[:1]:
        groups = re.findall(r"(\d{1,6})(?:\(x(\d{1,4})\))?", listed)
        tasks = [int(count) for count, times in groups for _ in range(int(times or 1))]
        if sum(tasks) == facts.ranks:
            counts = Counter({f"node {at}": count for at, count in enumerate(tasks, 1)})
    indivisible = facts.ranks and facts.nodes and facts.ranks > facts.nodes and facts.ranks % facts.nodes
    uneven = len(set(counts.values())) > 1 or indivisible
    needs_a_gpu_each = bool(launch and programs.needs_a_gpu_each(launch.args.rest))
    is_nvidia_hpl = (facts.runs_hpl and needs_a_gpu_each) or facts.is_recent_nvidia_hpl
    uses_nvshmem = is_nvidia_hpl and facts.variable("HPL_USE_NVSHMEM") != "0"
    gpus, is_suspect = facts.gpus_per_node, uneven and not facts.finished
    spills = gpus and counts and max(counts.values()) > gpus >= counts.total() / len(counts)
    # Whether NVIDIA's HPL uses NVSHMEM depends on its release, so a script alone does not prove that it fails.
    proved = seen or (is_suspect and spills and (facts.has_log or (needs_a_gpu_each and launch and launch.is_certain)))
    if proved or (is_suspect and (uses_nvshmem or (facts.script_needs_gpus and facts.seen("stalled")))):
        spread = ", ".join(f"{count} on {host}" for host, count in list(counts.items())[:8])
        why = f"The nodes run different numbers of ranks{in_brackets(spread)}, but the program needs equal numbers."
        fix = "Start the same number of ranks on every node (--ntasks-per-node, or --map-by ppr:N:node)."
        if nodes := len(counts) or facts.nodes:
            total = counts.total() or facts.ranks or 0
            if each := total // nodes if spills or not counts else min(counts.values()):
                option = f"--ntasks-per-node={each}" if facts.launcher == "srun" else f"--map-by ppr:{each}:node"
                fix = f"Start {each} ranks on every node ({option}), with {grid_for(each * nodes)}."
        fix += " NVIDIA's HPL also runs unevenly with HPL_USE_NVSHMEM=0, more slowly." if uses_nvshmem else ""
        proofs = (seen or facts.died, facts.seen("tasks-of-nodes"), facts.launch_quotes)
        yield (cause if proved else guess if facts.has_log else advice)("uneven-ranks-per-node", why, fix, *proofs)


RULES = (one_task_only, grid_against_ranks, uneven_nodes)
