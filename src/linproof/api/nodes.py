"""The public functions that list, check and measure nodes."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from linproof.api.functions import Answer, answer_of, public
from linproof.benchmark.options import BenchOptions
from linproof.core.files import Document
from linproof.core.outputs import Outputs
from linproof.core.overwriting import Kind, json_kind
from linproof.health.options import CheckOptions, InventoryOptions, asks_other_hosts
from linproof.launch.launchers import world_to_join
from linproof.workloads.measurement import OnProgress

if TYPE_CHECKING:
    from linproof.benchmark.record import Bench, BenchDocument
    from linproof.hardware.machine import Machine
    from linproof.hardware.saved_nodes import SavedNode
    from linproof.health.fleet.judging import FleetHealth, FleetInventory
    from linproof.health.fleet.records import FleetCheckDocument, FleetInventoryDocument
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


class _Nodes(NamedTuple):
    """The nodes that the options name. Without saved ones, they are live."""

    files: Sequence[str]
    saved: "Sequence[SavedNode]"
    is_fleet: bool

    @property
    def only_one(self) -> "tuple[Machine | None, str | None]":
        """Return the saved machine and its name, or None twice for this node."""
        return (self.saved[0].machine, self.saved[0].name) if self.saved else (None, None)


def _nodes_of(options: CheckOptions | InventoryOptions) -> _Nodes:
    if not options.machine:
        return _Nodes((), (), asks_other_hosts(options))
    # A live check starts faster without the readers of saved files.
    from linproof.hardware.saved_names import machine_files
    from linproof.hardware.saved_nodes import read_nodes

    files = machine_files(options.machine)
    return _Nodes(files, *read_nodes(files))


def _json_of(one: type[Document], many: str) -> Kind:
    """Return the kind of a command's JSON. That of one node and that of many may replace each other."""

    def is_in(file: BinaryIO) -> bool:
        from linproof.health.fleet import records

        return any(file.seek(0) == 0 and json_kind(each).is_in(file) for each in (one, getattr(records, many)))

    return json_kind(one)._replace(is_in=is_in)


@public(InventoryOptions)
def inventory(
    options: InventoryOptions, progress: OnProgress
) -> "Answer[InventoryDocument | FleetInventory, InventoryDocument | FleetInventoryDocument]":
    """List the GPUs, CPUs, NICs and firmware of this node, of some `hosts`, or of the nodes saved in `machine`."""
    from linproof.health.inventory import InventoryDocument, take_inventory

    nodes = _nodes_of(options)
    kind = _json_of(InventoryDocument, "FleetInventoryDocument")
    outputs = Outputs(*nodes.files, options.hostfile, json=(options.json, kind))
    if nodes.is_fleet:
        from linproof.health.fleet.start import inventory_of_fleet

        fleet = inventory_of_fleet(options, nodes.saved, progress)
        return answer_of(fleet, lambda: fleet.document, outputs)
    document = take_inventory(options, *nodes.only_one)
    return answer_of(document, lambda: document, outputs)


@public(CheckOptions)
def check(
    options: CheckOptions, progress: OnProgress
) -> "Answer[Health | FleetHealth, CheckDocument | FleetCheckDocument]":
    """Check the health of this node, of some `hosts`, or of the nodes saved in `machine`.

    A node that fails or does not answer is a `verdict`, not an exception.
    """
    from linproof.health.check import run_check
    from linproof.health.results import CheckDocument

    nodes = _nodes_of(options)
    inputs = *nodes.files, options.hostfile, options.kernel_log, options.policy
    outputs = Outputs(*inputs, json=(options.json, _json_of(CheckDocument, "FleetCheckDocument")))
    if nodes.is_fleet:
        from linproof.health.fleet.start import check_fleet

        options.refuse_those_for_one_node()
        fleet = check_fleet(options, nodes.saved, progress)
        return answer_of(fleet, lambda: fleet.document, outputs)
    health = run_check(options, progress, *nodes.only_one)
    return answer_of(health, health.document, outputs)
