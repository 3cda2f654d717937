"""The changes that bring a GPU's settings and the host's set-up in line with the policy."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from linproof.core.finding import Finding
from linproof.hardware.machine import Gpu, describe_gpu
from linproof.hardware.readings import Readings
from linproof.health.rules import host
from linproof.health.rules.settings import CLOCK_STEP_MHZ
from linproof.health.rules.views import NodeView
from linproof.policy.site import GpuPolicy

Value: TypeAlias = bool | float | str | None
Command: TypeAlias = tuple[str, ...]


class Change(msgspec.Struct, frozen=True):
    # A key of the policy's [gpu] table, or the name of one of the node's checks.
    setting: str
    subject: str
    what: str
    commands: tuple[Command, ...] = ()
    # One of linproof's own files. Before the commands run it is given this text, or is removed if there is none.
    file: str | None = None
    text: str | None = None
    needs: Literal["reboot", "bios"] | None = None
    lost_at_reboot: bool = False
    # Whether --apply leaves it to the admin, because it edits other files or could stop the node from booting.
    by_hand: bool = False
    # For a GPU's setting: the GPU's UUID, and the old and new values.
    gpu: str | None = None
    old: Value = None
    new: Value = None

    @property
    def script(self) -> tuple[str, ...]:
        """The change as lines for a root shell."""
        writer = "rm -f" if self.text is None else shlex.join(["printf", r"%s\n", *self.text.splitlines()]) + " >"
        written = [f"{writer} {shlex.quote(self.file)}"] if self.file else []
        return *written, *map(shlex.join, self.commands)


class Saved(msgspec.Struct, frozen=True):
    setting: str
    gpu: str | None
    # For a change to the host, this is the file's old text, or None if there was no file.
    old: Value
    new: Value
    boot_id: str | None
    # Seconds since 1970.
    time: float

    def validate(self) -> None:
        """Raise KeyError or ValueError if the setting or its old value is unknown."""
        smi_arguments(self.setting, self.old) if self.gpu else _OWN_FILES[self.setting]


class _Setting(NamedTuple):
    title: str
    flag: str
    # The field of `Readings` that holds its value. NVML does not report locked clocks.
    reading: str | None
    unit: str = ""
    survives_reboot: bool = False


# Persistence comes first: without it, the driver forgets the others when its last client exits.
SETTINGS = {
    "persistence": _Setting("persistence mode", "-pm", "persistence"),
    "ecc": _Setting("ECC", "-e", "ecc_after_reset", survives_reboot=True),
    "mig": _Setting("MIG", "-mig", "mig"),
    "compute_mode": _Setting("compute mode", "-c", "compute_mode"),
    "power_limit_watts": _Setting("power limit", "-pl", "set_power_limit_watts", " W"),
    "clock_mhz": _Setting("clock", "-lgc", None, " MHz"),
    "memory_clock_mhz": _Setting("memory clock", "-lmc", None, " MHz"),
    "accounting": _Setting("accounting", "-am", "accounting"),
}
_COMPUTE_MODES = {"default": "DEFAULT", "exclusive": "EXCLUSIVE_PROCESS", "prohibited": "PROHIBITED"}
# The clocks that linproof has locked during this boot, by UUID and setting.
Locks = Mapping[tuple[str, str], Value]
# The files that --apply writes, by the change's setting.
_OWN_FILES = {
    "forbidden-modules": "/etc/modprobe.d/linproof-forbidden.conf",
    "uvm": "/etc/modules-load.d/linproof-uvm.conf",
    "gpudirect-rdma": "/etc/modules-load.d/linproof-peermem.conf",
}
_FAMILIES = {"debian": "debian", "ubuntu": "debian", "rhel": "rhel", "fedora": "rhel", "suse": "suse", "sles": "suse"}
_INITRAMFS: dict[str | None, tuple[Command, ...]] = {
    "debian": (("update-initramfs", "-u", "-k", "all"),),
    "rhel": (("dracut", "--force", "--regenerate-all"),),
    "suse": (("dracut", "--force", "--regenerate-all"),),
}


def smi_arguments(key: str, value: Value) -> Command:
    setting = SETTINGS[key]
    if value is None:
        return (setting.flag.replace("-l", "-r"),)
    word = _COMPUTE_MODES[value] if isinstance(value, str) else f"{value:g}"
    return setting.flag, word if setting.reading else f"{word},{word}"


def _shown(key: str, value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unlocked" if value is None else value if isinstance(value, str) else f"{value:g}{SETTINGS[key].unit}"


def _present(gpu: Gpu, key: str, locks: Locks) -> Value:
    if (reading := SETTINGS[key].reading) is None:
        return locks.get((gpu.key, key))
    value: Value = gpu.compute_mode if key == "compute_mode" else getattr(gpu.readings, reading, None)
    # A saved file may hold only the value in force, and not the value that was set.
    fallback = {"power_limit_watts": "power_limit_watts", "ecc": "ecc"}.get(key, reading)
    return getattr(gpu.readings, fallback, None) if value is None else value


def setting_change(host: str, gpu: Gpu, key: str, value: Value, locks: Locks) -> Change | None:
    """Return the change that sets this value, or None if it is already set or the GPU has no such setting."""
    setting, old, readings = SETTINGS[key], _present(gpu, key, locks), gpu.readings or Readings()
    clock = {"clock_mhz": readings.sm_clock_mhz, "memory_clock_mhz": readings.memory_clock_mhz}.get(key)
    # A GPU reset or a driver reload silently removes a lock.
    is_unlocked = clock and isinstance(value, int | float) and clock > value + CLOCK_STEP_MHZ
    if (old is None and setting.reading) or (old == value and not is_unlocked):
        return None
    before = "" if old in (None, value) else f", from {_shown(key, old)}"
    return Change(
        setting=key,
        subject=describe_gpu(host, gpu),
        what=f"{setting.title} to {_shown(key, value)}{before}",
        commands=(("nvidia-smi", "-i", gpu.key, *smi_arguments(key, value)),),
        needs="reboot" if key == "ecc" and value != readings.ecc else None,
        lost_at_reboot=not setting.survives_reboot,
        # Switching MIG destroys or needs MIG devices, and the policy does not describe their layout.
        by_hand=key == "mig",
        gpu=gpu.key,
        old=old,
        new=value,
    )


def wanted_settings(policy: GpuPolicy) -> dict[str, Value]:
    return {key: value for key in SETTINGS if (value := getattr(policy, key)) is not None}


def out_of_range(host: str, gpu: Gpu, policy: GpuPolicy) -> Iterator[Finding]:
    readings = gpu.readings or Readings()
    ranges = {
        "power_limit_watts": (readings.min_power_limit_watts, readings.max_power_limit_watts),
        "clock_mhz": (None, gpu.max_clock_mhz),
        "memory_clock_mhz": (None, readings.max_memory_clock_mhz),
    }
    for key, (least, most) in ranges.items():
        if (value := getattr(policy, key)) and most and not (least or 0) <= value <= most:
            accepted = (f"from {least:g} " if least else "up ") + f"to {_shown(key, most)}"
            evidence = f"The policy's {key} is {value:g}, and this card accepts {accepted}."
            yield Finding("out-of-range", "fail", describe_gpu(host, gpu), evidence, "Correct the policy.")


def _family(node: NodeView) -> str | None:
    names = node.machine.system.distribution if node.machine.system else ()
    return next((_FAMILIES[name] for name in names if name in _FAMILIES), None)


def _block_modules(node: NodeView) -> Change:
    named = ("nouveau", *(node.policy.forbidden_modules or ()))
    names = list(dict.fromkeys(name for name in named if re.fullmatch(r"[\w-]+", name, re.ASCII)))
    commands = _INITRAMFS.get(_family(node), ())
    what = f"keep {', '.join(names)} from loading" + ("" if commands else ", and rebuild the initramfs")
    text = "".join(f"blacklist {name}\n" for name in names) + "options nouveau modeset=0\n"
    file = _OWN_FILES["forbidden-modules"]
    return Change("forbidden-modules", node.host, what, commands, file, text, needs="reboot", by_hand=not commands)


def _load_module(node: NodeView, setting: str, module: str) -> Change:
    what, commands = f"load {module}, now and at boot", (("modprobe", module),)
    return Change(setting, node.host, what, commands, _OWN_FILES[setting], f"{module}\n")


def device_node_commands(node: NodeView) -> tuple[Command, ...]:
    minors = [word for gpu in node.machine.gpus if gpu.minor is not None for word in ("-c", str(gpu.minor))]
    return ("nvidia-modprobe", "-c", "255", *minors), ("nvidia-modprobe", "-u", "-c", "0")


def _kernel_option(node: NodeView, setting: str, option: str) -> Change:
    edit = ("sed", "-i", f's/^GRUB_CMDLINE_LINUX="/&{option} /', "/etc/default/grub")
    commands: dict[str | None, tuple[Command, ...]] = {
        "debian": (edit, ("update-grub",)),
        "rhel": (("grubby", "--update-kernel=ALL", f"--args={option}"),),
        "suse": (edit, ("grub2-mkconfig", "-o", "/boot/grub2/grub.cfg")),
    }
    what = f"add {option} to the kernel's command line"
    return Change(setting, node.host, what, commands.get(_family(node), ()), needs="reboot", by_hand=True)


def host_changes(node: NodeView, findings: list[Finding]) -> Iterator[Change]:
    """Yield the change that corrects each finding about the host, with the commands of its distribution."""
    found = {finding.id for finding in findings}
    if found & {"module-forbidden", "nouveau-not-blocked"}:
        yield _block_modules(node)
    if "uvm-not-loaded" in found:
        yield _load_module(node, "uvm", "nvidia_uvm")
    if "device-nodes-missing" in found:
        has_tool = node.system.has_nvidia_modprobe
        what = ("" if has_tool else "install the driver's nvidia-modprobe, and ") + "make the device nodes"
        commands = device_node_commands(node)
        yield Change("device-nodes", node.host, what, commands, lost_at_reboot=True, by_hand=not has_tool)
    if "gpudirect-missing" in found:
        yield _load_module(node, "gpudirect-rdma", "nvidia_peermem")
    if "bar-unassigned" in found:
        yield Change("bars", node.host, "enable Above 4G Decoding (64-bit BARs)", needs="bios", by_hand=True)
    if "pcie-acs" in found:
        commands = tuple(("setpci", "-s", each, "ECAP_ACS+0x6.w=0000") for each in host.redirecting_bridges(node))
        what = "switch ACS off; these commands do so until the next boot"
        yield Change("acs", node.host, what, commands, needs="bios", lost_at_reboot=True, by_hand=True)
    if "iommu-translates" in found:
        yield _kernel_option(node, "iommu", "iommu=pt")
    if "pci-errors-unreported" in found:
        what = "hand PCIe error reporting (AER) to the operating system, in place of firmware first"
        yield Change("error-reporting", node.host, what, needs="bios", by_hand=True)


def undo_change(node: NodeView, saved: Saved) -> Change | None:
    if saved.gpu is None:
        file, text = _OWN_FILES[saved.setting], None if saved.old is None else str(saved.old)
        commands = _INITRAMFS.get(_family(node), ()) if saved.setting == "forbidden-modules" else ()
        what = f"remove {file}" if text is None else f"restore {file}"
        return Change(saved.setting, node.host, what, commands, file, text)
    gpu = next(gpu for gpu in node.machine.gpus if gpu.key == saved.gpu)
    # A clock's current lock is not known, so the saved value is always set.
    return setting_change(node.host, gpu, saved.setting, saved.old, {(gpu.key, saved.setting): "its lock"})
