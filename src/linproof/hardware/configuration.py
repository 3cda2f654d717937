"""A node's configuration as one list of settings: its hardware, firmware and software, and the modes of its GPUs."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from linproof.core.text import count_of
from linproof.hardware.machine import Gpu, Machine
from linproof.hardware.nvidia.data_sheets import is_in_laptop
from linproof.hardware.readings import Platform, Readings

# The settings in which nodes are compared, by the name that a policy has for each, with its label.
COMPARED = {
    "gpu-model": "GPU model",
    "gpu-count": "GPU count",
    "server": "server model",
    "board": "mainboard",
    "cpu": "CPU model",
    "cpu-count": "CPU count",
    "memory": "memory",
    "dimms": "DIMM population",
    "nics": "NIC population",
    "ports": "count of active ports",
    "bios": "BIOS",
    "bmc": "BMC firmware",
    "vbios": "VBIOS",
    "nic-firmware": "NIC firmware",
    "microcode": "CPU microcode",
    "driver": "driver",
    "ofed": "OFED",
    "kernel": "kernel",
    "kernel-options": "kernel command line",
    "governor": "CPU governor",
    "power-limit": "power limit",
    "ecc": "ECC mode",
    "mig": "MIG mode",
    "persistence": "persistence mode",
    "compute-mode": "compute mode",
}
_IDENTITIES = {
    "serial": "server serial",
    "board-serial": "mainboard serial",
    "gpu-serial": "GPU serial",
    "nic-guid": "NIC GUID",
}
LABELS = COMPARED | _IDENTITIES
GROUPS = {
    "firmware": ("bios", "bmc", "vbios", "nic-firmware"),
    "software": ("driver", "ofed", "kernel", "kernel-options"),
    "hardware": ("gpu-model", "gpu-count", "server", "board", "cpu", "cpu-count", "memory", "nics"),
}
# Like nodes reserve slightly different amounts of memory. One DIMM of 96 is twice this share.
MEMORY_TOLERANCE = 0.005
_MOST_OPTIONS = 6


class Setting(msgspec.Struct, frozen=True):
    # A key of LABELS.
    name: str
    label: str
    value: str
    # "GPU 3", "mlx5_0", or "" for the node.
    part: str = ""
    # The `Gpu.key` of its GPU.
    gpu: str | None = None
    # Whether it names one part, as a serial does, and so is never drift.
    is_identity: bool = False
    # The value as a number, where like nodes agree on it only roughly.
    amount: float | None = None

    def agrees_with(self, other: "Setting") -> bool:
        """Return whether the two have the same value, as far as like nodes can."""
        if self.amount and other.amount:
            return math.isclose(self.amount, other.amount, rel_tol=MEMORY_TOLERANCE)
        return self.value == other.value


def contrast(name: str, value: str, other: str) -> str:
    """Return a value for showing beside another. Of a command line, that is only the options in which they differ."""
    if name != "kernel-options":
        return value
    own, others = set(value.split()), set(other.split())
    if added := sorted(own - others):
        return f"with {excerpt(name, ' '.join(added))}"
    return f"without {excerpt(name, ' '.join(sorted(others - own)))}"


def excerpt(name: str, value: str) -> str:
    """Return a value that fits in a line. A command line is cut after its first few options."""
    words = value.split() if name == "kernel-options" else [value]
    more = len(words) - _MOST_OPTIONS
    return " ".join(words[:_MOST_OPTIONS]) + (f" and {more} more" if more > 0 else "")


def model_name(gpu: Gpu) -> str | None:
    """Return the GPU's model, unless nvidia-smi's table has cut the name."""
    return None if gpu.name and gpu.name.endswith("...") else gpu.name


def _joined(*words: str | None) -> str | None:
    return " ".join(filter(None, words)) or None


def _counted(names: Iterable[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in sorted(Counter(names).items()))


def _on(flag: bool | None) -> str | None:
    return None if flag is None else "on" if flag else "off"


def gpu_count(machine: Machine) -> int:
    """Return the number of GPUs, or 0 if there are none or it is not known. The bus also shows those a job lacks."""
    listed = 0 if machine.is_excerpt else len(machine.gpus)
    return max(listed, len(machine.pci_gpus), machine.attached_gpus or 0)


def _cpu_count(machine: Machine) -> str | None:
    # Cores without a socket are only those that the process may use.
    if not machine.cores or machine.cores[0].socket is None:
        return None
    threads = sum(len(core.cpus) for core in machine.cores)
    return f"{count_of(len(machine.cores), 'core')} with {count_of(threads, 'thread')}"


def _adapter_models(machine: Machine) -> str | None:
    # Only a live reading has both, and only it shows that there is no adapter.
    if not (machine.platform and machine.system):
        return None
    models = _counted(each.model or each.board_id or "unknown model" for each in machine.platform.adapters)
    return models or (None if machine.nics else "none")


def _active_ports(machine: Machine) -> str | None:
    if not (machine.system and machine.system.ports):
        return None
    active = (port for port in machine.system.ports if port.state == "ACTIVE")
    return _counted(f"{port.gigabits:g} Gb/s" if port.gigabits else "unknown rate" for port in active) or "none"


def _node_values(machine: Machine, platform: Platform) -> dict[str, str | None]:
    system, options = machine.system, platform.kernel_options
    bios_date = platform.bios_date and f"({platform.bios_date})"
    return {
        "gpu-count": f"{count}" if (count := gpu_count(machine)) else None,
        "server": platform.product and _joined(platform.vendor, platform.product),
        "serial": platform.serial,
        "board": platform.board and _joined(platform.board_vendor, platform.board),
        "board-serial": platform.board_serial,
        "cpu": machine.cpu_model or platform.cpu_id,
        "cpu-count": _cpu_count(machine),
        "dimms": _counted(f"{size / 1024:g} GiB" for size in platform.dimms or ()),
        "nics": _adapter_models(machine),
        "ports": _active_ports(machine),
        "bios": platform.bios_version and _joined(platform.bios_version, bios_date),
        "bmc": platform.bmc_firmware,
        "microcode": platform.microcode,
        "driver": machine.driver_version,
        "ofed": platform.ofed,
        "kernel": platform.kernel or (system.kernel if system else None),
        "kernel-options": None if options is None else " ".join(options) or "(none)",
        "governor": platform.governor,
    }


def _gpu_values(gpu: Gpu) -> dict[str, str | None]:
    readings = gpu.readings or Readings()
    # A laptop moves the limit with its load.
    watts = None if is_in_laptop(gpu) else readings.power_limit_watts
    return {
        "gpu-model": model_name(gpu),
        "gpu-serial": gpu.serial,
        # nvidia-smi and /proc differ in the case of its hexadecimal digits.
        "vbios": readings.vbios and readings.vbios.upper(),
        "power-limit": f"{watts:.0f} W" if watts else None,
        "ecc": _on(readings.ecc),
        "mig": _on(readings.mig),
        "persistence": _on(readings.persistence),
        "compute-mode": gpu.compute_mode,
    }


def _settings(values: dict[str, str | None], part: str = "", gpu: str | None = None) -> Iterator[Setting]:
    return (Setting(name, LABELS[name], text, part, gpu, name in _IDENTITIES) for name, text in values.items() if text)


def gpu_part(gpu: Gpu) -> str:
    return f"GPU {gpu.index if gpu.index >= 0 else gpu.pci_address}"


def settings_of(machine: Machine) -> list[Setting]:
    """Return the settings that could be read: the node's, then each GPU's, then each NIC's."""
    platform = machine.platform or Platform()
    settings = list(_settings(_node_values(machine, platform)))
    if size := platform.memory_bytes:
        settings.append(Setting("memory", LABELS["memory"], f"{size / 2**30:,.1f} GiB", amount=size))
    for gpu in machine.gpus:
        settings += _settings(_gpu_values(gpu), gpu_part(gpu), gpu.key)
    for adapter in platform.adapters:
        settings += _settings({"nic-firmware": adapter.firmware, "nic-guid": adapter.guid}, adapter.name)
    return settings
