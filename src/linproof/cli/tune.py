"""`linproof tune`."""

import os
import sys
import threading

from linproof import api
from linproof.cli import hpl_sh
from linproof.cli.parameters import command
from linproof.cli.progress import ProgressDisplay
from linproof.cli.signals import exit_on_signal
from linproof.cli.streams import print_findings
from linproof.cli.tune_text import headline, tuning_text
from linproof.core.errors import Interrupted, LinproofError, UsageError, bad_usage
from linproof.core.overwriting import STDOUT
from linproof.core.units import format_seconds
from linproof.hpl.events import Noted, Planned, Stopped
from linproof.hpl.options import TuneOptions
from linproof.hpl.tune.answer import Tuning
from linproof.hpl.tune.record import Trying, TuneEvent

_LINES_PER_TUNING = 20


class TuneDisplay(ProgressDisplay):
    """Shows progress and findings on stderr, and the answer once, however the tuning ends."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__()
        self._tuning, self._is_closed = tuning, False
        # The watchdog and the signal thread send events too.
        self._lock = threading.RLock()

    def __call__(self, event: TuneEvent) -> None:
        tuning, budget = self._tuning, self._tuning.options.budget
        with self._lock:
            if isinstance(event, Stopped):
                # Any rank may be the only one that knows why the job ends.
                self.clear()
                print_findings(*event.findings)
                if tuning.launcher:
                    self.close()
            elif not tuning.writes:
                return
            elif isinstance(event, Trying):
                spent = tuning.spent_seconds
                state = f"{format_seconds(spent)} of {format_seconds(budget)}"
                title = f"Trial {event.trial}, {event.setting.label}"
                self.show_state(title, spent / budget, state, budget / _LINES_PER_TUNING, is_news=False)
            elif isinstance(event, Noted):
                self.clear()
                print_findings(event.finding)
            elif isinstance(event, Planned):
                plan = event.plan
                print_findings(*(each for each in plan.findings if not plan.refused or each.severity != "info"))
                sys.stderr.write("" if plan.refused else headline(plan, budget))

    def close(self) -> None:
        tuning = self._tuning
        with self._lock:
            self.clear()
            if self._is_closed or not tuning.writes:
                return
            self._is_closed = True
            document = tuning.document()
            text = tuning_text(document)
            if tuning.options.emit:
                sys.stderr.write(text)
                # As bytes, so that the name of the report's file stays what it is in any locale.
                tuning.write(document, os.fsencode(document.emitted or ""))
            else:
                tuning.write(document, text)


@command(TuneOptions, hpl_sh.PARAMETERS, hpl_sh.take_dat_option)
def tune(options: TuneOptions) -> int:
    """Find the fastest NB, grid, rank order and transport, by timing shortened solves."""
    if options.emit and options.json == STDOUT:
        raise bad_usage("--json", "It would share stdout with --emit.", "Name a file for the JSON.")
    tuning = Tuning(options)
    display = TuneDisplay(tuning)

    def stop(event: Stopped) -> None:
        if tuning.writes:
            tuning(event)
            display(event)
            display.close()

    if tuning.launcher:
        exit_on_signal(lambda finding: stop(Stopped(finding)))
    else:
        tuning.check_outputs()
    try:
        api.tune_with_listener(tuning, display)
    except Interrupted as interruption:
        stop(Stopped(interruption.finding("the tuning")))
        raise
    except UsageError as error:
        print_findings(*(error.findings if tuning.writes else ()))
        return error.exit_status
    except LinproofError as error:
        stop(Stopped(error.findings[-1], error.findings[:-1]))
        return error.exit_status
    display.close()
    return int(not tuning.succeeded)
