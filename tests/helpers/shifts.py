"""Simulated pairs of figures, before and after, with rates drawn from a seeded generator."""

import math
import random
from statistics import median

from linproof.burnin.analysis.outliers import spread
from linproof.changes.causes import causes_of
from linproof.changes.effects import judge_pairs
from linproof.changes.records import Change, Figure, Kind, Pair

DRIVER = Change("driver", "driver", "580.65.06", "590.44.01")
KINDS = [Kind("gemm", precision, (), "GFLOP/s", "gpu") for precision in ("fp64", "fp32", "bf16", "fp8")]
KINDS.append(Kind("memory", "", (), "GB/s", "gpu"))


def board(number):
    return f"node{number // 8 + 1:04}", f"GPU-{number}"


def pairs(gpus, seed, *, scatter=0.01, runs=1, kinds=KINDS, factor=None, changes=None, by_node=0.0, tails=None):
    """`factor` and `changes` take a GPU's number. `tails` gives the noise Student's t with that many degrees."""
    draw = random.Random(seed)

    def noise():
        heavy = math.sqrt((tails - 2) / draw.gammavariate(tails / 2, 2)) if tails else 1
        return math.exp(draw.gauss(0, scatter) * heavy)

    def figure(kind, number, rate):
        rates, (host, key) = [rate * noise() for _ in range(runs)], board(number)
        return Figure(kind, (host,), (key,), median(rates), runs, spread(rates) if runs > 1 else None)

    nodes = [draw.gauss(1, by_node) for _ in range(gpus // 8 + 1)]
    for number in range(gpus):
        rate, own = draw.gauss(50_000, 1000), frozenset(changes(number) if changes else ())
        later = rate * nodes[number // 8] * (factor(number) if factor else 1)
        yield from (Pair(figure(kind, number, rate), figure(kind, number, later), own) for kind in kinds)


def causes(*arguments, **options):
    """Return the losses and gains that count. A doubtful one is only a warning."""
    return [each for each in causes_of(judge_pairs([*pairs(*arguments, **options)])) if not each.is_doubtful]


def trials(gpus, seeds, **options):
    """Return four shares of the fleets: with a false alarm, and in which each of three losses is blamed rightly.

    The losses are 5% on all GPUs, 5% on those of one node, each with a driver, and 10% on one GPU.
    """

    def shared(seed, count):
        moved = {"factor": lambda each: 0.95 if each < count else 1, "changes": lambda each: [DRIVER][: each < count]}
        found = causes(gpus, seed, **options | moved)
        return bool(found) and found[0].is_loss and found[0].suspects == {DRIVER} and (gpus == 1 or not found[0].board)

    def own(seed):
        found = causes(gpus, seed, **options, factor=lambda each: 1 if each else 0.9)
        return any(each.is_loss and each.board == board(0) for each in found)

    rows = [
        (bool(causes(gpus, 4 * n, **options)), shared(4 * n + 1, gpus), shared(4 * n + 2, 8), own(4 * n + 3))
        for n in seeds
    ]
    return [sum(column) / len(seeds) for column in zip(*rows, strict=True)]
