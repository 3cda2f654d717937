"""The sections of an nvidia-bug-report.log, and the driver's files under /proc that it holds."""

import re
from collections.abc import Iterator, Sequence

from linproof.hardware.machine import NO_NUMBER, Gpu, Machine, pci_address
from linproof.hardware.readings import Platform, Readings
from linproof.hardware.saved_limits import check_count
from linproof.hardware.saved_output import Output, Source

TITLE = "Start of NVIDIA bug report log file"
_RULE = "_" * 20
# The first line of a section that describes the hardware. Others, such as old logs, may quote any program.
_WANTED = re.compile(rf"{TITLE}|\S*(?:nvidia-smi|lspci)\b|\*\*\* /proc/driver/nvidia/|=+NVSMI LOG")
_HEX_DUMP = re.compile(r"[0-9a-f]{2,3}: [0-9a-f]{2} ")
_VERSION = re.compile(r"NVRM version: .{0,80}? ([0-9]{3,4}\.[0-9.]{1,12}) ")
_HOST = re.compile(r"uname: Linux (\S{1,253}) ([0-9]\S{1,64} )?")
_FIELD = re.compile(r"(Model|GPU UUID|Video BIOS|Bus Location|Device Minor): (.{1,100})")


def hardware_lines(lines: Sequence[str]) -> list[str]:
    """Return the lines, with those that do not describe the hardware made empty, so that all keep their numbers."""
    kept: list[str] = []
    is_wanted: bool | None = None
    for line in lines:
        if line.startswith(_RULE):
            is_wanted = None
        elif is_wanted is None and line.strip():
            is_wanted = bool(_WANTED.match(line.strip()))
        kept.append(line if is_wanted and not _HEX_DUMP.match(line) else "")
    return kept


def _gpu(fields: dict[str, str]) -> Gpu:
    # For a GPU that it has not started, the driver writes question marks.
    known = {name: value for name, value in fields.items() if "?" not in value and value != "Unknown"}
    minor = known.get("Device Minor", "")
    return Gpu(
        NO_NUMBER,
        uuid=known.get("GPU UUID"),
        name=known.get("Model"),
        pci_address=pci_address(fields["Bus Location"]),
        minor=int(minor) if minor.isdecimal() else None,
        readings=Readings(vbios=known.get("Video BIOS")),
    )


def read_driver_files(lines: Sequence[str]) -> Iterator[Output]:
    """Read /proc/driver/nvidia/version and gpus/*/information, and a bug report's host name and kernel."""
    host, kernel, version, blocks = None, None, None, dict[int, dict[str, str]]()
    fields: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if found := _FIELD.fullmatch(line):
            if found[1] == "Model":
                blocks[number] = fields = {}
            fields[found[1]] = found[2]
        elif found := _HOST.match(line):
            host, kernel = found[1], found[2]
        elif found := _VERSION.match(line):
            version = found[1]
    gpus = {number: _gpu(block) for number, block in blocks.items() if "Bus Location" in block}
    check_count(len(gpus), "GPUs")
    if gpus or version or host:
        platform = Platform(kernel=kernel.strip()) if kernel else None
        machine = Machine(host, gpus=tuple(gpus.values()), driver_version=version, platform=platform)
        yield Output(Source.DRIVER_FILES, machine, gpu_lines=tuple(gpus))
