"""The verdict on what the active tests measured."""

from functools import partial

from linproof.hardware.machine import RESEAT
from linproof.hardware.nvidia.data_sheets import bypasses_pcie
from linproof.hardware.nvidia.xids import REPLACE
from linproof.health.rules.views import Absent, Answers, Fault, GpuRule, GpuView, Measured, Rule, Unknown, known
from linproof.policy.floors import default_expectation, with_default
from linproof.policy.site import Floor, one_gpu, over_default, stated
from linproof.workloads.base import Workload
from linproof.workloads.linpack import Linpack
from linproof.workloads.measurement import Measurement
from linproof.workloads.pcie_under_load import PcieUnderLoad
from linproof.workloads.registry import WORKLOADS, workloads_at

TESTS = tuple(each.name for each in workloads_at("extended"))


def stated_floor(workload: type[Workload], view: GpuView) -> Floor | None:
    """Return the policy's own floor for a workload on this GPU."""
    table = view.node.policy if workload.is_collective else view.policy
    return stated(getattr(table, workload.floor_key)) if workload.floor_key else None


def workloads_with_floors(view: GpuView) -> list[type[Workload]]:
    """Return the workloads, other than Linpack, for which the policy has a floor on this GPU."""
    off = (Linpack.name, *(view.node.policy.skip or ()))
    return [each for each in workloads_at("extended") if each.name not in off and stated_floor(each, view)]


def _floor(workload: type[Workload], measurement: Measurement, view: GpuView) -> Floor | None:
    machine, site, own = view.node.machine, view.node.site, stated_floor(workload, view)
    if workload is Linpack:
        # Its floor also depends on N, and on the limits that were learned from burns.
        n = measurement.n or 0
        sourced = default_expectation(site, [view.gpu], n, is_full_size=True)
        expected = with_default(own, site.learned_for(one_gpu(view.gpu.name), n), sourced)
        return expected.floor if expected else None
    others = [gpu for key in measurement.gpus[1:] for gpu in machine.gpus if gpu.key == key]
    return over_default(own, workload.default_floor([view.gpu, *others], machine, site))


def _judge(measurement: Measurement, floor: Floor | None, command: str, view: GpuView) -> Answers:
    test, value, workload = measurement.test, measurement.value, WORKLOADS[measurement.test]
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
        yield Fault(
            workload.if_wrong, "fail", f"{what} gave wrong data: {measurement.wrong}.", f"Repeat it once. {REPLACE}"
        )
    elif workload is PcieUnderLoad:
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
            yield Fault(f"{test}-low", low[0], evidence, workload.if_slow)


def rule_for(measurement: Measurement, view: GpuView, command: str) -> GpuRule:
    """The rule that judges this measurement. `command` would make it again, if it was skipped."""
    test, workload = measurement.test, WORKLOADS[measurement.test]
    floor = _floor(workload, measurement, view)
    required = floor.words(lambda rate: f"{rate:,.1f} {workload.unit}") if floor else "right data"
    keys = {workload.floor_key: required} if workload.floor_key and stated_floor(workload, view) else {}
    if workload is PcieUnderLoad:
        required, keys = "at most one generation slower", {"pcie_generation": "generation {} or later"}
    return Rule(partial(_judge, measurement, floor, command), required, keys, source=f"the {test} test")
