"""A node's settings as short text, in which GPUs or NICs with one value are folded."""

from collections.abc import Iterable

from linproof.core.text import name_hosts
from linproof.hardware.configuration import Setting


def summary_of(settings: Iterable[Setting]) -> dict[str, str]:
    """Return the value of each setting by its name. Where parts differ, the less common values name their parts."""
    parts: dict[str, dict[str, list[str]]] = {}
    for each in settings:
        if not (each.is_identity and each.part):
            parts.setdefault(each.name, {}).setdefault(each.value, []).append(each.part)
    summary = {}
    for name, by_value in parts.items():
        usual, *others = sorted(by_value, key=lambda value: (-len(by_value[value]), value))
        summary[name] = "; ".join([usual, *(f"{value} on {name_hosts(by_value[value])}" for value in others)])
    return summary
