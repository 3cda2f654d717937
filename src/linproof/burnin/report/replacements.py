"""The boards that were replaced by others, between two burns or between two attempts of one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from linproof.burnin.records import UnitName
from linproof.burnin.report.history import Retests
from linproof.burnin.report.summaries import CampaignReport
from linproof.cluster.records import AttributedFinding
from linproof.hardware.machine import Gpu

_WRONG_FIX = "Distrust what it computed, and give the vendor this report."


class Replacement(msgspec.Struct, frozen=True):
    # The place of the new board.
    host: str
    gpu: int | None
    pci_address: str | None
    old_serial: str | None
    old_uuid: str
    new_serial: str | None
    new_uuid: str
    # The id of the campaign that first saw the new board there.
    campaign: str
    # The ids of the old board's failures.
    reasons: tuple[str, ...]
    # The node that has the old board now, if it is still in the fleet.
    moved_to: str | None


class _Sighting(NamedTuple):
    burn: CampaignReport
    gpu: Gpu


def _is_same_board(one: Gpu, other: Gpu) -> bool:
    return one.uuid == other.uuid or (one.serial == other.serial and bool((one.serial or "").strip("0")))


def _pairs(host: str, lost: list[_Sighting], new: list[Gpu], retests: Retests) -> Iterator[tuple[_Sighting, Gpu]]:
    """Match new boards to lost ones by slot. The rest are matched in order, but only to boards that have left."""
    by_slot = {each.gpu.pci_address: each for each in lost if each.gpu.pci_address}
    yield from ((by_slot[gpu.pci_address], gpu) for gpu in new if gpu.pci_address in by_slot)
    taken = {gpu.pci_address for gpu in new} & by_slot.keys()
    rest = (each for each in lost if each.gpu.pci_address not in taken)
    left = (each for each in rest if retests.departure(each.burn, (host, each.gpu.key)))
    yield from zip(left, (gpu for gpu in new if gpu.pci_address not in taken), strict=False)


def _changes(burns: Sequence[CampaignReport], retests: Retests) -> Iterator[tuple[str, _Sighting, _Sighting]]:
    """Yield each host, with a board that it had and the board that it had next in that place."""
    seen: dict[str, dict[str, _Sighting]] = {}
    for burn in burns:
        for checkup in burn.log.checkups:
            known = seen.setdefault(checkup.host, {})
            now = {gpu.key: gpu for gpu in checkup.machine.gpus if gpu.uuid}
            lost = [each for key, each in known.items() if key not in now]
            for old, gpu in _pairs(checkup.host, lost, [now[key] for key in now if key not in known], retests):
                del known[old.gpu.key]
                # If the order of two burns is in doubt, so is which board is the new one.
                if (old.burn is burn or burn in retests.later(old.burn)) and not _is_same_board(old.gpu, gpu):
                    yield checkup.host, old, _Sighting(burn, gpu)
            known |= {key: _Sighting(burn, gpu) for key, gpu in now.items()}


def replacements_of(burns: Sequence[CampaignReport], retests: Retests) -> list[Replacement]:
    """Return each replacement, the earliest first."""
    reasons: dict[str | None, list[str]] = {}
    for burn in burns:
        for failure in (each for each in burn.broken if each.gpu):
            board = retests.board_of(burn, (failure.hosts[0], failure.gpu))
            reasons.setdefault(board[1], []).append(failure.finding.id)
    latest = {host: checkup for burn in burns for host, checkup in burn.log.latest.items()}
    homes = {gpu.key: host for host, checkup in latest.items() for gpu in checkup.machine.gpus}
    return [
        Replacement(
            host,
            new.index if new.index >= 0 else None,
            new.pci_address,
            old.serial,
            old.key,
            new.serial,
            new.key,
            burn.log.campaign.id,
            tuple(dict.fromkeys(reasons.get(old.key, ()))),
            homes.get(old.key),
        )
        for host, (_, old), (burn, new) in _changes(burns, retests)
    ]


def departure_words(board: UnitName, replacements: Sequence[Replacement]) -> str:
    """Return a sentence on what has become of a board that has left."""
    for each in reversed(replacements):
        if each.old_uuid == board[1]:
            new = f"serial {each.new_serial}" if each.new_serial else each.new_uuid
            return f"The board was replaced by {new}, and is in no later burn."
    return "The board has left: it is in no later burn."


def as_history(item: AttributedFinding) -> AttributedFinding:
    """Return a finding about a board that has left as a note, without the advice on what to do with the board."""
    fix = _WRONG_FIX if item.finding.id == "silent-corruption" else ""
    return replace(item, finding=replace(item.finding, severity="info", fix=fix))
