"""`linproof bench` beside PyTorch on the same GPU: products in each precision, and plain copies.

PyTorch runs before and after linproof, for as long, on uniform random data too. It checks nothing. Its figure is the
best of its mean at 8,192 cubed and its mean at linproof's own shape. The host's other work changes the rate of a
copy from second to second, so the two programs' copies alternate in one process, and their medians are compared.
A copy's figure is the best of a turn, for both.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

SECONDS = 2.0


def held(work, seconds):
    """Return the calls a second, after a warm-up."""
    import torch

    for length in (min(seconds, 0.3), seconds):
        torch.cuda.synchronize()
        start, count = time.perf_counter(), 0
        while time.perf_counter() < start + length:
            for _ in range(4):
                work()
            torch.cuda.synchronize()
            count += 4
    return count / (time.perf_counter() - start)


def peer_rates():
    import torch

    from linproof.backends.cuda.gemm import _SHAPES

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
    return rates


def copy_rates():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    import torch

    from linproof.hardware.machine import Gpu
    from linproof.workloads.host_bandwidth import HostBandwidth
    from linproof.workloads.memory_bandwidth import MemoryBandwidth

    def plain_rates(size, copy, is_within):
        """Return the best and the mean GB/s of as many copies as linproof times, in batches as long as its own."""
        batch, times = 8 if is_within else 1, []
        while sum(times) < (0.2 if is_within else 0.05):
            start = time.perf_counter()
            for _ in range(batch):
                copy()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return [batch * size / seconds / 1e9 for seconds in (min(times), fmean(times))]

    one, other = (torch.randint(255, (1 << 30,), device="cuda", dtype=torch.uint8) for _ in range(2))
    host, part = torch.randint(255, (1 << 27,), dtype=torch.uint8).pin_memory(), one[: 1 << 27]
    copies = {
        "memory": (MemoryBandwidth(), 2 * len(one), lambda: other.copy_(one)),
        "to-gpu": (HostBandwidth(to_gpu=True), len(host), lambda: part.copy_(host, non_blocking=True)),
        "from-gpu": (HostBandwidth(to_gpu=False), len(host), lambda: host.copy_(part, non_blocking=True)),
    }
    rates = {}
    for name, (workload, size, plain) in copies.items():
        turns = [(workload.measure([Gpu(0)]).value, *plain_rates(size, plain, name == "memory")) for _ in range(15)]
        rates[name] = list(map(median, zip(*turns, strict=True)))
    return rates


def child(*arguments):
    """Run Python. PyTorch runs in a child too, since `bench` leaves a GPU alone while another process is on it."""
    return subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def main():
    before, start = json.loads(child(__file__, "peer_rates")), time.monotonic()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        print(child("-m", "linproof", "bench", "--json", file.name))
        measured = json.loads(Path(file.name).read_text())["measurements"]
    print(f"`linproof bench` took {time.monotonic() - start:.0f} s.")
    after, rates = json.loads(child(__file__, "peer_rates")), {}
    for each in (each for each in measured if each["precision"]):
        by_shape = list(map(fmean, zip(before[each["precision"]], after[each["precision"]], strict=True)))
        rates[each["precision"]] = each["value"], max(by_shape), by_shape[0]
    print(f"{'figure':10}{'linproof':>14}{'PyTorch':>14}{'ratio':>8}  PyTorch at 8,192, or its mean copy")
    for name, (own, peer, *other) in (rates | json.loads(child(__file__, "copy_rates"))).items():
        print(f"{name:10}{own:14,.1f}{peer:14,.1f}{own / peer:8.3f}" + "".join(f"{each:14,.1f}" for each in other))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]())) if sys.argv[1:] else main()
