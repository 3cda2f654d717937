"""A real burn of a simulated fleet, on a simulated clock. Only the agents and their workloads are stood in for."""

import hashlib
import heapq
import math
import time
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import count
from unittest import mock

import msgspec
from figures import RATES
from fleets import LU_SHARE, MIXED_RATE, MODEL, RATE, Fleet
from machines import resources, server
from msgspec.structs import replace

from linproof.burnin import campaign, phases, recorder, rounds, store
from linproof.cluster.coordinator import AgentPool
from linproof.cluster.messages import Answer, NodeReport, Points
from linproof.cluster.records import Point
from linproof.core.children import TICK_SECONDS
from linproof.hardware.machine import Core
from linproof.hardware.readings import PciDevice, Port
from linproof.workloads.base import Step
from linproof.workloads.gemm import Gemm
from linproof.workloads.link_bandwidth import LinkBandwidth
from linproof.workloads.linpack import Linpack
from linproof.workloads.measurement import Conditions, Measurement

_CPU_RATE, _START_SECONDS = 3000.0, 4.0
_SOUND = RATES | {"host-memory": 200, "power-swing": 90}


class Servers(Fleet):
    """Nodes of eight H100s, whose records are as large as real ones: 112 cores, eight ports and their PCI devices."""

    def __init__(self, nodes, **options):
        super().__init__(8 * nodes, **options)
        self.with_benchmarks()

    def machine(self, host):
        plain, full = super().machine(host), server()
        gpus = tuple(
            replace(
                gpu, **{name: getattr(like, name) for name in ("compute_capability", "free_bytes", "nvlink_domain")}
            )
            for gpu, like in zip(plain.gpus, full.gpus, strict=False)
        )
        kinds = ("gpu",) * 8 + ("nic",) * 12 + ("nvswitch",) * 4 + ("bridge",) * 12
        bridges = ("pci0000:15", "0000:15:01.0", "0000:16:00.0", "0000:17:00.0")
        pci = (
            PciDevice(f"0001:{number:02x}:00.0", kind, bridges, kind, 16, 16, 5) for number, kind in enumerate(kinds)
        )
        errors = dict.fromkeys(("symbol_error", "port_rcv_errors", "link_error_recovery"), 0)
        ports = (Port(nic.name, 1, "ACTIVE", "LinkUp", 400, "InfiniBand", 0, errors) for nic in full.nics)
        return replace(
            plain,
            gpus=gpus,
            cores=tuple(Core((core, core + 112), core // 56, core // 56) for core in range(112)),
            nics=tuple(replace(nic, link_layer="InfiniBand") for nic in full.nics),
            system=replace(plain.system, pci=tuple(pci), ports=tuple(ports), fabric_manager_running=True),
            core_gflops=_CPU_RATE / 112,
            available_bytes=2 * 10**12,
            cuda_version=full.cuda_version,
        )


class Clock:
    """Stands in for the module `time`."""

    def __init__(self, began):
        self.began, self.seconds = began, 0.0

    def monotonic(self):
        return self.seconds

    def time(self):
        return self.began + self.seconds


@cache
def _digest(numerics):
    return hashlib.sha256(numerics.encode()).hexdigest()


class SimulatedAgents(AgentPool):
    def __init__(self, fleet, clock, change, *arguments):
        super().__init__(*arguments)
        self._fleet, self._clock, self._change = fleet, clock, change
        # Each running workload: when its next measurement is due, a tie-breaker, that measurement, its later ones, and
        # their callback.
        self._running, self._order, self._next_points = [], count(), 0.0

    def start_agents(self):
        pass

    def inspect(self):
        self._fleet.uptime += 1
        for host, member in self.members.items():
            machine = self._fleet.machine(host)
            report = NodeReport(machine, ())
            if not member.reports:
                report = replace(report, gpus=machine.gpus, resources=resources(machine, host=host))
            # As over a pipe, so that the nodes share no objects.
            self._on_answer(member, msgspec.json.decode(msgspec.json.encode(report), type=Answer))
        self._send_points()
        self.tick()

    def _send_points(self):
        self._next_points = self._clock.seconds + self.config.seconds_per_point
        for host, member in self.members.items():
            states = ((gpu.key, self._conditions(gpu.key)) for gpu in self._fleet.boards[host])
            points = (Point(key, *msgspec.structs.astuple(state)[:3], 100, 0, 0, 0, 1) for key, state in states)
            self._on_answer(member, Points(tuple(points)))

    def _conditions(self, key):
        noise = self._fleet.random.random()
        return Conditions(62 + int(5 * noise), 690 + 10 * noise, 1700 * self._fleet.speeds[key] + 9 * noise)

    def _begin(self, runs, callback, at):
        if run := next(runs, None):
            heapq.heappush(self._running, (at + run[0], next(self._order), run[1], runs, callback))

    def wait(self, is_over):
        while not is_over():
            self._clock.seconds += TICK_SECONDS
            while self._running and self._running[0][0] <= self._clock.seconds:
                at, _, made, runs, callback = heapq.heappop(self._running)
                callback(self._change(made, self._clock.seconds))
                self._begin(runs, callback, at)
            if self._clock.seconds >= self._next_points:
                self._send_points()
            self.tick()

    def start(self, tasks):
        self._running.clear()
        for host, own in tasks.items():
            boards = {gpu.key: gpu for gpu in self.members[host].gpus}
            for task, callback in own:
                runs = self._runs(task.workload, (host,), tuple(boards[key] for key in task.gpus))
                self._begin(runs, callback, self._clock.seconds + task.delay + _START_SECONDS)
        return lambda: not self._running

    def run_together(self, runs):
        for hosts, workload, callback in runs:
            self._begin(self._runs(workload, hosts, ()), callback, self._clock.seconds + _START_SECONDS)
        self.wait(lambda: not self._running)

    def _runs(self, workload, hosts, gpus):
        """Yield each of a workload's measurements, after the seconds that it takes."""
        if isinstance(workload, Linpack):
            return self._solves(workload, hosts, gpus)
        if isinstance(workload, LinkBandwidth):
            link = Measurement(workload.name, hosts=hosts, hardware="400 Gb/s, over NCCL", nominal=50)
            return (self._timed(replace(link, detail=port.name), 46, 0.6) for port in workload.ports)
        return self._figures(workload, hosts, gpus)

    def _timed(self, made, rate, seconds):
        rate *= self._fleet.random.gauss(1, self._fleet.between_runs)
        state = self._conditions(made.gpus[0]) if len(made.gpus) == 1 else None
        return seconds, replace(made, value=rate, seconds=seconds, started=self._clock.time(), conditions=state)

    def _solves(self, workload, hosts, gpus):
        options, speeds = workload.options, self._fleet.speeds
        used = [speeds[gpu.key] for gpu in gpus or (gpu for host in hosts for gpu in self.members[host].gpus)]
        rate, hardware = RATE * len(used) * min(used) * (0.92 if used[1:] else 1), f"{len(used)} x {MODEL}"
        if options.device == "cpu":
            rate, hardware = _CPU_RATE, "112 cores of Xeon 8480C"
        rate *= MIXED_RATE / RATE if options.is_mixed else 1
        numerics = f"N {options.size}, {options.math}, {hardware}, seed {options.seed}"
        made = Measurement(workload.name, tuple(gpu.key for gpu in gpus), hosts=hosts, hardware=hardware)
        made = replace(made, n=options.size, residual=0.003, numerics=numerics, digest=_digest(numerics))
        seconds = 2 / 3 * options.size**3 / rate / 1e9
        # Generating the matrix and checking the answer add a tenth.
        for _ in range(max(workload.least_runs, round(workload.seconds / (1.1 * seconds)))):
            run = self._timed(made, rate, seconds)[1]
            yield 1.1 * seconds, replace(run, iterations=3, lu_gflops=run.value / LU_SHARE) if options.is_mixed else run

    def _figures(self, workload, hosts, gpus):
        for own, used in workload.steps(gpus) if workload.all_steps else [Step(workload, gpus)]:
            blanks = own.blanks(used)
            for number, made in enumerate(blanks):
                made, rate = replace(made, hosts=hosts), _SOUND.get(made.variant) or _SOUND.get(made.test, 360)
                if workload.is_collective:
                    rate = 370 if hosts[1:] else rate
                    made = replace(
                        made, bytes=1 << 30, hardware=f"{workload.ranks} x {MODEL}, 1 GiB", detail="of 1 GiB"
                    )
                # The copies of all GPUs at once give all their measurements together.
                seconds = math.ulp(1) if number and workload.all_steps else own.seconds / own.least_runs
                for seed in range(own.seed, own.seed + own.least_runs):
                    if isinstance(workload, Gemm):
                        numerics = f"{made.variant}, seed {seed}"
                        run = replace(made, seed=seed, numerics=numerics, digest=_digest(numerics))
                        yield self._timed(run, rate * self._fleet.speeds[made.gpus[0]], seconds)
                    else:
                        yield self._timed(made, rate, seconds)


@contextmanager
def simulating(fleet, change=lambda made, seconds: made, began=None):
    """Let `linproof.burn` burn this fleet. `change` is given each measurement and its time, and may plant a fault."""
    clock = Clock(began or time.time())
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(rounds, "AgentPool", partial(SimulatedAgents, fleet, clock, change)))
        for module in (campaign, phases, recorder, rounds, store):
            patches.enter_context(mock.patch.object(module, "time", clock))
        yield clock
