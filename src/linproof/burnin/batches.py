"""The files of format 2. Each holds a batch of entries, in which like runs share their common fields."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Final, Literal, TypeAlias, cast

import msgspec
from msgspec.structs import replace

from linproof.burnin.records import Checkup, Ending, Entry, Incident, StoredRun, Temperature, Trace
from linproof.core.files import to_json
from linproof.core.text import escaped

FORMAT: Final = 2
# Well below the size of a file that is still read.
_FULL_BYTES = 8 << 20
_MOST_RUNS = 20_000

# The hosts, the GPU and the peer of a run.
Where: TypeAlias = tuple[Annotated[tuple[str, ...], msgspec.Meta(min_length=1)], str | None, str | None]
where_of = attrgetter("hosts", "gpu", "peer")
_COLUMNS = ("at", "started", "seconds", "rate", "temperature", "watts", "clock_mhz")
_VARYING = ("hosts", "gpu", "peer", *_COLUMNS)
_shared_fields = attrgetter(*(name for name in StoredRun.__struct_fields__ if name not in _VARYING))


def shared_part(run: StoredRun) -> StoredRun:
    """Return a run without the fields that differ among like runs."""
    return replace(run, hosts=("",), gpu=None, peer=None, **dict.fromkeys(_COLUMNS) | {"at": 0.0, "seconds": 0.0})


class LikeRuns(msgspec.Struct, frozen=True, tag_field="kind", tag="runs"):
    """Runs that differ only in where and when they ran, and in what they measured. Each list has an item for each."""

    shared: StoredRun
    # Each is a `Where`. A day has millions, but few different ones, so each text is decoded only once.
    where: Annotated[list[msgspec.Raw], msgspec.Meta(min_length=1)]
    at: list[float]
    # No rule reads it, so it is not decoded.
    started: msgspec.Raw
    seconds: list[float | None]
    rate: list[float | None]
    temperature: list[Temperature | None]
    watts: list[float | None]
    clock_mhz: list[float | None]

    def __post_init__(self) -> None:
        if any(len(getattr(self, name)) != len(self.where) for name in _COLUMNS if name != "started"):
            raise ValueError("its columns differ in length")


Packed: TypeAlias = Entry | LikeRuns


class Batch(msgspec.Struct, frozen=True, tag_field="kind", tag="batch"):
    format: Literal[2]
    # When it was stored, in seconds since 1970.
    time: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    entries: list[Checkup | StoredRun | LikeRuns | Trace | Incident | Ending]


def _where_text(run: StoredRun) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode((tuple(map(escaped, run.hosts)), run.gpu, run.peer)))


def _joined(runs: list[StoredRun]) -> LikeRuns:
    at, started, *measured = (list(map(attrgetter(name), runs)) for name in _COLUMNS)
    where, starts = list(map(_where_text, runs)), msgspec.Raw(msgspec.json.encode(started))
    return LikeRuns(shared_part(runs[0]), where, at, starts, *measured)


def _like_runs(runs: Iterable[StoredRun]) -> Iterator[StoredRun | LikeRuns]:
    groups: list[list[StoredRun]] = []
    open_groups, latest = dict[object, int](), dict[object, int]()
    for run in runs:
        shared, series = _shared_fields(run), (run.load, run.variant, run.hosts, run.gpu, run.peer)
        number = open_groups.get(shared, -1)
        # A unit's runs must stay in order.
        if number < latest.get(series, 0) or len(groups[number]) == _MOST_RUNS:
            number = open_groups[shared] = len(groups)
            groups.append([])
        groups[number].append(run)
        latest[series] = number
    return (_joined(group) if group[1:] else group[0] for group in groups)


def _encoded(entry: Packed) -> bytes:
    # As valid Unicode, since msgspec's decoder takes nothing else and a large burn needs its speed.
    if not isinstance(entry, LikeRuns):
        return to_json(entry, as_unicode=True).encode()
    return msgspec.json.encode(replace(entry, shared=msgspec.Raw(_encoded(entry.shared))))


def batches_of(entries: Iterable[Entry], time: float) -> Iterator[tuple[Batch, bytes]]:
    """Yield the batches that hold these entries, each with the content of its file. Few entries need more than one."""
    packed: list[Packed] = []
    for is_run, own in groupby(entries, lambda entry: isinstance(entry, StoredRun)):
        some = list(own)
        packed += _like_runs(cast(list[StoredRun], some)) if is_run else some
    first, lines, size = 0, list[bytes](), 0
    for end, entry in enumerate(packed, 1):
        lines.append(_encoded(entry))
        size += len(lines[-1])
        if size >= _FULL_BYTES or end == len(packed):
            opening = f'{{"format": {FORMAT}, "kind": "batch", "time": {time}, "entries": [\n'.encode()
            yield Batch(FORMAT, time, packed[first:end]), opening + b",\n".join(lines) + b"\n]}\n"
            first, lines, size = end, [], 0
