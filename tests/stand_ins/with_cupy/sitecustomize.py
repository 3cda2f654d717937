"""Stands in for cuBLAS and CUDA's driver, makes the workloads' buffers small, and gives them a sound H100's rates.

A product is made in FP64 or FP32 on the CPU. A GPU's fault in STAND_IN_FAULTS may be "flips PRECISION", for one wrong
bit in its fourth product, "slow" for 70% of each product's rate, or "slow-links" for 40% of each copy's to its peers.
"""

import sys
from importlib.machinery import PathFinder
from types import ModuleType

RATES = {"fp64": 55e3, "fp32": 52e3, "tf32": 370e3, "fp16": 650e3, "bf16": 680e3, "fp8": 1320e3, "int8": 1400e3}


def _products(checked_gemm):
    from linproof.backends.cpu import gemm
    from linproof.backends.cuda.cupy_import import cupy

    class Multiplier(gemm.CpuMultiplier):
        def __init__(self, precision):
            super().__init__("fp64" if precision == "fp64" else "fp32")
            self.precision, self.products = precision, 0

        def multiply(self, swapped):
            super().multiply(swapped)
            self.products += 1
            if self.products == 4 and cupy.cuda.fault() == f"flips {self.precision}":
                self.product.view("u4")[3, 5] ^= 1

    def run_gemm(multiplier, seed, seconds, pause=None, real=checked_gemm.run_gemm):
        rate = RATES[multiplier.precision] * (0.7 if cupy.cuda.fault() == "slow" else 1)
        return real(multiplier, seed, seconds if pause else 0, pause)._replace(gflops=rate)

    gemm._LARGEST_ORDER = gemm._DEPTH = 64
    checked_gemm.run_gemm = run_gemm
    sys.modules["linproof.backends.cuda.gemm"] = module = ModuleType("linproof.backends.cuda.gemm")
    module.CudaMultiplier = Multiplier


def _copies(bandwidth):
    from linproof.backends.cuda.cupy_import import cupy

    def at_rate(real, rate):
        def copy(*arguments, **keywords):
            made = real(*arguments, **keywords)
            is_slow = real.__name__ == "copy_to_peer" and "slow-links" in (
                cupy.cuda.fault(gpu.key) for gpu in arguments[:2]
            )
            share = 0.4 if is_slow else 1
            return (
                [each._replace(rate=rate) for each in made]
                if isinstance(made, list)
                else made._replace(rate=share * rate)
            )

        return copy

    def three_runs(size, seconds, *work, real=bandwidth._best_rate):
        return real(size, 0, *work)

    bandwidth._COPY_WORDS, bandwidth._best_rate = 1 << 16, three_runs
    for name, rate in {"with_host": 55, "with_host_at_once": 30, "to_peer": 370, "within": 3000}.items():
        setattr(bandwidth, f"copy_{name}", at_rate(getattr(bandwidth, f"copy_{name}"), rate))


def _driver(backend):
    def visible_uuids():
        from linproof.backends.cuda.cupy_import import cupy

        return [each.removeprefix("GPU-") for each in cupy.cuda.visible_uuids()]

    backend.visible_uuids = visible_uuids


PATCHES = {"checked_gemm": _products, "cuda.bandwidth": _copies, "cuda.backend": _driver}


class _Patcher:
    """Patches each of those modules as it is loaded, so that a process loads no more than it otherwise would."""

    @staticmethod
    def find_spec(name, path, target=None):
        if (patch := PATCHES.get(name.removeprefix("linproof.backends."))) is None:
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), patch(module))
        return spec


sys.meta_path.insert(0, _Patcher)
