"""Merging the findings that many nodes or GPUs share."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from linproof.core.finding import Finding
from linproof.core.text import name_hosts
from linproof.core.units import format_cpus
from linproof.launch.hosts import fold_hosts

_GPU = re.compile(r"(.+), GPU ([0-9]+)(?: \(.*\))?")
# Up to this many GPUs keep their serials and addresses.
_MOST_DESCRIBED = 4
_LONGEST_HOST_LIST = 200


def _folded(subjects: list[str]) -> str:
    # A subject with a space, such as "NB = 64", is no host.
    if subjects[1:] and not any(" " in subject for subject in subjects):
        return fold_hosts(subjects, _LONGEST_HOST_LIST)
    gpus = [gpu for subject in subjects if (gpu := _GPU.fullmatch(subject))]
    if len(gpus) < len(subjects) or len(gpus) <= _MOST_DESCRIBED:
        return name_hosts(subjects)
    numbers: dict[str, list[int]] = {}
    for gpu in gpus:
        numbers.setdefault(gpu[1], []).append(int(gpu[2]))
    hosts: dict[str, list[str]] = {}
    for host, own in numbers.items():
        hosts.setdefault(f"GPU{'s' if own[1:] else ''} {format_cpus(sorted(own))}", []).append(host)
    return name_hosts([f"{fold_hosts(each, _LONGEST_HOST_LIST)}, {which}" for which, each in hosts.items()], "; ")


def fold_findings(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Merge the findings that differ only in their subject, which becomes such as `node[01-64], GPU 3`."""
    subjects: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        subjects.setdefault(replace(finding, subject=""), {})[finding.subject] = None
    return tuple(replace(finding, subject=_folded(list(each))) for finding, each in subjects.items())
