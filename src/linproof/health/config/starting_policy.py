"""A starting policy that describes one node.

A key is in force only if the default checks find nothing wrong with it, and the node meets it. Any other is written
as a comment, with the reason, so that a node's fault does not become the rule for the fleet.
"""

import dataclasses
import json
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.text import escaped, name_hosts, printable
from linproof.hardware.configuration import GROUPS, MEMORY_TOLERANCE, gpu_count, model_name
from linproof.hardware.machine import Gpu
from linproof.hardware.nvidia.data_sheets import bypasses_pcie, has_ecc_memory, is_in_laptop
from linproof.hardware.readings import Platform, Readings
from linproof.health.drift import DRIFT, differences_within
from linproof.health.like_nodes import OF_PARTS, Node, applies_to, unread
from linproof.health.rules.configuration import PINS
from linproof.health.rules.judge import judge
from linproof.health.rules.views import NodeView
from linproof.policy.site import Policy

_NODE, _CLUSTER = ("node",), ("cluster",)
_WIDTH = 118
# The default checks whose findings cast doubt on a key.
_CHECKS = {
    "gpus": ("gpu-count", "gpu-board", "pci-devices"),
    "rdma_ports": ("rdma-ports", "rdma-like-ports"),
    "rdma_gigabits": ("rdma-ports", "rdma-like-ports"),
    "nic_firmware": (DRIFT,),
    "ecc": ("ecc-mode",),
    "compute_mode": ("compute-mode",),
    "power_limit_watts": ("power-limit",),
    "pcie_width": ("pcie-width",),
    "pcie_generation": ("pcie-generation",),
    "nvlinks": ("nvlink-state", "nvlink-peers"),
}
_HEADING = """\
# A starting policy, from {host}. Read it, and correct what your order or contract says otherwise.
# All that it states is a requirement. Pass it with --policy, or save it as /etc/linproof/policy.toml.
format = 1
"""
_EXAMPLES: dict[tuple[str, ...], str] = {
    _NODE: """\
# What a contract asks of each node. A burn measures these, and the figures are only examples.
# hours_under_load = 24
# linpack_gflops = { fail = 300000 }
# Among the GPUs of one node. For all nodes together, see [cluster].
# all_reduce_bandwidth = { fail = 400 }

# Other kinds of node need a table, or a policy, of their own.
# [host."login*"]
# gpus = 0
# skip = @SKIP@
""",
    _CLUSTER: """\
# How many nodes the burns of a report must cover, and what a contract asks of them together.
# nodes = 64
# all_reduce_bandwidth = { fail = 340 }
""",
}


class Entry(NamedTuple):
    table: tuple[str, ...]
    key: str
    value: Any
    comment: str = ""
    # Whether it is only suggested, as a comment.
    is_off: bool = False
    # Why the node's value may be a fault.
    doubt: str = ""


def _ports(view: NodeView, platform: Platform) -> Iterator[Entry]:
    """Require the fastest active ports. Others are often for storage, or have no cable, but may be faulty."""
    physical = {each.name for each in platform.adapters}
    ports = [each for each in (view.machine.system.ports if view.machine.system else ()) if each.adapter in physical]
    if not (active := [each for each in ports if each.state == "ACTIVE"]):
        doubt = "No RDMA port is active."
        yield from [Entry(_NODE, "rdma_ports", [each.name for each in ports], doubt=doubt)] if ports else []
        return
    rate = max(each.gigabits or 0 for each in active)
    fastest = [each for each in active if (each.gigabits or 0) == rate]
    yield Entry(_NODE, "rdma_ports", [each.name for each in fastest])
    yield Entry(_NODE, "rdma_gigabits", rate or None)
    if others := [each for each in ports if each not in fastest]:
        states = [
            f"{each.name} ({f'{each.gigabits or 0:g} Gb/s' if each in active else each.state})" for each in others
        ]
        doubt = f"These ports are slower or not active, and so are not required: {', '.join(states)}."
        yield Entry(_NODE, "rdma_ports", [each.name for each in ports], doubt=doubt)


def _memory(platform: Platform) -> Entry:
    least = math.floor((platform.memory_bytes or 0) * (1 - MEMORY_TOLERANCE) / 2**30)
    dimms = platform.dimms or ()
    doubt = f"It has {len(dimms)} DIMMs, so one may be missing." if len(dimms) % 2 and dimms[3:] else ""
    comment = "A little less than the kernel counts here, since like nodes differ by some MB."
    return Entry(_NODE, "memory_gib", least or None, comment, doubt=doubt)


