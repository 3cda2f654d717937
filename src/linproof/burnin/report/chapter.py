"""One campaign's part of a report."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from linproof.burnin.analysis.judge import Assessment
from linproof.burnin.analysis.nodes import replaced_boards
from linproof.burnin.analysis.outcomes import Judged, Key
from linproof.burnin.loads import Load
from linproof.burnin.log import Log
from linproof.burnin.records import UnitName
from linproof.burnin.report import tallies
from linproof.policy.requirement import WORST_FIRST


def has_uuid(unit: UnitName) -> bool:
    """A GPU that did not say who it is goes by its number, and cannot be followed."""
    return (unit[1] or "").startswith(("GPU-", "MIG-"))


@dataclass(eq=False)
class CampaignReport:
    assessment: Assessment

    @property
    def log(self) -> Log:
        return self.assessment.log

    @property
    def began(self) -> str:
        return f"{datetime.fromtimestamp(self.log.campaign.started, UTC):%Y-%m-%d %H:%M} UTC"

    @cached_property
    def units(self) -> dict[UnitName, tallies.UnitTally]:
        return tallies.unit_tallies(self.assessment)

    @cached_property
    def loads(self) -> list[tallies.LoadTally]:
        return tallies.load_tallies(self.log)

    @cached_property
    def configurations(self) -> list[tallies.Configuration]:
        return tallies.configurations(self.log)

    @cached_property
    def seconds(self) -> dict[UnitName, float]:
        return self.log.seconds_under_load()

    @cached_property
    def sizes(self) -> dict[UnitName, dict[tuple[Load, str | None], int]]:
        """For each GPU and node, by load and port: the largest order N that it ran, or the most memory tested."""
        sizes: dict[UnitName, dict[tuple[Load, str | None], int]] = {}
        for work in self.log.works:
            for unit in {(host, key) for host in work.hosts for key in (None, work.gpu)}:
                own, run = sizes.setdefault(unit, {}), (work.load, work.port)
                own[run] = max(own.get(run, 0), work.n or work.memory_bytes or 0)
        return sizes

    @cached_property
    def installed(self) -> set[UnitName]:
        """Every GPU that it has seen, loaded or not."""
        return {(each.host, gpu.key) for each in self.log.checkups for gpu in (*each.machine.gpus, *each.gpus)}

    @cached_property
    def place_of(self) -> dict[str, UnitName]:
        """By UUID."""
        return {key: (host, key) for host, key in self.installed if key and has_uuid((host, key))}

    @cached_property
    def replaced(self) -> set[UnitName]:
        return replaced_boards(self.log)

    @cached_property
    def wrong_boards(self) -> set[Key]:
        broken = self.assessment.broken.items()
        return {key for blame, keys in broken if blame.gpu and blame.finding.id == "silent-corruption" for key in keys}

    @cached_property
    def with_bad_ports(self) -> set[str]:
        return {
            host
            for blame in self.assessment.broken
            if blame.finding.id.startswith(("port", "nic"))
            for host in blame.hosts
        }

    @cached_property
    def _of_gpus(self) -> dict[tuple[str, str], list[Judged]]:
        found: dict[tuple[str, str], list[Judged]] = {}
        for (name, (host, key)), judged in self.assessment.outcomes.items():
            if key:
                found.setdefault((name, host), []).append(judged)
        return found

    def outcome_for(self, name: str, unit: UnitName) -> Judged | None:
        """A requirement that is judged only for the node goes for its GPUs, and the reverse by the worst of them."""
        outcomes, of_gpus = self.assessment.outcomes, self._of_gpus.get((name, unit[0]), [])
        if (name, unit) in outcomes or not of_gpus:
            return outcomes.get((name, unit)) or outcomes.get((name, (unit[0], None)))
        own = [each for each in of_gpus if unit[1] is None or self.log.board_of(each.unit) == unit]
        return min(own, key=lambda each: WORST_FIRST.index(each.outcome.status), default=None)
