"""cuBLAS and cuSOLVER through ctypes: CuPy wraps neither their 64-bit interfaces nor their workspaces."""

import ctypes
import os
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from linproof.backends.blas import Argument, Option, leading_dimension, row_major_product
from linproof.backends.cuda.cupy_import import cupy
from linproof.hardware.precision import Precision

_CUBLAS_WORKSPACE_BYTES = 32 << 20
_CUDA_R_32F, _CUDA_R_64F, _CUDA_R_16F, _CUDA_R_8I, _CUDA_R_32I, _CUDA_R_16BF, _CUDA_R_8F_E4M3 = 0, 1, 2, 3, 10, 14, 28
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32I, _COMPUTE_32F_FAST_TF32 = 68, 70, 72, 77
_TRANSPOSE_A, _TRANSPOSE_B, _FAST_ACCUMULATION, _MOST_WORKSPACE = 3, 4, 25, 1
_DEFAULT_ALGORITHM = -1
# The types of the operands, the arithmetic and the result. A narrower result would hide faults in the sums' low bits.
_MATMUL_TYPES: dict[Precision, tuple[int, int, int]] = {
    "fp64": (_CUDA_R_64F, _COMPUTE_64F, _CUDA_R_64F),
    "fp32": (_CUDA_R_32F, _COMPUTE_32F, _CUDA_R_32F),
    "tf32": (_CUDA_R_32F, _COMPUTE_32F_FAST_TF32, _CUDA_R_32F),
    "fp16": (_CUDA_R_16F, _COMPUTE_32F, _CUDA_R_32F),
    "bf16": (_CUDA_R_16BF, _COMPUTE_32F, _CUDA_R_32F),
    "fp8": (_CUDA_R_8F_E4M3, _COMPUTE_32F, _CUDA_R_32F),
    "int8": (_CUDA_R_8I, _COMPUTE_32I, _CUDA_R_32I),
}
_TALL = 32768, 4096
_ALLOCATION_FAILED = {"cublas": 3, "cublasLt": 3, "cusolver": 2}


def address(array: Any) -> int:
    return int(array.data.ptr)


class _Library:
    def __init__(self, name: str) -> None:
        # If this were on, dgemm would compute in integers, and the result would not be an FP64 one.
        os.environ["CUBLAS_EMULATE_DOUBLE_PRECISION"] = "0"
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


def _to_c(argument: Argument) -> object:
    if isinstance(argument, int):
        return c_int64(argument)
    if isinstance(argument, Option):
        return argument.in_cublas
    if isinstance(argument, float):
        return byref(ctypes.c_double(argument))
    return c_void_p(address(argument))


