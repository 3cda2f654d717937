"""Finding the runs of a campaign that were wrong, or whose bits differ from those of identical runs."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from linproof.burnin.log import grouped
from linproof.burnin.records import StoredRun
from linproof.burnin.runs import Runs, RunTable
from linproof.workloads.verdicts.digests import Dispute, how_it_differs, odd_answers


class _Answer(NamedTuple):
    # The hardware and the numerics.
    problem: tuple[str, str]
    digest: str


def _answer_of(kind: StoredRun) -> _Answer | None:
    is_comparable = kind.digest and kind.numerics and not kind.wrong
    return _Answer((kind.hardware, kind.numerics or ""), kind.digest or "") if is_comparable else None


class Digests:
    """The comparison of the digests of some series with each other."""

    def __init__(self, table: RunTable, series: Sequence[Runs]) -> None:
        answers = list(map(_answer_of, table.kinds))
        by_problem = grouped(dict.fromkeys(filter(None, answers)), lambda each: each.problem)
        # Nearly always a problem has one answer, and its runs need not be looked at.
        disputed = [each for own in by_problem.values() if own[1:] for each in own]
        self._odd = _odd(disputed, answers, series) if disputed else {}
        self._disputed_hardware = {each.problem[0] for each in self._odd}
        kinds = zip(table.kinds, answers, strict=True)
        self._is_wrong = np.array([bool(kind.wrong) or each in self._odd for kind, each in kinds], np.bool_)

    def wrong_runs(self, runs: Runs) -> Runs | None:
        """Return those of a series that were wrong, or that gave an odd digest, if there are any."""
        if runs.is_plain and runs.figure.hardware not in self._disputed_hardware:
            return None
        return runs[self._is_wrong.take(runs.kinds)] or None

    def what_it_gave(self, run: StoredRun) -> str:
        """Describe the answer of a run that is wrong."""
        answer = _answer_of(run)
        return run.wrong or "" if answer is None else how_it_differs(run, self._odd[answer])


def _odd(disputed: list[_Answer], of_kinds: list[_Answer | None], series: Sequence[Runs]) -> dict[_Answer, Dispute]:
    """Return the answers that are not the majority's. A unit has one vote for each answer that it gave."""
    numbers: dict[_Answer | None, int] = {each: number for number, each in enumerate(disputed)}
    # The last place counts all other answers.
    places = np.array([numbers.get(each, len(disputed)) for each in of_kinds])
    runs, votes, last_voter = np.zeros((3, len(disputed) + 1), np.int64)
    hardware = {each.problem[0] for each in disputed}
    concerned = (each for each in series if each.figure.hardware in hardware)
    for voter, own in enumerate(grouped(concerned, lambda each: (each.hosts, each.gpu)).values()):
        given, counts = np.unique(np.concatenate([places.take(each.kinds) for each in own]), return_counts=True)
        runs[given] += counts
        votes[given] += 1
        last_voter[given] = voter
    odd: dict[_Answer, Dispute] = {}
    given_answers = (each for each in disputed if runs[numbers[each]])
    for problem, own_answers in grouped(given_answers, lambda each: each.problem).items():
        at = {each.digest: numbers[each] for each in own_answers}
        counted, voted = (
            Counter({digest: int(tally[place]) for digest, place in at.items()}) for tally in (runs, votes)
        )
        is_one_unit = set(voted.values()) == {1} and len({last_voter[place] for place in at.values()}) == 1
        found = odd_answers(counted, counted if is_one_unit else voted)
        odd |= {_Answer(problem, digest): why for digest, why in found.items()}
    return odd
