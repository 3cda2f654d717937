"""What each output option writes, and how to tell a file that holds it from any other."""

import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import BinaryIO, NamedTuple

import msgspec

from linproof.core.files import FORMAT

RESULTS_COLUMNS = (
    *("file", "line", "variant", "n", "nb", "p", "q", "seconds", "gflops", "residual", "passed"),
    *("mixed_precision", "gflops_with_refinement", "verdict", "best"),
)
# The name of the function whose command is running. It decides what `--json` may replace.
running_command: ContextVar[str] = ContextVar("running_command")

_END_BYTES = 4096
_MOST_DATA_BYTES, _MOST_TEXT_BYTES = 1 << 30, 16 << 20

_JSON_OPENING = re.compile(rb'\{\s*"format":\s*([0-9]{1,9}),\s*"version":\s*"')
_PAGE_OPENING = re.compile(
    rb'<!DOCTYPE html>\n<html lang="en">\n<head>\n(?:<meta [^\n]*>\n)+'
    rb"<title>Burn-in: (?:passed|failed|incomplete)</title>\n"
)
_METRICS_OPENING = b"# HELP linproof_sample_timestamp_seconds "
_OTHERS_METRIC = re.compile(rb"(?m)^(?!(?:# HELP |# TYPE )?(?:linproof_|DCGM_FI_)|\Z)")
_REQUIREMENTS_HEADING = re.compile(rb"(?m)^requirement +required +measured +status")
# Release 0.1.0 began with a table of GPUs, or without one with a finding, and ended with its verdict.
_VERDICT = rb"(?:Failed|Passed|No GPU was checked): [^\n]*checks? passed, [0-9,]+ skipped[^\n]*\.\n"
_VERDICT_LINE = re.compile(rb"(?m)^" + _VERDICT)
_GPUS_OPENING = re.compile(rb"GPU +model +serial +PCI +health\n|(?:error|warning|note|passed|skipped): |" + _VERDICT)


class Kind(NamedTuple):
    # In words: "a page of `linproof burn` or `report`".
    name: str
    is_in: Callable[[BinaryIO], bool]


def _first_bytes(file: BinaryIO) -> bytes:
    return os.pread(file.fileno(), _END_BYTES, 0)


def _last_bytes(file: BinaryIO) -> bytes:
    return os.pread(file.fileno(), _END_BYTES, max(os.fstat(file.fileno()).st_size - _END_BYTES, 0))


def _content(file: BinaryIO, most_bytes: int) -> bytes:
    """Nothing, if there is more than linproof writes."""
    return file.read() if os.fstat(file.fileno()).st_size <= most_bytes else b""


def _is_json(always: set[str], sometimes: set[str], file: BinaryIO) -> bool:
    """Its two ends rule out nearly every other file. The rest are read whole, since a user may have added to them."""
    opening = _JSON_OPENING.match(_first_bytes(file))
    if not (opening and int(opening[1]) <= FORMAT and _last_bytes(file).rstrip().endswith(b"}")):
        return False
    # msgspec refuses the escapes of a name that is not UTF-8, and the values do not matter here.
    content = _content(file, _MOST_DATA_BYTES).replace(rb"\ud", rb"\u0")
    try:
        keys = set(msgspec.json.decode(content, type=dict[str, msgspec.Raw])) - {"format", "version"}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return always <= keys <= always | sometimes


def _json(commands: str, keys: str, sometimes: str = "") -> Kind:
    """A document does not name its command, but no two commands' documents have the same keys."""
    return Kind(f"the JSON of {commands}", partial(_is_json, set(keys.split()), set(sometimes.split())))


def _is_page(file: BinaryIO) -> bool:
    return bool(_PAGE_OPENING.match(_first_bytes(file))) and _last_bytes(file).rstrip().endswith(b"</html>")


def _is_results_csv(file: BinaryIO) -> bool:
    """Of one call. A file to which the tables of many were appended is a user's own record."""
    heading = f"{','.join(RESULTS_COLUMNS)}\n".encode()
    return _first_bytes(file).startswith(heading) and _content(file, _MOST_DATA_BYTES).count(heading) == 1


def _is_metrics(file: BinaryIO) -> bool:
    content = _content(file, _MOST_TEXT_BYTES)
    return content.startswith(_METRICS_OPENING) and not _OTHERS_METRIC.search(content)


def _is_health_log(file: BinaryIO) -> bool:
    """Of one check. A file to which the text of many was appended is a user's own record."""
    content = _content(file, _MOST_TEXT_BYTES)
    if heading := _REQUIREMENTS_HEADING.match(content):
        return not _REQUIREMENTS_HEADING.search(content, heading.end())
    verdict = _VERDICT_LINE.search(content)
    return bool(_GPUS_OPENING.match(content) and verdict and verdict.end() == len(content))


RUN_JSON = _json("`linproof run` or `xhpl`", "complete results ranks findings rate_verdict")
METRICS = Kind("the metrics of `linproof monitor`", _is_metrics)
_OF_A_BURN = {
    "--json": _json("`linproof burn` or `report`", "verdict pull findings campaigns units boards", "requirements"),
    "--html": Kind("the page of `linproof burn` or `report`", _is_page),
}
_KINDS = {
    "plan": {"--json": _json("`linproof plan`", "device math transport tests ranks findings machine", "dat")},
    "inventory": {"--json": _json("`linproof inventory`", "machine mpi findings")},
    "check": {
        "--json": _json(
            "`linproof check`", "level findings skipped passed measurements machine", "verdict requirements"
        )
    },
    "config": {"--json": _json("`linproof config`", "findings changes made skipped")},
    "usage": {"--json": _json("`linproof usage`", "processes findings")},
    "burn": _OF_A_BURN,
    "report": _OF_A_BURN,
    "results": {
        "--json": _json("`linproof results`", "results findings"),
        "--csv": Kind("the CSV of `linproof results`", _is_results_csv),
    },
    "doctor": {"--json": _json("`linproof doctor`", "findings files collect")},
    "healthmon": {"--log-file": Kind("the log of one `nvidia-healthmon` run", _is_health_log)},
}


def kind_of(flag: str) -> Kind:
    """What this option of the running command writes."""
    return _KINDS[running_command.get()][flag]
