"""CUDA's own order of the GPUs. Run as a program, it prints their UUIDs."""

import ctypes
import os
import subprocess
import sys
import uuid


def visible_uuids() -> list[str]:
    """Return the UUIDs by CUDA ordinal, without `GPU-` or `MIG-`. This starts the driver, but makes no context."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        if status := getattr(cuda, function)(*arguments):
            name = ctypes.c_char_p()
            cuda.cuGetErrorName(status, ctypes.byref(name))
            raise RuntimeError(f"{function} failed with error {status}, {(name.value or b'?').decode()}")

    count, device, identity = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    found = []
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        call("cuDeviceGetUuid_v2", identity, device)
        found.append(str(uuid.UUID(bytes=identity.raw)))
    return found


def ordinals(seconds: float) -> dict[str, int]:
    """Return each GPU's number in CUDA_VISIBLE_DEVICES by its UUID, or nothing if CUDA does not start in time."""
    # This needs a new process, since CUDA reads the variable only once.
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-I", __file__]
    child = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    try:
        return {f"GPU-{name}": number for number, name in enumerate(child.communicate(timeout=seconds)[0].split())}
    except subprocess.TimeoutExpired:
        return {}
    finally:
        # Nothing waits for it, since a stuck driver may never let it end.
        child.kill()


if __name__ == "__main__":
    sys.stdout.write("\n".join(visible_uuids()))
