"""Linpack as a workload. `run`, `check` and `burn` all start its ranks here."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

from msgspec.structs import replace

from linproof.core.children import Child, Children, Exit
from linproof.core.finding import Finding, failures
from linproof.hardware.machine import Gpu, Machine
from linproof.hpl.options import RunOptions
from linproof.launch.targets import Place
from linproof.policy.floors import Expectation, default_expectation, with_default
from linproof.policy.site import Policy, one_gpu
from linproof.workloads.base import Level, Workload
from linproof.workloads.measurement import Conditions, Measurement, OnMeasurement

if TYPE_CHECKING:
    from linproof.hpl.events import Listener
    from linproof.hpl.plan.record import Plan
    from linproof.hpl.result import Result

# A solve goes on over a slower route after these. But a link has failed, so the hardware must not pass.
_FAILED_ROUTES = ("peer-access-broken", "nccl-failed")


def _what_was_wrong(result: "Result") -> str | None:
    from linproof.hpl.notices import after_refinement, slow_refinement

    if result.passed is False:
        return f"a scaled residual of {result.residual:.4g}{after_refinement(result)}"
    # Refinement corrects the hardware's errors too, but needs more steps for that.
    return f"factors so far off that it passed only{after_refinement(result)}" if slow_refinement(result) else None


def measurement_of(result: "Result", hardware: str, gpus: Sequence[Gpu] = ()) -> Measurement:
    """Return a solve's result as a measurement. `gpus` are those that its place was confined to."""
    own = result.gpus[0] if len(gpus) == len(result.gpus) == 1 else None
    return Measurement(
        MixedLinpack.name if result.mixed_precision else Linpack.name,
        tuple(gpu.key for gpu in gpus),
        f"of N = {result.n:,}",
        result.gflops,
        Linpack.unit,
        wrong=_what_was_wrong(result),
        n=result.n,
        hardware=hardware,
        started=result.started,
        seconds=result.seconds,
        residual=result.residual,
        digest=result.digest,
        numerics=result.numerics,
        conditions=Conditions(own.temperature, own.watts, own.clock_mhz, own.clock_events) if own else None,
        iterations=result.iterations,
        lu_gflops=result.lu_gflops,
    )


class Linpack(Workload, frozen=True, kw_only=True):
    """A Linpack solve. By default it takes about a minute on one GPU."""

    name = "linpack"
    unit = "GFLOP/s"
    level: ClassVar[Level | None] = "extended"
    floor_key: ClassVar[str | None] = "linpack_gflops"
    if_slow = "Check its power limit, clocks and cooling."
    if_wrong = "residual-failed"
    # A GPU whose clocks are held down needs far more than a minute, and is not stuck.
    longest_seconds = 900

    options: RunOptions = RunOptions(device="gpu")
    ranks: int = 1

    @classmethod
    def expectation(
        cls, made: Measurement, gpus: Sequence[Gpu], machine: Machine, policy: Policy
    ) -> Expectation | None:
        """Return the floor for one GPU. It also depends on N, and on the limits that were learned from burns."""
        if cls.floor_key is None:
            return None
        n = made.n or 0
        sourced = default_expectation(policy, gpus, n, is_full_size=True)
        learned = policy.learned_for(one_gpu(gpus[0].name), n)
        return with_default(cls.stated_floor(made, gpus, policy), learned, sourced)

    def start_ranks(
        self,
        place: Place,
        children: Children,
        listener: "Listener",
        on_exit: Callable[[Exit], None],
        plan: "Plan | None" = None,
        on_output: Callable[[bytes], None] = lambda data: None,
    ) -> Child:
        """Start the ranks, and pass on all their events. Without a `plan` they agree on one themselves."""
        from linproof.hpl.events import Event, Order
        from linproof.hpl.start import start_ranks

        order = Order(replace(self.options, timeout=self.timeout), plan, self.least_runs, self.seconds)
        return start_ranks(place, self.ranks, order, children, Child(Event, listener, on_exit, on_output=on_output))

    def start(self, place: Place, children: Children, on_measurement: OnMeasurement) -> Child:
        from linproof.hpl.events import Ended, Event, Noted, Planned, Solved, Stopped

        hardware, causes, has_ended = "", list[Finding](), False

        def without_result() -> Measurement:
            return self.measurement(place.gpus, n=self.options.n, hosts=place.hosts, hardware=hardware)

        def listener(event: Event) -> None:
            nonlocal hardware, has_ended
            match event:
                case Planned(plan):
                    hardware = plan.hardware
                    causes.extend(failures(plan.findings))
                case Solved(result):
                    made = measurement_of(result, hardware, place.gpus)
                    on_measurement(replace(made, test=self.name, hosts=place.hosts))
                case Noted(finding) if finding.id in _FAILED_ROUTES:
                    on_measurement(replace(without_result(), error=str(finding)))
                case Stopped(finding):
                    causes.append(finding)
                case Ended():
                    has_ended = True

        def on_exit(ending: Exit) -> None:
            failed = without_result()
            if busy := next((each for each in causes if each.id == "gpu-in-use"), None):
                on_measurement(replace(failed, skipped=busy.evidence))
            elif not has_ended:
                error = str(causes[0]) if causes else ending.error or "It ended before its solves were done."
                on_measurement(replace(failed, error=error))

        return self.start_ranks(place, children, listener, on_exit)


class MixedLinpack(Linpack, frozen=True, kw_only=True):
    """HPL-MxP on the mild matrix. Only a burn runs it, and no floor of FP64 applies to its rate."""

    name = "linpack-mixed"
    level = None
    floor_key = None

    options: RunOptions = RunOptions(device="gpu", math="mixed")


class ShortSolve(Linpack, frozen=True, kw_only=True):
    """A solve that shows within seconds whether a GPU computes correctly. It is too small for a rate to be judged."""

    name = "solve"
    level = "quick"
    floor_key = None
    longest_seconds = 60

    options: RunOptions = RunOptions(device="gpu", size=8192)
