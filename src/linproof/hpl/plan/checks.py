"""Checks of the ranks' nodes and GPUs, before anything is allocated."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from linproof.backends.comm.base import Transport
from linproof.core.finding import Finding, Severity
from linproof.core.text import count_of
from linproof.core.units import format_bytes
from linproof.hardware.machine import describe_gpu
from linproof.hpl.notices import emulation_notice, mixed_notice
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.nvlink import gpus_without_nvlink
from linproof.hpl.plan.record import Rank, by_node, gpu_sharers
from linproof.launch.affinity import Affinity
from linproof.launch.resources import RankResources

# The shared memory for each rank: NCCL fails to start with less than the first, and may with less than the second.
_SHM_NEEDED, _SHM_ADVISED = 16 << 20, 64 << 20
_SHM_ADVISED_FOR_MPI = 8 << 20
_MEMLOCK_NEEDED, _MEMLOCK_ADVISED = 64 << 20, 1 << 30
_UNEVEN_MEMORY = 0.9
_FIRST_TO_EMULATE = (8, 0)
_HOST_BYTES_PER_GPU_RANK = 1_000_000_000
_START_MPS = "nvidia-cuda-mps-control -d"


def check_ranks(options: RunOptions, ranks: Sequence[Rank], transport: Transport | None) -> Iterator[Finding]:
    nodes = by_node(ranks)
    for node in nodes:
        yield from _missing_gpus(node[0])
        yield from _gpu_states(options, node, alone=len(nodes) == 1)
        yield from _host_memory(node)
        yield from _shared_memory(node, transport)
        if len(nodes) > 1:
            yield from _locked_memory(node[0].resources)
    yield from _uneven_nodes(options, nodes)
    yield from _uneven_gpus(ranks)
    yield from gpus_without_nvlink(ranks)


def _missing_gpus(rank: Rank) -> Iterator[Finding]:
    """Warn of GPUs that the driver does not show. A job or a container often sees only some, so it is exempt."""
    machine = rank.resources.machine
    missing = sorted(set(machine.pci_gpus) - {gpu.pci_address for gpu in machine.gpus})
    is_whole_node = not (rank.resources.scheduler or machine.in_container)
    if rank.gpu and is_whole_node and len(machine.gpus) < len(machine.pci_gpus):
        evidence = f"PCI has GPUs that the driver does not show, and that this run leaves out: {', '.join(missing)}."
        fix = "See whether they have fallen off the bus: dmesg | grep -E 'NVRM|Xid'"
        yield Finding("gpus-missing", "warn", rank.resources.host, evidence, fix)


def _gpu_states(options: RunOptions, node: Sequence[Rank], *, alone: bool) -> Iterator[Finding]:
    resources = node[0].resources
    used = {rank.gpu.key: (rank.gpu, count) for rank, count in zip(node, gpu_sharers(node), strict=True) if rank.gpu}
    idle = [gpu for gpu in resources.gpus if not gpu.processes and gpu.compute_mode != "prohibited"]
    others = ""
    if idle and alone and not options.grids and options.affinity == Affinity():
        command = replace(options, ranks=None).command(resources.launcher, len(idle) * options.ranks_per_gpu, 1)
        others = f" Or use the others: CUDA_VISIBLE_DEVICES={','.join(gpu.key for gpu in idle)} {command}"

    for gpu, sharers in used.values():
        subject, reopen = describe_gpu(resources.host, gpu), f"As root: nvidia-smi -i {gpu.key} -c DEFAULT."
        if gpu.compute_mode == "prohibited":
            yield Finding("gpu-prohibited", "fail", subject, "Its compute mode is prohibited.", reopen + others)
        elif gpu.processes:
            exclusive = gpu.compute_mode == "exclusive"
            severity: Severity = "warn" if options.gpu_memory and not exclusive else "fail"
            evidence = f"It is in use by process {', '.join(map(str, gpu.processes))}, which would lower the rate."
            beside = "" if exclusive or options.gpu_memory else " To run beside it, give --gpu-memory SIZE."
            yield Finding("gpu-in-use", severity, subject, evidence, f"Wait for it, or end it.{beside}{others}")
        if sharers > 1 and gpu.compute_mode == "exclusive" and not resources.machine.mps_running:
            evidence = f"Its compute mode allows only one process, and {sharers} ranks are to share it."
            yield Finding("gpu-exclusive", "fail", subject, evidence, f"Start MPS: {_START_MPS}. {reopen}")

    if len(used) < len(node) and used:
        if resources.machine.mps_running:
            yield Finding("gpu-shared", "info", resources.host, "Ranks share GPUs through MPS, each on a part.")
        else:
            evidence = "Ranks share GPUs by taking turns, since no MPS daemon runs."
            yield Finding("gpu-shared", "info", resources.host, evidence, f"To run side by side: {_START_MPS}")


def _host_memory(node: Sequence[Rank]) -> Iterator[Finding]:
    resources, wanted = node[0].resources, _HOST_BYTES_PER_GPU_RANK * len(node)
    limits = (resources.machine.available_bytes, resources.machine.cgroup_available_bytes)
    free = min((limit for limit in limits if limit is not None), default=wanted)
    if node[0].gpu and free < wanted:
        evidence = f"The job has {format_bytes(free)} of host memory, and its ranks may take {format_bytes(wanted)}."
        yield Finding("host-out-of-memory", "warn", resources.host, evidence, "Give it more (Slurm: --mem=0).")


def _shared_memory(node: Sequence[Rank], transport: Transport | None) -> Iterator[Finding]:
    resources = node[0].resources
    free = resources.machine.shm_available_bytes
    advised = len(node) * (_SHM_ADVISED if transport == "nccl" else _SHM_ADVISED_FOR_MPI)
    if free is None or len(node) == 1 or free >= advised:
        return
    severity: Severity = "fail" if transport == "nccl" and free < _SHM_NEEDED * len(node) else "warn"
    evidence = f"/dev/shm has {format_bytes(free)} free, and {len(node)} ranks should have {format_bytes(advised)}."
    fix = "Clear it, or as root: mount -o remount,size=8G /dev/shm"
    if resources.machine.in_container:
        fix = "Start the container with --ipc=host, or with --shm-size=8g."
    yield Finding("shm-too-small", severity, resources.host, evidence, fix)


def _locked_memory(resources: RankResources) -> Iterator[Finding]:
    limit = resources.machine.memlock_bytes
    if limit is None or limit >= _MEMLOCK_ADVISED or not any(nic.active for nic in resources.machine.nics):
        return
    fix = "Set memlock to unlimited in /etc/security/limits.conf, and check with: ulimit -l"
    if resources.machine.in_container:
        fix = "Start the container with --ulimit memlock=-1."
    elif resources.scheduler == "Slurm":
        fix = "Use srun --propagate=NONE, and set LimitMEMLOCK=infinity in slurmd's unit."
    evidence = f"A process may lock {format_bytes(limit)} of memory, too little for RDMA."
    yield Finding("memlock-limit", "fail" if limit < _MEMLOCK_NEEDED else "warn", resources.host, evidence, fix)


def _uneven_nodes(options: RunOptions, nodes: Sequence[Sequence[Rank]]) -> Iterator[Finding]:
    fewest, most = min(nodes, key=len), max(nodes, key=len)
    if len(fewest) < len(most):
        resources, total = most[0].resources, sum(map(len, nodes))
        even = total if total % len(nodes) == 0 else len(fewest) * len(nodes)
        same_grid = options if even == total else replace(options, grid=None, ranks=None)
        evidence = f"It has {len(most)} ranks, and {fewest[0].resources.host} has {len(fewest)}."
        fix = f"Spread them evenly: {same_grid.command(resources.launcher, even, len(nodes))}"
        yield Finding("uneven-ranks-per-node", "warn", resources.host, evidence, fix)


def _uneven_gpus(ranks: Sequence[Rank]) -> Iterator[Finding]:
    sized = [(resources, gpu, gpu.memory_bytes) for resources, _, gpu in ranks if gpu and gpu.memory_bytes]
    fix = "Use GPUs of one kind: choose them with CUDA_VISIBLE_DEVICES, or leave the node out."
    if not sized:
        return
    (resources, gpu, least), most = min(sized, key=lambda each: each[2]), max(size for *_, size in sized)
    if least < _UNEVEN_MEMORY * most:
        evidence = f"It has {format_bytes(least)} where another has {format_bytes(most)}, and so limits N for all."
        yield Finding("uneven-gpu-memory", "warn", describe_gpu(resources.host, gpu), evidence, fix)
    elif len(models := Counter(rank.gpu.name for rank in ranks if rank.gpu)) > 1:
        mix = ", ".join(f"{count_of(count, 'rank')} on {name}" for name, count in models.items())
        yield Finding("uneven-gpu-models", "warn", "the job", f"There are {mix}: the slowest limits all.", fix)


def check_modes(options: RunOptions, ranks: Sequence[Rank]) -> Iterator[Finding]:
    on_gpus = ranks[0].gpu is not None
    if options.is_emulated:
        fix = "" if on_gpus else "On a CPU it is many times slower than FP64, and serves only as a check."
        yield Finding("emulated", "info", "the run", emulation_notice(options.moduli), fix)
        for resources, _, gpu in ranks:
            if gpu and (gpu.compute_capability or _FIRST_TO_EMULATE) < _FIRST_TO_EMULATE:
                evidence = "--math emulated needs the INT8 tensor cores of Ampere or later."
                subject = describe_gpu(resources.host, gpu)
                yield Finding("gpu-cannot-emulate", "fail", subject, evidence, "Use --math fp64.")
                break
    if options.is_mixed:
        yield Finding("mixed-precision", "info", "the run", mixed_notice(options.matrix))
    if options.split and not on_gpus:
        evidence = "--hybrid has no effect: this run has no GPU, and all of its matrix is in host memory."
        yield Finding("hybrid-unused", "info", "the run", evidence)
