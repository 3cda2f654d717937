"""Read the GPUs' errors from the kernel's log: the live one, or one saved by dmesg, syslog or journalctl."""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from linproof.core.text import KEEP_BYTES, decode
from linproof.hardware.nvidia.xids import DRIVER_LINE, MAYBE_DRIVER_LINE, LogReader
from linproof.hardware.readings import KernelLog

_LONGEST_RECORD = 1 << 16
_BOOT = re.compile(r"(?:^|[;\]:] ?)Linux version [0-9]|^-- (?:Boot|Reboot) ")
_WORTH_READING = re.compile(rf"{MAYBE_DRIVER_LINE}|Linux version|^-- |_BOOT_ID")
_SECONDS = re.compile(r"^[0-9]{1,4},[0-9]{1,20},([0-9]{1,20}),|\[ *([0-9]{1,12}\.[0-9]{6})\]")
# How dmesg in its forms, /dev/kmsg, syslog and the journal mark a kernel's line, and words that only the kernel writes.
_DMESG_TIME = r" *\+?[0-9]+\.[0-9]{6}|\w+ \w+ +[0-9]+ [0-9:]{8} [0-9]{4}|\w+ ?[0-9]+ [0-9:]{5}"
KERNEL_LINE = re.compile(
    rf"^\W{{0,4}}(?:<[0-9]+>|kern +:\w+ *: )?\[(?:{_DMESG_TIME})(?: < *[0-9.]+>)?\]"
    r"|^[0-9]{1,4},[0-9]+,[0-9]+,\S*;|^[0-9-]{10}T[0-9:]{8},[0-9]{6}[+-]"
    rf'|\bkernel(?:\[0\])?: |"_TRANSPORT" ?: ?"kernel"|{DRIVER_LINE}|\bLinux version [0-9]',
    re.MULTILINE,
)


def parse_lines(lines: Iterable[str], earlier: KernelLog | None = None) -> KernelLog:
    """Return the errors and boards since the last boot. With an `earlier` reading of the log, continue from it."""
    earlier = earlier or KernelLog()
    reader, boot, read_to = LogReader(earlier), None, earlier.read_to
    for line in filter(_WORTH_READING.search, lines):
        if line.startswith("{"):
            with contextlib.suppress(ValueError, KeyError, RecursionError):
                entry = json.loads(line)
                if boot != (boot := entry.get("_BOOT_ID")):
                    reader.xids.clear()
                line = str(entry["MESSAGE"])
        time = _SECONDS.search(line)
        seconds = None if time is None else int(time[1]) / 1e6 if time[1] else float(time[2])
        if earlier.read_to is None or (seconds or 0) > earlier.read_to:
            read_to = seconds or read_to
            if _BOOT.search(line):
                reader.xids.clear()
            else:
                reader.read(line, seconds)
    return KernelLog(tuple(reader.xids.values()), tuple(reader.boards.values()), read_to)


def _kmsg(path: Path) -> list[str]:
    """Return the lines of /dev/kmsg. Each read gives one record, None at the end, or EPIPE after lost ones."""
    records: list[bytes] = []
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as kmsg:
        while True:
            with contextlib.suppress(BrokenPipeError):
                if not (record := kmsg.read(_LONGEST_RECORD)):
                    return decode(b"".join(records)).splitlines()
                records.append(record)


def read_live(root: Path, earlier: KernelLog | None) -> KernelLog | None:
    """Read this node's log, or return None if this user may not."""
    with contextlib.suppress(OSError):
        return replace(parse_lines(_kmsg(root / "dev/kmsg"), earlier), is_live=True)
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["journalctl", "--dmesg", "--quiet", "--no-pager", "--output=short-monotonic"]
        journal = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors=KEEP_BYTES, timeout=5, check=True
        )
        # For a user outside its group, journalctl shows nothing and gives no error.
        if journal.stdout.strip():
            return replace(parse_lines(journal.stdout.splitlines(), earlier), is_live=True)
    return None
