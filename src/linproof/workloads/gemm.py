"""Matrix products at full speed in each precision, of which every one is checked."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from msgspec.structs import replace

from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.precision import PRECISIONS, Precision, precisions_of
from linproof.policy.floors import Expectation, is_slowed_down
from linproof.policy.references import gemm_floor
from linproof.policy.site import Floor, Policy, stated
from linproof.workloads.base import Step, Workload
from linproof.workloads.measurement import Conditions, Measurement

if TYPE_CHECKING:
    from linproof.backends.checked_gemm import GemmRun

# A busy GPU loads a kernel, and settles at its power limit, within the first time. After idling it needs the second,
# since the driver reports the mean power of a second.
_WARM_UP_SECONDS, _AFTER_IDLE_SECONDS = 0.3, 1.0


class Gemm(Workload, frozen=True, kw_only=True):
    name = "gemm"
    bench_name = "gemm"
    unit = "GFLOP/s"
    level = "extended"
    if_slow = "Check its power limit, clocks and cooling."
    peer_shares = Floor(0.92, 0.88)
    runs_on_cpus = True
    longest_seconds = 120

    # Those that the hardware lacks are left out.
    precisions: tuple[Precision, ...] = PRECISIONS
    # The time of each precision, which its runs share.
    seconds: float = 1.0

    def precisions_on(self, gpus: Sequence[Gpu]) -> list[Precision]:
        return [each for each in self.precisions if each in precisions_of(gpus[0] if gpus else None)]

    def steps(self, gpus: Sequence[Gpu]) -> list[Step]:
        return [step for step in super().steps(gpus) if self.precisions_on(step.gpus)]

    @classmethod
    def requirement(cls, made: Measurement) -> str:
        return f"{cls.name}-{made.variant}" if made.variant else cls.name

    @classmethod
    def stated_floor(cls, made: Measurement, gpus: Sequence[Gpu], policy: Policy) -> Floor | None:
        return stated(getattr(policy.for_gpu(gpus[0]), f"gemm_{made.variant}_gflops", None)) if gpus else None

    @classmethod
    def default_floor(
        cls, made: Measurement, gpus: Sequence[Gpu], machine: Machine, policy: Policy
    ) -> Expectation | None:
        precision = next((each for each in PRECISIONS if each == made.variant), None)
        return gemm_floor(gpus[0], precision) if precision and not is_slowed_down(policy, gpus[0]) else None

    @classmethod
    def replay(cls, made: Measurement) -> str:
        where = f"CUDA_VISIBLE_DEVICES={made.gpus[0]} " if made.gpus else ""
        options = f"--precision {made.variant} --seed {made.seed}" + ("" if made.gpus else " --device cpu")
        return f"On that node, `{where}linproof bench gemm --here {options}` replays it."

    def _blank(self, gpus: Sequence[Gpu], precision: Precision, **outcome: object) -> Measurement:
        return self.measurement(gpus, variant=precision, detail=f"in {precision.upper()}", **outcome)

    def blanks(self, gpus: Sequence[Gpu]) -> list[Measurement]:
        return [self._blank(gpus, each) for each in self.precisions_on(gpus)]

    def measure_all(self, gpus: Sequence[Gpu]) -> Iterator[Measurement]:
        """Run each precision, even after a wrong answer in another, since a fault may affect only some."""
        from linproof.hardware.nvidia.meter import Meter

        with Meter(gpus[0].uuid if gpus else None) as meter:
            for number, precision in enumerate(self.precisions_on(gpus)):
                warm_up = (_WARM_UP_SECONDS if number else _AFTER_IDLE_SECONDS) if gpus else 0
                for made in self.measure_precision(gpus, precision, warm_up=warm_up):
                    state = meter.since(made.started or 0)
                    conditions = Conditions(state.temperature, state.watts, state.clock_mhz, state.clock_events)
                    yield replace(made, conditions=conditions) if any(state) else made

    def measure_precision(
        self, gpus: Sequence[Gpu], precision: Precision, *, warm_up: float = 0, pause: Callable[[], None] | None = None
    ) -> Iterator[Measurement]:
        """Make the runs of one precision, each with the next seed, until one is wrong."""
        from linproof.backends.checked_gemm import Multiplier, run_gemm

        if gpus:
            from linproof.backends.cuda.gemm import CudaMultiplier
            from linproof.backends.cuda.patterns import using
        else:
            from linproof.backends.cpu.gemm import CpuMultiplier

        with using(gpus[0]) if gpus else nullcontext():
            multiplier: Multiplier = CudaMultiplier(precision) if gpus else CpuMultiplier(precision)
            shape = f"{multiplier.order} x {multiplier.order} x {multiplier.depth}"

            def measured(run: "GemmRun", seed: int, started: float) -> Measurement:
                numerics = f"{precision}, {shape}, seed {seed}; {multiplier.numerics}"
                result = {"value": run.gflops, "wrong": run.wrong and f"{run.wrong}, with seed {seed}"}
                times = {"started": started, "seconds": time.time() - started}
                return self._blank(gpus, precision, seed=seed, digest=run.digest, numerics=numerics, **result | times)

            started = time.time()
            if warm_up and (run := run_gemm(multiplier, self.seed, warm_up)).wrong:
                yield measured(run, self.seed, started)
                return
            for seed in range(self.seed, self.seed + self.least_runs):
                started = time.time()
                run = run_gemm(multiplier, seed, self.seconds / self.least_runs, pause)
                yield measured(run, seed, started)
                if run.wrong:
                    return
