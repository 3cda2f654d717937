"""Following nodes by name and boards by serial, from one side to the other."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from linproof.comparison.side import Side
from linproof.hardware.machine import NO_NUMBER, Gpu, describe_gpu
from linproof.hardware.recorded import RecordedGpu

Fate: TypeAlias = Literal["replaced", "moved", "gone", "new"]


class Installed(NamedTuple):
    """A GPU in its place on one side."""

    host: str
    gpu: RecordedGpu

    @property
    def key(self) -> str:
        return self.gpu.uuid or str(self.gpu.index)

    @property
    def serial(self) -> str | None:
        """Its serial, if it has a real one. Many boards give zeros, or N/A."""
        serial = self.gpu.serial or ""
        return serial if serial.strip("0 ") and serial.strip("[]").upper() not in ("N/A", "NOT SUPPORTED") else None

    @property
    def name(self) -> str:
        return f"serial {self.serial}" if self.serial else self.gpu.uuid or "a board with no serial"

    @property
    def slot(self) -> str:
        return self.described(with_identity=False)

    def described(self, *, with_identity: bool = True) -> str:
        index = NO_NUMBER if self.gpu.index is None else self.gpu.index
        uuid, serial = (self.gpu.uuid, self.serial) if with_identity else (None, None)
        return describe_gpu(self.host, Gpu(index, uuid, serial=serial, pci_address=self.gpu.pci_address))


def _installed(side: Side) -> list[Installed]:
    return [Installed(host, gpu) for host, node in side.nodes.items() for gpu in node.gpus]


def _serials_agree(old: Installed, new: Installed) -> bool:
    return not (old.serial and new.serial) or old.serial == new.serial


def _may_be_one(old: Installed, new: Installed) -> bool:
    """Return whether nothing tells two GPUs apart, as when one no longer answers."""
    return not (old.serial and new.serial) and not (old.gpu.uuid and new.gpu.uuid)


class Boards:
    def __init__(self, before: Side, after: Side) -> None:
        # Each host of `before` that is in `after`, and its name there. Two single nodes are paired by any name.
        self.hosts = {host: host for host in before.nodes if host in after.nodes}
        if len(before.nodes) == len(after.nodes) == 1 and not (before.silent or after.silent):
            self.hosts = dict(zip(before.nodes, after.nodes, strict=True))
        self._old, self._new = _installed(before), _installed(after)
        # A mark identifies a board only if no other GPU on its side has it. The GPUs of one card share a serial.
        self.same = [
            *self._match(lambda each, host: (each.serial or each.gpu.uuid) and (host, each.serial, each.gpu.uuid)),
            *self._match(lambda each, host: each.gpu.uuid and (each.serial, each.gpu.uuid)),
            *self._match(lambda each, host: each.serial, among=(_installed(before), _installed(after))),
            *self._match(lambda each, host: each.serial and (host, each.serial, each.gpu.index)),
            *self._match(lambda each, host: each.gpu.uuid and (host, each.gpu.uuid), _serials_agree),
            *self._match(lambda each, host: each.gpu.uuid, _serials_agree),
            *self._in_one_slot(_may_be_one),
        ]
        self.replaced = self._in_one_slot(lambda old, new: True)
        # A board of a node that only one side has is told of with its node.
        self.gone = [each for each in self._old if each.host in self.hosts]
        known = set(self.hosts.values())
        self.new = [each for each in self._new if each.host in known]

    def _match(
        self,
        mark: Callable[[Installed, str], Hashable],
        is_one: Callable[[Installed, Installed], bool] = lambda old, new: True,
        among: tuple[list[Installed], list[Installed]] | None = None,
    ) -> list[tuple[Installed, Installed]]:
        """Pair the remaining GPUs that have equal marks. A mark must be unique `among` these, or among the rest."""

        def old_mark(each: Installed) -> Hashable:
            return mark(each, self.hosts.get(each.host, each.host))

        old, new = among or (self._old, self._new)
        counts = Counter(map(old_mark, old)), Counter(mark(each, each.host) for each in new)
        marked = {mark(each, each.host): each for each in self._new}
        unique = (
            (each, key) for each in self._old if (key := old_mark(each)) and counts[0][key] == counts[1][key] == 1
        )
        pairs = [(each, marked[key]) for each, key in unique if key in marked and is_one(each, marked[key])]
        taken = {id(each) for pair in pairs for each in pair}
        self._old, self._new = ([each for each in own if id(each) not in taken] for own in (self._old, self._new))
        return pairs

    def _in_one_slot(self, is_one: Callable[[Installed, Installed], bool]) -> list[tuple[Installed, Installed]]:
        by_address = self._match(lambda each, host: each.gpu.pci_address and (host, each.gpu.pci_address), is_one)
        return by_address + self._match(lambda each, host: (host, each.gpu.index), is_one)

    def has_moved(self, old: Installed, new: Installed) -> bool:
        # The numbers change whenever a GPU before this one is missing.
        slots = old.gpu.pci_address, new.gpu.pci_address
        return self.hosts.get(old.host) != new.host or (None not in slots and slots[0] != slots[1])

    def changes(self) -> Iterator[tuple[Fate, Installed | None, Installed | None]]:
        yield from (("gone", each, None) for each in self.gone)
        yield from (("replaced", *each) for each in self.replaced)
        yield from (("moved", *each) for each in self.same if self.has_moved(*each))
        yield from (("new", None, each) for each in self.new)
