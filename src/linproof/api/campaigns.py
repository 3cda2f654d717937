"""The public functions that burn nodes in and report on it."""

from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from linproof.api.functions import Answer, answer_of, public
from linproof.burnin.options import TO_SIGN, BurnOptions, ReportOptions
from linproof.core.outputs import Outputs, attempt_each
from linproof.core.overwriting import json_kind, refuse_file_in_use
from linproof.core.streams import writing_to
from linproof.workloads.measurement import OnProgress

if TYPE_CHECKING:
    from linproof.burnin.report.document import ReportDocument
    from linproof.burnin.report.report import Report


def _report_outputs(options: BurnOptions | ReportOptions, *inputs: str | None, to_come: str | None = None) -> Outputs:
    from linproof.burnin.report.document import ReportDocument
    from linproof.burnin.report.page import PAGE
    from linproof.burnin.report.units_csv import UNITS_CSV

    json, html = (options.json, json_kind(ReportDocument)), (options.html, PAGE)
    return Outputs(options.policy, *inputs, to_come=to_come, json=json, html=html, csv=(options.csv, UNITS_CSV))


def _report_answer(
    found: "Report", options: BurnOptions | ReportOptions, outputs: Outputs
) -> "Answer[Report, ReportDocument]":
    from linproof.burnin.report.document import report_document
    from linproof.burnin.report.page import report_page
    from linproof.burnin.report.sign_off import Contract
    from linproof.burnin.report.units_csv import units_csv

    sources = options, *(burn.log.campaign for burn in reversed(found.burns))
    contract = Contract(*(next(filter(None, map(attrgetter(name), sources)), None) for name in TO_SIGN))
    html, csv = partial(report_page, found, contract), partial(units_csv, found)
    return answer_of(found, partial(report_document, found, contract), outputs, html=html, csv=csv)


@public(BurnOptions)
def burn(options: BurnOptions, progress: OnProgress) -> "Answer[Report, ReportDocument]":
    """Burn in this node, this Slurm job's nodes or some `hosts`. Store the runs in the folder `out`, and judge them.

    After a KeyboardInterrupt, or an exception from `progress`, `resume=True` continues the burn.
    """
    from linproof.burnin.campaign import run_burn
    from linproof.burnin.store import campaign_file

    outputs = _report_outputs(options, options.hostfile, campaign_file(options.out), to_come=options.out)
    return _report_answer(run_burn(options, progress), options, outputs)


@public(ReportOptions)
def report(options: ReportOptions, progress: OnProgress) -> "Answer[Report, ReportDocument]":
    """Judge the burns in these folders, the oldest first, and name the boards to pull."""
    from linproof.burnin.report.learning import learn_into, policy_to_learn_into
    from linproof.burnin.report.report import read_report
    from linproof.burnin.store import campaign_file

    outputs = _report_outputs(options, *map(campaign_file, options.folders), options.learn)
    if options.learn is not None:
        policy_to_learn_into(options.learn)
        refuse_file_in_use("--learn", options.learn)
    found = read_report(options.folders, options.policy)
    answer = _report_answer(found, options, outputs)

    def learn() -> None:
        if options.learn is not None:
            with writing_to(options.learn):
                found.learned = learn_into(options.learn, found)

    return Answer(found, answer.record, lambda text: attempt_each(partial(answer.write, text), learn))
