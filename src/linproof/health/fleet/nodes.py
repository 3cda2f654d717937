"""Getting the answer of each node: from its files, or by asking it."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from linproof.core.children import Children
from linproof.core.errors import Interrupted, LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.core.messages import module_command
from linproof.core.units import format_seconds
from linproof.hardware.saved import UNREADABLE
from linproof.hardware.saved_nodes import SavedNode
from linproof.health.check import Check
from linproof.health.fleet.messages import NodeAnswer, Order, checked, inventoried, policy_for
from linproof.health.fleet.records import SlurmState
from linproof.health.options import CheckOptions, InventoryOptions
from linproof.health.results import TITLE
from linproof.launch.fanout import Fanout, Question, waves
from linproof.launch.hosts import fold_hosts, read_hostfile
from linproof.launch.node_states import NodeStates
from linproof.launch.routes import Routes, job_nodes, settings_for_nodes
from linproof.policy.site import DEFAULT_TIMEOUT_SECONDS, Policy
from linproof.workloads.measurement import OnProgress, Progress

SILENT, REFUSED = "node-silent", "node-not-checked"
# What the default deadline allows for a level's tests, and for each further wave of logins.
_TEST_SECONDS = {"passive": 0, "quick": 60, "extended": 600}
_WAVE_SECONDS = 10
# From the start: how long sinfo may take if the nodes are faster, and when the late nodes are named on stderr.
_SINFO_SECONDS, _NOTE_SECONDS = 3, 10
# The time that ssh and srun get to end by SIGTERM.
_ENDING_SECONDS = 1


class Node(NamedTuple):
    host: str
    answer: NodeAnswer | None
    # Why there is no answer, or why the answer lacks some of the node's files.
    gaps: tuple[Finding, ...] = ()
    files: tuple[str, ...] = ()
    slurm: SlurmState | None = None


class Nodes(NamedTuple):
    nodes: list[Node]
    # Findings about the asking itself.
    notes: tuple[Finding, ...] = ()
    interruption: Interrupted | None = None


def saved_nodes(saved: Sequence[SavedNode], check: CheckOptions | None, policy: Policy) -> Nodes:
    """Check each saved node, or list it if `check` is None."""
    return Nodes([_saved_node(each, check, policy) for each in saved])


def _saved_node(saved: SavedNode, check: CheckOptions | None, policy: Policy) -> Node:
    name, answer = saved.name or "", None
    gaps = [Finding(UNREADABLE, "fail", each.subject, each.evidence, each.fix) for each in saved.errors]
    try:
        if saved.machine and check:
            answer = checked(Check(check, policy_for(policy, saved.host), saved=saved.machine, name=name), saved.host)
        elif saved.machine:
            answer = inventoried(None, name, saved.machine, saved.host)
    except LinproofError as error:
        gaps += _refusals(name, error.findings)
    return Node(name, answer, tuple(gaps), saved.files)


def _refusals(host: str, errors: Sequence[Finding]) -> Iterator[Finding]:
    return (Finding(REFUSED, "fail", host, f"{each.subject}: {each.evidence}", each.fix) for each in errors)


def _hosts(options: CheckOptions | InventoryOptions) -> tuple[str, ...]:
    if not options.job_nodes:
        return options.hosts or read_hostfile(options.hostfile or "")
    if hosts := job_nodes(os.environ):
        return hosts
    fix = "Run it in a job, or name the nodes with --hosts."
    raise bad_usage("--job-nodes", "This is not a Slurm job, or SLURM_JOB_NODELIST names no nodes.", fix)


def _work_seconds(policy: Policy, check: CheckOptions | None) -> float:
    """Return the time that a node may need. It is twice the wait for the driver, so that a stuck one is reported."""
    tables = policy.node, *policy.host.values()
    driver = max(DEFAULT_TIMEOUT_SECONDS, *(table.timeout_seconds or 0 for table in tables))
    return 2 * driver + _TEST_SECONDS[check.level if check else "passive"]


def live_nodes(
    options: CheckOptions | InventoryOptions, check: CheckOptions | None, policy: Policy, progress: OnProgress
) -> Nodes:
    """Ask each of the options' hosts for a check, or for an inventory if `check` is None."""
    began, hosts, work = time.monotonic(), _hosts(options), _work_seconds(policy, check)
    a_wave = _WAVE_SECONDS + _TEST_SECONDS[check.level if check else "passive"]
    seconds = options.timeout or work + (waves(len(hosts), options.fanout) - 1) * a_wave
    if not check or check.level == "passive":
        # A node that outlasts the wait for its driver is stuck, and must not keep others from their turn.
        work = min(work, 0.6 * seconds)
    routes = Routes(hosts, module_command("linproof.health.fleet"), os.environ, seconds / 4)
    settings = settings_for_nodes(os.environ)

    def order(host: str, left: float) -> Order:
        return Order(host, check, policy, seconds / 2, left, settings)

    fanout = Fanout(hosts, Question(routes, order, NodeAnswer, work), options.fanout, seconds, began)
    with Children() as children:
        states = NodeStates(children, os.environ)
        fanout.run(children, _Reporter(fanout, len(hosts), began, progress))
        last = began if fanout.interruption else min(fanout.end, began + _SINFO_SECONDS)
        children.serve_until(lambda: states.is_over or time.monotonic() >= last)
        children.end_within(_ENDING_SECONDS)
    out = {node: SlurmState(*state, node) for node, state in states.out_of_service().items()}
    notes = [fanout.interruption.finding("the command")] if fanout.interruption else []
    if states.error:
        notes.append(
            Finding("slurm-unread", "info", "sinfo", f"It is not known which nodes are drained. {states.error}")
        )
    return Nodes([_live_node(host, fanout, out) for host in hosts], tuple(notes), fanout.interruption)


def _live_node(host: str, fanout: Fanout, out_of_service: dict[str, SlurmState]) -> Node:
    answer: NodeAnswer | None = fanout.answers.get(host)
    names = (each for name in (host, answer and answer.own_name) if name for each in (name, name.partition(".")[0]))
    slurm = next(filter(None, map(out_of_service.get, names)), None)
    if answer is None:
        return Node(host, None, (Finding(SILENT, "fail", host, *fanout.silences[host]),), slurm=slurm)
    if answer.machine is None:
        return Node(host, None, tuple(_refusals(host, answer.findings)), slurm=slurm)
    return Node(host, answer, slurm=slurm)


class _Reporter:
    """Reports each change in the count of answers. Once, it names the nodes that keep the user waiting."""

    def __init__(self, fanout: Fanout, hosts: int, began: float, progress: OnProgress) -> None:
        self._fanout, self._hosts, self._progress = fanout, hosts, progress
        self._note_at: float | None = began + _NOTE_SECONDS
        self._answers = -1

    def __call__(self) -> None:
        now, answers, notes = time.monotonic(), len(self._fanout.answers), list[Finding]()
        if self._note_at and now > self._note_at and (late := self._fanout.unanswered):
            left, self._note_at = format_seconds(round(self._fanout.end - now)), None
            evidence = f"No answer yet. The deadline is in {left}, and Ctrl-C shows the answers so far."
            notes.append(Finding("waiting", "info", fold_hosts(late, most_characters=200), evidence))
        if notes or answers != self._answers:
            self._answers, detail = answers, f"{answers:,} of {self._hosts:,} nodes have answered"
            self._progress(Progress(TITLE, "asking", detail, answers / self._hosts, findings=tuple(notes)))
