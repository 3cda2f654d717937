"""Our CUDA kernels, compiled by NVRTC when they are first needed."""

from functools import cache
from pathlib import Path
from typing import Any

from linproof.backends.cuda.cupy_import import cupy, nvrtc
from linproof.backends.cuda.kernel_launch import Kernel, Loader
from linproof.backends.device import Array

_FOLDER = Path(__file__).with_name("kernels")
# Hopper's own instructions need a target of their own.
_TARGETS = {"hopper_product": "sm_90a"}


def _target(capability: int) -> str:
    """Return NVRTC's target. A GPU that NVRTC does not know gets PTX, which the driver compiles."""
    known = nvrtc.getSupportedArchs()
    return f"sm_{capability}" if capability in known else f"compute_{max(each for each in known if each < capability)}"


@cache
def _binary(source: str, target: str, options: tuple[str, ...]) -> bytes:
    """Compile a source. That is quick, so there is no cache on disk, which would need a writable home folder."""
    program = nvrtc.createProgram((_FOLDER / f"{source}.cu").read_text(), f"{source}.cu", [], [])
    flags = ["--std=c++17", "-default-device", f"--gpu-architecture={target}", f"-I{_FOLDER}", *options]
    try:
        nvrtc.compileProgram(program, flags)
        return bytes(nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC could not compile {source}.cu: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


@cache
def _kernel(ordinal: int, source: str, name: str, options: tuple[str, ...]) -> Any:
    target = _TARGETS.get(source) or _target(int(cupy.cuda.Device(ordinal).compute_capability))
    module = cupy.cuda.Module()
    module.load(_binary(source, target, options))
    return module.get_function(name)


def compiled_kernel(source: str, name: str, *options: str) -> Any:
    """Return a kernel for the current GPU. Call it with a grid, a block and a tuple of arguments."""
    return _kernel(cupy.cuda.runtime.getDevice(), source, name, options)


def loader_for(stream: Any) -> Loader:
    @cache
    def load(source: str, name: str, *options: str, shared_bytes: int = 0, cooperative: bool = False) -> Kernel:
        function, driver = compiled_kernel(source, name, *options), cupy.cuda.driver
        if shared_bytes:
            driver.funcSetAttribute(function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)

        def launch(grid: tuple[int, ...], block: tuple[int, ...], *arguments: float | Array) -> None:
            if all(grid):
                function(grid, block, arguments, shared_bytes, stream, cooperative)

        return launch

    return load
