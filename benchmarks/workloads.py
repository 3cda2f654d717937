"""`linproof bench` beside PyTorch on the same GPU: products in each precision, and plain copies.

PyTorch runs before and after linproof, for as long, on uniform random data too. It checks nothing. Its figure is the
best of its mean at 8,192 cubed and its mean at linproof's own shape.
"""

import json
import subprocess
import sys
import time
from statistics import fmean

SECONDS = 2.0


def peer_rates():
    """Run in a child, since `bench` leaves a GPU alone while another process is on it."""
    import torch

    from linproof.backends.cuda.gemm import _SHAPES

    def held(work, seconds):
        for length in (0.3, seconds):
            torch.cuda.synchronize()
            start, count = time.perf_counter(), 0
            while time.perf_counter() < start + length:
                for _ in range(4):
                    work()
                torch.cuda.synchronize()
                count += 4
        return count / (time.perf_counter() - start)

    def product(precision, order, depth, row_major):
        kinds = {"fp64": "float64", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn", "int8": "int8"}
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        shape, span = (order, depth) if row_major else (depth, order), 127.9 if "8" in precision else 1
        draft = torch.float64 if precision == "fp64" else torch.float32
        operands = (torch.empty(shape, device="cuda", dtype=draft).uniform_(-span, span) for _ in range(2))
        a, b = (each.to(getattr(torch, kinds.get(precision, "float32"))) for each in operands)
        a, b, one = *((a, b.T) if row_major else (a.T, b)), torch.ones((), device="cuda")
        work = {
            "fp8": lambda: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=True),
            "int8": lambda: torch._int_mm(a, b),
        }.get(precision, lambda: torch.matmul(a, b))
        return 2 * order**2 * depth * held(work, SECONDS) / 1e9

    rates = {}
    for precision, shape in _SHAPES.items():
        rates[precision] = [product(precision, *each) for each in dict.fromkeys([(8192, 8192, shape.row_major), shape])]
    one, other = (torch.randint(255, (1 << 30,), device="cuda", dtype=torch.uint8) for _ in range(2))
    host, part = torch.randint(255, (1 << 27,), dtype=torch.uint8).pin_memory(), one[: 1 << 27]
    rates["memory"] = [2 * len(one) * held(lambda: other.copy_(one), 0.3) / 1e9]
    rates["to-gpu"] = [len(host) * held(lambda: part.copy_(host, non_blocking=True), 0.3) / 1e9]
    rates["from-gpu"] = [len(host) * held(lambda: host.copy_(part, non_blocking=True), 0.3) / 1e9]
    return rates


def child(*arguments):
    return subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def main():
    before, start = json.loads(child(__file__, "peer")), time.monotonic()
    print(child("-m", "linproof", "bench", "--json", "bench.json"))
    print(f"`linproof bench` took {time.monotonic() - start:.0f} s.")
    after = json.loads(child(__file__, "peer"))
    with open("bench.json") as file:
        measured = json.load(file)["measurements"]
    print(f"{'figure':10}{'linproof':>14}{'PyTorch':>14}{'ratio':>8}  PyTorch before and after, by shape")
    for each in measured:
        if (name := each["precision"] or each["variant"] or each["workload"]) in before:
            peer = max(map(fmean, zip(before[name], after[name], strict=True)))
            shown = [round(rate, 1) for rate in (*before[name], *after[name])]
            print(f"{name:10}{each['value']:14,.1f}{peer:14,.1f}{each['value'] / peer:8.3f}  {shown}")


if __name__ == "__main__":
    print(json.dumps(peer_rates())) if sys.argv[1:] == ["peer"] else main()
