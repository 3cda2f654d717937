"""Products through cuBLASLt, which lets the caller choose among cuBLAS's kernels."""

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from typing import Any

from linproof.backends.blas import Option, leading_dimension, row_major_product
from linproof.backends.cuda.cupy_import import cupy
from linproof.backends.cuda.libraries import (
    COMPUTE_32F,
    COMPUTE_32F_FAST_TF32,
    COMPUTE_32I,
    COMPUTE_64F,
    CUBLAS_WORKSPACE_BYTES,
    CUDA_R_8F_E4M3,
    CUDA_R_8I,
    CUDA_R_16BF,
    CUDA_R_16F,
    CUDA_R_32F,
    CUDA_R_32I,
    CUDA_R_64F,
    Library,
    address,
    to_c,
)
from linproof.hardware.precision import Precision

# Attributes of a product, of a preference and of an algorithm.
_TRANSPOSE_A, _TRANSPOSE_B, _MULTIPROCESSORS, _FAST_ACCUMULATION = 3, 4, 15, 25
_MOST_WORKSPACE, _ALIGNMENTS = 1, (5, 6, 7, 8)
_CLUSTER_SHAPE = 8
# No cluster, 1x1, 2x1 and 1x2. A green context is made of pairs of multiprocessors, and cannot run larger clusters.
_SMALL_CLUSTERS = 0, 2, 3, 5
_CANDIDATES, _LEAST_ALIGNMENT, _BEST_ALIGNMENT = 8, 4, 256
# A cublasLtMatmulHeuristicResult_t, which begins with the algorithm.
_Found = ctypes.c_uint64 * 12
# The types of the operands, the arithmetic and the result. A narrower result would hide faults in the sums' low bits.
_MATMUL_TYPES: dict[Precision, tuple[int, int, int]] = {
    "fp64": (CUDA_R_64F, COMPUTE_64F, CUDA_R_64F),
    "fp32": (CUDA_R_32F, COMPUTE_32F, CUDA_R_32F),
    "tf32": (CUDA_R_32F, COMPUTE_32F_FAST_TF32, CUDA_R_32F),
    "fp16": (CUDA_R_16F, COMPUTE_32F, CUDA_R_32F),
    "bf16": (CUDA_R_16BF, COMPUTE_32F, CUDA_R_32F),
    "fp8": (CUDA_R_8F_E4M3, COMPUTE_32F, CUDA_R_32F),
    "int8": (CUDA_R_8I, COMPUTE_32I, CUDA_R_32I),
}
_TALL = 32768, 4096