def _node_entries(view: NodeView, node: Node) -> Iterator[Entry]:
    machine, platform = view.machine, view.machine.platform or Platform()
    count, models = gpu_count(machine), _models(machine.gpus)
    yield Entry(_NODE, "gpus", count if count or machine.system else None)
    yield Entry(_NODE, "gpu_model", next(iter(models)) if len(models) == 1 else None)
    yield Entry(_NODE, "cpu_model", node.cpu)
    yield _memory(platform)
    yield from _ports(view, platform)
    yield Entry(
        _NODE, "driver", machine.driver_version, 'Change a version here when you update it. "580" is any 580.x.'
    )
    yield Entry(_NODE, "ofed", platform.ofed if platform.adapters else None)
    yield Entry(_NODE, "bios", platform.bios_version)
    yield Entry(_NODE, "bmc", platform.bmc_firmware)
    yield Entry(_NODE, "nic_firmware", sorted({each.firmware for each in platform.adapters if each.firmware}) or None)
    comment = "These change with routine updates, so `same` below only has the nodes agree on them."
    for name in filter(node.value, ("kernel", "microcode", "governor")):
        yield Entry(_NODE, name, node.value(name), comment, is_off=True)
        comment = ""


def _models(gpus: Iterable[Gpu]) -> dict[str | None, list[Gpu]]:
    """Group GPUs by the driver's name for their model. lspci has other names, and gives no UUID or readings."""
    models: dict[str | None, list[Gpu]] = {}
    for gpu in gpus:
        is_from_driver = gpu.uuid or (gpu.readings and (gpu.readings.vbios or gpu.readings.power_limit_watts))
        models.setdefault(model_name(gpu) if is_from_driver else None, []).append(gpu)
    return models


def _gpu_values(gpu: Gpu) -> dict[str, Any]:
    readings = gpu.readings or Readings()
    has_link = not (bypasses_pcie(gpu) or is_in_laptop(gpu))
    return {
        "vbios": readings.vbios,
        "ecc": readings.ecc,
        "persistence": readings.persistence,
        "mig": readings.mig,
        "compute_mode": gpu.compute_mode,
        "power_limit_watts": None if is_in_laptop(gpu) else readings.power_limit_watts,
        "pcie_width": readings.pcie_width if has_link else None,
        "pcie_generation": readings.pcie_max_generation if has_link else None,
        "nvlinks": None if readings.mig else readings.nvlinks_up,
    }


def _gpu_doubt(key: str, values: Sequence[Any], gpu: Gpu) -> str:
    if len(distinct := dict.fromkeys(map(_toml, values))) > 1:
        return f"The GPUs differ in it: {name_hosts(list(distinct))}."
    if key == "power_limit_watts" and not (gpu.readings and gpu.readings.default_power_limit_watts):
        return "The default limit is not known, so this one may have been lowered."
    return (
        "ECC is off on a GPU that is built for it."
        if (key, values[0]) == ("ecc", False) and has_ecc_memory(gpu)
        else ""
    )


def _gpu_entries(view: NodeView) -> Iterator[Entry]:
    models = _models(view.machine.gpus)
    for model, gpus in models.items():
        if model is None and len(models) > 1:
            continue
        table, rows = ("model", model) if model and len(models) > 1 else ("gpu",), list(map(_gpu_values, gpus))
        for key in rows[0]:
            values = [row[key] for row in rows if row[key] is not None]
            if key == "persistence" and not all(values):
                yield Entry(table, key, True, "It is off here, and a server should have it on.", is_off=True)
            elif values and (key != "nvlinks" or any(values)):
                yield Entry(table, key, max(values), doubt=_gpu_doubt(key, values, gpus[0]))


def _same(node: Node) -> Iterator[Entry]:
    wanted = [*GROUPS["firmware"], *GROUPS["software"], "microcode", "governor", "cpu", "memory"]
    wanted = [name for name in wanted if applies_to(node, name)]
    lacking = [name for name in wanted if unread(node, name)]
    mixed = [name for name in wanted if name in OF_PARTS and differences_within(node, name)]
    comment = "Like nodes must agree on these. It takes a check or a burn of several, so remove it for a single server."
    comment += f" These could not be read here: {', '.join(lacking)}." if lacking else ""
    yield Entry(_CLUSTER, "same", [name for name in wanted if name not in (*lacking, *mixed)] or None, comment)
    if mixed:
        yield Entry(_CLUSTER, "same", wanted, doubt=f"The node's own parts differ in {' and '.join(mixed)}.")


