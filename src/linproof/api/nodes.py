"""The public functions that list, check and measure nodes."""

import os
from typing import TYPE_CHECKING

from linproof.api.functions import Answer, answer_of, public
from linproof.benchmark.options import BenchOptions
from linproof.core.outputs import Outputs
from linproof.core.overwriting import json_kind
from linproof.health.options import CheckOptions, InventoryOptions
from linproof.launch.launchers import world_to_join
from linproof.workloads.measurement import OnProgress

if TYPE_CHECKING:
    from linproof.benchmark.record import Bench, BenchDocument
    from linproof.health.inventory import InventoryDocument
    from linproof.health.results import CheckDocument, Health


@public(BenchOptions)
def bench(options: BenchOptions, progress: OnProgress) -> "Answer[Bench, BenchDocument]":
    """Measure matrix products, copies and collectives on this node, this Slurm job's nodes or some `hosts`.

    Each figure is judged. A wrong answer or a low figure is a `verdict`, not an exception.
    """
    from linproof.benchmark.record import BenchDocument
    from linproof.benchmark.start import run_bench

    launcher = world_to_join(os.environ)
    if launcher and launcher.rank:
        found = run_bench(options, progress)
        return Answer(found, found.document, lambda text: None)
    outputs = Outputs(options.policy, options.hostfile, json=(options.json, json_kind(BenchDocument)))
    found = run_bench(options, progress)
    return answer_of(found, found.document, outputs)


@public(InventoryOptions)
def inventory(options: InventoryOptions, progress: OnProgress) -> "Answer[InventoryDocument, InventoryDocument]":
    """List the GPUs, CPUs and NICs of this node or of a saved `machine`, and how they are connected."""
    from linproof.health.inventory import InventoryDocument, take_inventory

    outputs = Outputs(*options.machine or (), json=(options.json, json_kind(InventoryDocument)))
    document = take_inventory(options)
    return answer_of(document, lambda: document, outputs)


@public(CheckOptions)
def check(options: CheckOptions, progress: OnProgress) -> "Answer[Health, CheckDocument]":
    """Check the health of this node or of a saved `machine`. A node that fails is a `verdict`, not an exception."""
    from linproof.health.check import run_check
    from linproof.health.results import CheckDocument

    inputs = *(options.machine or ()), options.kernel_log, options.policy
    outputs = Outputs(*inputs, json=(options.json, json_kind(CheckDocument)))
    health = run_check(options, progress)
    return answer_of(health, health.document, outputs)
