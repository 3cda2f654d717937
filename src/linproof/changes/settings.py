"""The changes between two records of a node's or a GPU's settings."""

from collections.abc import Iterator, Mapping

from linproof.changes.records import Change
from linproof.hardware.configuration import COMPARED, LABELS, Setting, contrast
from linproof.hardware.recorded import RECORDED_LABELS

# These name a part. A new one is listed, but it says nothing of speed.
IDENTITIES = LABELS.keys() - COMPARED.keys()


def label_of(key: str) -> str:
    """Return a setting's label. A key without one, such as "MPI library", is its own."""
    return RECORDED_LABELS.get(key.partition(" ")[0], key)


def _setting(key: str, value: str) -> Setting:
    number = value.removesuffix(" GiB").replace(",", "")
    is_amount = key == "memory" and number.replace(".", "", 1).isdecimal()
    return Setting(key, "", value, amount=float(number) if is_amount else None)


def changes_between(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[Change]:
    """Yield the settings that differ. One that a side lacks could not be read there, and is no change."""
    for key, new in after.items():
        if (old := before.get(key, new)) != new and not _setting(key, old).agrees_with(_setting(key, new)):
            name = first if (first := key.partition(" ")[0]) in RECORDED_LABELS else key
            yield Change(name, label_of(key), contrast(name, old, new), contrast(name, new, old))
