"""Every CUDA kernel compiles, with no GPU or driver at hand."""

import ctypes
from importlib.resources import files

import pytest
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
from support import missing

pytestmark = pytest.mark.slow

KERNELS = files("linproof.backends.cuda") / "kernels"
SOURCES = sorted(each.name.removesuffix(".cu") for each in KERNELS.iterdir() if each.name.endswith(".cu"))
# The oldest and the newest GPUs that use each source. Sources that are not listed are for all GPUs.
TARGETS = {"hopper_product": ["sm_90a"], "triangle": ["sm_80", "sm_100"], "panel": ["sm_80", "sm_100"]}
MACROS = "-DROWS=4", "-DWIDTH=16", "-DSPILLS=1", "-DDISTRIBUTED=1"


@pytest.fixture(scope="module")
def nvrtc():
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except DynamicLibNotFoundError:
        return missing("NVRTC")


@pytest.mark.parametrize("source", SOURCES)
def test_every_kernel_compiles_without_a_warning(nvrtc, source):
    for target in TARGETS.get(source, ["sm_75", "sm_100"]):
        words = f"-arch={target}", "--std=c++17", "-default-device", f"-I{KERNELS}", *MACROS
        options = (ctypes.c_char_p * len(words))(*map(str.encode, words))
        program, size = ctypes.c_void_p(), ctypes.c_size_t()
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), (KERNELS / f"{source}.cu").read_bytes(), None, 0, None, None)
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)
        nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
        log = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetProgramLog(program, log)
        assert (status, log.value.decode()) == (0, ""), target
        nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
        assert size.value > 0
