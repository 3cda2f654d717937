"""Errors that the user can act on. Each is shown as findings, with a cause and a fix, and without a traceback."""

import signal
from typing import TYPE_CHECKING

from linproof.core.finding import Finding

if TYPE_CHECKING:
    from linproof.hpl.result import Result

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class LinproofError(Exception):
    """The work could not be done. `results` holds the tests that finished before the failure."""

    exit_status = 1

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings
        self.results: list[Result] = []

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


class UsageError(LinproofError, ValueError):
    """A bad option or a malformed file. It quotes what the user gave, so credentials are masked in it."""

    exit_status = 2

    def __init__(self, *findings: Finding) -> None:
        # Imported late, so that a command without errors starts faster.
        from linproof.core.credentials.masking import masked

        super().__init__(*(each.rewritten(masked) for each in findings))


class Interrupted(SystemExit):
    """Ctrl-C or the scheduler has ended the work. It is no LinproofError, so that handlers of those let it pass."""

    def __init__(self, number: int) -> None:
        self.signal, self.exit_status = signal.Signals(number), 128 + number
        super().__init__(self.exit_status)

    def finding(self, subject: str = "the run", fix: str = "") -> Finding:
        if not fix and self.signal != signal.SIGINT:
            fix = "If you did not end it, look for a time limit or a rank that died."
        evidence = f"It was ended by {self.signal.name}. Results that were finished are kept."
        return Finding("interrupted", "fail", subject, evidence, fix)


def bad_usage(subject: str, evidence: str, fix: str) -> UsageError:
    return UsageError(Finding("bad-usage", "fail", subject, evidence, fix))
