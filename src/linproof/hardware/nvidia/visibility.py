"""Which GPUs a list of names selects, and which ones CUDA_VISIBLE_DEVICES leaves to a process."""

from collections.abc import Iterable

from msgspec.structs import replace

from linproof.hardware.machine import Gpu, Machine


def _devices(board: Gpu) -> list[Gpu]:
    """Return the board itself or, in MIG mode, its MIG devices, since only they can compute."""
    if board.mig_devices is None:
        return [board]
    common = replace(
        board, mig_devices=None, is_mig_device=True, processes=None, nvlink_domain=None, nvlink_fabric=None
    )
    return [
        replace(
            common,
            uuid=device.uuid or f"MIG-{board.key}/{number}",
            memory_bytes=device.memory_bytes,
            free_bytes=device.free_bytes,
        )
        for number, device in enumerate(board.mig_devices)
    ]


def board_of(machine: Machine, gpu: Gpu) -> Gpu:
    """Return the board that holds a MIG device, or else the GPU itself."""
    return next((board for board in machine.gpus if gpu.is_mig_device and board.index == gpu.index), gpu)


def _named(machine: Machine, word: str) -> list[Gpu]:
    if word.isascii() and word.isdigit():
        # CUDA counts only the GPUs that it can open, so its numbers lack the gaps of NVML's.
        numbered = enumerate(machine.gpus)
        boards = [gpu for place, gpu in numbered if int(word) == (place if gpu.cuda_index is None else gpu.cuda_index)]
    elif word.startswith("MIG-"):
        found = [gpu for board in machine.gpus for gpu in _devices(board) if gpu.key.startswith(word)]
        return found if len(found) == 1 else []
    else:
        boards = [gpu for gpu in machine.gpus if word.startswith("GPU-") and gpu.key.startswith(word)]
    return _devices(boards[0]) if len(boards) == 1 else []


def visible_gpus(machine: Machine, visible_devices: str | None) -> tuple[Gpu, ...]:
    """Read the list as CUDA does: numbers, UUIDs or unique prefixes of UUIDs, up to the first that names nothing."""
    if visible_devices is None:
        return tuple(gpu for board in machine.gpus for gpu in _devices(board))
    visible: dict[str, Gpu] = {}
    for word in visible_devices.split(","):
        if not (named := _named(machine, word.strip())):
            break
        visible.update((gpu.key, gpu) for gpu in named)
    return tuple(visible.values())


def only(gpus: Iterable[Gpu]) -> dict[str, str]:
    """Return the environment variable that shows a process these GPUs alone, in this order."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.key for gpu in gpus)}
