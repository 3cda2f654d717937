"""The base class of all workloads. A workload says what runs, and a `Place` says where."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from linproof.core.children import Child, Children, Exit
from linproof.core.messages import module_command
from linproof.hardware.machine import Gpu, Machine
from linproof.launch.targets import LAST_RESORT_SECONDS, Place
from linproof.policy.floors import Expectation, combined
from linproof.policy.site import Floor, Policy, one_gpu, stated
from linproof.workloads.measurement import Measurement, OnMeasurement

Level: TypeAlias = Literal["passive", "quick", "extended"]
# A workload's process sends this during a long run, so that it does not time out.
ALIVE = "alive"
LARGEST_SEED = 10**9


def new_seed() -> int:
    return int.from_bytes(os.urandom(8)) % LARGEST_SEED


def whole_boards(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Leave out MIG devices. One process cannot use several, and they have neither peer access nor NCCL."""
    return [gpu for gpu in gpus if not gpu.is_mig_device]


class Workload(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Something that puts hardware to work and checks its answer.

    A subclass names itself and implements `measure`, or else `start` if it starts a program of its own. Its fields
    are its parameters. Every health check loads its module, so NumPy, CuPy and MPI are imported inside the methods.
    """

    name: ClassVar[str]
    # Its name for `bench` and `burn --workloads`, if `bench` runs it.
    bench_name: ClassVar[str | None] = None
    unit: ClassVar[str] = "GB/s"
    # The lowest level at which `check` runs it, if any does.
    level: ClassVar[Level | None] = None
    # The key of the policy that sets its floor, and the fixes for a value that is too low on a GPU, or on most GPUs.
    floor_key: ClassVar[str | None] = None
    if_slow: ClassVar[str] = ""
    if_all_slow: ClassVar[str] = "Look for what they have in common: a power cap, the BIOS, the driver, the cooling."
    # The shares of the median of its peers below which a value warns and fails. With None they are not compared.
    peer_shares: ClassVar[Floor | None] = None
    # The id of the finding for a wrong answer.
    if_wrong: ClassVar[str] = "data-corrupted"
    # Whether it runs on all the GPUs of a node together. Its floor and its failures are then the node's.
    is_collective: ClassVar[bool] = False
    # Whether its steps use hardware that the GPUs share, and so run one after another.
    takes_turns: ClassVar[bool] = False
    # Whether it runs on the CPUs if it is given no GPU.
    runs_on_cpus: ClassVar[bool] = False
    # If set, `check` starts all its steps at once, and allows them this many seconds. Otherwise it calls `measure`.
    longest_seconds: ClassVar[float | None] = None

    # The run is repeated until it has run this often, and for about this many seconds.
    least_runs: int = 1
    seconds: float = 0.0
    # A process that reports nothing for this many seconds has hung.
    timeout: float = 600.0
    # Its data follows from this.
    seed: int = 0
    # Whether one process is to run all its `steps`, in turn.
    all_steps: bool = False

    def steps(self, gpus: Sequence[Gpu]) -> list["Step"]:
        """Return the runs that test these GPUs of one node."""
        return [Step(self, (gpu,)) for gpu in gpus]

    def names(self) -> tuple[str, ...]:
        """Return the names of the tests that it runs."""
        return (self.name,)

    @classmethod
    def obstacle(cls) -> str | None:
        """Return why it cannot run on the GPUs of this installation, if it cannot."""
        return None

    @classmethod
    def requirement(cls, made: Measurement) -> str:
        """Return the name of the requirement that a measurement meets or breaks."""
        return cls.name

    @classmethod
    def stated_floor(cls, made: Measurement, gpus: Sequence[Gpu], policy: Policy) -> Floor | None:
        """Return the policy's own floor for a measurement on these GPUs."""
        return stated(getattr(policy.for_gpu(gpus[0]), cls.floor_key)) if cls.floor_key and gpus else None

    @classmethod
    def default_floor(
        cls, made: Measurement, gpus: Sequence[Gpu], machine: Machine, policy: Policy
    ) -> Expectation | None:
        """Return the floor for use if the policy has none. `gpus` are those of `machine` that it ran on."""
        return None

    @classmethod
    def expectation(
        cls, made: Measurement, gpus: Sequence[Gpu], machine: Machine, policy: Policy
    ) -> Expectation | None:
        """Return the floor that applies: the policy's or else the default, raised by a learned limit."""
        limits = (each for each in policy.learned_rate if each.key == (made.test, made.variant, made.hardware))
        learned = next((Expectation(each.floor, "a learned limit", basis="learned") for each in limits), None)
        default = cls.default_floor(made, gpus, machine, policy) if gpus else None
        return combined(cls.stated_floor(made, gpus, policy), learned, default)

    @classmethod
    def shares_of_peers(cls, made: Measurement) -> Floor | None:
        """Return the `peer_shares` for one measurement."""
        return cls.peer_shares

    @classmethod
    def shortfall(cls, made: Measurement) -> str | None:
        """Return why a run is too small to be held to a floor, if it is."""
        return None

    @classmethod
    def replay(cls, made: Measurement) -> str:
        """Return a sentence that says how to repeat a run that went wrong."""
        return "Repeat it once."

    def variant(self) -> str:
        return ""

    def detail(self, gpus: Sequence[Gpu]) -> str:
        return ""

    def hardware(self, gpus: Sequence[Gpu]) -> str:
        """Return a description that is equal where the rate should be. Whoever knows the CPUs describes those."""
        if not gpus:
            return ""
        part = f", MIG of {(gpus[0].memory_bytes or 0) / 2**30:.0f} GiB" if gpus[0].is_mig_device else ""
        return one_gpu(gpus[0].name) + part

    def measurement(self, gpus: Sequence[Gpu], **outcome: Any) -> Measurement:
        """Return a measurement of this workload on these GPUs, with these fields."""
        unit = self.unit if outcome.get("value") is not None else ""
        own = {"detail": self.detail(gpus), "unit": unit, "variant": self.variant(), "hardware": self.hardware(gpus)}
        return replace(Measurement(self.name, tuple(gpu.key for gpu in gpus)), **own | outcome)

    def blanks(self, gpus: Sequence[Gpu]) -> list[Measurement]:
        """Return each measurement that one step gives, as yet without a result."""
        return [self.measurement(gpus)]

    def checked(self, gpus: Sequence[Gpu], rate: float, wrong_words: int) -> Measurement:
        """Return the measurement of a rate whose data was compared word by word."""
        return self.measurement(gpus, value=rate, wrong=f"{wrong_words:,} words differ" if wrong_words else None)

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        """Run once, in this process, which sees these GPUs."""
        raise NotImplementedError

    def measure_all(self, gpus: Sequence[Gpu]) -> Iterator[Measurement]:
        """Make all the runs that are asked for, in this process. Stop after one that is wrong or skipped."""
        began, one_run = time.monotonic(), replace(self, seconds=self.seconds / self.least_runs)
        for runs in count(1):
            started, start = time.time(), time.monotonic()
            made = replace(one_run, seed=self.seed + runs - 1).measure(gpus)
            yield replace(made, started=started, seconds=time.monotonic() - start)
            if made.wrong or made.skipped or (runs >= self.least_runs and time.monotonic() >= began + self.seconds):
                return

    def longest_silence(self, gpus: Sequence[Gpu]) -> float:
        """Return the seconds after which its process has hung, if it has sent nothing."""
        # Steps in turn have their own deadline, which each GPU may miss once.
        return (self.timeout + self.seconds / self.least_runs) * (len(gpus) + 1 if self.all_steps else 1)

    def start(self, place: Place, children: Children, on_measurement: OnMeasurement) -> Child:
        """Start it at a place, and pass on each measurement. A failure is a measurement with an `error`."""
        steps = self.steps(place.gpus) if self.all_steps else [Step(self, place.gpus)]
        due = [each for step in steps for each in step.blanks()]
        return self._start_processes(1, due, place, children, on_measurement)

    def _start_processes(
        self, ranks: int, due: list[Measurement], place: Place, children: Children, on_measurement: OnMeasurement
    ) -> Child:
        """Start ranks that call `measure_all`. A failure is reported as the first measurement that is still `due`."""
        last, has_reported_error = due[-1], False

        def on_message(message: Measurement | str) -> None:
            nonlocal has_reported_error
            # Several ranks may report the error that ends them all.
            if isinstance(message, Measurement) and not has_reported_error:
                has_reported_error = ranks > 1 and bool(message.error) and self.is_collective
                if same := [each for each in due if figure_of(each) == figure_of(message)]:
                    due.remove(same[0])
                on_measurement(replace(message, hosts=place.hosts))

        def on_exit(ending: Exit) -> None:
            if (due or (ending.error and ranks == 1)) and not has_reported_error:
                error = ending.error or "It ended with no measurement."
                on_measurement(replace(due[0] if due else last, hosts=place.hosts, error=error))

        command = place.command(ranks, module_command("linproof.workloads", (self, place.gpus)))
        timeout = self.longest_silence(place.gpus) + (LAST_RESORT_SECONDS if ranks > 1 else 0)
        return children.start(command, Child(Measurement | str, on_message, on_exit, timeout))


def figure_of(made: Measurement) -> tuple[str, str, tuple[str, ...]]:
    """Return a key that is equal for the runs of one figure on one node. A collective has one figure for all GPUs."""
    return made.test, made.variant, () if made.ranks else made.gpus


def missing_figures(due: Iterable[Measurement], made: Iterable[Measurement]) -> list[Measurement]:
    """Return those of the measurements that are due whose figure has not been made."""
    figures = set(map(figure_of, made))
    return [each for each in due if figure_of(each) not in figures]


class Step(NamedTuple):
    """One run of a workload on particular GPUs of this node."""

    workload: Workload
    gpus: tuple[Gpu, ...]

    def blanks(self, **outcome: Any) -> list[Measurement]:
        """Return its measurements with these fields, for a step that has given none itself."""
        return [replace(each, **outcome) for each in self.workload.blanks(self.gpus)]

    def completed(self, made: Sequence[Measurement], **outcome: Any) -> list[Measurement]:
        """Return what it has measured, and then its other measurements with these fields."""
        return [*made, *missing_figures(self.blanks(**outcome), made)]
