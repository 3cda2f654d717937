"""An all-reduce over all the GPUs of a node."""

from collections.abc import Sequence

from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia.software import gpu_software
from linproof.policy.floors import all_reduce_floor
from linproof.policy.site import Floor, Policy
from linproof.workloads.base import Workload
from linproof.workloads.measurement import Measurement


class AllReduce(Workload, frozen=True, kw_only=True):
    name = "all-reduce"
    level = "extended"
    floor_key = "all_reduce_bandwidth"
    if_slow = "Check the NVLinks and the Fabric Manager; NCCL_DEBUG=INFO shows the route."
    is_collective = True

    @classmethod
    def obstacle(cls) -> str | None:
        return None if gpu_software().has_nccl else "NCCL is not installed."

    @classmethod
    def default_floor(cls, gpus: Sequence[Gpu], machine: Machine, policy: Policy) -> Floor | None:
        return all_reduce_floor(machine, gpus) if len(gpus) > 1 else None

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        from linproof.backends.cuda.bandwidth import all_reduce

        return self.checked(gpus, *all_reduce(*gpus))
