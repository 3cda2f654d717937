"""The text of an inventory of many nodes: what most of them have, and how the others differ."""

from collections import Counter
from collections.abc import Sequence

from linproof.cli.fleet_text import MOST_GROUPS, findings_text, gap_of, grouped, hosts_text, slurm_text
from linproof.cli.settings_text import summary_of
from linproof.cli.text import table
from linproof.core.text import count_of, printable
from linproof.hardware.configuration import COMPARED, Setting, contrast, settings_of
from linproof.health.fleet.records import FleetInventoryDocument, InventoriedNode


def _summaries(nodes: Sequence[InventoriedNode]) -> dict[str, dict[str, str]]:
    """Return each node's settings by name. An amount that agrees with an earlier node's is written as that one."""
    amounts: list[Setting] = []

    def rounded(setting: Setting) -> Setting:
        like = next((each for each in amounts if each.name == setting.name and each.agrees_with(setting)), None)
        if like is None:
            amounts.append(setting)
        return like or setting

    return {
        node.host: summary_of(rounded(each) if each.amount else each for each in settings_of(node.machine))
        for node in nodes
        if node.machine
    }


def _contrast(name: str, own: dict[str, str], usual: dict[str, str]) -> tuple[str, str, str]:
    if name in own and name in usual:
        return (
            COMPARED[name],
            contrast(name, own[name], usual[name]),
            f"(most: {contrast(name, usual[name], own[name])})",
        )
    return COMPARED[name], own.get(name, "not read"), ""


def _block(hosts: list[str], rows: Sequence[Sequence[str]], words: str, verbose: bool) -> str:
    lines = table([""] * len(rows[0]), rows, None).splitlines()[1:] if rows else ["Nothing is known of them."]
    return f"{hosts_text(hosts, verbose)} ({count_of(len(hosts), 'node')}){words}\n" + "".join(
        f"  {each}\n" for each in lines
    )


def _odd_lines(nodes: Sequence[InventoriedNode], verbose: bool) -> str:
    """Name the nodes that gave no answer, and those that are out of service. Too many reasons are left out."""
    remarks = {node.host: "; ".join(filter(None, (gap_of(node), slurm_text(node)))) for node in nodes}
    if len(set(remarks.values())) > MOST_GROUPS and not verbose:
        remarks = {host: remark.partition(":")[0] for host, remark in remarks.items()}
    groups = grouped(filter(remarks.get, remarks), remarks.get)
    return "".join(f"{hosts_text(hosts, verbose)} {printable(remarks[hosts[0]])}\n" for hosts in groups)


def fleet_inventory_text(document: FleetInventoryDocument, *, verbose: bool) -> str:
    summaries = _summaries(document.nodes)
    groups = grouped(summaries, lambda host: tuple(summaries[host].get(name) for name in COMPARED))
    groups.sort(key=len, reverse=True)
    shown, parts = groups if verbose else groups[:MOST_GROUPS], []
    for hosts in shown:
        own, usual = summaries[hosts[0]], summaries[groups[0][0]]
        if hosts is groups[0]:
            parts.append(_block(hosts, [(COMPARED[name], own[name]) for name in COMPARED if name in own], "", verbose))
        else:
            rows = [_contrast(name, own, usual) for name in COMPARED if own.get(name) != usual.get(name)]
            parts.append(_block(hosts, rows, ": the same, except", verbose))
    if rest := [host for hosts in groups[len(shown) :] for host in hosts]:
        parts.append(f"{hosts_text(rest, verbose)}: other configurations, which --verbose lists\n")

    parts.append(_odd_lines(document.nodes, verbose))
    # The blocks show the differences already.
    findings = [each for each in document.findings if not each.id.startswith("drift-")]
    parts.append(findings_text(findings, document.nodes, verbose))
    gaps = Counter(gap_of(node) for node in document.nodes if not node.machine)
    counts = f"{count_of(len(summaries), 'node')} in {count_of(len(groups), 'configuration')}"
    parts.append(", ".join((counts, *(f"{count:,} {gap}" for gap, count in gaps.items()))) + ".\n")
    return "\n".join(filter(None, parts))
