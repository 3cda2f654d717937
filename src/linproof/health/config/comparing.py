"""A node against its policy: the verdicts, and the changes that would close the gap."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from linproof.core.finding import Finding
from linproof.hardware.machine import Gpu
from linproof.health.config.applying import locked_clocks
from linproof.health.config.changes import Change
from linproof.health.config.gpu_settings import out_of_range, setting_change, wanted_settings
from linproof.health.config.host_settings import host_changes
from linproof.health.rules import host, presence, settings
from linproof.health.rules.judge import is_of_the_set_up, judge
from linproof.health.rules.views import NodeView
from linproof.health.verdicts import Verdict


class Comparison(NamedTuple):
    verdicts: list[Verdict]
    changes: list[Change]
    # Values of the policy that a card would not take.
    refusals: list[Finding]

    @property
    def findings(self) -> list[Finding]:
        return [*self.refusals, *(verdict.finding for verdict in self.verdicts if verdict.finding)]


def _as_advice(verdict: Verdict) -> Verdict:
    """A setting that is yet to be changed is no failure of `config`, whose status drains a node in a prolog."""
    if verdict.finding and verdict.finding.severity == "fail" and is_of_the_set_up(verdict.finding):
        return replace(verdict, finding=replace(verdict.finding, severity="warn"), outcome=None)
    return verdict


def compare(node: NodeView, chosen: Sequence[Gpu] | None) -> Comparison:
    """With `chosen` GPUs, the host is left as it is."""
    node_rules = {"driver": presence.RULES["driver"], **host.CONFIGURABLE}
    verdicts = list(map(_as_advice, judge(node, chosen, node_rules, settings.CONFIGURABLE)))
    findings = [verdict.finding for verdict in verdicts if verdict.finding]
    changes, refusals, locks = list(host_changes(node, findings) if chosen is None else ()), [], locked_clocks(node)
    for gpu in node.machine.gpus if chosen is None else chosen:
        policy = node.site.for_gpu(gpu)
        if refused := list(out_of_range(node.host, gpu, policy)):
            refusals += refused
        elif not gpu.error:
            wanted = wanted_settings(policy).items()
            changes += filter(None, (setting_change(node.host, gpu, key, value, locks) for key, value in wanted))
    return Comparison(verdicts, changes, refusals)
