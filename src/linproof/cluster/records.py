"""What agents report about their nodes. These records are stored, so a new field needs a default."""

import msgspec

from linproof.core.finding import Finding, Severity
from linproof.core.text import name_hosts
from linproof.hardware.readings import ClockEvent

# A slowdown that lasts this long is a failure, so no GPU may go unwatched for longer.
LONGEST_UNWATCHED_SECONDS = 10


class AttributedFinding(msgspec.Struct, frozen=True):
    """A finding, with the hosts and the GPU that it is about. One about the whole fleet has no hosts."""

    finding: Finding
    hosts: tuple[str, ...] = ()
    gpu: str | None = None
    # The requirement that a failure breaks. In a checkup it is the name of the check.
    requirement: str = ""

    def __post_init__(self) -> None:
        if self.gpu and not self.hosts:
            raise ValueError("a finding names a GPU but no host")


class Point(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """One GPU over a stretch of time: the highest temperature and counts, the means, and all clock events."""

    gpu: str
    temperature: float | None = None
    watts: float | None = None
    clock_mhz: float | None = None
    busy_percent: float | None = None
    clock_events: int | None = None
    corrected_errors: int | None = None
    uncorrected_errors: int | None = None
    processes: int | None = None
    # Whether NVML's events were watched for Xids, where the kernel's log cannot be read.
    xid_events: bool | None = None


DANGEROUS_EVENTS = int(ClockEvent.HW_THERMAL | ClockEvent.HW_POWER_BRAKE)
BMC_FIX = "Look in its BMC's event log and its kernel's log for a crash, a power loss or an out-of-memory kill."


def hosts_finding(
    hosts: tuple[str, ...], kind: str, severity: Severity, evidence: str, fix: str = "", breaks: str = ""
) -> AttributedFinding:
    """Return a finding about these hosts, or about the whole fleet if there are none."""
    finding = Finding(kind, severity, name_hosts(hosts) or "the fleet", evidence, fix)
    return AttributedFinding(finding, hosts, None, breaks)
