"""Ranks that are bound to too few cores, or to cores and memory that the job does not have."""

import re
from collections.abc import Iterator

from linproof.doctor.command_line import whole_number
from linproof.doctor.diagnosis import Diagnosis, advice, cause
from linproof.doctor.facts import Facts
from linproof.doctor.fixes import container_with, in_brackets, launch_with

_ONE_CPU = re.compile(r"(?:taskset -c |numactl -C ?|--physcpubind=)\d+ ")


def one_core(facts: Facts) -> Iterator[Diagnosis]:
    launch, allocation = facts.launch, facts.allocation
    asked = (whole_number(facts.variable(f"{name}_NUM_THREADS")) for name in ("OMP", "MKL", "OPENBLAS"))
    threads = max(*(each or 0 for each in asked), *facts.numbers("threads", "threads", "threads-crowded"))
    shown, crowded = facts.seen("bound-to-a-core"), facts.seen("threads-crowded")
    # Correctly bound threads each name a different core.
    threads_shown, cores = facts.seen("thread-on-a-core"), facts.values("cpu", "thread-on-a-core")
    if len(threads_shown) > (facts.ranks or 1) and len(cores) <= (facts.ranks_per_node or 1):
        shown += threads_shown
    by_option = by_default = False
    if launch and launch.args.tool == "srun":
        is_set = allocation and (allocation.has_spare_cores or launch.args.has("cpu-bind"))
        by_default = not (is_set or facts.directives("cpus-per|-c"))
    elif launch and "pe=" not in launch.command.raw.lower() and not launch.args.has("cpus-per-proc", "cpus-per-rank"):
        by_option = launch.args.value("bind-to") in ("core", "hwthread") or launch.args.has("bind-to-core")
        is_set = launch.args.has("bind-to", "map-by")
        by_default = facts.launcher in ("Open MPI", "mpirun") and (launch.ranks or 3) <= 2 and not is_set
    by_option = by_option or bool(launch and _ONE_CPU.search(launch.command.raw))
    busy_one = facts.seen("one-core-busy") if by_option or by_default or (launch and (launch.ranks or 3) <= 2) else []
    count = threads if threads > 1 else "THREADS"
    why = f"Each rank is confined to one core, where all {threads if threads > 1 else 'of its'} threads take turns."
    fix = f"Run: {launch_with(launch, f'--map-by slot:PE={count}', instead_of='map-by')} (or use --bind-to none)"
    if facts.launcher == "srun":
        fix = f"Write #SBATCH --cpus-per-task={count}, and give srun --cpus-per-task={count} as well."
    elif facts.launcher == "Hydra":
        fix = f"Use -bind-to core:{count} with MPICH, or I_MPI_PIN_DOMAIN=omp with Intel MPI."
    if launch and (pinned := _ONE_CPU.search(launch.command.raw)):
        fix = f"Drop `{pinned[0].strip()}`, or name {count} cores there."
    has_few_ranks = 0 < len(facts.values("rank", "bound-to-a-core")) <= 2
    if crowded or (threads > 1 and (shown or by_option or busy_one)):
        yield cause("bound-to-one-core", why, fix, shown or busy_one, crowded, facts.launch_quotes)
    elif (threads > 1 and by_default) or (shown and not threads and has_few_ranks):
        why = "By default this launch gives each rank one core. A rank's threads then take turns on it."
        yield advice("bound-to-one-core", why, fix, shown, facts.launch_quotes)


def refused_binding(facts: Facts) -> Iterator[Diagnosis]:
    denied = facts.seen("policy-denied") or (facts.seen("no-numa", "memory-not-bound") if facts.containers else [])
    if denied:
        why = "The container may not set a memory policy: that needs the capability SYS_NICE."
        fix = f"Drop --mem-affinity or --membind, or run: {container_with(facts, '--cap-add SYS_NICE')}"
        yield (advice if facts.finished else cause)("numa-bind-denied", why, fix, denied)
    if seen := facts.seen("bad-binding") or (facts.seen("no-numa") if not denied else []):
        named = ", ".join(facts.values("cpus", "bad-binding")[:8])
        cpus = facts.number("cpus", "cpu-count") or whole_number(facts.printed("nproc"))
        why = f"The binding names cores or NUMA nodes that the job does not have{in_brackets(named)}."
        fix = "Drop the preset or the lists, or use only what `numactl --show` prints inside the job."
        if cpus and (ranks := facts.ranks_per_node) and (each := cpus // ranks) and ranks <= 16:
            lists = ":".join(f"{at * each}-{(at + 1) * each - 1}" for at in range(ranks))
            fix += f" For {cpus} CPUs and {ranks} ranks: --cpu-affinity {lists}."
        fix += " Under srun, add --cpu-bind=none and ask for those cores." if facts.launcher == "srun" else ""
        fix += " `linproof bind -- PROGRAM` works the binding out by itself."
        yield (advice if facts.finished else cause)("cpu-binding-invalid", why, fix, seen, facts.launch_quotes)


RULES = (one_core, refused_binding)
