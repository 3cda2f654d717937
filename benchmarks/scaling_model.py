"""What the planner's cost model predicts for clusters of H100s: python benchmarks/scaling_model.py

With `mixed` as its argument, it predicts HPL-MxP.
Nothing is run or measured here. A node has eight H100s on NVLink, each with a 400 Gb/s NIC of its own.
"""

import sys

from msgspec.structs import replace

from linproof.hardware.machine import Core, Distance, Gpu, Machine, Nic
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import plan_for_nodes
from linproof.launch.resources import saved_resources

MATH = sys.argv[1] if sys.argv[1:] else "fp64"
MEMORY, FREE = 81559 << 20, 81079 << 20
NODE = Machine(
    cores=tuple(Core((cpu,), 0) for cpu in range(64)),
    nics=tuple(Nic(f"nic{index}", active=True, gigabits=400) for index in range(8)),
    gpus=tuple(
        Gpu(
            index,
            name="NVIDIA H100 80GB HBM3",
            memory_bytes=MEMORY,
            free_bytes=FREE,
            nvlink_domain=0,
            nic_distances={f"nic{index}": Distance.PIX},
        )
        for index in range(8)
    ),
)


def forecast(nodes, **options):
    cluster = [replace(saved_resources(NODE), node=node) for node in range(nodes)]
    [test] = plan_for_nodes(RunOptions.parse(size="max", math=MATH, **options), cluster).forecasts
    return test


one = forecast(1, grid="1x1")
print("| GPUs | Grid | N | NB | Matrix / GPU memory | Workspace per GPU | Time | TFLOP/s per GPU | Of one GPU |")
print("|---|---|---|---|---|---|---|---|---|")
for test in (one, *map(forecast, (1, 8, 64, 128, 2048))):
    gpus = test.p * test.q
    matrix = (4 if MATH == "mixed" else 8) * test.n**2 / gpus
    print(
        f"| {gpus:,} | {test.p}x{test.q} | {test.n:,} | {test.nb} | {matrix / MEMORY:.1%} "
        f"| {(test.rank_bytes - matrix) / 1e9:.1f} GB | {test.seconds:,.0f} s | {test.gflops / gpus / 1e3:.1f} "
        f"| {test.gflops / gpus / one.gflops:.1%} |"
    )
