"""The files of `linproof report`: reading campaigns, and writing learned limits into a policy."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from linproof.burnin import store
from linproof.burnin.report.learning import learn
from linproof.burnin.report.report import Report
from linproof.core.errors import LinproofError, UsageError, bad_usage
from linproof.core.files import read_text, write_atomically
from linproof.core.finding import Finding
from linproof.core.text import encode
from linproof.health.site_policy import site_policy
from linproof.policy.learned_file import policy_text, tightened, with_learned
from linproof.policy.site import Learned, Policy
from linproof.policy.site_file import LIMIT_BYTES


def read_report(folders: Sequence[str], policy_file: str | None) -> Report:
    """Judge the campaigns in these folders, each by the policy that it ran under unless another is given."""
    policy = None if policy_file is None else site_policy(policy_file)
    logs = [store.load(folder) for folder in folders]
    for log in logs if policy else ():
        log.campaign, log.policy_file = replace(log.campaign, policy=policy), policy_file
    return Report(logs)


def policy_to_learn_into(path: str) -> tuple[str, Policy] | None:
    """Return the file's text and its policy, or None if there is no file yet. Refuse any other kind of file."""
    # A name such as `absent/../job.sh` does not exist, but writing to it would replace job.sh.
    if not (os.path.lexists(path) or os.path.lexists(os.path.realpath(path))):
        return None
    fix = "Name a policy, or a new file."
    if not os.path.isfile(path):
        raise bad_usage("--learn", f"{path} is not a plain file.", fix)
    try:
        text, policy = read_text(path, LIMIT_BYTES, "a policy"), site_policy(path)
    except UsageError as error:
        refusal = bad_usage("--learn", f"{path} cannot be read as a policy, so it is left as it is.", fix)
        raise UsageError(*error.findings, *refusal.findings) from None
    # To TOML, a job script that has only its #SBATCH lines so far is all comments.
    if text.startswith("#!"):
        raise bad_usage("--learn", f"{path} is a script, so it is left as it is.", fix)
    return text, policy


def learn_into(path: str, report: Report) -> list[tuple[Learned, bool]]:
    """Write the learned limits. Return each limit as it now is, and whether it has changed.

    A new file starts from the settings that the last campaign ran under.
    """
    last = report.burns[-1].log.campaign.policy
    text, policy = policy_to_learn_into(path) or (policy_text(last), last)
    known = {(each.hardware, each.n): each for each in policy.learned}
    limits = [tightened(known.get((each.hardware, each.n)), each) for each in learn(report)]
    if not limits:
        evidence = "No load has three runs on units that passed, so it is left as it was."
        raise LinproofError(Finding("nothing-learned", "fail", path, evidence, "Learn from a longer Linpack burn."))
    changed = [each for each in limits if each not in policy.learned]
    if changed or not os.path.lexists(path):
        write_atomically(Path(path), encode(with_learned(text, changed)))
    return [(each, each in changed) for each in limits]
