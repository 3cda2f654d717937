"""`linproof plan`."""

import os

from linproof import api
from linproof.cli import hpl_sh, run_text
from linproof.cli.binding_text import binding_table
from linproof.cli.parameters import command
from linproof.cli.streams import print_findings, print_new_findings
from linproof.cli.text import finding_text
from linproof.core.errors import bad_usage
from linproof.core.overwriting import STDOUT
from linproof.hpl.options import PlanOptions


@command(PlanOptions, hpl_sh.PARAMETERS, hpl_sh.take_dat_option)
def plan(options: PlanOptions) -> int:
    """Show what `run` would do, and judge an HPL.dat. Nothing is run."""
    if options.emit and options.json == STDOUT:
        raise bad_usage("--json", "It would share stdout with --emit.", "Name a file for the JSON.")
    answer = api.plan.with_options(options, print_new_findings)
    planned, emitted = answer.found.plan, answer.found.emitted
    findings = "".join(map(finding_text, planned.findings))
    if emitted is not None:
        print_findings(*planned.findings)
        # As bytes, so that a file's name stays what it is in any locale.
        answer.write(os.fsencode(emitted))
    elif planned.dat is None:
        answer.write(findings)
    else:
        tables = run_text.forecast_table(planned.forecasts), binding_table(planned.placements)
        answer.write("\n".join((run_text.headline(planned), *tables, findings)))
    return int(planned.failed)
