"""The embedded OpenBLAS, called in place on NumPy views."""

import ctypes
from pathlib import Path

import scipy_openblas64

from linproof.backends.blas import Argument, Option

_LIBRARY = ctypes.CDLL(str(Path(scipy_openblas64.get_lib_dir(), scipy_openblas64.get_library(True))))
_COLUMN_MAJOR = 102


def call(routine: str, *arguments: Argument, single: bool = False) -> None:
    """Call a column-major routine of CBLAS or LAPACKE. With `single`, its scalars are FP32."""

    def to_c(argument: Argument) -> object:
        if isinstance(argument, Option):
            return argument.in_cblas
        if isinstance(argument, int):
            return ctypes.c_int64(argument)
        if isinstance(argument, float):
            return (ctypes.c_float if single else ctypes.c_double)(argument)
        return ctypes.c_void_p(argument.ctypes.data)

    getattr(_LIBRARY, f"scipy_{routine}64_")(_COLUMN_MAJOR, *map(to_c, arguments))


def use_threads(count: int) -> None:
    _LIBRARY.scipy_openblas_set_num_threads64_(count)


def configuration() -> str:
    return " ".join(scipy_openblas64.get_openblas_config().split())
