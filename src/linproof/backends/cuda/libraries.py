"""cuBLAS and cuSOLVER through ctypes: CuPy wraps neither their 64-bit interfaces nor their workspaces."""

import ctypes
import os
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from linproof.backends.blas import Argument, Option, leading_dimension
from linproof.backends.cuda.cupy_import import cupy

CUBLAS_WORKSPACE_BYTES = 32 << 20
CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_8I, CUDA_R_32I, CUDA_R_16BF, CUDA_R_8F_E4M3 = 0, 1, 2, 3, 10, 14, 28
COMPUTE_32F, COMPUTE_64F, COMPUTE_32I, COMPUTE_32F_FAST_TF32 = 68, 70, 72, 77
_DEFAULT_ALGORITHM = -1
_ALLOCATION_FAILED = {"cublas": 3, "cublasLt": 3, "cusolver": 2}


def address(array: Any) -> int:
    return int(array.data.ptr)


class Library:
    def __init__(self, name: str) -> None:
        # If this were on, dgemm would compute in integers, and the result would not be an FP64 one.
        os.environ["CUBLAS_EMULATE_DOUBLE_PRECISION"] = "0"
        # With these, FP32 and TF32 would run on each other's units.
        os.environ["CUBLAS_EMULATE_SINGLE_PRECISION"] = "0"
        os.environ.pop("NVIDIA_TF32_OVERRIDE", None)
        self._name = name
        self._library = ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
        self._handle = c_void_p()

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, self._name + function)(*arguments):
            error = MemoryError if status == _ALLOCATION_FAILED[self._name] else RuntimeError
            raise error(f"{self._name}{function} failed with status {status}")

    def version(self) -> str:
        parts = [c_int() for _ in range(3)]
        for which, part in enumerate(parts):
            self.call("GetProperty", which, byref(part))
        return ".".join(str(part.value) for part in parts)


def to_c(argument: Argument) -> object:
    if isinstance(argument, int):
        return c_int64(argument)
    if isinstance(argument, Option):
        return argument.in_cublas
    if isinstance(argument, float):
        return byref(ctypes.c_double(argument))
    return c_void_p(address(argument))


class Cublas(Library):
    """A handle and a workspace for one stream. Results are reproducible only if streams share neither."""

    def __init__(self, stream: Any) -> None:
        super().__init__("cublas")
        self.workspace = cupy.cuda.Memory(CUBLAS_WORKSPACE_BYTES)
        self.call("Create_v2", byref(self._handle))
        self.call("SetStream_v2", self._handle, c_void_p(stream.ptr))
        self.call("SetWorkspace_v2", self._handle, c_void_p(self.workspace.ptr), c_size_t(self.workspace.size))

    def plan_for(self, multiprocessors: int) -> None:
        """Choose kernels for this many multiprocessors, and not for the whole GPU."""
        self.call("SetSmCountTarget", self._handle, multiprocessors)

    def blas(self, routine: str, *arguments: Argument) -> None:
        self.call(f"D{routine}_v2_64", self._handle, *map(to_c, arguments))

    def multiply_bytes(self, to: Any, a: Any, b: Any) -> None:
        """Compute to = a b^T, all row-major. For cuBLAS that is the TN form, which its INT8 tensor kernels need."""

        def matrix(array: Any, kind: int) -> tuple[object, ...]:
            return c_void_p(address(array)), kind, array.strides[0] // array.itemsize

        rows, columns = to.shape
        form = *map(to_c, (Option.TRANSPOSED, Option.PLAIN)), columns, rows, a.shape[1]
        product = byref(c_int(1)), *matrix(b, CUDA_R_8I), *matrix(a, CUDA_R_8I)
        result = byref(c_int(0)), *matrix(to, CUDA_R_32I)
        self.call("GemmEx", self._handle, *form, *product, *result, COMPUTE_32I, _DEFAULT_ALGORITHM)


class Cusolver(Library):
    def __init__(self, stream: Any) -> None:
        super().__init__("cusolver")
        self._parameters = c_void_p()
        self.call("DnCreate", byref(self._handle))
        self.call("DnSetStream", self._handle, c_void_p(stream.ptr))
        self.call("DnCreateParams", byref(self._parameters))
        self._info = cupy.cuda.Memory(8)
        self._scratch = cupy.cuda.Memory(8)
        self._host_scratch = ctypes.create_string_buffer(8)

    def _matrix(self, rows: int, columns: int, pointer: int, stride: int) -> tuple[object, ...]:
        shape = c_int64(rows), c_int64(columns)
        return self._handle, self._parameters, *shape, CUDA_R_64F, c_void_p(pointer), c_int64(stride)

    def reserve(self, rows: int, columns: int) -> None:
        """Allocate the scratch that getrf needs for this size, on the device and on the host."""
        device, host = c_size_t(), c_size_t()
        matrix = self._matrix(rows, columns, 0, rows)
        self.call("DnXgetrf_bufferSize", *matrix, CUDA_R_64F, byref(device), byref(host))
        self._scratch = None  # Free the old before taking the new.
        self._scratch = cupy.cuda.Memory(max(device.value, 8))
        self._host_scratch = ctypes.create_string_buffer(max(host.value, 8))

    def getrf(self, a: Any, pivots: Any) -> None:
        matrix = self._matrix(a.shape[0], a.shape[1], address(a), leading_dimension(a))
        on_device = c_void_p(self._scratch.ptr), c_size_t(self._scratch.size)
        on_host = self._host_scratch, c_size_t(len(self._host_scratch))
        info = c_void_p(self._info.ptr)
        self.call("DnXgetrf", *matrix, c_void_p(address(pivots)), CUDA_R_64F, *on_device, *on_host, info)
