"""The server's model, firmware and system software, as Linux shows them. Only the serials need root."""

import queue
import re
import socket
import threading
from pathlib import Path

from linproof.hardware import deadline, limits
from linproof.hardware.kernel_options import comparable_options
from linproof.hardware.readings import Adapter, Platform
from linproof.hardware.sysfs import first_cpu, read, read_number

# The fields of `Platform` that come from the firmware's DMI tables, with the kernel's name for each.
_DMI_FILES = {
    "vendor": "sys_vendor",
    "product": "product_name",
    "serial": "product_serial",
    **{name: name for name in ("board_vendor", "board_serial", "bios_vendor", "bios_version", "bios_date")},
    "board": "board_name",
}
_PLACEHOLDER = re.compile(
    r"to be filled.*|default string|not (specified|applicable|available)|none|n/?a|unknown|0*|0?1234567890?"
    r"|(system|base ?board) (manufacturer|product name|serial number)",
    re.IGNORECASE,
)
# Older kernels give their own mlx5 driver this version. Newer ones give it none.
_INBOX_VERSION = "5.0-0"


def dmi_text(text: str | None) -> str | None:
    """Return a DMI string, or None if the maker has left a placeholder in it."""
    text = " ".join((text or "").split())
    return None if _PLACEHOLDER.fullmatch(text) else text


def _adapters(root: Path) -> tuple[Adapter, ...]:
    """Return the RDMA adapters, without virtual functions. Those come and go, and run their adapter's firmware."""
    folders = sorted((root / "sys/class/infiniband").glob("*"))
    return tuple(
        Adapter(folder.name, *(read(folder / name) or None for name in ("hca_type", "board_id", "fw_ver", "node_guid")))
        for folder in folders
        if not (folder / "device/physfn").exists()
    )


def _ofed(root: Path) -> str | None:
    """Return the version of the loaded driver. `ofed_info` gives that of the installed packages, which may differ."""
    modules = root / "sys/module"
    if (version := read(modules / "mlx5_core/version")) and version != _INBOX_VERSION:
        return version
    return "inbox" if any((modules / name).exists() for name in ("mlx5_core", "ib_core")) else None


def _cpu_id(cpu: dict[str, str]) -> str | None:
    """Return what Arm and POWER CPUs give in place of a model's name."""
    if "CPU part" in cpu:
        return f"implementer {cpu.get('CPU implementer')}, part {cpu['CPU part']}"
    return cpu.get("cpu")


def _governors(root: Path) -> str | None:
    files = (root / "sys/devices/system/cpu").glob("cpu[0-9]*/cpufreq/scaling_governor")
    return " and ".join(sorted(set(filter(None, map(read, files))))) or None


def _dimms(root: Path) -> tuple[int, ...] | None:
    controllers = root / "sys/devices/system/edac/mc"
    files = (*controllers.glob("mc*/dimm*/size"), *controllers.glob("mc*/rank*/size"))
    return tuple(sorted(filter(None, map(read_number, files)))) or None


def read_platform(root: Path) -> Platform:
    """Read all but the BMC's firmware."""
    cpu, command_line = first_cpu(root), read(root / "proc/cmdline")
    return Platform(
        **{field: dmi_text(read(root / "sys/class/dmi/id" / file)) for field, file in _DMI_FILES.items()},
        ofed=_ofed(root),
        kernel=read(root / "proc/sys/kernel/osrelease"),
        kernel_options=None if command_line is None else comparable_options(command_line, socket.gethostname()),
        cpu_id=_cpu_id(cpu),
        microcode=cpu.get("microcode"),
        governor=_governors(root),
        memory_bytes=limits.total_bytes(root),
        dimms=_dimms(root),
        adapters=_adapters(root),
    )


def _bmc_firmware(bmc: Path) -> str | None:
    # The kernel leaves out the leading zero of the minor number, which ipmitool and the makers write.
    if not (version := re.fullmatch(r"([0-9]+)\.([0-9a-f]+)", read(bmc / "firmware_revision") or "")):
        return None
    # Many makers put the rest of their version in four more bytes. The kernel gives the last of them first.
    more = "".join(reversed(re.findall(r"0x(\w\w)", read(bmc / "aux_firmware_revision") or "")))
    return f"{version[1]}.{version[2]:0>2}" + (f" ({more})" if more.strip("0") else "")


def read_bmc_firmware(root: Path, seconds: float) -> str | None:
    """Return the BMC's version, for which the kernel asks it in band, or None if it takes longer than `seconds`.

    A BMC that hangs must not hold up the probe, or it would be taken for a stuck GPU driver.
    """
    if not (bmcs := sorted((root / "sys/devices/platform").glob("ipmi_bmc.*"))):
        return None
    answers = queue.SimpleQueue[str | None]()

    def ask() -> None:
        deadline.disown_thread()
        answers.put(_bmc_firmware(bmcs[0]))

    threading.Thread(target=ask, daemon=True).start()
    try:
        return answers.get(timeout=seconds)
    except queue.Empty:
        return None
