"""Finding the runs whose bits differ from those of identical runs."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Protocol, TypeVar

from linproof.core.text import count_of


class _Run(Protocol):
    @property
    def hardware(self) -> str: ...

    @property
    def numerics(self) -> str | None: ...

    @property
    def digest(self) -> str | None: ...

    @property
    def wrong(self) -> str | None: ...

    @property
    def residual(self) -> float | None: ...

    @property
    def seed(self) -> int | None: ...


Run = TypeVar("Run", bound=_Run)


def odd_digests(all_runs: Iterable[Run], unit_of: Callable[[Run], Hashable]) -> Iterator[tuple[Run, str]]:
    """Yield each run whose digest is not the majority's, and what it gave. A unit has one vote for each digest."""
    alike: dict[tuple[str, str], list[Run]] = {}
    for run in all_runs:
        if run.digest and run.numerics and not run.wrong:
            alike.setdefault((run.hardware, run.numerics), []).append(run)
    for runs in alike.values():
        counts = Counter(run.digest for run in runs)
        if len(counts) == 1:
            continue
        votes = Counter(digest for digest, _ in {(run.digest, unit_of(run)) for run in runs})
        (right, most), (_, second) = (counts if len(set(map(unit_of, runs))) == 1 else votes).most_common(2)
        for run in runs:
            seed = "" if run.seed is None else f", with seed {run.seed}"
            if most == second:
                what = f"one of {len(counts)} different answers to the same problem, of which none has a majority"
                yield run, what + seed
            elif run.digest != right:
                passed = "" if run.residual is None else ", and still passed the residual check"
                yield run, f"a different result from {count_of(counts[right], 'identical run')}{passed}{seed}"