class Cublas(_Library):
    """A handle and a workspace for one stream. Results are reproducible only if streams share neither."""

    def __init__(self, stream: Any) -> None:
        super().__init__("cublas")
        self.workspace = cupy.cuda.Memory(_CUBLAS_WORKSPACE_BYTES)
        # 0 stands for the whole GPU.
        self._multiprocessors = 0
        self.call("Create_v2", byref(self._handle))
        self.call("SetStream_v2", self._handle, c_void_p(stream.ptr))
        self.call("SetWorkspace_v2", self._handle, c_void_p(self.workspace.ptr), c_size_t(self.workspace.size))

    def plan_for(self, multiprocessors: int) -> None:
        """Choose kernels for this many multiprocessors, and not for the whole GPU."""
        self._multiprocessors = multiprocessors
        self.call("SetSmCountTarget", self._handle, multiprocessors)

    def blas(self, routine: str, *arguments: Argument) -> None:
        self.call(f"D{routine}_v2_64", self._handle, *map(_to_c, arguments))

    def multiply_mixed(self, c: Any, a: Any, b: Any, alpha: float, beta: float, spare_multiprocessors: int) -> None:
        """Compute C = alpha A B + beta C for a row-major C in FP32. Operands in FP32 are multiplied in TF32."""
        kind, compute, _ = _MATMUL_TYPES["fp16" if a.itemsize == 2 else "tf32"]
        shape, *matrices = row_major_product(c, a, b)
        left, right, result = (
            (c_void_p(address(matrix)), each, c_int64(stride))
            for (matrix, stride), each in zip(matrices, (kind, kind, _CUDA_R_32F), strict=True)
        )
        operands = byref(c_float(alpha)), *left, *right, byref(c_float(beta)), *result
        planned = self._multiprocessors
        if spare_multiprocessors:
            available = planned or cupy.cuda.Device().attributes["MultiProcessorCount"]
            self.plan_for(max(available - spare_multiprocessors, available // 2))
        self.call("GemmEx_64", self._handle, *map(_to_c, shape), *operands, compute, _DEFAULT_ALGORITHM)
        if spare_multiprocessors:
            self.plan_for(planned)

    def multiply_bytes(self, to: Any, a: Any, b: Any) -> None:
        """Compute to = a b^T, all row-major. For cuBLAS that is the TN form, which its INT8 tensor kernels need."""

        def matrix(array: Any, kind: int) -> tuple[object, ...]:
            return c_void_p(address(array)), kind, array.strides[0] // array.itemsize

        rows, columns = to.shape
        form = *map(_to_c, (Option.TRANSPOSED, Option.PLAIN)), columns, rows, a.shape[1]
        product = byref(c_int(1)), *matrix(b, _CUDA_R_8I), *matrix(a, _CUDA_R_8I)
        result = byref(c_int(0)), *matrix(to, _CUDA_R_32I)
        self.call("GemmEx", self._handle, *form, *product, *result, _COMPUTE_32I, _DEFAULT_ALGORITHM)


class CublasLt(_Library):
    """The update's dgemm, with the kernel that cuBLAS picks for a tall matrix, whatever the real height.

    For fewer rows cuBLAS picks smaller tiles, to fill a whole GPU. They are slower once there are enough of the large.
    """

    def __init__(self, stream: Any, workspace: Any) -> None:
        super().__init__("cublasLt")
        self._stream, self._workspace = c_void_p(stream.ptr), (c_void_p(workspace.ptr), c_size_t(workspace.size))
        self._product, self._preference = c_void_p(), c_void_p()
        self.call("Create", byref(self._handle))
        self.call("MatmulDescCreate", byref(self._product), _COMPUTE_64F, _CUDA_R_64F)
        transposed = byref(c_int(Option.TRANSPOSED.in_cublas))
        self.call("MatmulDescSetAttribute", self._product, _TRANSPOSE_B, transposed, c_size_t(4))
        self.call("MatmulPreferenceCreate", byref(self._preference))
        self._layout, self._algorithm = cache(self._new_layout), cache(self._tall_algorithm)

    def _new_layout(self, rows: int, columns: int, stride: int) -> c_void_p:
        layout = c_void_p()
        self.call("MatrixLayoutCreate", byref(layout), _CUDA_R_64F, c_int64(rows), c_int64(columns), c_int64(stride))
        return layout

    def _tall_algorithm(self, depth: int) -> object:
        rows, columns = _TALL
        c = self._layout(columns, rows, columns)
        operands = self._layout(columns, depth, columns), self._layout(rows, depth, rows), c, c
        # A cublasLtMatmulHeuristicResult_t, which begins with the algorithm.
        found, count = (ctypes.c_uint64 * 12)(), c_int()
        self.call(
            "MatmulAlgoGetHeuristic", self._handle, self._product, *operands, self._preference, 1, found, byref(count)
        )
        return found if count.value else None

    def gemm(self, c: Any, a: Any, b: Any) -> None:
        """Compute C -= A B, for a column-major A, and row-major B and C. All sizes and addresses must be aligned."""
        (rows, columns), depth = c.shape, len(b)

        def matrix(array: Any, *shape: int) -> tuple[c_void_p, c_void_p]:
            return c_void_p(address(array)), self._layout(*shape, leading_dimension(array))

        product, result = (*matrix(b, columns, depth), *matrix(a, rows, depth)), matrix(c, columns, rows)
        operands = _to_c(-1.0), *product, _to_c(1.0), *result, *result
        self.call(
            "Matmul", self._handle, self._product, *operands, self._algorithm(depth), *self._workspace, self._stream
        )


class Matmul(_Library):
    """C = A B^T for a square row-major C, in any precision, with the kernel that cuBLAS picks for that shape."""

    def __init__(self, precision: Precision, order: int, depth: int, *, row_major: bool) -> None:
        """A and B are `order` x `depth`, and both are either row-major or column-major."""
        # With these, FP32 and TF32 would run on each other's units.
        os.environ["CUBLAS_EMULATE_SINGLE_PRECISION"] = "0"
        os.environ.pop("NVIDIA_TF32_OVERRIDE", None)
        super().__init__("cublasLt")
        operand, compute, result = _MATMUL_TYPES[precision]
        scalar: Any = {_CUDA_R_64F: ctypes.c_double, _CUDA_R_32F: c_float, _CUDA_R_32I: c_int}[result]
        self._one, self._zero = byref(scalar(1)), byref(scalar(0))
        self._workspace = cupy.cuda.Memory(_CUBLAS_WORKSPACE_BYTES)
        self._product, preference, self._operand, self._result = (c_void_p() for _ in range(4))
        self.call("Create", byref(self._handle))
        self.call("MatmulDescCreate", byref(self._product), compute, result)
        transposed = _TRANSPOSE_A if row_major else _TRANSPOSE_B, byref(c_int(Option.TRANSPOSED.in_cublas))
        self.call("MatmulDescSetAttribute", self._product, *transposed, c_size_t(4))
        if precision == "fp8":
            self.call("MatmulDescSetAttribute", self._product, _FAST_ACCUMULATION, byref(ctypes.c_int8(1)), c_size_t(1))
        shape = (depth, order, depth) if row_major else (order, depth, order)
        self.call("MatrixLayoutCreate", byref(self._operand), operand, *map(c_int64, shape))
        self.call("MatrixLayoutCreate", byref(self._result), result, *map(c_int64, (order,) * 3))
        self.call("MatmulPreferenceCreate", byref(preference))
        most = _MOST_WORKSPACE, byref(c_int64(self._workspace.size)), c_size_t(8)
        self.call("MatmulPreferenceSetAttribute", preference, *most)
        # A cublasLtMatmulHeuristicResult_t, which begins with the algorithm.
        self._algorithm, count = (ctypes.c_uint64 * 12)(), c_int()
        problem = self._product, self._operand, self._operand, self._result, self._result
        self.call("MatmulAlgoGetHeuristic", self._handle, *problem, preference, 1, self._algorithm, byref(count))
        if not count.value:
            raise RuntimeError(f"cuBLAS {self.version()} has no kernel for {precision} on this GPU")

    def multiply(self, c: Any, a: Any, b: Any) -> None:
        """Queue the product on the default stream. cuBLAS is column-major, so it computes B A^T."""
        operands = c_void_p(address(b)), self._operand, c_void_p(address(a)), self._operand
        result = c_void_p(address(c)), self._result
        how = self._algorithm, c_void_p(self._workspace.ptr), c_size_t(self._workspace.size), None
        self.call("Matmul", self._handle, self._product, self._one, *operands, self._zero, *result, *result, *how)


class Cusolver(_Library):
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
        return self._handle, self._parameters, *shape, _CUDA_R_64F, c_void_p(pointer), c_int64(stride)

    def reserve(self, rows: int, columns: int) -> None:
        """Allocate the scratch that getrf needs for this size, on the device and on the host."""
        device, host = c_size_t(), c_size_t()
        matrix = self._matrix(rows, columns, 0, rows)
        self.call("DnXgetrf_bufferSize", *matrix, _CUDA_R_64F, byref(device), byref(host))
        self._scratch = None  # Free the old before taking the new.
        self._scratch = cupy.cuda.Memory(max(device.value, 8))
        self._host_scratch = ctypes.create_string_buffer(max(host.value, 8))

    def getrf(self, a: Any, pivots: Any) -> None:
        matrix = self._matrix(a.shape[0], a.shape[1], address(a), leading_dimension(a))
        on_device = c_void_p(self._scratch.ptr), c_size_t(self._scratch.size)
        on_host = self._host_scratch, c_size_t(len(self._host_scratch))
        info = c_void_p(self._info.ptr)
        self.call("DnXgetrf", *matrix, c_void_p(address(pivots)), _CUDA_R_64F, *on_device, *on_host, info)
