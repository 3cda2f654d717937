"""The measurements of sound nodes of H100s, in which a test plants faults."""

from msgspec.structs import replace

from linproof.hardware.machine import Peer
from linproof.workloads.collectives import Collective
from linproof.workloads.registry import BENCHMARKS, instances_of

RATES = {"fp64": 55e3, "fp32": 52e3, "tf32": 370e3, "fp16": 650e3, "bf16": 680e3, "fp8": 1320e3, "int8": 1400e3}
RATES |= {"memory-bandwidth": 3000, "host-bandwidth": 55, "peer-bandwidth": 370, "all-reduce": 470}


def linked(gpus):
    """Return these GPUs as they are on an NVSwitch."""

    def with_links(gpu):
        peers = tuple(Peer(other.index, nvlink=True) for other in gpus if other is not gpu)
        return replace(gpu, peers=peers, readings=replace(gpu.readings, fabric_state=3, pcie_max_generation=5))

    return list(map(with_links, gpus))


def sound_figures(host, gpus, seed=1):
    """Yield every figure that `bench` measures on a node."""
    for workload in instances_of(BENCHMARKS.values()):
        for made in (each for step in workload.steps(gpus) for each in step.blanks(hosts=(host,), unit=workload.unit)):
            made = replace(made, value=RATES.get(made.variant) or RATES.get(made.test, 360))
            if isinstance(workload, Collective):
                made = replace(made, bytes=1 << 30, hardware=f"{len(gpus)} GPUs, 1 GiB", detail="of 1 GiB")
            elif made.test == "gemm":
                made = replace(made, seed=seed, digest=f"{seed}", numerics=f"{made.variant}, seed {seed}")
            yield made
