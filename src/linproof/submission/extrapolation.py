"""From the meters' averages to the power of all nodes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from linproof.core.errors import bad_usage
from linproof.core.text import count_of
from linproof.submission.document import MeterAverage, SystemDescription
from linproof.submission.options import ALL


class Sample(NamedTuple):
    """The nodes that were measured. What is not known is None."""

    watts: float | None = None
    nodes: int | None = None
    # The smallest share that was measured of any type of node.
    least_share: float = 0.0
    all_nodes_watts: float | None = None


def has_watts(meter: MeterAverage) -> bool:
    return meter.average is not None and 0 <= meter.average.watts < math.inf


def _watts(meters: Sequence[MeterAverage]) -> float:
    return sum(each.average.watts for each in meters if each.average)


def logged_sample(meters: Sequence[MeterAverage], system: SystemDescription, stated: int | str | None) -> Sample:
    """Add up the logs. Their sum cannot be split by type of node, so only like nodes are extrapolated."""
    nodes = stated if isinstance(stated, int) else system.nodes if stated == ALL or system.nodes == 1 else None
    if nodes and nodes > system.nodes:
        evidence = f"It is {nodes:,}, and the solve ran on {count_of(system.nodes, 'node')}."
        raise bad_usage("--measured-nodes", evidence, "Write all: what else the meters measure may not be subtracted.")
    watts = _watts(meters) if all(map(has_watts, meters)) else None
    if nodes is None or (nodes < system.nodes and system.node_types[1:]):
        return Sample(watts, nodes)
    return Sample(watts, nodes, nodes / system.nodes, None if watts is None else watts * system.nodes / nodes)


def node_sample(meters: Sequence[MeterAverage], system: SystemDescription) -> Sample:
    """Add up the nodes' own meters, all of which have an average, and extrapolate each type of node by itself."""
    if not meters:
        return Sample()
    types = [(set(each.hosts), len(each.hosts)) for each in system.node_types]
    measured = [([each for each in meters if each.source in hosts], count) for hosts, count in types]
    least_share = min(len(own) / count for own, count in measured)
    total = sum(_watts(own) * count / len(own) for own, count in measured) if least_share else None
    return Sample(_watts(meters), len(meters), least_share, total)
