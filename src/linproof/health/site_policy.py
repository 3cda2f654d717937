"""Loading the site's policy, strictly or leniently."""

from linproof.core.errors import UsageError
from linproof.core.finding import Finding
from linproof.health.rules.judge import CHECKS
from linproof.policy.site import Policy
from linproof.policy.site_file import load_policy, policy_path, salvage_policy


def site_policy(given: str | None) -> Policy:
    return load_policy(policy_path(given), CHECKS)


def lenient_policy(given: str | None) -> tuple[Policy, tuple[Finding, ...]]:
    """Return the valid part of the policy, and its mistakes. A mistake must not stop an unattended check."""
    try:
        return site_policy(given), ()
    except UsageError as error:
        return salvage_policy(policy_path(given) or "", CHECKS), error.findings


def policy_for_rates() -> tuple[Policy, list[Finding]]:
    """Return the policy for judging a run, or the defaults and a warning. A bad policy must not fail a user's run."""
    try:
        return site_policy(None), []
    except UsageError as error:
        fault = error.findings[0]
        evidence = f"The rate is judged without this policy. {fault.evidence}"
        return Policy(), [Finding("policy-unread", "warn", fault.subject, evidence, fault.fix)]
