"""A burn's rates as figures that can be compared with those of another burn."""

from collections.abc import Iterator
from functools import cache

from linproof.burnin.loads import Load, Scope
from linproof.burnin.report.summaries import CampaignReport
from linproof.changes.records import Extent, Figure, Kind
from linproof.workloads.linpack import Linpack

# The rates of the others are no speeds, or are of groups that differ from burn to burn.
COMPARED_LOADS = tuple(load for load in Load if load not in (Load.SWING, Load.MEMORY, Load.HALVING))
_WHERE = {Scope.HOST: "on CPUs", Scope.NODE: "on a node", Scope.PAIR: "on a pair", Scope.CLUSTER: "on all nodes"}


@cache
def kind_of(load: Load, variant: str, hardware: str, n: int | None, has_gpus: bool = True) -> Kind:
    """Return the kind of a load's figures. A link's width or speed is left out, since losing it is a change."""
    name = "linpack" if issubclass(load.workload, Linpack) else load.workload.bench_name or load.value
    variant = "HPL-MxP" if load.is_mixed else variant
    name, variant = (variant, "") if load.workload.is_collective else (name, variant)
    if load.scope is Scope.GPU:
        hardware = hardware.partition(",")[0]
    elif load not in (Load.LINK, Load.COMMAND):
        variant = f"{variant} {_WHERE[load.scope]}".strip()
    parameters = {"hardware": "" if load is Load.LINK else hardware, "N": f"{n:,}" if n else ""}
    is_on_gpus = has_gpus and load.scope is not Scope.HOST and load is not Load.LINK
    extent: Extent = "gpu" if load.scope is Scope.GPU else "all-gpus" if is_on_gpus else "hosts"
    return Kind(name, variant, tuple(each for each in parameters.items() if each[1]), load.workload.unit, extent)


def figures_of(burn: CampaignReport, *loads: Load) -> Iterator[Figure]:
    for level in burn.levels(*loads):
        checkup = burn.log.first.get(level.hosts[0])
        yield Figure(
            kind_of(level.load, level.variant, level.hardware, level.n, bool(checkup and checkup.gpus)),
            level.hosts,
            tuple(filter(None, (level.gpu, level.peer))),
            level.rate,
            level.runs,
            level.scatter,
            level.port or "",
            watts=level.watts,
            clock_mhz=level.clock_mhz,
            temperature=level.temperature,
        )
