"""Beginning a campaign, or carrying on with one."""

import os
import shlex
import time
import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from linproof import __version__
from linproof.burnin import store
from linproof.burnin.analysis.coverage import is_finished
from linproof.burnin.log import Log
from linproof.burnin.masking import whole_command, with_command
from linproof.burnin.records import Campaign, Entry
from linproof.burnin.report.report import Report
from linproof.burnin.rounds import Burn, Standing
from linproof.cluster.nodes import Nodes, find_nodes
from linproof.core.credentials.masking import masked_command
from linproof.core.errors import bad_usage
from linproof.core.finding import Finding
from linproof.health.site_policy import site_policy
from linproof.hpl.request import Request
from linproof.launch.resources import DeviceChoice
from linproof.launch.targets import LaunchTarget

DEFAULT_SECONDS = 3600.0


class BurnRequest(NamedTuple):
    """What is None, or empty, is on a resume what it was before."""

    folder: str
    resume: bool
    duration: float | None
    stagger: float
    timeout: float
    device: DeviceChoice | None
    hostfile: str | None
    here: bool
    policy: str | None
    command: tuple[str, ...]


def _new_campaign(request: BurnRequest) -> Campaign:
    if request.resume and request.duration is None:
        fix = "Check the name. With --duration, a burn begins where there is none to resume."
        raise bad_usage(request.folder, "It holds no burn to resume.", fix)
    duration, policy = request.duration or DEFAULT_SECONDS, site_policy(request.policy)
    return Campaign(uuid.uuid4().hex, __version__, time.time(), duration, (), request.device or "auto", policy=policy)


def _resumed_campaign(request: BurnRequest) -> Campaign:
    if not request.resume:
        raise bad_usage(request.folder, "It holds a burn already.", "Add --resume, or name another folder.")
    campaign = store.read_campaign(request.folder)
    # A credential may have been renewed meanwhile.
    shown = masked_command(campaign.command)
    if masked_command(request.command) not in ((), shown) or request.device not in (None, campaign.device):
        load = shlex.join(shown) or f"Linpack, with --device {campaign.device}"
        raise bad_usage(request.folder, f"Its load is {load}.", "Resume it without another, or name another folder.")
    policy = campaign.policy if request.policy is None else site_policy(request.policy)
    return replace(campaign, duration=request.duration or campaign.duration, policy=policy)


def _command(request: BurnRequest, campaign: Campaign) -> tuple[str, ...]:
    """With its credentials."""
    if (command := request.command or whole_command(campaign)) is None:
        evidence = "Its command has credentials, and the key to them is not in this user's state folder here."
        fix = f"Give the command again, with them filled in: -- {shlex.join(campaign.command)}"
        raise bad_usage(request.folder, evidence, fix)
    return command


def _seconds_of_policy(campaign: Campaign) -> float:
    return 3600 * max(campaign.policy.for_host(host).hours_under_load or 0 for host in campaign.hosts)


def _nodes(request: BurnRequest, campaign: Campaign) -> tuple[Nodes, Finding | None]:
    if campaign.over_ssh and not (request.hostfile or request.here):
        return Nodes(LaunchTarget(hosts=campaign.hosts), campaign.hosts, os.environ), None
    return find_nodes(Request(hostfile=request.hostfile, here=request.here), os.environ)


def _nothing_left(log: Log, campaign: Campaign) -> Report | None:
    """The report of a finished burn, if it has shown all that the `campaign`, with its policy as it now is, asks."""
    if not is_finished(log) or campaign.duration > log.campaign.duration:
        return None
    before, log.campaign = log.campaign, replace(log.campaign, policy=campaign.policy)
    if (report := Report([log])).verdict == "incomplete":
        return None
    # Release 0.1.0 stored the command in the clear.
    kept = campaign if campaign.encrypted_command else with_command(campaign, campaign.command)
    if kept.policy != before.policy or kept.command != campaign.command:
        store.save_campaign(log, replace(kept, duration=before.duration))
    return report


def burn(
    request: BurnRequest,
    on_note: Callable[[Finding], None],
    listener: Callable[[Campaign, Standing, Sequence[Entry]], None],
) -> Report:
    is_new = not store.holds_campaign(request.folder)
    campaign = _new_campaign(request) if is_new else _resumed_campaign(request)
    found = _nodes(request, campaign) if is_new else None
    with store.held(request.folder):
        if is_new and store.holds_campaign(request.folder):
            raise bad_usage(request.folder, "Another burn has just run in it.", "Name another folder.")
        log = Log(campaign, request.folder) if is_new else store.load(request.folder)
        if report := _nothing_left(log, campaign):
            fix = "To go on, give a longer --duration."
            on_note(Finding("burn-finished", "info", request.folder, "This burn is finished.", fix))
            return report
        command = _command(request, campaign)
        nodes, note = found or _nodes(request, campaign)
        if note:
            on_note(note)
        hosts = tuple(dict.fromkeys((*campaign.hosts, *nodes.hosts)))
        campaign = replace(with_command(campaign, command), hosts=hosts, over_ssh=bool(nodes.site.hosts))
        if request.duration is None and (asked := _seconds_of_policy(campaign)):
            campaign = replace(campaign, duration=asked if is_new else max(asked, campaign.duration))
        log.campaign = campaign
        attempt = store.Attempt(log)
        Burn(attempt, nodes, command, request.timeout, lambda *news: listener(campaign, *news)).run(request.stagger)
    return Report([log])
