"""NCCL says only in its log which routes it took. This captures that log, and passes on what was asked for."""

import os
import re
import socket
import sys
from pathlib import Path

from linproof.core.text import KEEP_BYTES

_ROUTE = re.compile(r" via (P2P|SHM|COLLNET|NET/[^/\n]+)(?:/\S*?(/GDRDMA))?")


def routes_in(log: str) -> set[str]:
    return {route + direct for route, direct in _ROUTE.findall(log)}


class NcclLog:
    """Make it before NCCL's first call, which reads these variables."""

    def __init__(self) -> None:
        self._verbose = os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
        if not self._verbose:
            os.environ["NCCL_DEBUG"] = "INFO"
            os.environ.pop("NCCL_DEBUG_SUBSYS", None)
        named = os.environ.get("NCCL_DEBUG_FILE", "")
        self._ours = named == "" or named.startswith("/dev/")
        if self._ours:
            named = os.environ["NCCL_DEBUG_FILE"] = f"/proc/self/fd/{os.memfd_create('nccl')}"
        host = socket.gethostname().partition(".")[0]
        self._path = Path(named.replace("%h", host).replace("%p", str(os.getpid())))
        self._passed_on = 0

    def _text(self) -> str:
        return self._path.read_text(errors=KEEP_BYTES) if self._path.exists() else ""

    def routes(self) -> set[str]:
        return routes_in(self._text())

    def pass_on(self) -> None:
        """To stderr: its warnings, or all of it where NCCL_DEBUG asked for that."""
        lines = self._text().splitlines(keepends=True) if self._ours else []
        sys.stderr.writelines(line for line in lines[self._passed_on :] if self._verbose or " WARN " in line)
        self._passed_on = len(lines)
