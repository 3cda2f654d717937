"""Too little memory on the GPU or the host, and limits on memory."""

from collections.abc import Iterator

from linproof.core.units import parse_bytes
from linproof.doctor.command_line import whole_number
from linproof.doctor.diagnosis import Diagnosis, advice, cause, guess
from linproof.doctor.facts import USUAL_RANKS_PER_NODE, Facts
from linproof.doctor.fixes import MATRIX_SHARE, container_with, fitting_n, gib, in_brackets, matrix_bytes
from linproof.hpl.dat.layout import N

# HPL seldom starts if the matrix takes more than this share of the memory.
_FULL = 0.95
_ENOUGH_LOCKED_KIB = 1 << 20


def _smaller_n(facts: Facts, memory: float | None, where: str) -> tuple[str, str]:
    """Return a sentence on the matrix's size, and a fix with the N that would fit."""
    problem, entry = facts.problem, facts.entry_bytes
    if problem is None:
        return "", "Make the problem smaller, or spread it over more nodes."
    takes, place = f" N = {problem.n} takes {gib(matrix_bytes(problem.n, entry))}", facts.place_of(N)
    if memory and (n := fitting_n(memory, problem.nb, entry)) < problem.n:
        return f"{takes}, and {where} {gib(memory)}.", f"Set N = {n}{place}, which fills {MATRIX_SHARE:.0%}."
    if memory:
        return f"{takes}, and {where} {gib(memory)}.", "That should fit: look for other processes, or for a limit."
    return f"{takes}.", f"Lower N{place} until {entry} N^2 bytes are at most {MATRIX_SHARE:.0%} of the memory."


def _share_of_gpus(facts: Facts) -> float:
    """Return the share of the GPUs' memory that the matrix takes, or 0 if it is unknown."""
    problem = facts.problem if facts.matrix_on_gpus else None
    if not (problem and facts.gpu_bytes):
        return 0
    return matrix_bytes(problem.n, facts.entry_bytes) / (facts.gpu_bytes * problem.ranks)


def _matrix_refused_by_gpus(facts: Facts) -> bool:
    """Tell whether HPL's allocation error is about GPU memory. Since release 23, NVIDIA's HPL has no host copy."""
    return _share_of_gpus(facts) > _FULL or facts.is_recent_nvidia_hpl


def gpu_memory(facts: Facts) -> Iterator[Diagnosis]:
    pinning = {each.quote for each in facts.seen("pinning-failed", "host-memory-full")}
    seen, problem = [each for each in facts.seen("gpu-memory-full") if each.quote not in pinning], facts.problem
    memory = facts.gpu_bytes * problem.ranks if facts.gpu_bytes and problem else None
    seen += facts.seen("matrix-not-allocated") if _matrix_refused_by_gpus(facts) else []
    share = 0 if facts.reports else _share_of_gpus(facts)
    takes, fix = _smaller_n(facts, memory, "the GPUs have")
    proofs = (seen, facts.problem_quotes(N), facts.seen("gpu-memory")[:1])
    if seen and not problem:
        why = "The GPU's memory is too small, or other processes fill it."
        if facts.seen("nvls-bind-failed", "nvls-call-failed"):
            fix += " NCCL failed on its multicast buffers, which NCCL_NVLS_ENABLE=0 does without."
        yield cause("gpu-out-of-memory", why, fix, *proofs)
    elif seen or share > 1:
        yield cause("gpu-out-of-memory", f"The GPU's memory is too small.{takes}", fix, *proofs)
    elif share > _FULL:
        why = f"The matrix leaves the GPUs little room for panels and libraries.{takes}"
        yield (guess if facts.has_log else advice)("gpu-out-of-memory", why, fix, *proofs)


def kv_cache(facts: Facts) -> Iterator[Diagnosis]:
    if seen := facts.seen("kv-cache-too-large"):
        why = "Beside the model, the GPU has too little memory for vLLM's KV cache."
        fix = "Lower --max-model-len or --max-num-seqs, raise --gpu-memory-utilization, or use more GPUs."
        yield cause("gpu-out-of-memory", why, fix, seen)


