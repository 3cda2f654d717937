"""Machines that we do not have: as records for the planner, and behind a stand-in NVML for the commands."""

import json

from msgspec.structs import replace
from support import TESTS

from linproof.hardware.machine import Core, Distance, Gpu, Machine, Nic
from linproof.hardware.nvidia.software import GpuSoftware
from linproof.hardware.nvidia.visibility import visible_gpus
from linproof.hardware.readings import Adapter, Platform
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import make_plan, plan_for_nodes
from linproof.launch.resources import saved_resources

H100_BYTES, H100_FREE = 81559 << 20, 81079 << 20


def platform(adapters=("mlx5_0", "mlx5_1"), nic_firmware="28.41.1000", **changes):
    """Return a server's firmware and software, for `Machine.platform`."""
    usual = Platform(
        vendor="Example",
        product="GS-8",
        board="MB-1",
        bios_version="2.4.1",
        bmc_firmware="7.10",
        ofed="24.10-1.1.4",
        kernel="6.8.0",
        kernel_options=("iommu=pt", "ro"),
        microcode="0x2b000603",
        governor="performance",
        memory_bytes=2015 << 30,
        adapters=tuple(Adapter(name, "MT4129", "MT_0000000838", nic_firmware) for name in adapters),
    )
    return replace(usual, **changes)


def stand_in_gpus(*gpus, **variables):
    return {"PYTHONPATH": str(TESTS / "stand_ins"), "STAND_IN_GPUS": json.dumps(gpus), **variables}


def server(gpus=8, **changes):
    """Return a node with two sockets of 16 two-thread cores, half of the GPUs on each, and a NIC beside every GPU."""
    cores = tuple(Core((core, core + 32), core // 16, core // 16) for core in range(32))

    def socket(index):
        return 2 * index // gpus

    def gpu(index):
        distances = {
            f"mlx5_{nic}": Distance.PIX
            if nic == index
            else Distance.NODE
            if socket(nic) == socket(index)
            else Distance.SYS
            for nic in range(gpus)
        }
        return Gpu(
            index,
            uuid=f"GPU-{index}abc",
            name="NVIDIA H100 80GB HBM3",
            compute_capability=(9, 0),
            memory_bytes=H100_BYTES,
            free_bytes=H100_FREE,
            numa=socket(index),
            cpus=tuple(sorted(cpu for core in cores if core.numa == socket(index) for cpu in core.cpus)),
            nic_distances=distances,
            nvlink_domain=0,
        )

    machine = Machine(
        host="n1",
        core_gflops=80,
        cores=cores,
        available_bytes=500 * 10**9,
        nics=tuple(Nic(f"mlx5_{nic}", active=True, gigabits=400) for nic in range(gpus)),
        gpus=tuple(map(gpu, range(gpus))),
        driver_version="580.1",
        cuda_version=(13, 0),
    )
    return replace(machine, **changes)


def with_gpu(machine, index, **changes):
    return replace(machine, gpus=tuple(replace(gpu, **changes) if gpu.index == index else gpu for gpu in machine.gpus))


def resources(machine, node=0, **changes):
    software = GpuSoftware(has_cupy=True, cuda_major=13, has_nccl=True)
    live = replace(saved_resources(machine), machine=machine, gpus=visible_gpus(machine, None))
    return replace(live, **{"node": node, "host": f"n{node + 1}", "software": software, **changes})


def planned(machine, nodes=1, **options):
    """Return the plan for ranks that linproof starts."""
    return plan_for_nodes(RunOptions.parse(**options).with_dat(), [resources(machine, node) for node in range(nodes)])


def launched(ranks, launcher="Open MPI", **options):
    """Return the plan for ranks that a launcher has started, one on each item of `ranks`."""
    return make_plan(RunOptions.parse(**options).with_dat(), [replace(each, launcher=launcher) for each in ranks])


def found(plan, wanted):
    [finding] = [each for each in plan.findings if each.id == wanted]
    return finding
