"""The values that a policy fixes for a node's settings, and whether a setting has such a value."""

import re
from typing import Any

from linproof.hardware.configuration import Setting
from linproof.policy.site import NodePolicy

# The key of [node] for each setting.
NODE_KEYS = {
    "driver": "driver",
    "bios": "bios",
    "bmc": "bmc",
    "nic-firmware": "nic_firmware",
    "microcode": "microcode",
    "ofed": "ofed",
    "kernel": "kernel",
    "kernel-options": "kernel_options",
    "cpu": "cpu_model",
    "governor": "governor",
    "memory": "memory_gib",
}


def pinned(policy: NodePolicy, name: str) -> Any:
    """Return what the policy requires of a setting, or None."""
    return (getattr(policy, NODE_KEYS[name]) or None) if name in NODE_KEYS else None


def _is_version(version: str, wanted: str) -> bool:
    """Return whether it is this version, or begins with its parts: 6.8 is a prefix of 6.8.0-45, and not of 6.80."""
    return bool(re.match(rf"{re.escape(wanted)}(?![0-9a-z])", version, re.IGNORECASE))


def lacking_options(setting: Setting, wanted: tuple[str, ...]) -> list[str]:
    """Return the wanted options that are not on the kernel's command line."""
    present = set(setting.value.replace("-", "_").split())
    return [option for option in wanted if option.replace("-", "_") not in present]


def satisfies(setting: Setting, wanted: Any) -> bool:
    match setting.name:
        case "memory":
            return bool((setting.amount or 0) >= wanted * 2**30)
        case "kernel-options":
            return not lacking_options(setting, wanted)
        case "nic-firmware":
            return any(_is_version(setting.value, each) for each in wanted)
        case "cpu":
            words, name = (" ".join(re.findall(r"\w+", text.lower())) for text in (wanted, setting.value))
            return f" {words} " in f" {name} "
        case "governor":
            return bool(setting.value == wanted)
    return _is_version(setting.value, wanted)
