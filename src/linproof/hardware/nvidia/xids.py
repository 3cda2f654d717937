"""The driver's lines in the kernel's log, and what each Xid means.

The meanings and first actions follow NVIDIA's catalogue. The kinds and severities are linproof's own.
"""

import re
from typing import Literal, NamedTuple

from msgspec.structs import replace

from linproof.core.finding import Severity
from linproof.hardware.machine import pci_address
from linproof.hardware.readings import Board, KernelLog, Xid

# Regular expressions for a line that may come from the driver, and for one that certainly does.
MAYBE_DRIVER_LINE, DRIVER_LINE = r"NVRM|Xid", r"\bNVRM: |\bSXid \("
_ADDRESS = r"(?:PCI:)?([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.[0-7])?"
_XID = re.compile(rf"\b(S?)Xid \({_ADDRESS}[^)]{{0,40}}\): ([0-9]{{1,5}}),? *(.*)")
_OFF_THE_BUS = re.compile(rf"NVRM: (?:GPU (?:at )?|The NVIDIA GPU ){_ADDRESS}(?:: GPU)? has fallen off the bus")
_IDENTITY = re.compile(rf"NVRM: GPU at {_ADDRESS}: (GPU-[0-9a-fA-F-]+)")
_SERIAL = re.compile(rf"NVRM: GPU (?:Board Serial Number:|{_ADDRESS}: GPU serial number is) ([0-9]+)")
_FATAL = re.compile(r"\b(Non-?)?fatal\b", re.IGNORECASE)
FELL_OFF, _NVLINK_FAULTS = 79, range(144, 151)
_MOST_RECORDS, _QUOTED_CHARACTERS = 4096, 200


class Meaning(NamedTuple):
    kind: Literal["application", "driver", "hardware", "notice", "unknown"]
    severity: Severity
    words: str
    action: str = ""


RESET = "Drain the node and reset the GPU: nvidia-smi -r -i {gpu}."
REPLACE = "Drain the node and have the board replaced."
_DEBUG = "Debug the program, with compute-sanitizer. Test the GPU only if unrelated programs fail too."
_RESTART = "Restart the job. If it comes back, run: linproof check --level extended"

_TABLE = {
    (8,): Meaning("application", "info", "a channel stalled", _DEBUG),
    (11, 25): Meaning("application", "info", "a bad command stream", _DEBUG),
    (32,): Meaning("application", "info", "a bad command stream", "Restart the job. If it recurs, check PCIe."),
    (13,): Meaning("application", "info", "an engine exception, such as an access out of range", _DEBUG),
    (31,): Meaning("application", "info", "a page fault on the GPU", _DEBUG),
    (43,): Meaning("application", "info", "a channel was stopped after a program's fault"),
    (69,): Meaning("application", "info", "a graphics class error", _DEBUG),
    (137,): Meaning("application", "info", "an NVLink privilege fault", "Debug the program's peer access."),
    (37, 38): Meaning("driver", "info", "a firmware error", _RESTART),
    (44,): Meaning("driver", "info", "a fault while switching context", _RESTART),
    (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)): Meaning(
        "driver", "warn", "a copy engine fault", _RESTART
    ),
    (68, 82, 83, 84): Meaning("driver", "warn", "a video or JPEG decoder fault", _RESTART),
    (109,): Meaning("driver", "warn", "a context switch timed out, which a program can cause", RESET),
    (151,): Meaning("driver", "fail", "key rotation failed", "Restart the virtual machine."),
    (155,): Meaning("driver", "fail", "an NVLink error raised by software", RESET),
    (159,): Meaning("driver", "warn", "an error on the CPU link, with no data lost", "Check unified memory."),
    (46,): Meaning("hardware", "fail", "the GPU timed out", RESET),
    (48, 171, 172): Meaning("hardware", "fail", "an uncorrectable ECC error", f"{RESET} Then check again."),
    (54,): Meaning("hardware", "fail", "auxiliary power is missing", "Check the GPU's power cables."),
    (62,): Meaning("hardware", "fail", "an on-board controller halted", RESET),
    (64,): Meaning("hardware", "fail", "a row remap or page retirement failed", f"{RESET} Then replace the board."),
    (74,): Meaning("hardware", "fail", "an NVLink fault", f"{RESET} Inspect both ends of the link."),
    (79,): Meaning(
        "hardware",
        "fail",
        "the GPU fell off the bus",
        "Drain and reboot the node. Inspect the board's power, cooling and seating.",
    ),
    (80,): Meaning("hardware", "warn", "command data failed its checksum", _RESTART),
    (92,): Meaning("hardware", "warn", "many corrected ECC errors", "Run: linproof check --level extended"),
    (94,): Meaning("hardware", "warn", "a memory error confined to one program", "Restart that job."),
    (95,): Meaning(
        "hardware", "fail", "a memory error that was not confined", f"{RESET} Do not trust the results of its jobs."
    ),
    (110,): Meaning("hardware", "fail", "a security fault", RESET),
    (119, 120): Meaning(
        "hardware", "fail", "the GSP firmware timed out or failed", f"{RESET} Power-cycle if it comes back."
    ),
    (121,): Meaning("hardware", "info", "a corrected error on the C2C link", "If it recurs, tell the vendor."),
    (136,): Meaning("hardware", "fail", "link training failed", f"{RESET} Inspect the link."),
    (140,): Meaning("hardware", "fail", "an ECC error that the driver could not recover", RESET),
    (143,): Meaning("hardware", "fail", "the GPU failed to initialise", RESET),
    (*_NVLINK_FAULTS,): Meaning("hardware", "fail", "a fatal NVLink fault", f"{RESET} Inspect the link."),
    (156,): Meaning("hardware", "fail", "a compute unit was retired", RESET),
    (157,): Meaning("hardware", "fail", "a compute unit could not be retired", "Report the board to the vendor."),
    (158,): Meaning("hardware", "fail", "a fatal timeout", RESET),
    (160, 161): Meaning("hardware", "warn", "a memory channel was due to be retired", "Ask the vendor."),
    (167,): Meaning("hardware", "fail", "a fatal PCIe timeout", RESET),
    (168,): Meaning("hardware", "fail", "memory capacity was reduced", RESET),
    (169,): Meaning("hardware", "fail", "the security processor halted", RESET),
    (45,): Meaning("notice", "info", "channels were torn down, after a kill or another Xid"),
    (63,): Meaning(
        "notice", "info", "a row remap or page retirement was recorded", "It takes effect at the next reset."
    ),
    (93,): Meaning("notice", "info", "the InfoROM's write budget was exceeded"),
    (154,): Meaning("notice", "info", "the recovery action changed"),
    (162, 163, 164, 165): Meaning("notice", "info", "a change in power smoothing"),
}
_MEANINGS = {code: meaning for codes, meaning in _TABLE.items() for code in codes}
_UNKNOWN = Meaning("unknown", "warn", "a code that linproof does not know", "Look it up in NVIDIA's Xid catalogue.")
_NONFATAL_NVLINK = Meaning("hardware", "info", "an NVLink fault that was not fatal")
# These are harmless unless they repeat.
_HARMLESS_ONCE, _REPEATED = (32, 37, 38, 44, 121), 3

