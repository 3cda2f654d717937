"""What each Xid means. Meanings and first actions follow NVIDIA's catalogue; the classes are our reading of it."""

from typing import Literal, NamedTuple

from linproof.core.finding import Severity


class Meaning(NamedTuple):
    kind: Literal["application", "driver", "hardware", "notice", "unknown"]
    severity: Severity
    words: str
    action: str


RESET = "Drain the node and reset the GPU: nvidia-smi -r -i {gpu}."
REPLACE = "Drain the node and have the board replaced."
_DEBUG = "Debug the program, with compute-sanitizer. Test the GPU only if unrelated programs fail too."
_RESTART = "Restart the job. If it comes back, run: linproof check --level extended"
_NOTHING = ""

_TABLE = {
    (8,): Meaning("application", "info", "a channel stalled", _DEBUG),
    (11, 25): Meaning("application", "info", "a bad command stream", _DEBUG),
    (32,): Meaning("application", "info", "a bad command stream", "Restart the job. If it recurs, check PCIe."),
    (13,): Meaning("application", "info", "an engine exception, such as an access out of range", _DEBUG),
    (31,): Meaning("application", "info", "a page fault on the GPU", _DEBUG),
    (43,): Meaning("application", "info", "a channel was stopped after a program's fault", _NOTHING),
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
    (95,): Meaning("hardware", "fail", "a memory error that was not confined", f"{RESET} Distrust all its jobs."),
    (110,): Meaning("hardware", "fail", "a security fault", RESET),
    (119, 120): Meaning(
        "hardware", "fail", "the GSP firmware timed out or failed", f"{RESET} Power-cycle if it comes back."
    ),
    (121,): Meaning("hardware", "info", "a corrected error on the C2C link", "If it recurs, tell the vendor."),
    (136,): Meaning("hardware", "fail", "link training failed", f"{RESET} Inspect the link."),
    (140,): Meaning("hardware", "fail", "an ECC error that the driver could not recover", RESET),
    (143,): Meaning("hardware", "fail", "the GPU failed to initialise", RESET),
    (*range(144, 151),): Meaning("hardware", "fail", "a fatal NVLink fault", f"{RESET} Inspect the link."),
    (156,): Meaning("hardware", "fail", "a compute unit was retired", RESET),
    (157,): Meaning("hardware", "fail", "a compute unit could not be retired", "Report the board to the vendor."),
    (158,): Meaning("hardware", "fail", "a fatal timeout", RESET),
    (160, 161): Meaning("hardware", "warn", "a memory channel was due to be retired", "Ask the vendor."),
    (167,): Meaning("hardware", "fail", "a fatal PCIe timeout", RESET),
    (168,): Meaning("hardware", "fail", "memory capacity was reduced", RESET),
    (169,): Meaning("hardware", "fail", "the security processor halted", RESET),
    (45,): Meaning("notice", "info", "channels were torn down, after a kill or another Xid", _NOTHING),
    (63,): Meaning("notice", "info", "a row remap or page retirement was recorded", "A reset puts it in force."),
    (93,): Meaning("notice", "info", "the InfoROM's write budget was exceeded", _NOTHING),
    (154,): Meaning("notice", "info", "the recovery action changed", _NOTHING),
    (162, 163, 164, 165): Meaning("notice", "info", "a change in power smoothing", _NOTHING),
}
_MEANINGS = {code: meaning for codes, meaning in _TABLE.items() for code in codes}
_UNKNOWN = Meaning("unknown", "warn", "a code that linproof does not know", "Look it up in NVIDIA's Xid catalogue.")
_NONFATAL_NVLINK = Meaning("hardware", "info", "an NVLink fault that was not fatal", _NOTHING)
# These mean nothing, unless they repeat.
_HARMLESS_ONCE, _REPEATED = (32, 37, 38, 44, 121), 3

ALWAYS_FATAL_SXIDS = (12020, 22003, 22011, *range(23001, 23018))
SXID_TOO_HOT, SXID_COOLED = 10004, 10005

# By NVML's number, which Xid 154 uses too.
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