def host_memory(facts: Facts) -> Iterator[Diagnosis]:
    seen, problem = facts.seen("host-memory-full", "pinning-failed"), facts.problem
    seen += [] if _matrix_refused_by_gpus(facts) else facts.seen("matrix-not-allocated")
    nodes = facts.nodes or (1 if facts.launch is None and problem and problem.ranks <= USUAL_RANKS_PER_NODE else None)
    memory = facts.host_bytes * nodes if facts.host_bytes and nodes and not facts.matrix_on_gpus else None
    too_large = problem and memory and matrix_bytes(problem.n, facts.entry_bytes) > memory
    ran_it = problem and any(each.result.n == problem.n for each in facts.reports)
    takes, fix = _smaller_n(facts, memory, "the job has")
    if facts.allocation and facts.allocation.scheduler == "Slurm" and not facts.directives(r"--mem[= ]0\b"):
        fix += " To have all of each node's memory: #SBATCH --mem=0"
    proofs = (facts.problem_quotes(N), facts.seen("host-memory")[:1], facts.directives("mem"))
    killed = [] if facts.seen("job-cancelled", "time-limit") else facts.seen("killed")
    if too_large and not facts.has_log and facts.gpus_per_node:
        why = f"The matrix fits the host's memory only if this HPL keeps it on the GPUs.{takes}"
        yield advice("host-out-of-memory", why, fix, *proofs)
    elif seen or (too_large and (not ran_it or facts.seen("swapping"))):
        yield cause("host-out-of-memory", f"The host's memory is too small.{takes}", fix, seen or killed, *proofs)
    elif killed:
        why = f"A rank was ended by SIGKILL, which nearly always means that the host ran out of memory.{takes}"
        yield guess("host-out-of-memory", why, f"{fix} `dmesg | grep -i oom` confirms it.", killed, *proofs)
    elif (refused := facts.seen("allocation-failed")) and not facts.finished:
        why = f"An allocation failed: the host has too little, or `ulimit -v` is set.{takes}"
        yield guess("host-out-of-memory", why, fix, refused, *proofs)


def _shm_fix(facts: Facts) -> str:
    on_host = "Make room in /dev/shm: mount -o remount,size=50% /dev/shm."
    if not facts.docker:
        return f"{on_host} In a container, where Docker's default is 64 MB: --shm-size=1g or --ipc=host."
    if facts.docker.args.value("ipc") == "host":
        return f"The container uses the host's /dev/shm. {on_host}"
    if size := facts.docker.args.value("shm-size"):
        return f"Raise --shm-size above {size}, or write --ipc=host in its place."
    return f"Docker's default is 64 MB. Give it --ipc=host, or --shm-size=1g: {container_with(facts, '--ipc=host')}"


def shared_memory(facts: Facts) -> Iterator[Diagnosis]:
    seen = facts.seen("shm-full")
    dockers = (each for each in facts.containers if each.args.tool == "docker")
    default_size = [each.quote for each in dockers if not each.args.has("shm-size", "ipc")]
    listed = facts.seen("shm-size")
    small = [each for each in listed if parse_bytes(each.values["size"]) == 64 << 20 or each.values["used"] == "100"]
    has_room = listed and not small and all((parse_bytes(each.values["size"]) or 0) >= 1 << 30 for each in listed)
    crashed = [] if has_room else facts.seen("bus-error")
    fix = _shm_fix(facts)
    if seen or (crashed and (default_size or small or facts.seen("shm-mentioned"))):
        why = "/dev/shm is too small for the ranks' shared memory."
        yield (advice if facts.finished else cause)("shm-too-small", why, fix, seen or crashed, small, default_size)
    elif crashed:
        why = "A rank died of a bus error. In an MPI job that is most often a full /dev/shm."
        yield guess("shm-too-small", why, f"See `df -h /dev/shm` in the job. {fix}", crashed)


def locked_memory(facts: Facts) -> Iterator[Diagnosis]:
    shown = facts.values("kib", "memlock-shown") or [facts.printed("ulimit -l") or ""]
    is_unlimited = shown == ["unlimited"] or (facts.docker and "memlock=-1" in facts.docker.command)
    seen = facts.seen("memlock") or ([] if is_unlimited else facts.seen("registration-failed"))
    limits = [*facts.numbers("kib", "memlock"), *(each >> 10 for each in facts.numbers("bytes", "memlock"))]
    limits += filter(None, map(whole_number, shown))
    why = f"RDMA has to lock memory, and the limit on that is too low{in_brackets(limits and f'{limits[0]} KiB')}."
    fix = "Write `ulimit -l unlimited` before the launch, and `* - memlock unlimited` in /etc/security/limits.conf."
    if "ulimit -l unlimited" in facts.script_text:
        fix = (
            "The script's ulimit does not reach the ranks. Write `* - memlock unlimited` in /etc/security/limits.conf."
        )
    if facts.docker and "memlock=-1" not in facts.docker.command:
        fix = f"Run: {container_with(facts, '--ulimit memlock=-1')}"
    elif facts.allocation or facts.launcher == "srun":
        fix += " Jobs inherit the limit of the scheduler's daemon: LimitMEMLOCK=infinity in its systemd unit."
    proofs = facts.seen("memlock-shown", "memlock-not-raised")
    is_low = facts.seen("memlock-not-raised") or min(limits, default=_ENOUGH_LOCKED_KIB) < _ENOUGH_LOCKED_KIB
    if seen:
        conclude = advice if facts.finished and not facts.several_nodes else cause
        yield conclude("memlock-limit", why, fix, seen, proofs)
    elif is_low and not facts.finished and (failed := facts.seen("allocation-failed", "mpi-init-failed")):
        yield guess("memlock-limit", why, fix, failed, proofs)
    elif is_low and proofs and facts.several_nodes:
        yield advice("memlock-limit", why, fix, proofs)


# Only the first guess is reported. A bus error or a low limit explains the kills and failed allocations after it.
RULES = (kv_cache, gpu_memory, shared_memory, locked_memory, host_memory)
