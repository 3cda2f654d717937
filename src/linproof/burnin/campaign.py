"""Starting a campaign, or resuming one."""

import os
import shlex
import shutil
import time
import uuid

from msgspec.structs import replace

from linproof.burnin import store
from linproof.burnin.loads import CHOICES
from linproof.burnin.log import Log
from linproof.burnin.masking import unmasked_command, with_command
from linproof.burnin.options import TO_SIGN, BurnOptions
from linproof.burnin.records import Campaign
from linproof.burnin.report.report import Report
from linproof.burnin.rounds import Burn
from linproof.core.credentials.masking import masked_command
from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.core.version import __version__
from linproof.health.site_policy import site_policy
from linproof.launch.launchers import world_to_join
from linproof.launch.targets import LaunchTarget, Place, find_target, place_with_all_nodes, target_finding
from linproof.workloads.measurement import OnProgress, Progress

DEFAULT_SECONDS = 3600.0


def _new_campaign(options: BurnOptions) -> Campaign:
    if options.resume and options.duration is None:
        fix = "Check the name. With --duration, a burn begins where there is none to resume."
        raise bad_usage(options.out, "It holds no burn to resume.", fix)
    duration, policy = options.duration or DEFAULT_SECONDS, site_policy(options.policy)
    campaign = Campaign(uuid.uuid4().hex, __version__, time.time(), duration, (), options.device or "auto")
    return replace(
        campaign, policy=policy, workloads=options.workloads or tuple(CHOICES), is_chosen=bool(options.workloads)
    )


def _resumed_campaign(options: BurnOptions) -> Campaign:
    if not options.resume:
        raise bad_usage(options.out, "It holds a burn already.", "Add --resume, or name another folder.")
    campaign = store.read_campaign(options.out)
    # A credential may have been renewed meanwhile.
    shown = masked_command(campaign.command)
    has_other_workloads = options.workloads and (shown or set(options.workloads) != set(campaign.workloads))
    is_other = masked_command(options.command) not in ((), shown) or options.device not in (None, campaign.device)
    if is_other or has_other_workloads:
        load = shlex.join(shown) or f"{', '.join(campaign.workloads)}, with --device {campaign.device}"
        raise bad_usage(options.out, f"Its load is {load}.", "Resume it without another, or name another folder.")
    policy = campaign.policy if options.policy is None else site_policy(options.policy)
    return replace(campaign, duration=options.duration or campaign.duration, policy=policy)


def _command(options: BurnOptions, campaign: Campaign) -> tuple[str, ...]:
    """Return the site's command with its credentials."""
    if (command := options.command or unmasked_command(campaign)) is None:
        evidence = "Its command has credentials, and the key to them is not in this user's state folder here."
        fix = f"Give the command again, with them filled in: -- {shlex.join(campaign.command)}"
        raise bad_usage(options.out, evidence, fix)
    return command


def _nodes(options: BurnOptions, campaign: Campaign) -> tuple[Place, Finding | None]:
    """Return the nodes to burn, and a note if that leaves some of the job's nodes or GPUs out."""
    if campaign.over_ssh and not (options.hosts or options.hostfile or options.here):
        return place_with_all_nodes(LaunchTarget(hosts=campaign.hosts), os.environ), None
    if launcher := world_to_join(os.environ):
        fix = "Start it once, in a job script or with --hostfile: it starts its own ranks."
        raise bad_usage("linproof burn", f"{launcher.name} has started it as a rank.", fix)
    nodes = place_with_all_nodes(find_target(options, os.environ), os.environ)
    note = target_finding(nodes.target, options, os.environ)
    if note and note.severity == "fail":
        fix = "Run it inside a job (sbatch --no-kill), or give --hostfile. To burn this node, give --here."
        raise LinproofError(replace(note, fix=fix))
    return nodes, replace(note, fix="For more nodes, give --hostfile.") if note and nodes.target.is_here else note


def _nothing_left(log: Log, campaign: Campaign) -> Report | None:
    """Return the report of a finished burn, if it shows all that `campaign` asks for with its current policy."""
    if not log.is_finished or campaign.duration > log.campaign.duration:
        return None
    before, log.campaign = log.campaign, replace(log.campaign, policy=campaign.policy)
    if (report := Report([log])).verdict == "incomplete":
        return None
    # Release 0.1.0 stored the command in the clear.
    kept = campaign if campaign.encrypted_command else with_command(campaign, campaign.command)
    if kept.policy != before.policy or kept.command != campaign.command:
        store.save_campaign(log, replace(kept, duration=before.duration))
    return report


def run_burn(options: BurnOptions, progress: OnProgress) -> Report:
    def on_note(finding: Finding) -> None:
        progress(Progress("Burn", "Starting", findings=(finding,)))

    if options.command and not (options.hosts or options.hostfile or shutil.which(options.command[0])):
        raise bad_usage(masked_command(options.command)[0], "No such program can be run.", "Give its path, after `--`.")
    is_new = not store.holds_campaign(options.out)
    campaign = _new_campaign(options) if is_new else _resumed_campaign(options)
    campaign = replace(campaign, **{name: words for name in TO_SIGN if (words := getattr(options, name))})
    found = _nodes(options, campaign) if is_new else None
    with store.locked(options.out):
        if is_new and store.holds_campaign(options.out):
            raise bad_usage(options.out, "Another burn has just run in it.", "Name another folder.")
        log = Log(campaign, options.out) if is_new else store.load(options.out)
        if report := _nothing_left(log, campaign):
            fix = "To go on, give a longer --duration."
            fix += " To retest after a repair, burn into a new folder." if report.verdict == "failed" else ""
            on_note(Finding("burn-finished", "info", options.out, "This burn is finished.", fix))
            return report
        command = _command(options, campaign)
        nodes, note = found or _nodes(options, campaign)
        if note:
            on_note(note)
        hosts = tuple(dict.fromkeys((*campaign.hosts, *nodes.hosts)))
        campaign = replace(with_command(campaign, command), hosts=hosts, over_ssh=bool(nodes.target.hosts))
        hours = max(campaign.policy.for_host(host).hours_under_load or 0 for host in hosts)
        if options.duration is None and hours:
            campaign = replace(campaign, duration=max(3600 * hours, 0 if is_new else campaign.duration))
        log.campaign = campaign
        attempt = store.Attempt(log)
        Burn(attempt, nodes, command, options.timeout, progress).run(options.stagger)
    return Report([log])
