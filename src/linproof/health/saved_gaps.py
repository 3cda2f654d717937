"""Telling saved files that only lack readings from those that show a failure."""

from collections.abc import Sequence

from linproof.health.rules.views import NOT_IN_FILE
from linproof.policy.requirement import Outcome


def lacks_only_unsaved_readings(outcomes: Sequence[Outcome]) -> bool:
    """Return whether saved files show no fault, and fall short of a pass only by readings that they do not hold.

    With a policy's requirements, the user has asked for proof, so anything short of a pass counts.
    """
    unmet = [each for each in outcomes if each.status != "met"]
    is_lacking = all(each.status == "not-shown" and each.evidence == NOT_IN_FILE for each in unmet)
    return bool(unmet) and is_lacking and not any(each.by_policy for each in outcomes)
