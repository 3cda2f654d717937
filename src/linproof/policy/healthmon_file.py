"""Read nvidia-healthmon's INI file as a policy."""

import configparser
import re
from typing import NamedTuple

from linproof.core.credentials.masking import masked_lines
from linproof.core.errors import bad_usage
from linproof.core.files import read_text
from linproof.policy.site import Floor, GpuPolicy, NodePolicy, Policy, stated
from linproof.policy.site_file import LIMIT_BYTES, suggestion

_MOST_LINES = 2000
_GLOBAL_KEYS = ("devices.tesla.count", "drivers.blacklist")
_MODEL_KEYS = (
    "bandwidth.warn",
    "bandwidth.min",
    "peer.bandwidth.warn",
    "peer.bandwidth.min",
    "pci.gen",
    "pci.width",
    "temperature.warn",
)


class Link(NamedTuple):
    """The values that a PCIe link's maximum must equal. In a policy they would be lower limits."""

    generation: float | None
    width: float | None


class HealthmonFile(NamedTuple):
    policy: Policy
    links: dict[str, Link]
    # A note for each key that has no effect.
    ignored: list[tuple[str, str]]


def load_healthmon_file(path: str) -> HealthmonFile:
    parser = configparser.ConfigParser(inline_comment_prefixes=(";", "#"), interpolation=None, strict=False)
    # An indented line is a key like any other, and does not continue the line above.
    lines = [" ".join(line.split()) for line in read_text(path, LIMIT_BYTES, "an INI file").splitlines()]
    if len(lines) > _MOST_LINES:
        raise bad_usage(path, f"Over {_MOST_LINES:,} lines, the limit for an INI file.", "Check the file's name.")
    try:
        # Errors and notes quote the file, which may be another program's and hold credentials.
        parser.read_file(masked_lines(lines), path)
    except configparser.Error as error:
        evidence = f"Not an INI file: {' '.join(error.message.split())[:300]}"
        raise bad_usage(path, evidence, "Write `key = value` under [global] or a product's name.") from None

    def number(section: str, key: str, unit: float = 1) -> float | None:
        text = parser.get(section, key, fallback=None)
        if text is not None and not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text):
            raise bad_usage(path, f"[{section}] {key} cannot be {text[:60]!r}.", "Write a number in plain digits.")
        return None if text is None else float(text) * unit

    def floor(section: str, prefix: str) -> Floor | None:
        # The file has MB/s, and a policy GB/s.
        return stated(Floor(*(number(section, f"{prefix}.{end}", 1e-3) for end in ("warn", "min"))))

    node, models, links, ignored = NodePolicy(), {}, {}, []
    for section in parser.sections():
        known = _GLOBAL_KEYS if section.lower() == "global" else _MODEL_KEYS
        ignored += [(f"[{section}] {key}", suggestion(key, known)) for key in parser[section] if key not in known]
        if known is _GLOBAL_KEYS:
            count, modules = number(section, known[0]), parser.get(section, known[1], fallback=None)
            forbidden = None if modules is None else tuple(re.findall(r"[\w-]+", modules))
            node = NodePolicy(gpus=None if count is None else int(count), forbidden_modules=forbidden)
        else:
            links[section] = Link(number(section, "pci.gen"), number(section, "pci.width"))
            models[section] = GpuPolicy(
                host_bandwidth=floor(section, "bandwidth"),
                peer_bandwidth=floor(section, "peer.bandwidth"),
                warn_temperature=number(section, "temperature.warn"),
            )
    return HealthmonFile(Policy(node=node, model=models), links, ignored)
