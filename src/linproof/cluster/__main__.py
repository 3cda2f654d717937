"""An agent, or one of its children: the first line on stdin says which."""

import contextlib
import os
import signal

from linproof.cluster.messages import AgentConfig, Examine, Task, Watch
from linproof.core.messages import receive, send
from linproof.launch.supervisor import die_with_parent


def main() -> None:
    die_with_parent(signal.SIGTERM)
    # Unbuffered, so that no later order is read with it.
    orders = open(0, "rb", buffering=0)  # noqa: SIM115
    match receive(orders.readline().decode(), AgentConfig | Examine | Watch | Task):
        case AgentConfig() as config:
            from linproof.cluster.agent import Agent

            Agent(config).serve(orders)
        case Examine(config=AgentConfig() as config, since=since):
            from linproof.cluster.checkup import examine

            send(examine(config, since))
        case Watch() as order:
            from linproof.cluster.sensors import watch

            watch(order)
        case Task() as task:
            from linproof.workloads.host_memory import test_memory

            test_memory(task.seconds)


with contextlib.suppress(BrokenPipeError):
    main()
# Without a flush: whoever listened may have gone.
os._exit(0)
