"""`linproof plan`."""

import os

from linproof import api
from linproof.cli import hpl_sh, run_text
from linproof.cli.parameters import command
from linproof.cli.streams import say, say_findings
from linproof.cli.text import finding_text
from linproof.core.errors import bad_usage
from linproof.core.overwriting import STDOUT
from linproof.hpl.options import PlanOptions
from linproof.hpl.plan.record import Plan


@command(PlanOptions, hpl_sh.PARAMETERS, hpl_sh.take_dat_option)
def plan(options: PlanOptions) -> int:
    """Show what `run` would do, and judge an HPL.dat. Nothing is run."""
    if options.emit and options.json == STDOUT:
        raise bad_usage("--json", "It would share stdout with --emit.", "Name a file for the JSON.")
    answer = api.plan.with_options(options, say_findings)
    made, emitted = answer.found.plan, answer.found.emitted
    if emitted is None:
        answer.give(_text(made))
    else:
        say(*made.findings)
        # As bytes, so that a file's name stays what it is in any locale.
        answer.give(os.fsencode(emitted))
    return int(made.failed)


def _text(made: Plan) -> str:
    findings = "".join(map(finding_text, made.findings))
    if made.dat is None:
        return findings
    tables = run_text.forecast_table(made.forecasts), run_text.binding_table(made.placements)
    return "\n".join((run_text.headline(made), *tables, findings))
