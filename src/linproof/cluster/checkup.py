"""Checking a node's health before and after its loads, and deciding which of its GPUs are fit for load."""

import dataclasses
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from linproof.cluster.messages import AgentConfig, NodeReport
from linproof.cluster.records import AttributedFinding
from linproof.core.finding import Finding
from linproof.hardware.live import with_cuda_order
from linproof.hardware.machine import Gpu, Machine, describe_gpu
from linproof.hardware.nvidia.visibility import board_of
from linproof.hardware.snapshot import SnapshotOptions
from linproof.health import passive
from linproof.health.active import in_use, run_workloads
from linproof.health.results import CheckResult
from linproof.health.rules.judge import drains, judge
from linproof.health.rules.measured import figures_with_floors
from linproof.health.rules.views import NodeView, is_lacking
from linproof.health.state import note_burn
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.planner import choose_device
from linproof.hpl.timed_gpus import with_timed_gpus
from linproof.launch.gpu_access import gpu_obstacle
from linproof.launch.resources import RankResources, own_resources
from linproof.workloads.measurement import Measurement
from linproof.workloads.registry import WORKLOADS
from linproof.workloads.running import Limits

_TRIAL_ORDER, _TRIAL_SECONDS = 1536, 0.3
# The time limit for all active tests of a node.
TESTS_SECONDS = 300
_LANES = 16


def attributed_findings(host: str, verdicts: Iterable[CheckResult]) -> list[AttributedFinding]:
    return [
        AttributedFinding(each.finding, (host,), each.gpu.key if each.gpu else None, each.check)
        for each in verdicts
        if each.finding
    ]


def _slim(gpu: Gpu) -> Gpu:
    """Return the GPU without the fields that no rule reads later, since a large fleet stores thousands."""
    readings = gpu.readings
    if readings:
        readings = replace(readings, unread={name: why for name, why in readings.unread.items() if not is_lacking(why)})
    return replace(gpu, cpus=None, nic_distances={}, readings=readings)


def _stored(machine: Machine) -> Machine:
    """Return the machine with only what is needed to judge it again by another policy."""
    system = machine.system and replace(machine.system, device_nodes=None)
    if system and system.pci:
        wide = {each.address for each in system.pci if each.kind == "bridge" and (each.width or _LANES) >= _LANES}
        system = replace(system, pci=tuple(each for each in system.pci if each.address not in wide))
    log = machine.kernel_log and replace(machine.kernel_log, devices=(), earlier=())
    # The GPUs that are loaded are stored beside it, with their peers.
    gpus = tuple(replace(_slim(gpu), peers=()) for gpu in machine.gpus)
    return replace(machine, gpus=gpus, system=system, kernel_log=log)


def _measure_floors(
    node: NodeView, gpus: Sequence[Gpu], faulty: Collection[int], config: AgentConfig
) -> list[Measurement]:
    """Run the active tests for which the policy has a floor, while the GPUs are still idle."""
    boards = list({board.key: board for gpu in gpus for board in [board_of(node.machine, gpu)]}.values())
    asked = dict.fromkeys(each.test for each in figures_with_floors(node.host, config.policy, boards))
    tests = [WORKLOADS[name] for name in asked if name not in config.measured_later]
    limits = Limits(config.driver_timeout, time.monotonic() + TESTS_SECONDS)
    return run_workloads(node.machine, boards, faulty, tests, limits) if tests else []


def _obstacles(resources: RankResources) -> Iterator[AttributedFinding]:
    if finding := gpu_obstacle(resources, "To use only the CPUs, pass --device cpu."):
        yield AttributedFinding(finding, (resources.host,))
    for gpu in resources.gpus:
        if sign := not gpu.is_mig_device and in_use(gpu):
            finding = Finding("gpu-in-use", "fail", describe_gpu(resources.host, gpu), sign, "End it, and try again.")
            yield AttributedFinding(finding, (resources.host,), gpu.key)


def _with_measured_speed(resources: RankResources) -> RankResources:
    """Add the CPUs' measured speed. Their clock and vector width overstate a shared or virtual CPU."""
    import numpy as np

    matrix, product = np.ones((2, _TRIAL_ORDER, _TRIAL_ORDER))
    products, began = 0, time.monotonic()
    while (seconds := time.monotonic() - began) < _TRIAL_SECONDS:
        np.dot(matrix, matrix, out=product)
        products += 1
    cores = sum(not set(core.cpus).isdisjoint(resources.cpus) for core in resources.machine.cores) or 1
    measured = 2 * _TRIAL_ORDER**3 * max(products, 1) / seconds / 1e9 / cores
    return replace(resources, machine=replace(resources.machine, core_gflops=measured))


def inspect_node(config: AgentConfig, since: Machine | None) -> NodeReport:
    """Check this node's health. `since` is the machine of its first report, if this is a later one."""
    host, seconds = config.host, config.driver_timeout
    seen = passive.read_live_node(config.policy, SnapshotOptions(seconds, peers=since is None), since)
    machine = replace(seen.machine, host=host)
    node = NodeView(machine, config.policy, is_live=True, history=seen.history, repaired=seen.repaired)
    findings = [each for each in attributed_findings(host, judge(node)) if each.finding.severity != "info"]
    if since:
        return NodeReport(_stored(machine), tuple(findings))

    is_readable = not (machine.stuck or any(gpu.error for gpu in machine.gpus))
    ordered = with_cuda_order(machine, seconds) if is_readable else machine
    resources = replace(own_resources(os.environ, machine=ordered), host=host)
    on_gpus = choose_device(RunOptions(device=config.device), [resources]) == "gpu"
    obstacles = list(_obstacles(resources)) if on_gpus else []
    findings += (each for each in obstacles if all(each.finding.id != other.finding.id for other in findings))
    gpus = resources.gpus if on_gpus else ()
    earlier = note_burn(config.remember_as) if config.remember_as else ()
    report = NodeReport(_stored(machine), tuple(findings), tuple(map(_slim, gpus)), earlier_ids=earlier)

    barred = {each.gpu for each in obstacles} | {each.gpu for each in findings if each.gpu and drains(each.finding)}
    if None in barred or machine.stuck:
        return report
    fit = tuple(gpu for gpu in gpus if barred.isdisjoint((gpu.key, board_of(machine, gpu).key)))
    unfit = {gpu.index for gpu in gpus if gpu not in fit}
    measurements = _measure_floors(dataclasses.replace(node, machine=resources.machine), gpus, unfit, config)
    resources = replace(resources, gpus=fit, launcher=None)
    if config.for_linpack:
        resources = _with_measured_speed(resources)
        [resources] = with_timed_gpus(RunOptions(device=config.device), resources, [resources])
    return replace(report, measurements=tuple(measurements), resources=resources)
