"""Asking Slurm which nodes take no jobs, and why, without waiting for it."""

import re
from typing import NamedTuple

from linproof.core.children import Child, Children, Command, Exit
from linproof.core.text import decode
from linproof.launch.launchers import Environment, installed_scheduler

_SINFO = ["sinfo", "--noheader", "--Node", "--all", "--format=%N|%T|%E"]
# A star marks a node that does not respond to Slurm.
_OUT_OF_SERVICE = re.compile(r"(?m)^([^|\s]+)\|((?:drain|down|fail|inval)[a-z]*|[a-z]+(?=\*))[^|\n]*\|(.*)$")


class NodeState(NamedTuple):
    state: str
    reason: str


class NodeStates:
    """A run of sinfo beside other children, where Slurm is set up."""

    def __init__(self, children: Children, environment: Environment) -> None:
        self._output: list[bytes] = []
        self.is_over = installed_scheduler(environment) != "Slurm"
        # Why the states are not known, although there is a Slurm.
        self.error = None if self.is_over else "It gave no answer in time."
        if not self.is_over:
            # These variables are sinfo's options, and could hide nodes.
            clean = {name: value for name, value in environment.items() if not name.startswith("SINFO_")}
            children.start(Command(_SINFO, clean), Child(on_exit=self._ended, on_output=self._output.append))

    def _ended(self, ending: Exit) -> None:
        self.is_over, self.error = True, ending.error

    def out_of_service(self) -> dict[str, NodeState]:
        """Return the nodes that are drained, down or not responding, by Slurm's names."""
        states = {}
        for node, state, reason in _OUT_OF_SERVICE.findall(decode(b"".join(self._output))):
            is_named = state.startswith(("drain", "down", "fail", "inval"))
            states[node] = NodeState(state if is_named else "not responding", "" if reason == "none" else reason)
        return states
