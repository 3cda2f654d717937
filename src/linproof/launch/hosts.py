"""Lists of hosts: ranges such as `node[01-04]`, and host files as Open MPI, MPICH or PBS write them."""

import math
import re
from collections.abc import Iterable

from linproof.core.errors import bad_usage
from linproof.core.files import read_text

MOST_NODES = 16384
_LIMIT_BYTES = 4 << 20
_RANGES = r"\[[0-9,/-]{1,100000}\]"
# NodeSet takes nearly any text for a name, and has operators and groups, which no host list here may use.
_NAME = rf"[A-Za-z0-9_](?:[A-Za-z0-9_.-]|{_RANGES})*+"
_LIST = rf"{_NAME}(?:,{_NAME})*+"
_LINE = rf"({_LIST})(:[0-9]+)?(\s+[A-Za-z_-]+\s*=\s*\S+)*+"


class TooManyHosts(ValueError):
    pass


def _most_hosts(name: str) -> int:
    """Return an upper bound for the size of a range, without expanding it."""
    brackets = (re.findall(r"([0-9]+)(?:-([0-9]+))?(?:/[0-9]+)?", each) for each in re.findall(_RANGES, name))
    return math.prod(sum(abs(int(last or first) - int(first)) + 1 for first, last in each) for each in brackets)


def expand_hosts(text: str) -> list[str]:
    """Expand a list such as `login1,node[01-04,07]`. Raises ValueError if it is malformed or too long."""
    if not re.fullmatch(_LIST, text):
        raise ValueError(text)
    hosts: list[str] = []
    for name in re.findall(_NAME, text):
        if len(hosts) + _most_hosts(name) > MOST_NODES:
            raise TooManyHosts(text)
        hosts += _expand_range(name) if "[" in name else [name]
    return hosts


def _split_padded_range(match: re.Match[str]) -> str:
    """Rewrite 01-100 as 01-99,100-100. Slurm writes the first, and NodeSet takes only the second."""
    first, last = match.groups()
    return f"{first}-{'9' * len(first)},1{'0' * len(first)}-{last}" if len(last) > len(first) else match[0]


def _expand_range(name: str) -> list[str]:
    # Imported late, since it would slow the start of `bind`.
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    name = re.sub(r"(?<=[\[,])(0[0-9]+)-([1-9][0-9]*)(?=[,\]])", _split_padded_range, name)
    try:
        return list(NodeSet(name, resolver=RESOLVER_NOGROUP))
    except NodeSetException as error:
        raise ValueError(name) from error


def _ranges(numbers: Iterable[str]) -> str:
    runs: list[list[str]] = []
    for number in sorted(numbers, key=lambda each: (len(each), each)):
        if runs and str(int(last := runs[-1][1]) + 1).zfill(len(last)) == number:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)


def fold_hosts(hosts: Iterable[str], most_characters: int | None = None) -> str:
    """Write hosts as a list with ranges, such as `login1,node[01-04,07]`. A list that is too long is cut.

    NodeSet is not used, since a saved node's name may be any text, and folding several numbers at once is slow.
    """
    shapes: dict[tuple[str, ...], list[list[str]]] = {}
    for host in dict.fromkeys(hosts):
        # Text and numbers alternate in the parts.
        parts = re.split(r"([0-9]{1,18})", host) if re.fullmatch(r"[\w.-]+", host) else [host]
        shapes.setdefault(tuple(parts[::2]), []).append(parts)
    folded: list[str] = []
    for _, names in sorted(shapes.items()):
        if not names[1:]:
            folded.append("".join(names[0]))
            continue
        # The number that takes the most values becomes the range.
        at = max(range(len(names[0]) - 2, 0, -2), key=lambda at: len({parts[at] for parts in names}))
        numbers: dict[tuple[str, str], list[str]] = {}
        for parts in names:
            numbers.setdefault(("".join(parts[:at]), "".join(parts[at + 1 :])), []).append(parts[at])
        for (start, end), own in sorted(numbers.items()):
            folded.append(f"{start}[{_ranges(own)}]{end}" if own[1:] else start + own[0] + end)
    text = ",".join(folded)
    if most_characters is None or len(text) <= most_characters:
        return text
    start = text[:most_characters]
    return f"{start.rpartition(',')[0] or start},... ({sum(map(len, shapes.values())):,} in all)"


def _add_hosts(hosts: dict[str, None], text: str) -> None:
    from linproof.core.credentials.search import is_token

    if is_token(text):
        raise ValueError(text)
    hosts |= dict.fromkeys(expand_hosts(text))
    if len(hosts) > MOST_NODES:
        raise TooManyHosts(text)


def parse_hosts(flag: str, value: object) -> tuple[str, ...]:
    """Parse the value of `--hosts`, or a Python list of such values. Each host counts once."""
    hosts: dict[str, None] = {}
    try:
        for text in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
            _add_hosts(hosts, text.strip() if isinstance(text, str) else "")
    except TooManyHosts:
        raise bad_usage(flag, f"It names over {MOST_NODES:,} hosts, the limit.", "Check its ranges.") from None
    except ValueError:
        hosts = {}
    if not hosts:
        raise bad_usage(flag, f"{str(value)[:200]!r} is not a list of hosts.", "Write node01,node02 or node[01-04].")
    return tuple(hosts)


def read_hostfile(path: str) -> tuple[str, ...]:
    """Return each host once, in order. Slot counts are ignored, since the ranks follow the hardware."""
    hosts: dict[str, None] = {}
    lines = read_text(path, _LIMIT_BYTES, "a host file").splitlines()
    # A PBS node file repeats a host for each slot.
    seen = {""}
    for number, line in enumerate(lines, 1):
        if (entry := line.partition("#")[0].strip()) in seen:
            continue
        seen.add(entry)
        try:
            _add_hosts(hosts, match[1] if (match := re.fullmatch(_LINE, entry)) else "")
        except TooManyHosts:
            raise bad_usage(path, f"It names over {MOST_NODES:,} hosts, the limit.", "Check the file's name.") from None
        except ValueError:
            from linproof.core.credentials.masking import masked_line

            entry = masked_line(lines, number - 1).partition("#")[0].strip()
            fix = "Write one host or range a line, as `node01`, `node[01-04]`, `node01:8` or `node01 slots=8`."
            raise bad_usage(f"{path}, line {number}", f"{entry[:60]!r} is not a host name.", fix) from None
    if not hosts:
        raise bad_usage(path, "It names no host.", "Write one host a line.")
    return tuple(hosts)
