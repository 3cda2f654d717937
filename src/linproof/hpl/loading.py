"""Binding a rank, and then loading its backend."""

import os

from linproof.backends.backend import Backend
from linproof.core.finding import Finding
from linproof.hpl.plan.record import Plan
from linproof.launch.binding import Placement, main_fabric
from linproof.launch.pinning import nic_variables, not_set_yet, pin, thread_variables
from linproof.launch.resources import RankResources


def bind_and_load(plan: Plan, rank: int, resources: RankResources) -> tuple[Backend, Finding | None]:
    """Bind a rank, and only then load the libraries that start threads and take memory.

    Return the backend, and a finding if the system refused the binding.
    """
    placement = plan.placements[rank]
    os.environ.update(thread_variables(placement))
    # NCCL gets the whole fabric, since it merges a GPU's ports. With --ucx-affinity, its list has been set already.
    nics = nic_variables(placement.nic, main_fabric(resources.machine), resources.machine)
    os.environ.update(not_set_yet(nics, os.environ))
    refusal = pin(placement, resources.machine)
    return _backend_for(placement, plan), refusal


def _backend_for(placement: Placement, plan: Plan) -> Backend:
    """Make the backend. This loads NumPy and CuPy, so the rank must be bound already."""
    if plan.device == "cpu":
        from linproof.backends.cpu.backend import CpuBackend

        return CpuBackend(placement.threads)

    from linproof.backends.cuda.backend import CudaBackend, allow_shared_gpus, limit_nccl

    if with_nccl := "nccl" in plan.routing.routes:
        limit_nccl()
        if plan.shares_gpus:
            allow_shared_gpus(placement.rank, on_one_node=plan.nodes == 1)
    threads = plan.hybrid.thread_count(placement.threads) if plan.hybrid else 1
    sharers = [each for each in plan.placements if (each.node, each.gpu_uuid) == (placement.node, placement.gpu_uuid)]
    share = sharers.index(placement), len(sharers)
    return CudaBackend(placement.gpu_uuid, with_nccl=with_nccl, cpu_threads=threads, share=share)
