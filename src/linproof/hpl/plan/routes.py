"""The routes that a run may take between its devices. The ranks test them, and take the first that works."""

from collections.abc import Iterator, Sequence

from linproof.backends.comm.base import Routing, Transport, TransportChoice
from linproof.backends.cuda.errors import HIDDEN_GPUS_FIX
from linproof.core.finding import Finding
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.record import Plan, Rank, by_node, gpu_sharers

_AMPERE = (8, 0)
# A row and a column may each test two routes, and the watchdog must not end the job meanwhile.
_TESTS_PER_TIMEOUT = 4


def _has_mig(ranks: Sequence[Rank]) -> bool:
    return any(rank.gpu and rank.gpu.is_mig_device for rank in ranks)


def has_panel_kernel(ranks: Sequence[Rank]) -> bool:
    """Return whether all these GPUs can run our panel kernel. A GPU of unknown age is assumed to."""
    return all(rank.gpu and (rank.gpu.compute_capability or _AMPERE) >= _AMPERE for rank in ranks)


def _nccl_obstacle(ranks: Sequence[Rank]) -> str | None:
    if ranks[0].gpu is None:
        return "the run is on the CPUs"
    if _has_mig(ranks):
        return "NCCL does not support MIG devices"
    if any(rank.resources.software and not rank.resources.software.has_nccl for rank in ranks):
        return "NCCL is not installed"
    return None


def _hosts_with_hidden_gpus(ranks: Sequence[Rank]) -> list[str]:
    """Return the hosts on which the driver does not show some rank the GPU of another."""
    return [
        node[0].resources.host
        for node in by_node(ranks)
        if not _has_mig(node)
        and not all(
            {other.gpu.key for other in node if other.gpu} <= {gpu.key for gpu in rank.resources.machine.gpus}
            for rank in node
        )
    ]


def plan_routing(options: RunOptions, ranks: Sequence[Rank]) -> Routing:
    if len(ranks) == 1 or ranks[0].gpu is None:
        return Routing()
    sharers = gpu_sharers(ranks)
    # A rank that waits on the GPU for another that takes turns with it would wait for milliseconds each time.
    take_turns = any(
        count > 1 and not rank.resources.machine.mps_running for rank, count in zip(ranks, sharers, strict=True)
    )
    hidden = bool(_hosts_with_hidden_gpus(ranks))
    usable: dict[Transport, bool] = {
        "peer": not (_has_mig(ranks) or hidden) and (not take_turns or options.transport == "peer"),
        # Between ranks of one GPU, NCCL can use only sockets.
        "nccl": not _nccl_obstacle(ranks) and max(sharers) == 1,
        "mpi": True,
    }
    distributed_panel = has_panel_kernel(ranks) and not take_turns
    routes, deadline = tuple(filter(usable.get, usable)), options.timeout / _TESTS_PER_TIMEOUT
    return _chosen(Routing(routes, options.pivots, distributed_panel, deadline, hidden), options.transport)


def _chosen(routing: Routing, choice: TransportChoice) -> Routing:
    return routing if choice in ("auto", "peer") else routing._replace(routes=(choice,))


def routing_for(plan: Plan, choice: TransportChoice) -> Routing:
    """Return the routing that another value of --transport would give to the ranks of a plan made with `auto`."""
    return _chosen(plan.routing, choice)


def expected_route(routing: Routing, ranks: Sequence[Rank]) -> Transport | None:
    """Return the route that joins all of these ranks, if it passes its test."""
    if len(ranks) == 1:
        return None
    on_one_node = len({rank.resources.node for rank in ranks}) == 1
    return next(route for route in routing.routes if on_one_node or route != "peer")


def route_findings(options: RunOptions, ranks: Sequence[Rank], routing: Routing) -> Iterator[Finding]:
    obstacle, route = _nccl_obstacle(ranks), expected_route(routing, ranks)
    fix = "Use whole GPUs, with linproof's cuda12 or cuda13 extra installed"
    for host in _hosts_with_hidden_gpus(ranks) if options.transport != "mpi" else ():
        evidence = (
            "Its ranks cannot reach each other's GPUs, so their messages go through host memory, which is slower."
        )
        yield Finding("gpus-hidden", "warn", host, evidence, HIDDEN_GPUS_FIX)
    if route and obstacle and options.transport == "nccl":
        evidence = f"--transport nccl was asked for, but {obstacle}."
        yield Finding("nccl-unavailable", "fail", "the job", evidence, f"{fix}, or drop the option.")
    elif route and options.transport == "peer" and (_has_mig(ranks) or not ranks[0].gpu):
        evidence = (
            f"--transport peer was asked for, but {'MIG devices' if ranks[0].gpu else 'CPUs'} have no peer access."
        )
        yield Finding("peer-unavailable", "fail", "the job", evidence, "Use whole GPUs, or drop the option.")
    elif route == "mpi" and obstacle and options.transport != "mpi" and ranks[0].gpu:
        evidence = f"Messages go through host memory, which is slower: {obstacle}."
        yield Finding("nccl-unavailable", "warn", "the job", evidence, f"{fix}.")
