"""The program of an agent and of its own children. The first line on stdin says which of them to be."""

import contextlib
import os
import signal

from linproof.cluster.messages import AgentConfig, Inspect, Watch
from linproof.core.children import die_with_parent
from linproof.core.messages import send, split_line


def main() -> None:
    die_with_parent(signal.SIGTERM)
    # Unbuffered, so that no later order is read with it.
    orders = open(0, "rb", buffering=0)  # noqa: SIM115
    match split_line(orders.readline().decode(), AgentConfig | Inspect | Watch)[1]:
        case AgentConfig() as config:
            from linproof.cluster.agent import Agent

            Agent(config).serve(orders)
        case Inspect(config=AgentConfig() as config, since=since):
            from linproof.cluster.checkup import inspect_node

            send(inspect_node(config, since))
        case Watch() as order:
            from linproof.cluster.sensors import watch

            watch(order)


with contextlib.suppress(BrokenPipeError):
    main()
# Exit without flushing stdout, since its reader may have gone.
os._exit(0)