class _Lt(Library):
    def __init__(self) -> None:
        super().__init__("cublasLt")
        self.call("Create", byref(self._handle))

    def _new(self, kind: str, *arguments: object) -> c_void_p:
        made = c_void_p()
        self.call(f"{kind}Create", byref(made), *arguments)
        return made

    def _set(self, kind: str, target: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def _new_layout(self, kind: int, rows: int, columns: int, stride: int) -> c_void_p:
        return self._new("MatrixLayout", kind, c_int64(rows), c_int64(columns), c_int64(stride))

    def _algorithms(
        self, product: c_void_p, layouts: tuple[c_void_p, ...], preference: c_void_p, most: int = 1
    ) -> list[Any]:
        """Return the algorithms that cuBLAS proposes for the layouts of A, B and C, the best first."""
        found, count = (_Found * most)(), c_int()
        problem = product, *layouts, layouts[-1]
        self.call("MatmulAlgoGetHeuristic", self._handle, *problem, preference, most, found, byref(count))
        return found[: count.value]


class TallDgemm(_Lt):
    """The update's dgemm, with the kernel that cuBLAS picks for a tall matrix, whatever the real height.

    For fewer rows cuBLAS picks smaller tiles, to fill a whole GPU. They are slower once there are enough of the large.
    """

    def __init__(self, stream: Any, workspace: Any) -> None:
        super().__init__()
        self._stream, self._workspace = c_void_p(stream.ptr), (c_void_p(workspace.ptr), c_size_t(workspace.size))
        self._product = self._new("MatmulDesc", COMPUTE_64F, CUDA_R_64F)
        self._preference = self._new("MatmulPreference")
        self._set("MatmulDesc", self._product, _TRANSPOSE_B, c_int(Option.TRANSPOSED.in_cublas))
        self._layout, self._algorithm = cache(partial(self._new_layout, CUDA_R_64F)), cache(self._tall_algorithm)

    def _tall_algorithm(self, depth: int) -> object:
        rows, columns = _TALL
        layouts = (
            self._layout(columns, depth, columns),
            self._layout(rows, depth, rows),
            self._layout(columns, rows, columns),
        )
        return next(iter(self._algorithms(self._product, layouts, self._preference)), None)

    def gemm(self, c: Any, a: Any, b: Any) -> None:
        """Compute C -= A B, for a column-major A, and row-major B and C. All sizes and addresses must be aligned."""
        (rows, columns), depth = c.shape, len(b)

        def matrix(array: Any, *shape: int) -> tuple[c_void_p, c_void_p]:
            return c_void_p(address(array)), self._layout(*shape, leading_dimension(array))

        product, result = (*matrix(b, columns, depth), *matrix(a, rows, depth)), matrix(c, columns, rows)
        operands = to_c(-1.0), *product, to_c(1.0), *result, *result
        self.call(
            "Matmul", self._handle, self._product, *operands, self._algorithm(depth), *self._workspace, self._stream
        )


class MixedGemm(_Lt):
    """The products of a mixed solve, with sums in FP32. Operands in FP32 are multiplied in TF32."""

    def __init__(self, stream: Any, workspace: Any, share: int) -> None:
        """`share` is the number of multiprocessors of a green context, or 0 for the whole GPU."""
        super().__init__()
        self._stream, self._workspace = c_void_p(stream.ptr), (c_void_p(workspace.ptr), c_size_t(workspace.size))
        self._share, self._layout = share, cache(self._new_layout)
        self._product, self._preference = cache(self._new_product), cache(self._new_preference)
        self._plan = cache(self._new_plan)

    def _new_product(self, compute: int, first: Option, multiprocessors: int) -> c_void_p:
        product = self._new("MatmulDesc", compute, CUDA_R_32F)
        self._set("MatmulDesc", product, _TRANSPOSE_A, c_int(first.in_cublas))
        self._set("MatmulDesc", product, _MULTIPROCESSORS, c_int(multiprocessors))
        return product

    def _new_preference(self, alignment: int) -> c_void_p:
        preference = self._new("MatmulPreference")
        self._set("MatmulPreference", preference, _MOST_WORKSPACE, self._workspace[1])
        for attribute in _ALIGNMENTS:
            self._set("MatmulPreference", preference, attribute, c_int(alignment))
        return preference

    def _cluster_shape(self, algorithm: object) -> int:
        shape = ctypes.c_uint16()
        self.call(
            "MatmulAlgoConfigGetAttribute", algorithm, _CLUSTER_SHAPE, byref(shape), c_size_t(2), byref(c_size_t())
        )
        return shape.value

    def _new_plan(
        self, operand_bytes: int, shape: tuple[Option, Option, int, int, int], strides: tuple[int, ...], alignment: int
    ) -> tuple[c_void_p, tuple[c_void_p, ...], object]:
        """Return the description of a product, the layouts of its matrices, and its algorithm."""
        kind, compute, result = _MATMUL_TYPES["fp16" if operand_bytes == 2 else "tf32"]
        first, _, m, n, k = shape
        matrices = (kind, *((k, m) if first is Option.TRANSPOSED else (m, k))), (kind, k, n), (result, m, n)
        layouts = tuple(self._layout(*matrix, stride) for matrix, stride in zip(matrices, strides, strict=True))
        for algorithm in self._candidates(compute, first, layouts, alignment):
            if not self._share or self._cluster_shape(algorithm) in _SMALL_CLUSTERS:
                return self._product(compute, first, self._share), layouts, algorithm
        raise RuntimeError(f"cuBLAS {self.version()} has no kernel for a product of {m} x {n} x {k} here")

    def _candidates(self, compute: int, first: Option, layouts: tuple[c_void_p, ...], alignment: int) -> Iterator[Any]:
        """Yield cuBLAS's algorithms, the best first.

        For a share it often proposes only large clusters. Its choice for the whole GPU mostly has small ones, and its
        kernels for unaligned operands, which are slow, have none.
        """
        for multiprocessors, aligned in ((self._share, alignment), (0, alignment), (0, _LEAST_ALIGNMENT)):
            product, preference = self._product(compute, first, multiprocessors), self._preference(aligned)
            yield from self._algorithms(product, layouts, preference, _CANDIDATES if self._share else 1)

    def gemm(self, c: Any, a: Any, b: Any, alpha: float, beta: float) -> None:
        shape, *operands = row_major_product(c, a, b)
        left, right, result = (address(matrix) for matrix, _ in operands)
        bits, strides = left | right | result | _BEST_ALIGNMENT, tuple(stride for _, stride in operands)
        product, layouts, algorithm = self._plan(a.itemsize, shape, strides, bits & -bits)
        factors = byref(c_float(alpha)), c_void_p(left), layouts[0], c_void_p(right), layouts[1], byref(c_float(beta))
        to = c_void_p(result), layouts[2]
        self.call("Matmul", self._handle, product, *factors, *to, *to, algorithm, *self._workspace, self._stream)


class Matmul(_Lt):
    """C = A B^T for a square row-major C, in any precision, with the kernel that cuBLAS picks for that shape."""

    def __init__(self, precision: Precision, order: int, depth: int, *, row_major: bool) -> None:
        """A and B are `order` x `depth`, and both are either row-major or column-major."""
        super().__init__()
        operand, compute, result = _MATMUL_TYPES[precision]
        scalar: Any = {CUDA_R_64F: ctypes.c_double, CUDA_R_32F: c_float, CUDA_R_32I: c_int}[result]
        self._one, self._zero = byref(scalar(1)), byref(scalar(0))
        self._workspace = cupy.cuda.Memory(CUBLAS_WORKSPACE_BYTES)
        self._product, preference = self._new("MatmulDesc", compute, result), self._new("MatmulPreference")
        transposed = _TRANSPOSE_A if row_major else _TRANSPOSE_B
        self._set("MatmulDesc", self._product, transposed, c_int(Option.TRANSPOSED.in_cublas))
        if precision == "fp8":
            self._set("MatmulDesc", self._product, _FAST_ACCUMULATION, ctypes.c_int8(1))
        self._operand = self._new_layout(operand, *((depth, order, depth) if row_major else (order, depth, order)))
        self._result = self._new_layout(result, order, order, order)
        self._set("MatmulPreference", preference, _MOST_WORKSPACE, c_int64(self._workspace.size))
        found = self._algorithms(self._product, (self._operand, self._operand, self._result), preference)
        if not found:
            raise RuntimeError(f"cuBLAS {self.version()} has no kernel for {precision} on this GPU")
        self._algorithm = found[0]

    def multiply(self, c: Any, a: Any, b: Any) -> None:
        """Queue the product on the default stream. cuBLAS is column-major, so it computes B A^T."""
        operands = c_void_p(address(b)), self._operand, c_void_p(address(a)), self._operand
        result = c_void_p(address(c)), self._result
        how = self._algorithm, c_void_p(self._workspace.ptr), c_size_t(self._workspace.size), None
        self.call("Matmul", self._handle, self._product, self._one, *operands, self._zero, *result, *result, *how)
