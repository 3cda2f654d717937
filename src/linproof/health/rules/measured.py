"""The verdict on what the active tests measured."""

from functools import partial

from linproof.hardware.nvidia.data_sheets import bypasses_pcie
from linproof.hardware.nvidia.xids import REPLACE
from linproof.health.rules.links import RESEAT
from linproof.health.rules.views import Absent, Answers, Fault, GpuRule, GpuView, Measured, Rule, Unknown, known
from linproof.health.verdicts import Level
from linproof.policy import floors
from linproof.policy.floors import default_expectation, with_default
from linproof.policy.site import Floor, one_gpu, over_default, stated
from linproof.workloads.base import Measurement

LEVELS: dict[Level, tuple[str, ...]] = {
    "passive": (),
    "quick": ("host-bandwidth", "pcie-under-load", "peer-bandwidth", "solve"),
    "extended": (
        "host-bandwidth",
        "pcie-under-load",
        "peer-bandwidth",
        "memory-patterns",
        "memory-bandwidth",
        "all-reduce",
        "solve",
        "linpack",
    ),
}
TESTS = LEVELS["extended"]
# The policy's key for the floor of each test, and its unit.
FLOORS = {
    "host-bandwidth": ("host_bandwidth", "GB/s"),
    "peer-bandwidth": ("peer_bandwidth", "GB/s"),
    "memory-bandwidth": ("memory_bandwidth", "GB/s"),
    "all-reduce": ("all_reduce_bandwidth", "GB/s"),
    "linpack": ("linpack_gflops", "GFLOP/s"),
}
_SLOW = {
    "host-bandwidth": f"Check its PCIe link and the IOMMU, and that nothing else loads the host's memory. {RESEAT}",
    "peer-bandwidth": "Check its NVLinks, or ACS and the IOMMU on the PCIe path.",
    "memory-bandwidth": "Check its memory clock and temperature.",
    "all-reduce": "Check the NVLinks and the Fabric Manager; NCCL_DEBUG=INFO shows the route.",
    "linpack": "Check its power limit, clocks and cooling.",
}


def stated_floor(test: str, view: GpuView) -> Floor | None:
    """The policy's own floor for this test on this GPU."""
    table = view.node.policy if test == "all-reduce" else view.policy
    return stated(getattr(table, FLOORS[test][0])) if test in FLOORS else None


def tests_with_floors(view: GpuView) -> list[str]:
    """The tests of bandwidth for which the policy has a floor."""
    off = ("linpack", *(view.node.policy.skip or ()))
    return [test for test in FLOORS if test not in off and stated_floor(test, view)]


def _floor(measurement: Measurement, view: GpuView) -> Floor | None:
    test, machine, site = measurement.test, view.node.machine, view.node.site
    gpus, own = [gpu for key in measurement.gpus for gpu in machine.gpus if gpu.key == key], stated_floor(test, view)
    default = None
    if test == "linpack":
        n = measurement.n or 0
        sourced = default_expectation(site, [view.gpu], n, is_full_size=True)
        expected = with_default(own, site.learned_for(one_gpu(view.gpu.name), n), sourced)
        return expected.floor if expected else None
    if test == "host-bandwidth":
        default = floors.host_floor(view.gpu)
    elif test == "memory-bandwidth" and not view.policy.memory_clock_mhz:
        default = floors.memory_floor(view.gpu)
    elif test == "peer-bandwidth" and len(gpus) == 2:
        default = floors.peer_floor(machine, *gpus)
    elif test == "all-reduce" and gpus[1:]:
        default = floors.all_reduce_floor(machine, gpus)
    return over_default(own, default)


def _judge(measurement: Measurement, floor: Floor | None, command: str, view: GpuView) -> Answers:
    test, value = measurement.test, measurement.value
    what = f"The {test} test" + (f" {measurement.detail}" if measurement.detail else "")
    if measurement.skipped:
        raise (Absent if measurement.absent and not floor else Unknown)(measurement.skipped, command)
    if measurement.stuck:
        yield Measured("no answer")
        yield Fault("driver-stuck", "fail", f"{what} never returned.", "Drain and reboot the node.")
    elif measurement.error:
        yield Measured("an error")
        fix = "If `nvidia-smi` and other CUDA programs fail too, reset the GPU. If not, check linproof's CUDA packages."
        yield Fault("test-failed", "fail", f"{what} could not run: {measurement.error}", fix)
    elif measurement.wrong:
        yield Measured("wrong data")
        kind = "residual-failed" if test in ("solve", "linpack") else "data-corrupted"
        yield Fault(kind, "fail", f"{what} gave wrong data: {measurement.wrong}.", f"Repeat it once. {REPLACE}")
    elif test == "pcie-under-load":
        most = view.policy.pcie_generation or view.need("pcie_max_generation")
        generation = known(value, "The driver does not give the link's speed.")
        yield Measured(f"generation {generation:g}", generation)
        if generation < most and not bypasses_pcie(view.gpu):
            evidence = f"Under load its PCIe link runs at generation {value:g}, and should reach {most}."
            if view.policy.pcie_generation or generation >= most - 1:
                yield Fault("pcie-generation", "fail" if view.policy.pcie_generation else "warn", evidence, RESEAT)
            else:
                yield Fault("pcie-generation-low", "fail", evidence, RESEAT)
    elif value is not None:
        yield Measured(f"{value:,.1f} {measurement.unit}", value)
        if floor and (low := floor.missed_by(value)):
            evidence = f"{what} gave {value:,.1f} {measurement.unit}, below the floor of {low[1]:,.1f}."
            yield Fault(f"{test}-low", low[0], evidence, _SLOW[test])


def rule_for(measurement: Measurement, view: GpuView, command: str) -> GpuRule:
    """The rule that judges this measurement. `command` would make it again, if it was skipped."""
    test = measurement.test
    floor = _floor(measurement, view) if test in FLOORS else None
    required = floor.words(lambda rate: f"{rate:,.1f} {FLOORS[test][1]}") if floor else "right data"
    keys = {FLOORS[test][0]: required} if stated_floor(test, view) else {}
    if test == "pcie-under-load":
        required, keys = "at most one generation slower", {"pcie_generation": "generation {} or later"}
    return Rule(partial(_judge, measurement, floor, command), required, keys, source=f"the {test} test")
