"""`linproof config`."""

import os
from collections import Counter
from collections.abc import Sequence

from linproof.cli.parameters import command
from linproof.cli.streams import say
from linproof.cli.text import finding_text
from linproof.core.finding import Finding, failures
from linproof.core.outputs import Outputs
from linproof.core.overwriting import json_kind
from linproof.core.text import count_of, printable
from linproof.health.config.answer import ConfigDocument, ConfigOptions, ShownChange, configure, emitted
from linproof.health.rules.settings import CONFIG
from linproof.health.verdicts import Verdict

_NEEDS = {"reboot": "needs a reboot", "bios": "in the BIOS", None: ""}


def _heading(change: ShownChange) -> str:
    marks = (_NEEDS[change.needs], "lost at reboot" * change.lost_at_reboot, "by hand" * change.by_hand)
    return printable(f"{change.subject}: {change.what}" + "".join(f" [{mark}]" for mark in marks if mark))


def _text(made: Sequence[ShownChange], findings: Sequence[Finding], left: Sequence[ShownChange]) -> str:
    parts = (
        "".join(f"changed: {_heading(change)}\n" for change in made),
        "".join(finding_text(each).replace(f"  fix: {CONFIG}\n", "").replace(f" {CONFIG}", "") for each in findings),
        "".join(f"{line}\n" for change in left for line in (f"# {_heading(change)}", *map(printable, change.commands))),
    )
    return "".join(f"{part}\n" for part in parts if part)


def _closing(
    made: Sequence[ShownChange],
    left: Sequence[ShownChange],
    verdicts: Sequence[Verdict],
    *,
    restore: bool,
    failed: bool,
) -> str:
    if restore:
        return "Not all was restored.\n" if failed else "Restored.\n" if made else "There is nothing to restore.\n"
    lines = [f"Changes made: {len(made)}. Left to make: {len(left)}. {counts(verdicts)}."]
    if any(not change.by_hand for change in left):
        lines.append("As root, --apply makes those that are not marked [by hand].")
    if any(change.lost_at_reboot and not change.by_hand for change in (*made, *left)):
        lines.append("`linproof config --emit settings-unit` keeps those that are lost at reboot.")
    return "".join(f"{line}\n" for line in lines)


def counts(verdicts: Sequence[Verdict]) -> str:
    found = Counter[str](each.finding.severity for each in verdicts if each.finding)
    passed, skipped = sum(each.passed for each in verdicts), sum(bool(each.skipped) for each in verdicts)
    parts = [count_of(found[kind], noun) for kind, noun in (("fail", "failure"), ("warn", "warning")) if found[kind]]
    return ", ".join([*parts, f"{count_of(passed, 'check')} passed", f"{skipped:,} skipped"])


@command(ConfigOptions)
def config(options: ConfigOptions) -> int:
    """Compare this node's set-up with the policy, and print the changes. Only --apply and --restore make any."""
    outputs = Outputs(options.machine, options.policy, json=(options.json, json_kind(ConfigDocument)))
    if options.emit:
        text, warnings = emitted(options.emit, options)
        say(*warnings)
        outputs.give(os.fsencode(text))
        return 0
    found, verdicts = configure(options)
    failed = bool(failures(found.findings))
    closing = _closing(found.made, found.changes, verdicts, restore=options.restore, failed=failed)
    outputs.give(_text(found.made, found.findings, found.changes) + closing, json=found.to_json)
    return int(failed)
