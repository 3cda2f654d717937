"""A list of hosts, as Open MPI, MPICH or PBS writes it."""

import re

from linproof.core.credentials.masking import masked_line
from linproof.core.credentials.shapes import is_token
from linproof.core.errors import bad_usage
from linproof.core.files import read_text

_LIMIT_BYTES = 4 << 20
_ENTRY = re.compile(r"([A-Za-z0-9_][A-Za-z0-9_.-]*)(:[0-9]+)?(\s+[A-Za-z_-]+\s*=\s*\S+)*+")


def read_hostfile(path: str) -> list[str]:
    """Each host once, in order. Slot counts are passed over: ranks follow the hardware."""
    hosts: dict[str, None] = {}
    lines = read_text(path, _LIMIT_BYTES, "a host file").splitlines()
    for number, line in enumerate(lines, 1):
        if entry := line.partition("#")[0].strip():
            if not (match := _ENTRY.fullmatch(entry)) or is_token(match[1]):
                entry = masked_line(lines, number - 1).partition("#")[0].strip()
                fix = "Write one host a line, as `node01`, `node01:8` or `node01 slots=8`."
                raise bad_usage(f"{path}, line {number}", f"{entry[:60]!r} is not a host name.", fix)
            hosts[match[1]] = None
    if not hosts:
        raise bad_usage(path, "It names no host.", "Write one host a line.")
    if len(hosts) > MOST_NODES:
        raise bad_usage(path, f"It names over {MOST_NODES:,} hosts, the limit.", "Check the file's name.")
    return list(hosts)


MOST_NODES = 16384
