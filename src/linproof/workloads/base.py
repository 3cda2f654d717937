"""The base class of all workloads. A workload says what runs, and a `Place` says where."""

import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from linproof.core.children import Child, Children, Exit
from linproof.core.messages import module_command
from linproof.hardware.machine import Gpu, Machine
from linproof.launch.targets import LAST_RESORT_SECONDS, Place
from linproof.policy.site import Floor, Policy
from linproof.workloads.measurement import Measurement, OnMeasurement

Level: TypeAlias = Literal["passive", "quick", "extended"]
# A workload's process sends this during a long run, so that it does not time out.
ALIVE = "alive"


class Workload(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Something that puts hardware to work and checks its answer.

    A subclass names itself and implements `measure`, or else `start` if it starts a program of its own. Its fields
    are its parameters. Every health check loads its module, so NumPy, CuPy and MPI are imported inside the methods.
    """

    name: ClassVar[str]
    unit: ClassVar[str] = "GB/s"
    # The lowest level at which `check` runs it, if any does.
    level: ClassVar[Level | None] = None
    # The key of the policy that sets its floor, and the fix for a value below the floor.
    floor_key: ClassVar[str | None] = None
    if_slow: ClassVar[str] = ""
    # The id of the finding for a wrong answer.
    if_wrong: ClassVar[str] = "data-corrupted"
    # Whether it runs on all the GPUs of a node together. Its floor and its failures are then the node's.
    is_collective: ClassVar[bool] = False
    # If set, `check` starts it on all GPUs at once, and allows it this many seconds. Otherwise it calls `measure`.
    longest_seconds: ClassVar[float | None] = None

    # The run is repeated until it has run this often, and for about this many seconds.
    least_runs: int = 1
    seconds: float = 0.0
    # A process that reports nothing for this many seconds has hung.
    timeout: float = 600.0

    @classmethod
    def steps(cls, gpus: Sequence[Gpu]) -> list["Step"]:
        """Return the runs that test these GPUs of one node."""
        if cls.is_collective:
            return [Step(cls(), tuple(gpus))] if len(gpus) > 1 else []
        return [Step(cls(), (gpu,)) for gpu in gpus]

    @classmethod
    def obstacle(cls) -> str | None:
        """Return why it cannot run in this installation, if it cannot."""
        return None

    @classmethod
    def default_floor(cls, gpus: Sequence[Gpu], machine: Machine, policy: Policy) -> Floor | None:
        """Return the floor for a run on these GPUs, for use if the policy has none."""
        return None

    def detail(self, gpus: Sequence[Gpu]) -> str:
        return ""

    def measurement(self, gpus: Sequence[Gpu], **outcome: Any) -> Measurement:
        """Return a measurement of this workload on these GPUs, with these fields."""
        unit = self.unit if outcome.get("value") is not None else ""
        return Measurement(self.name, tuple(gpu.key for gpu in gpus), self.detail(gpus), unit=unit, **outcome)

    def checked(self, gpus: Sequence[Gpu], rate: float, wrong_words: int) -> Measurement:
        """Return the measurement of a rate whose data was compared word by word."""
        return self.measurement(gpus, value=rate, wrong=f"{wrong_words:,} words differ" if wrong_words else None)

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        """Run once, in this process, which sees these GPUs."""
        raise NotImplementedError

    def measure_all(self, gpus: Sequence[Gpu]) -> Iterator[Measurement]:
        """Make all the runs that are asked for, in this process. Stop after one that is wrong or skipped."""
        began = time.monotonic()
        for runs in count(1):
            started, start = time.time(), time.monotonic()
            yield (made := replace(self.measure(gpus), started=started, seconds=time.monotonic() - start))
            if made.wrong or made.skipped or (runs >= self.least_runs and time.monotonic() >= began + self.seconds):
                return

    def start(self, place: Place, children: Children, on_measurement: OnMeasurement) -> Child:
        """Start it at a place, and pass on each measurement. A failure is a measurement with an `error`."""
        return self._start_processes(1, [self.measurement(place.gpus)], place, children, on_measurement)

    def _start_processes(
        self, ranks: int, due: list[Measurement], place: Place, children: Children, on_measurement: OnMeasurement
    ) -> Child:
        """Start ranks that call `measure_all`. A failure is reported as the first measurement that is still `due`."""
        last = due[-1]

        def on_message(message: Measurement | str) -> None:
            if isinstance(message, Measurement):
                del due[:1]
                on_measurement(replace(message, hosts=place.hosts))

        def on_exit(ending: Exit) -> None:
            if due or (ending.error and ranks == 1):
                error = ending.error or "It ended with no measurement."
                on_measurement(replace(due[0] if due else last, hosts=place.hosts, error=error))

        command = place.command(ranks, module_command("linproof.workloads", (self, place.gpus)))
        timeout = self.timeout + (LAST_RESORT_SECONDS if ranks > 1 else 0)
        return children.start(command, Child(Measurement | str, on_message, on_exit, timeout))


class Step(NamedTuple):
    """One run of a workload on particular GPUs of this node."""

    workload: Workload
    gpus: tuple[Gpu, ...]

    def measurement(self, **outcome: Any) -> Measurement:
        return self.workload.measurement(self.gpus, **outcome)
