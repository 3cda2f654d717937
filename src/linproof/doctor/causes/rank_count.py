"""How many ranks started, against what the job and its grid are meant for."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile

from linproof.doctor.copies import lone_copies
from linproof.doctor.diagnosis import Diagnosis, advice, cause, guess
from linproof.doctor.facts import Facts
from linproof.doctor.patterns import Quote
from linproof.doctor.remedies import as_code, aside, grid_for, launch_of, per_node, problem_for, request_for
from linproof.doctor.script import ASSIGNMENT, is_hpl
from linproof.doctor.shell import Word
from linproof.hpl.dat.layout import P, Q, lines_of

# Programs that drive several GPUs from one process, or start their own.
_SELF_STARTING = re.compile(
    r"linproof|python|torchrun|deepspeed|accelerate|horovodrun|julia|gmx|namd|gpu.?burn|dcgmi|nvbandwidth|bandwidthTest"
    r"|p2pBandwidth|deviceQuery|run_linpack_|runme_|mpirun_rochpl|\.py\b| -[gt] ?[2-9]|--(?:num.?|n)?(?:gpus|devices)\b"
)
_BUILDS = re.compile(r"c?make|ninja|nvcc|mpic(?:c|xx)|\S*/configure")
_COUNT_OPTIONS = ("n", "np", "ntasks")


def _ranks_needed(facts: Facts) -> int | None:
    return max(facts.numbers("ranks", "needs-processes"), default=facts.problem.ranks if facts.problem else None)


def _lone_program(facts: Facts) -> tuple[Quote, Sequence[Word]] | None:
    """Where the job starts its program as one process without having chosen to, and the program's words."""
    if launch := facts.launch:
        is_chosen = launch.line.has(*_COUNT_OPTIONS) and (
            (facts.gpus_per_node or 1) == 1
            or (facts.runs_hpl and not facts.grant)
            or not facts.seen("needs-processes", "world-of-one")
        )
        return (launch.quote, launch.line.rest) if launch.ranks == 1 and not is_chosen else None
    if facts.launch_is_hidden:
        return None
    for container in facts.containers:
        if is_hpl(container.line.rest):
            return container.quote, container.line.rest
    for script in facts.scripts:
        for command in reversed(script.unlaunched):
            words = list(dropwhile(lambda word: ASSIGNMENT.match(word.text), command.words))
            program = words[0].text if words else ""
            if _BUILDS.fullmatch(program):
                break
            is_own = program.startswith("./") or ("/" in program and facts.seen("world-of-one"))
            # A bare `xhpl` may be linproof's, which starts its own ranks.
            if is_own or (is_hpl(words) and program != "xhpl" and "VISIBLE_DEV" not in command.raw):
                return None if command.end == "&" else (script.quote(command.line), words)
    return None


def _ranks_meant(facts: Facts) -> int:
    """For a job that starts one process: 1 where nothing shows that it wants more."""
    grant, needed = facts.grant, _ranks_needed(facts) or 1
    alone = facts.seen("world-of-one") or [set(ranks) for ranks in facts.placed.values()] == [{0}]
    if needed > 1:
        # A run that came to its end without complaint had its ranks from somewhere.
        return 1 if facts.finished and not facts.seen("needs-processes") else needed
    granted = max((grant.gpus_per_node or 1) * (grant.nodes or 1), grant.tasks or 1) if grant else 1
    if alone:
        return max(granted, facts.gpus_per_node or 1)
    shows_several = facts.seen("later-rank", "world-of-several")
    return granted if grant and grant.asks_for_gpus and not shows_several else 1


def _may_be_meant(facts: Facts) -> bool:
    """One process can drive several GPUs, unless the log or the launch shows that this is a program of ranks."""
    has_ranks = facts.launch and re.search(r"LOCAL_?(?:RANK|ID)|--mpi\b|\bmpi(?:run|exec)", facts.launch.command.raw)
    shown = facts.reports or facts.placed or facts.seen("needs-processes", "world-of-one") or facts.problem
    return facts.has_log and not (has_ranks or shown)


