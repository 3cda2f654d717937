"""The GPUs that a list such as `0,2` or `GPU-8f3a,MIG-11c0` names."""

import re
from collections.abc import Mapping, Sequence

from linproof.core.errors import bad_usage
from linproof.hardware.machine import Gpu, Machine


def names_of_job(environment: Mapping[str, str]) -> tuple[str, ...]:
    """Return the job's GPUs in a prolog or epilog. Slurm numbers them for the whole node; a MIG device has a UUID."""
    visible = environment.get("CUDA_VISIBLE_DEVICES", "")
    listed = visible if "MIG-" in visible else environment.get("SLURM_JOB_GPUS") or visible
    return tuple(re.findall(r"(?<![\w-])(?:[0-9]+|(?:GPU|MIG)-[\w/-]+)", listed, re.ASCII))


def numbers_in(names: Sequence[str] | None) -> set[int] | None:
    """Return the names as GPU numbers, or None if one needs the driver to resolve it. A serial has more digits."""
    if names is None or not all(name.isdigit() and len(name) <= 4 for name in names):
        return None
    return set(map(int, names))


def _has_name(gpu: Gpu, name: str) -> bool:
    if numbers_in([name]):
        return gpu.index == int(name)
    uuids = (gpu.uuid, *(device.uuid for device in gpu.mig_devices or ()))
    is_uuid = name.startswith(("GPU-", "MIG-")) and any(uuid and uuid.startswith(name) for uuid in uuids)
    # nvidia-smi writes an address with a longer domain, and lspci with none.
    address = gpu.pci_address or "?"
    return is_uuid or name == gpu.serial or name.lower() in (address, address.zfill(16), address.removeprefix("0000:"))


def named_gpus(machine: Machine, names: Sequence[str]) -> list[Gpu]:
    return [gpu for gpu in machine.gpus if any(_has_name(gpu, name) for name in names)]


def unmatched(machine: Machine, names: Sequence[str]) -> list[str]:
    return [name for name in names if not named_gpus(machine, [name])]


def refuse_unmatched(machine: Machine, names: Sequence[str]) -> None:
    if absent := unmatched(machine, names):
        raise bad_usage("--gpus", f"The node shows no GPU {', '.join(absent)}.", "`linproof inventory` lists them.")
