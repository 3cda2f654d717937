"""Finding the runs whose bits differ from those of identical runs."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, Protocol, TypeVar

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


class Dispute(NamedTuple):
    """How the answers to one problem are divided."""

    answers: int
    # How many runs gave the majority's answer, if there is a majority.
    right_runs: int | None


def odd_answers(runs: Counter[str], votes: Counter[str]) -> dict[str, Dispute]:
    """Return the digests that are not the majority's. The arguments count the runs and the votes for each digest."""
    if len(runs) < 2:
        return {}
    (right, most), (_, second) = votes.most_common(2)
    if most == second:
        return dict.fromkeys(runs, Dispute(len(runs), None))
    return {digest: Dispute(len(runs), runs[right]) for digest in runs if digest != right}


def how_it_differs(run: _Run, dispute: Dispute) -> str:
    seed = "" if run.seed is None else f", with seed {run.seed}"
    if dispute.right_runs is None:
        return f"one of {dispute.answers} different answers to the same problem, of which none has a majority{seed}"
    passed = "" if run.residual is None else ", and still passed the residual check"
    return f"a different result from {count_of(dispute.right_runs, 'identical run')}{passed}{seed}"


def odd_digests(all_runs: Iterable[Run], unit_of: Callable[[Run], Hashable]) -> Iterator[tuple[Run, str]]:
    """Yield each run whose digest is not the majority's, and what it gave. A unit has one vote for each digest."""
    alike: dict[tuple[str, str], list[tuple[str, Run]]] = {}
    for run in all_runs:
        if run.digest and run.numerics and not run.wrong:
            alike.setdefault((run.hardware, run.numerics), []).append((run.digest, run))
    for runs in alike.values():
        counts, given = Counter(digest for digest, _ in runs), {(digest, unit_of(run)) for digest, run in runs}
        is_one_unit = len({unit for _, unit in given}) == 1
        odd = odd_answers(counts, counts if is_one_unit else Counter(digest for digest, _ in given))
        yield from ((run, how_it_differs(run, odd[digest])) for digest, run in runs if digest in odd)
