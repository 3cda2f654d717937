"""A burn as it goes, on stderr: how far it is, and each fault at once."""

from collections import Counter
from collections.abc import Sequence

from linproof.burnin.log import format_load_rate
from linproof.burnin.records import LOAD_TITLES, Campaign, Checkup, Entry, Incident, Trace, Work
from linproof.burnin.rounds import Standing
from linproof.cli.progress import ProgressDisplay
from linproof.cli.streams import say, tell
from linproof.core.finding import Finding
from linproof.core.text import count_of, name_hosts, printable
from linproof.core.units import format_seconds

_LINES_A_BURN = 100
_MOST_OF_A_KIND = 5


class BurnDisplay(ProgressDisplay):
    def __init__(self) -> None:
        super().__init__()
        self._stage: str | None = None
        self._runs, self._faults = 0, Counter[str]()
        self._rate = self._heat = ""

    def __call__(self, campaign: Campaign, standing: Standing, entries: Sequence[Entry]) -> None:
        if self._stage is None:
            hosts = f"{count_of(len(campaign.hosts), 'node')} ({printable(name_hosts(campaign.hosts))})"
            tell(f"A burn of {format_seconds(campaign.duration)} on {hosts}.\n")
        is_news, self._stage = standing.stage != self._stage, standing.stage
        self._rate = "" if is_news else self._rate
        for entry in entries:
            self._hear(entry)
        faults = self._faults.total()
        parts = (
            f"{format_seconds(standing.spent)} of {format_seconds(campaign.duration)}",
            count_of(self._runs, "run"),
            self._rate,
            self._heat,
            f"{standing.nodes_alive:,} of {len(campaign.hosts):,} nodes up" if len(campaign.hosts) > 1 else "",
            count_of(faults, "fault") if faults else "",
        )
        done, state = min(standing.spent / campaign.duration, 1), ", ".join(filter(None, parts))
        self.show_state(standing.stage, done, state, campaign.duration / _LINES_A_BURN, is_news=is_news)

    def _hear(self, entry: Entry) -> None:
        match entry:
            case Work():
                self._runs += 1
                if trouble := entry.error or (entry.wrong and f"It gave {entry.wrong}."):
                    where = name_hosts(entry.hosts) + (f", {entry.gpu}" if entry.gpu else "")
                    self._tell(Finding("run-failed", "fail", where, f"{LOAD_TITLES[entry.load]}: {trouble}"))
                elif entry.rate:
                    self._rate = f"last {format_load_rate(entry.load, entry.rate)}"
            case Incident(blame=blame):
                self._tell(blame.finding)
            case Checkup(blames=blames, when="before"):
                for blame in blames:
                    self._tell(blame.finding)
            case Trace(points=points):
                degrees = [each.temperature for of_host in points.values() for each in of_host if each.temperature]
                self._heat = f"hottest {max(degrees):.0f} C" if degrees else ""

    def _tell(self, finding: Finding) -> None:
        if finding.severity == "fail":
            self._faults[finding.id] += 1
            if self._faults[finding.id] <= _MOST_OF_A_KIND:
                self.clear()
                say(finding)
