"""Xids and SXids from the kernel's log: the live one, or one saved by dmesg, syslog or journalctl."""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from linproof.core.text import KEEP_BYTES, decode
from linproof.hardware.readings import Board, KernelLog, Xid
from linproof.hardware.topology import pci_address

_LONGEST_RECORD = 1 << 16
_MOST_KINDS = 4096
_QUOTED = 200
_FELL_OFF = 79

_ADDRESS = r"(?:PCI:)?([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.[0-7])?"
_XID = re.compile(rf"\b(S?)Xid \({_ADDRESS}[^)]{{0,40}}\): ([0-9]{{1,5}}),? *(.*)")
_OFF_THE_BUS = re.compile(rf"NVRM: (?:GPU (?:at )?|The NVIDIA GPU ){_ADDRESS}(?:: GPU)? has fallen off the bus")
_IDENTITY = re.compile(rf"NVRM: GPU at {_ADDRESS}: (GPU-[0-9a-fA-F-]+)")
_SERIAL = re.compile(rf"NVRM: GPU (?:Board Serial Number:|{_ADDRESS}: GPU serial number is) ([0-9]+)")
# A boot, or a driver that starts afresh.
_FRESH_START = re.compile(r"(?:^|[;\]:] ?)Linux version [0-9]|^-- (?:Boot|Reboot) |NVRM: loading NVIDIA UNIX")
_WORTH_READING = re.compile(r"NVRM|Xid|Linux version|^-- |_BOOT_ID")
_SECONDS = re.compile(r"^[0-9]{1,4},[0-9]{1,20},([0-9]{1,20}),|\[ *([0-9]{1,12}\.[0-9]{6})\]")
# How dmesg in its forms, /dev/kmsg, syslog and the journal mark a kernel's line, and words that only the kernel writes.
_DMESG_TIME = r" *\+?[0-9]+\.[0-9]{6}|\w+ \w+ +[0-9]+ [0-9:]{8} [0-9]{4}|\w+ ?[0-9]+ [0-9:]{5}"
_OF_THE_KERNEL = re.compile(
    rf"^\W{{0,4}}(?:<[0-9]+>|kern +:\w+ *: )?\[(?:{_DMESG_TIME})(?: < *[0-9.]+>)?\]"
    r"|^[0-9]{1,4},[0-9]+,[0-9]+,\S*;|^[0-9-]{10}T[0-9:]{8},[0-9]{6}[+-]"
    r'|\bkernel(?:\[0\])?: |"_TRANSPORT" ?: ?"kernel"|\bNVRM: |\bSXid \(|\bLinux version [0-9]',
    re.MULTILINE,
)
_FATAL = re.compile(r"\b(Non-?)?fatal\b", re.IGNORECASE)


def _address(text: str) -> str:
    return pci_address(f"{text}.0")


class _Tally:
    def __init__(self, earlier: KernelLog) -> None:
        self.xids = {(xid.address, xid.code, xid.fatal): xid for xid in earlier.xids}
        self.boards = {board.address: board for board in earlier.boards}
        self.read_to = earlier.read_to
        self._named_last = ""

    def read(self, line: str, seconds: float | None) -> None:
        if _FRESH_START.search(line):
            self.xids.clear()
        elif match := _XID.search(line):
            of_switch, address, code, words = match.groups()
            # The lines that carry an SXid on are no events of their own.
            if not (of_switch and words.startswith(("Severity", "Data"))):
                says = _FATAL.search(words) if of_switch or 144 <= int(code) <= 150 else None
                fatal = None if says is None else not says[1]
                self._add(
                    Xid(_address(address), int(code), words.strip()[:_QUOTED], seconds, 1, bool(of_switch), fatal)
                )
        elif match := _OFF_THE_BUS.search(line):
            if (_address(match[1]), _FELL_OFF, None) not in self.xids:
                self._add(Xid(_address(match[1]), _FELL_OFF, "GPU has fallen off the bus.", seconds))
        elif match := _IDENTITY.search(line):
            self._named_last = _address(match[1])
            self.boards[self._named_last] = Board(self._named_last, match[2])
        elif (match := _SERIAL.search(line)) and (address := _address(match[1]) if match[1] else self._named_last):
            self.boards[address] = replace(self.boards.get(address, Board(address)), serial=match[2])
        self.read_to = seconds or self.read_to

    def _add(self, xid: Xid) -> None:
        if xid.recovery_action == 0:
            # Nothing is needed any more: the GPU was reset.
            self.xids = {key: each for key, each in self.xids.items() if each.address != xid.address}
        elif (before := self.xids.pop((xid.address, xid.code, xid.fatal), None)) or len(self.xids) < _MOST_KINDS:
            self.xids[xid.address, xid.code, xid.fatal] = replace(xid, count=before.count + 1 if before else 1)


def has_kernel_line(text: str) -> bool:
    return bool(_OF_THE_KERNEL.search(text))


def tally(lines: Iterable[str], earlier: KernelLog | None = None) -> KernelLog:
    """Carries on from an `earlier` reading of the same log."""
    earlier = earlier or KernelLog()
    found, boot = _Tally(earlier), None
    for line in filter(_WORTH_READING.search, lines):
        if line.startswith("{"):
            with contextlib.suppress(ValueError, KeyError, RecursionError):
                entry = json.loads(line)
                if boot != (boot := entry.get("_BOOT_ID")):
                    found.xids.clear()
                line = str(entry["MESSAGE"])
        time = _SECONDS.search(line)
        seconds = None if time is None else int(time[1]) / 1e6 if time[1] else float(time[2])
        if earlier.read_to is None or (seconds or 0) > earlier.read_to:
            found.read(line, seconds)
    return KernelLog(tuple(found.xids.values()), tuple(found.boards.values()), found.read_to)


def _kmsg(path: Path) -> list[str]:
    """The device gives one record for each read, and says when the next has been overwritten."""
    kmsg, records = os.open(path, os.O_RDONLY | os.O_NONBLOCK), []
    try:
        while True:
            with contextlib.suppress(BrokenPipeError):
                records.append(os.read(kmsg, _LONGEST_RECORD))
                if not records[-1]:
                    break
    except BlockingIOError:
        pass
    finally:
        os.close(kmsg)
    return decode(b"".join(records)).splitlines()


def read_live(root: Path, earlier: KernelLog | None) -> KernelLog | None:
    """None without the right to read it."""
    with contextlib.suppress(OSError):
        return replace(tally(_kmsg(root / "dev/kmsg"), earlier), is_live=True)
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["journalctl", "--dmesg", "--quiet", "--no-pager", "--output=short-monotonic"]
        journal = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors=KEEP_BYTES, timeout=5, check=True
        )
        # To a user outside its group it shows nothing, and no error.
        if journal.stdout.strip():
            return replace(tally(journal.stdout.splitlines(), earlier), is_live=True)
    return None
