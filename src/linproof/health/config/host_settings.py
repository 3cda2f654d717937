"""What mends each finding about the host, on its distribution."""

import re
from collections.abc import Iterator

from linproof.core.finding import Finding
from linproof.health.config.changes import Change, Command
from linproof.health.rules import host
from linproof.health.rules.views import NodeView

# The files that --apply writes, by the change's setting.
OWN_FILES = {
    "forbidden-modules": "/etc/modprobe.d/linproof-forbidden.conf",
    "uvm": "/etc/modules-load.d/linproof-uvm.conf",
    "gpudirect-rdma": "/etc/modules-load.d/linproof-peermem.conf",
}
_FAMILIES = {"debian": "debian", "ubuntu": "debian", "rhel": "rhel", "fedora": "rhel", "suse": "suse", "sles": "suse"}
_INITRAMFS: dict[str | None, Command] = {
    "debian": ("update-initramfs", "-u", "-k", "all"),
    "rhel": ("dracut", "--force", "--regenerate-all"),
    "suse": ("dracut", "--force", "--regenerate-all"),
}


def _family(node: NodeView) -> str | None:
    names = node.machine.system.distribution if node.machine.system else ()
    return next((_FAMILIES[name] for name in names if name in _FAMILIES), None)


def initramfs_commands(node: NodeView) -> tuple[Command, ...]:
    return (command,) if (command := _INITRAMFS.get(_family(node))) else ()


def _block_modules(node: NodeView) -> Change:
    named = ("nouveau", *(node.policy.forbidden_modules or ()))
    names = list(dict.fromkeys(name for name in named if re.fullmatch(r"[\w-]+", name, re.ASCII)))
    commands = initramfs_commands(node)
    return Change(
        "forbidden-modules",
        node.host,
        f"keep {', '.join(names)} from loading" + ("" if commands else ", and rebuild the initramfs"),
        commands,
        OWN_FILES["forbidden-modules"],
        (*(f"blacklist {name}" for name in names), "options nouveau modeset=0"),
        needs="reboot",
        by_hand=not commands,
    )


def _load_module(node: NodeView, setting: str, module: str) -> Change:
    commands = (("modprobe", module),)
    return Change(setting, node.host, f"load {module}, now and at boot", commands, OWN_FILES[setting], (module,))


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