def _why_unmet(view: NodeView, entries: Iterable[Entry]) -> str:
    """Return why the node does not meet a policy of these entries, or "" if it does."""
    tables: dict[str, Any] = {}
    for entry in entries:
        table = tables
        for name in entry.table:
            table = table.setdefault(name, {})
        table[entry.key] = json.loads(_toml(entry.value))
    try:
        policy = msgspec.convert(tables, Policy)
    except msgspec.ValidationError:
        return "A policy cannot hold this value."
    outcomes = (each.outcome for each in judge(dataclasses.replace(view, site_policy=policy)) if each.outcome)
    return next((each.evidence for each in outcomes if each.by_policy and each.status != "met"), "")


def _vetted(view: NodeView, entries: Iterable[Entry], faults: dict[str, Finding]) -> Iterator[Entry]:
    kept: list[Entry] = []
    for entry in (each for each in entries if each.value is not None):
        fault = next((faults[check] for check in _CHECKS.get(entry.key, ()) if check in faults), None)
        if fault and fault.severity == "info" and not entry.doubt:
            entry = entry._replace(comment=fault.evidence, is_off=True)
        elif fault and not entry.doubt:
            entry = entry._replace(doubt=fault.evidence)
        elif not (entry.doubt or entry.is_off):
            entry = entry._replace(doubt=_why_unmet(view, (*kept, entry)))
        kept += [] if entry.doubt or entry.is_off else [entry]
        yield entry


def _toml(value: Any) -> str:
    """Write a value in the syntax that JSON and TOML share."""
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str):
        return json.dumps(escaped(value), ensure_ascii=False)
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(printable(text), _WIDTH))


def _lines(entry: Entry) -> str:
    remark = f"Not in force. {entry.doubt}" if entry.doubt else entry.comment
    return f"{_comment(remark)}{'# ' if entry.doubt or entry.is_off else ''}{entry.key} = {_toml(entry.value)}\n"


def _text(view: NodeView, entries: Sequence[Entry]) -> str:
    text = _HEADING.format(host=printable(view.machine.host or "a saved node"))
    keys = {each.key for each in entries if not (each.doubt or each.is_off)}
    skip = _toml([DRIFT, *(check for check, rule in PINS.items() if keys.intersection(rule.keys))])
    for table in dict.fromkeys((_NODE, *(each.table for each in entries), _CLUSTER)):
        own = "".join(_lines(each) for each in entries if each.table == table)
        examples = _EXAMPLES.get(table, "").replace("@SKIP@", skip)
        text += f"\n[{'.'.join((table[0], *map(_toml, table[1:])))}]\n{own}{examples}"
    # JSON leaves these control characters and line breaks as they are.
    return re.sub(r"[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


def starting_policy(view: NodeView) -> tuple[str, list[Finding]]:
    """Return the text of a policy for a node that was read with none, and warnings of all that is in doubt."""
    results = [(each.check, each.finding) for each in judge(view) if each.finding]
    if broken := [finding for check, finding in results if check == "driver" and finding.severity == "fail"]:
        evidence = "No policy was written, since not all of its GPUs answer."
        raise LinproofError(*broken, Finding("no-gpu", "fail", view.host, evidence, "Run this on a healthy node."))
    node = Node(view.host, view.machine)
    wanted = (*_node_entries(view, node), *_gpu_entries(view), *_same(node))
    worst = dict(sorted(results, key=lambda each: ("info", "warn", "fail").index(each[1].severity)))
    entries = list(_vetted(view, wanted, worst))
    fix = "Repair the node and write the policy again. If it is intended, take the # from that key's line."
    warnings = [
        Finding("policy-key-left-out", "warn", view.host, f"{each.key} is only a comment. {each.doubt}", fix)
        for each in entries
        if each.doubt
    ]
    if failed := list(dict.fromkeys(finding.id for _, finding in results if finding.severity == "fail")):
        evidence = f"It fails its health check ({', '.join(failed)}), and so may be no model for other nodes."
        warnings.append(Finding("policy-from-sick-node", "warn", view.host, evidence, "See: linproof check"))
    return _text(view, entries), warnings
