"""One rank of the collectives: it binds itself, sweeps the sizes, and ends the job if any rank fails or hangs."""

import os
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from linproof.backends.comm.base import HostComm
from linproof.backends.comm.collective import ELEMENT_BYTES, Operation, Sweep, SweepRank, SweepRow
from linproof.backends.comm.mpi import MpiHostComm
from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.text import count_of
from linproof.core.units import format_size
from linproof.hardware.machine import Gpu
from linproof.launch.affinity import check_affinity
from linproof.launch.binding import assign_gpus, main_fabric, place_node
from linproof.launch.pinning import nic_variables, not_set_yet, pin
from linproof.launch.resources import RankResources
from linproof.launch.watchdog import Watchdog, ending_job_on_failure
from linproof.workloads.collectives import Collective
from linproof.workloads.measurement import Measurement, OnMeasurement

if TYPE_CHECKING:  # A rank must be bound before NumPy loads.
    from linproof.backends.comm.sweep import Collectives

_SLOW_CALL_SECONDS = 1.0


class CollectiveRank:
    def __init__(self, asked: Collective, world: HostComm, resources: RankResources, on_failure: OnMeasurement) -> None:
        """`on_failure` gets the measurement that was under way, with its error, just before this process ends."""
        assert isinstance(world, MpiHostComm)
        self._asked, self._world, self._resources = asked, world, resources
        self._current = asked.blanks(())[0]

        def on_stop(cause: Finding) -> None:
            made = self._current
            where = f"At {format_size(made.bytes)}, " if made.bytes else ""
            on_failure(replace(made, error=f"{where}{cause.subject}: {cause.evidence}"))

        self._watchdog = Watchdog(world, resources.host, asked.timeout, on_stop)

    def run(self, on_measurement: OnMeasurement, on_progress: Callable[[], None]) -> None:
        """Measure each collective. All ranks get the same measurements."""

        def progressed() -> None:
            self._watchdog.progressed()
            on_progress()

        with ending_job_on_failure(self._watchdog, self._world):
            gpu, shares_gpus, blank = self._bind()
            self._current = blank
            progressed()
            collectives = self._connect(gpu, shares_gpus, is_one_node=len(blank.hosts) == 1)
            self._watchdog.before_ending = collectives.flush_log
            self._world.barrier()
            self._watchdog.all_ranks_loaded()
            progressed()
            for operation in self._asked.names():
                for run in range(self._asked.least_runs):
                    self._current = replace(blank, test=operation, seed=self._asked.seed + run, started=time.time())
                    on_measurement(self._sweep(operation, collectives, progressed))
            collectives.flush_log()
            collectives.close()
        self._watchdog.close()

    def _bind(self) -> tuple[Gpu | None, bool, Measurement]:
        """Bind this rank. Return its GPU, whether any ranks share one, and a measurement that describes them all."""
        asked, world, own = self._asked, self._world, self._resources
        node = world.split(own.node, world.rank)
        numbers, neighbours = node.allgather(world.rank), node.allgather(own)
        node.free()
        for finding in check_affinity(asked.affinity, neighbours):
            raise LinproofError(finding)
        gpus: list[Gpu | None] = [None] * node.size
        if asked.on_gpus and not all(gpus := assign_gpus(neighbours, asked.ranks_per_gpu, asked.affinity.gpus)):
            evidence = f"Only {sum(map(bool, gpus))} of its {node.size} ranks get a GPU. --ranks-per-gpu shares them."
            raise LinproofError(Finding("too-few-gpus", "fail", own.host, evidence))
        gpu, placement = gpus[node.rank], place_node(numbers, neighbours, gpus, asked.affinity)[node.rank]
        os.environ.update(not_set_yet(nic_variables(placement.nic, main_fabric(own.machine), own.machine), os.environ))
        pin(placement, own.machine)

        device = (gpu.name if gpu else own.machine.cpu_model) or "unknown"
        index, address = (gpu.index, gpu.pci_address) if gpu else (None, None)
        ranks = world.allgather(SweepRank(own.host, os.getpid(), index, address, device))
        keys = tuple(dict.fromkeys(each.key for each in gpus if each))
        shares_gpus = any(world.allgather(0 < len(keys) < node.size))
        hosts = tuple(ranks[lowest].host for lowest in sorted(set(world.allgather(own.node))))
        devices = ", ".join(f"{count} x {name}" for name, count in Counter(each.device for each in ranks).items())
        hardware = f"{devices}{', shared' * shares_gpus}, on {count_of(len(hosts), 'node')}"
        described = {"hosts": hosts, "hardware": hardware, "ranks": world.size, "sweep": Sweep(tuple(ranks), "", ())}
        return gpu, shares_gpus, replace(self._current, gpus=world.bcast(keys), **described)

    def _connect(self, gpu: Gpu | None, shares_gpus: bool, *, is_one_node: bool) -> "Collectives":
        elements = self._asked.sizes[-1] // ELEMENT_BYTES
        if gpu is None:
            from linproof.backends.cpu.collectives import MpiCollectives

            return MpiCollectives(self._world, elements)

        from linproof.backends.cuda.backend import NcclLog, allow_shared_gpus, ordinal_of

        if shares_gpus:
            allow_shared_gpus(self._world.rank, on_one_node=is_one_node)
        log, ordinal = NcclLog(), ordinal_of(gpu.uuid)
        self._watchdog.before_ending = log.flush

        from linproof.backends.cuda.collectives import NcclCollectives

        return NcclCollectives(self._world, ordinal, log, elements)

    def _sweep(self, operation: Operation, collectives: "Collectives", on_progress: Callable[[], None]) -> Measurement:
        from linproof.backends.comm.sweep import Sweeper

        asked, made, rows = self._asked, self._current, list[SweepRow]()
        sweeper, began = Sweeper(self._world, collectives, on_progress), time.monotonic()
        assert made.sweep
        sweep = replace(made.sweep, library=collectives.library)
        for size in asked.sizes:
            self._current = replace(made, bytes=size, sweep=replace(sweep, rows=tuple(rows)))
            seconds = asked.seconds / asked.least_runs if size == asked.sizes[-1] else 0
            if row := sweeper.row(operation, size, made.seed or 0, seconds):
                rows.append(row)
                if asked.ends_early and row.out_of_place.seconds > _SLOW_CALL_SECONDS:
                    break
        routes = tuple(sorted(set().union(*self._world.allgather(collectives.routes()))))
        made = replace(made, seconds=time.monotonic() - began, sweep=replace(sweep, routes=routes, rows=tuple(rows)))
        if not rows:
            return replace(made, skipped=f"Each size is too small to be divided among {self._world.size:,} ranks.")
        if bad := [row for row in rows if row.wrong]:
            elements = count_of(sum(row.wrong for row in bad), "wrong element")
            made = replace(made, wrong=f"{elements}, first at {format_size(bad[0].bytes)}")
        largest = rows[-1]
        figure = {"value": largest.out_of_place.bus_bandwidth, "unit": asked.unit, "bytes": largest.bytes}
        # Only runs of one size are compared, and a learned limit holds only for its own size.
        shown = format_size(largest.bytes)
        return replace(made, detail=f"of {shown}", hardware=f"{made.hardware}, {shown}", **figure)
