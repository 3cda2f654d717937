"""The output of `linproof check` for Nagios, a prolog and Grid Engine. Each reads status and stdout its own way."""

import contextlib
import socket
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from linproof.cli.streams import print_findings
from linproof.cli.text import finding_text
from linproof.core.errors import LinproofError
from linproof.core.streams import put
from linproof.core.text import encode, printable
from linproof.health.results import Health
from linproof.health.rules.judge import drains

if TYPE_CHECKING:
    from linproof.health.fleet.records import FleetCheckDocument

_STATES = ("OK", "WARNING", "CRITICAL", "UNKNOWN")
_OK, _WARNING, _CRITICAL, _UNKNOWN = range(4)
# The label, the reading and its unit. A label must differ from the others in its first 19 characters.
_PERFORMANCE = (
    ("temp", "temperature", ""),
    ("power", "power_watts", ""),
    ("util", "gpu_percent", "%"),
    ("mem_used", "used_bytes", "B"),
    ("ecc_corr", "corrected_errors", "c"),
    ("ecc_uncorr", "uncorrected_errors", "c"),
    ("pcie_replay", "pcie_replays", "c"),
)


def check_unattended() -> None:
    """Run `check` so that a typo or a crash does not look like a GPU fault.

    Status 2 is CRITICAL to Nagios, and in a prolog any status but 0 drains the node.
    """
    try:
        from linproof.cli.applications import linproof_application

        sys.exit(linproof_application("check")(prog_name="linproof", standalone_mode=False))
    except Exception as error:
        cause = error.format_message() if hasattr(error, "format_message") else str(error)
        if "--nagios" in sys.argv:
            with contextlib.suppress(LinproofError):
                put(sys.stdout, f"GPU UNKNOWN: {_plain(cause)}\n")
            sys.exit(_UNKNOWN)
        sys.stderr.write(f"error: the GPUs were not checked: {printable(cause)}\n")


def _plain(text: str) -> str:
    """Return text that is safe for Nagios, which takes whatever follows `|` as performance data."""
    return printable(text).replace("|", "/")


def _performance_data(health: Health) -> Iterator[str]:
    yield f"gpus={len(health.machine.gpus)};;;0"
    for gpu in health.machine.gpus:
        for label, name, unit in _PERFORMANCE:
            if (value := getattr(gpu.readings, name, None)) is not None and not gpu.error:
                yield f"gpu{gpu.index}_{label}={round(value, 1)}{unit}"


def nagios_answer(health: Health, summary: str) -> tuple[int, str]:
    findings = [finding for finding in health.findings if finding.severity != "info"]
    status, words = _OK, summary
    if health.verdict == "incomplete":
        gap = next((f"{each.name}: {each.evidence}" for each in health.requirements), "Nothing was checked.")
        status, words = _UNKNOWN, f"{gap} ({words})"
    elif findings:
        status = _CRITICAL if health.verdict == "failed" else _WARNING
        words = f"{findings[0].subject}: {findings[0].evidence} ({words})"
    lines = [_plain(line) for finding in findings for line in finding_text(finding).splitlines()]
    first = f"GPU {_STATES[status]}: {_plain(words)} | {' '.join(_performance_data(health))}"
    return status, "".join(f"{line}\n" for line in (first, *lines))


def nagios_fleet_answer(document: "FleetCheckDocument", summary: str, text: str) -> tuple[int, str]:
    """Answer for many nodes. One that is not shown to be healthy makes the state UNKNOWN, unless another has failed."""
    has_warning = any(each.severity == "warn" for each in document.findings)
    status = {"failed": _CRITICAL, "incomplete": _UNKNOWN, "passed": _WARNING if has_warning else _OK}[document.verdict]
    verdicts = [node.verdict for node in document.nodes]
    counts = (f"{each}={verdicts.count(each)};;;0;{len(verdicts)}" for each in ("passed", "failed", "incomplete"))
    first = f"GPU {_STATES[status]}: {_plain(summary)} | {' '.join(counts)}"
    return status, "".join(f"{line}\n" for line in (first, *map(_plain, filter(None, text.splitlines()))))


def _load_values(health: Health) -> dict[str, int]:
    faults = [each.gpu for each in health.results if each.finding and drains(each.finding)]
    faulty = {gpu.index for gpu in faults if gpu}
    healthy = [] if None in faults else [gpu for gpu in health.machine.gpus if gpu.index not in faulty]
    free = [gpu for gpu in healthy if not gpu.processes]
    return {"gpu_healthy": len(healthy), "gpu_free": len(free), "gpu_fault": int(bool(faults))}


def serve_grid_engine(check: Callable[[], Health]) -> None:
    """Act as a load sensor. The execution daemon writes a line when it wants a report, and `quit` when it stops."""
    host = socket.gethostname()
    for line in sys.stdin.buffer:
        if line.strip() == b"quit":
            return
        try:
            values = _load_values(check())
        except LinproofError as error:
            print_findings(*error.findings)
            values = {}
        report = "".join(f"{host}:{name}:{value}\n" for name, value in values.items())
        put(sys.stdout, encode(f"begin\n{report}end\n"))
