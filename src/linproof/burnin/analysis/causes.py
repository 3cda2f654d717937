"""Why a unit is slow: how its settings, link and state under load differ from those of its peers."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from linproof.burnin.analysis.peers import Peers, Unit, readings_of
from linproof.burnin.loads import Scope
from linproof.burnin.log import Log
from linproof.burnin.records import UnitName
from linproof.hardware.machine import RESEAT
from linproof.hardware.readings import ClockEvent
from linproof.health.rules.heat import COOLING, POWER
from linproof.health.rules.settings import CONFIG

THERMAL = ClockEvent.SW_THERMAL | ClockEvent.HW_THERMAL
_HOTTER_DEGREES = 8
_LOWER = 0.97
_SAME = f"Give it the settings of its peers. With those in the policy, {CONFIG}"
# The reading, its name and unit, the id that a difference earns, and the fix.
_COMPARED = (
    ("power_limit_watts", "power limit", " W", "slow-by-setting", _SAME),
    ("max_memory_clock_mhz", "greatest memory clock", " MHz", "slow-unit", ""),
    ("pcie_width", "PCIe width", "", "slow-unit", RESEAT),
    ("pcie_max_generation", "PCIe generation", "", "slow-unit", RESEAT),
    ("nvlinks_up", "count of NVLinks", "", "slow-unit", RESEAT),
)


class Cause(NamedTuple):
    id: str
    evidence: str
    fix: str = ""


def has_events(unit: Unit, events: int) -> bool:
    """In a third of its runs or more."""
    return 3 * sum(bool(run.clock_events & events) for run in unit.own_runs) >= len(unit.own_runs)


class Causes:
    def __init__(self, log: Log, peers: Peers) -> None:
        self._log, self._peers = log, peers

    def _facts(self, unit: UnitName) -> dict[str, Any]:
        """Of a node, the least of its GPUs'."""
        checkup = self._log.first.get(unit[0])
        of_node = checkup.gpus if checkup and self._peers.load.scope is not Scope.HOST else ()
        readings = [
            readings_of(self._log, (unit[0], key)) for key in ([unit[1]] if unit[1] else (g.key for g in of_node))
        ]
        names = (*(each[0] for each in _COMPARED), "vbios", "ecc")
        facts = {
            name: min((v for each in readings if (v := getattr(each, name)) is not None), default=None)
            for name in names
        }
        return facts | {"driver": checkup.machine.driver_version if checkup and readings else None}

    @cached_property
    def _usual(self) -> dict[str, Any]:
        """The commonest of each, and of equally common ones that of the fastest."""
        facts = [self._facts(unit.name) for unit in sorted(self._peers.units, key=lambda unit: -unit.level)]
        return {name: Counter(each[name] for each in facts).most_common(1)[0][0] for name in facts[0]}

    def _all(self, unit: Unit) -> Iterator[Cause]:
        own, usual, theirs = self._facts(unit.name), self._usual, self._peers.conditions
        degrees, clock = unit.typical("temperature"), unit.typical("clock_mhz")
        against = (
            f" at {degrees:.0f} C, against {theirs['temperature']:.0f} C" if degrees and theirs["temperature"] else ""
        )
        if has_events(unit, THERMAL):
            yield Cause("cooling", f"Heat held its clocks down{against}.", COOLING)
        if has_events(unit, ClockEvent.HW_POWER_BRAKE):
            yield Cause("slow-unit", "The server's power brake held its clocks down.", POWER)
        for name, title, suffix, kind, fix in _COMPARED:
            if own[name] is not None and usual[name] is not None and own[name] < usual[name]:
                yield Cause(kind, f"Its {title} is {own[name]:g}{suffix}, against {usual[name]:g}{suffix}.", fix)
        if has_events(unit, ClockEvent.APPLICATION_CLOCKS):
            yield Cause("slow-by-setting", "A setting held its clocks down.", "Unlock them: nvidia-smi -i {gpu} -rgc")
        if (
            not has_events(unit, THERMAL)
            and degrees
            and degrees >= (theirs["temperature"] or degrees) + _HOTTER_DEGREES
        ):
            yield Cause("cooling", f"It ran{against}.", COOLING)
        for name, title in (("vbios", "VBIOS"), ("driver", "driver"), ("ecc", "ECC mode")):
            if None not in (own[name], usual[name]) and own[name] != usual[name]:
                mine, others = ({True: "on", False: "off"}.get(each[name], each[name]) for each in (own, usual))
                yield Cause("slow-unit", f"Its {title} is {mine}, against {others}.")
        for name, value, words in (
            ("clock_mhz", clock, "ran at {:,.0f} MHz"),
            ("watts", unit.typical("watts"), "drew {:,.0f} W"),
        ):
            if value and (typical := theirs[name]) and value < _LOWER * typical:
                yield Cause("slow-unit", f"It {words.format(value)}, against {typical:,.0f}.")

    def of(self, unit: Unit) -> Cause:
        """The likeliest gives the id and the fix, and all give their evidence."""
        causes = list(self._all(unit))
        likeliest = next((cause for cause in causes if cause.fix), Cause("slow-unit", "", self._peers.load.if_slow))
        return likeliest._replace(evidence="".join(f" {cause.evidence}" for cause in causes))