def one_task_only(facts: Facts) -> Iterator[Diagnosis]:
    if (lone := _lone_program(facts)) is None or (ranks := _ranks_meant(facts)) == 1 or lone_copies(facts):
        return
    (quote, words), launch = lone, facts.launch
    if _SELF_STARTING.search(" ".join(word.text for word in words)):
        return
    lacks = "has no launcher"
    if launch:
        lacks = "asks for one" if launch.line.has(*_COUNT_OPTIONS) else "names no task count"
    why = f"The job is meant for {ranks} ranks, but starts a single process: this line {lacks}."
    if launch and (launch.line.has(*_COUNT_OPTIONS) or not facts.batch_script):
        fix = f"Run: {launch_of(launch, ranks)}"
    elif facts.grant and (launch or facts.grant.scheduler == "Slurm"):
        fix = f"Write {request_for(facts, per_node(facts, ranks))}"
        fix += "." if launch else " and start the program with srun."
    elif facts.containers:
        fix = f"Put `mpirun -np {ranks}` before the program, inside the container."
    else:
        fix = f"Run: {as_code(f'mpirun -np {ranks} {quote.uncut}')}"
    proofs = ([quote], facts.seen("needs-processes", "world-of-one"), facts.gpu_quotes)
    yield (advice if _may_be_meant(facts) else cause)("one-task-only", why, fix, *proofs)


def _other_count(facts: Facts, ranks: int) -> str:
    """Never more ranks on a node than it has GPUs."""
    each, gpus = per_node(facts, ranks), facts.gpus_per_node
    if gpus and each > gpus and (facts.grant or facts.script_needs_gpus):
        request = f": {request_for(facts, gpus, gpus, math.ceil(ranks / gpus))}" if facts.grant else "."
        return f" Or run on {ranks} GPUs{request}"
    launch, ways = facts.launch, [request_for(facts, each)] if facts.grant and facts.launcher != "jsrun" else []
    if not ways or (launch and launch.line.has(*_COUNT_OPTIONS)):
        ways.append(launch_of(launch, ranks))
    return f" Or start {ranks} ranks: {' and '.join(ways)}"


def grid_against_ranks(facts: Facts) -> Iterator[Diagnosis]:
    needs, ranks, needed = facts.seen("needs-processes"), facts.ranks, _ranks_needed(facts)
    too_few, too_many = (ranks < needed, ranks > needed) if ranks and needed else (False, False)
    is_one_hpl = (facts.runs_hpl or facts.seen("parameter")) and len(facts.launches) == 1
    # A report shows that there were enough ranks, whatever the script seems to say.
    foreseen = is_one_hpl and (too_many or (too_few and not facts.reports))
    if not (needs or foreseen) or (lone_copies(facts) and not too_few):
        return
    why = f"The grid needs P x Q = {needed} ranks" if needed else "The grid needs P x Q ranks"
    why += f", and the job starts {ranks}." if ranks else ", and the job started another number."
    fix = f"Start {needed or 'P x Q'} ranks, or make P x Q ({lines_of(P, Q)} of HPL.dat) the number that you start."
    if ranks and needed:
        why += f" The other {ranks - needed} sit idle, or stop the run." if too_many else ""
        fix = f"Set {problem_for(facts, ranks)}.{_other_count(facts, needed)}"
    yield cause("grid-rank-mismatch", why, fix, needs, facts.launch_quotes, facts.problem_quotes(P, Q))


def uneven_nodes(facts: Facts) -> Iterator[Diagnosis]:
    told, launch = facts.seen("uneven-ranks"), facts.launch
    counts = Counter({host: len(ranks) for host, ranks in facts.placed.items() if host})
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
    is_nvidias = "hpl.sh" in facts.script_text or max(facts.numbers("version", "nvidia-hpl"), default=0) >= 23
    uses_nvshmem = is_nvidias and facts.variable("HPL_USE_NVSHMEM") != "0"
    spills = (
        facts.gpus_per_node and counts and max(counts.values()) > facts.gpus_per_node >= counts.total() / len(counts)
    )
    proved = told or (uneven and not facts.finished and (spills or (uses_nvshmem and not facts.has_log)))
    if proved or (
        uneven and not facts.finished and (uses_nvshmem or (facts.script_needs_gpus and facts.seen("stalled")))
    ):
        spread = ", ".join(f"{count} on {host}" for host, count in list(counts.items())[:8])
        why = f"The nodes carry different numbers of ranks{aside(spread)}, and the program needs them equal."
        fix = "Start the same number of ranks on every node (--ntasks-per-node, or --map-by ppr:N:node)."
        if nodes := len(counts) or facts.nodes:
            total = counts.total() or facts.ranks or 0
            if each := total // nodes if spills or not counts else min(counts.values()):
                option = f"--ntasks-per-node={each}" if facts.launcher == "srun" else f"--map-by ppr:{each}:node"
                fix = f"Start {each} ranks on every node ({option}), with {grid_for(each * nodes)}."
        fix += " NVIDIA's HPL also runs unevenly with HPL_USE_NVSHMEM=0, more slowly." if uses_nvshmem else ""
        proofs = (told or facts.died, facts.seen("tasks-of-nodes"), facts.launch_quotes)
        yield (cause if proved else guess)("uneven-ranks-per-node", why, fix, *proofs)


RULES = (one_task_only, grid_against_ranks, uneven_nodes)
