"""The rates that feed the cost model. docs/scaling.md says which were measured and which are assumed."""

from linproof.layout.cost import Rates

# Bytes a second that one rank gets in one direction: 80% of the nominal figure.
NVLINK = 0.8 * 450e9
PCIE = 0.8 * 31.5e9
SHARED_MEMORY = 5e9
_UNKNOWN_NIC_GIGABITS = 400
_ETHERNET_GIGABITS = 25

_H100_PEAK = 66_900
# On the data sheets INT8 is some 30 times FP64, but 512 times on the GPUs that are not made for FP64.
_WEAK_FP64_PEAK, _WEAK_FP64_FACTOR = 2_500, 17
# On an H100 SXM at 700 W.
_H100 = Rates(
    flops=56.2e12,
    half_depth=110,
    triangular_half_depth=1700,
    memory_bandwidth=2.8e12,
    pivot_seconds=1.9e-6,
    pivot_seconds_a_row=3.6e-11,
    row_bandwidth=NVLINK,
    column_bandwidth=NVLINK,
    latency=50e-6,
    int8_operations=1420e12,
    rebuilding_seconds=1.5e-12,
    host_bandwidth=28.5e9,
    tall_rows=202_752,
    pivot_seconds_a_tall_row=1.1e-10,
)


def network_bandwidth(nic_gigabits: float | None, *, has_rdma: bool) -> float:
    return 0.8 * (nic_gigabits or (_UNKNOWN_NIC_GIGABITS if has_rdma else _ETHERNET_GIGABITS)) * 1e9 / 8


def gpu_rates(peak_gflops: float) -> Rates:
    """Other GPUs are taken to reach the same share of their peak."""
    scale = peak_gflops / _H100_PEAK
    return _H100._replace(
        flops=_H100.flops * scale,
        int8_operations=_H100.int8_operations * scale * (_WEAK_FP64_FACTOR if peak_gflops < _WEAK_FP64_PEAK else 1),
    )


def cpu_rates(core_gflops: float, cores: float) -> Rates:
    flops = 0.75 * core_gflops * 1e9 * cores
    return Rates(
        flops=flops,
        half_depth=24,
        triangular_half_depth=256,
        memory_bandwidth=min(15e9 * cores, 100e9),
        pivot_seconds=1e-6,
        pivot_seconds_a_row=8e-9,
        row_bandwidth=SHARED_MEMORY,
        column_bandwidth=SHARED_MEMORY,
        latency=100e-6,
        int8_operations=flops,
        rebuilding_seconds=5e-9,
    )