ALWAYS_FATAL_SXIDS = (12020, 22003, 22011, *range(23001, 23018))
SXID_TOO_HOT, SXID_COOLED = 10004, 10005

# The description and the fix of each action, by NVML's number, which Xid 154 uses too.
RECOVERY_ACTIONS = {
    1: ("a reset of the GPU", RESET),
    2: ("a reboot of the node", "Drain and reboot the node."),
    3: ("an end to peer-to-peer traffic", "Drain the node, and check again when it is idle."),
    4: ("a drain and then a reset", RESET),
    5: ("a recovery of the IMEX domain", "Drain the domain's nodes, and restart nvidia-imex on them."),
    6: ("a reset of the bus", "Drain the node, and reset the GPU's PCI bus or reboot."),
    7: ("a reboot of the system", "Drain and reboot the node."),
}


def meaning_of(code: int, count: int = 1, fatal: bool | None = None) -> Meaning:
    meaning = _NONFATAL_NVLINK if fatal is False else _MEANINGS.get(code, _UNKNOWN)
    return meaning._replace(severity="warn") if code in _HARMLESS_ONCE and count >= _REPEATED else meaning


class LogReader:
    """Collects Xids, SXids and the identities of boards from the driver's lines, on top of an earlier reading."""

    def __init__(self, earlier: KernelLog) -> None:
        self.xids = {(xid.address, xid.code, xid.fatal): xid for xid in earlier.xids}
        self.boards = {board.address: board for board in earlier.boards}
        self._last_address = ""

    def read(self, line: str, seconds: float | None) -> None:
        if "NVRM: loading NVIDIA UNIX" in line:
            self.xids.clear()
        elif match := _XID.search(line):
            is_switch, address, code, text = bool(match[1]), _address(match[2]), int(match[3]), match[4]
            # The continuation lines of an SXid are not new events.
            if not (is_switch and text.startswith(("Severity", "Data"))):
                stated = _FATAL.search(text) if is_switch or code in _NVLINK_FAULTS else None
                fatal = None if stated is None else not stated[1]
                self._add(Xid(address, code, text.strip()[:_QUOTED_CHARACTERS], seconds, 1, is_switch, fatal))
        elif match := _OFF_THE_BUS.search(line):
            if (_address(match[1]), FELL_OFF, None) not in self.xids:
                self._add(Xid(_address(match[1]), FELL_OFF, "GPU has fallen off the bus.", seconds))
        elif match := _IDENTITY.search(line):
            self._last_address = _address(match[1])
            self.boards[self._last_address] = Board(self._last_address, match[2])
        elif (match := _SERIAL.search(line)) and (address := _address(match[1]) if match[1] else self._last_address):
            self.boards[address] = replace(self.boards.get(address, Board(address)), serial=match[2])

    def _add(self, xid: Xid) -> None:
        if xid.recovery_action == 0:
            # The GPU needs no more recovery, so it has been reset.
            self.xids = {key: each for key, each in self.xids.items() if each.address != xid.address}
        elif (before := self.xids.pop((xid.address, xid.code, xid.fatal), None)) or len(self.xids) < _MOST_RECORDS:
            self.xids[xid.address, xid.code, xid.fatal] = replace(xid, count=before.count + 1 if before else 1)


def _address(text: str) -> str:
    return pci_address(f"{text}.0")
