"""Which of two campaigns is the later one. A clock may be wrong, so it never decides alone."""

from collections.abc import Sequence
from functools import cmp_to_key

from linproof.burnin.log import Log


def _boots(log: Log) -> dict[tuple[str, str], list[float]]:
    """The uptimes at which it saw each boot of each host."""
    seen: dict[tuple[str, str], list[float]] = {}
    for checkup in log.checkups:
        if (system := checkup.machine.system) and system.boot_id and system.uptime_seconds is not None:
            seen.setdefault((checkup.host, system.boot_id), []).append(system.uptime_seconds)
    return seen


class Order:
    def __init__(self, named: Sequence[Log]) -> None:
        """`named` are the campaigns in the order in which the user has given them."""
        self._place = {log: place for place, log in enumerate(named)}
        self._remembered = {log: {each for checkup in log.checkups for each in checkup.earlier_burns} for log in named}
        self._boots = {log: _boots(log) for log in named}
        self._known: dict[tuple[Log, Log], bool] = {}
        self.oldest_first = sorted(named, key=cmp_to_key(self._compare))

    def _ran_after(self, one: Log, other: Log) -> bool:
        """Whether some of `one` ran after some of `other`, by what a node remembers or by its uptime."""
        theirs = self._boots[other]
        by_uptime = any(max(times) > min(theirs[boot]) for boot, times in self._boots[one].items() if boot in theirs)
        return other.campaign.id in self._remembered[one] or by_uptime

    def is_later(self, one: Log, other: Log) -> bool:
        """Whether `one` surely began after `other` had ended."""
        if (one, other) not in self._known:
            after, before = self._ran_after(one, other), self._ran_after(other, one)
            by_clock = one.campaign.started > other.campaign.started and self._place[one] > self._place[other]
            self._known[one, other] = not before and (after or by_clock)
        return self._known[one, other]

    def _compare(self, one: Log, other: Log) -> int:
        return self.is_later(one, other) - self.is_later(other, one) or self._place[one] - self._place[other]
