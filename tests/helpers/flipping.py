"""A real GPU that computes wrongly on purpose. The fault is planted from outside the product, as Python starts."""

from pathlib import Path

_CODE = """import sys, time
if sys.orig_argv[-2:-1] == ["linproof.workloads"]:
    from linproof.backends.cuda.gemm import CudaMultiplier

    def multiply(self, swapped, real=CudaMultiplier.multiply):
        real(self, swapped)
        own = vars(self)
        is_late = time.monotonic() > own.setdefault("began", time.monotonic()) + 0.4
        own["products"] = own.get("products", 0) + 1
        if {always} or (is_late and own["products"] > 12 and not own.get("has_flipped")):
            own["has_flipped"] = True
            word = self.product.view("u4")[1234, 2468:2469]
            word.set(word.get() ^ 1)

    CudaMultiplier.multiply = multiply
"""


def flipping(*, always):
    """Return the environment in which the lowest bit of one element is wrong: in one product, or in all."""
    Path("flipping").mkdir(exist_ok=True)
    Path("flipping/sitecustomize.py").write_text(_CODE.format(always=always))
    return {"PYTHONPATH": str(Path("flipping").resolve())}
