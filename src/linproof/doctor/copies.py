"""Lone copies: several processes, each of which takes itself for the whole job."""

from collections import Counter
from itertools import pairwise

from linproof.doctor.facts import Facts
from linproof.doctor.patterns import Match, Quote

# Copies that run side by side print within this many lines of each other.
_CLOSE_LINES = 60


def most_repeated(matches: list[Match]) -> list[Match]:
    """The largest group that says the same."""
    groups: dict[str, list[Match]] = {}
    for each in matches:
        groups.setdefault(each.text, []).append(each)
    return max(groups.values(), key=len, default=[])


def lone_copies(facts: Facts) -> list[Match]:
    """The lines that show them."""
    if facts.starts_one_process:
        return []
    return _each_needs_more(facts) or _each_is_alone(facts) or each_has_first_gpu(facts) or _each_reports(facts)


def printed_by_every_rank(facts: Facts) -> list[Quote]:
    """A program that knows nothing of ranks prints most lines once for each."""
    lines = [each for each in facts.files.log_lines if " => " not in each.text]
    counts = Counter(each.text for each in lines)
    repeated = [each for each in lines if facts.ranks and counts[each.text] == facts.ranks > 1]
    return repeated if 2 * len(repeated) > len(lines) else []


def _each_needs_more(facts: Facts) -> list[Match]:
    """Only rank 0 says "Need at least", and only if there are fewer ranks than that."""
    if not (needs := most_repeated(facts.seen("needs-processes"))):
        return []
    runs, needed = max(len(facts.launches), 1), needs[0].number("ranks")
    enough_started = facts.ranks and needed and facts.ranks >= needed and runs == 1
    # HPCC reads its input twice.
    too_often = len(needs) > runs * (2 if facts.seen("hpcc") else 1)
    # With too few ranks, each of several attempts says it once.
    too_often = too_often and not (facts.ranks and needed and len(needs) < facts.ranks < needed)
    in_loop = any(launch.command.nested for launch in facts.launches)
    return needs if enough_started or (too_often and not in_loop) else []


def _each_is_alone(facts: Facts) -> list[Match]:
    if facts.seen("world-of-several") or any(launch.ranks == 1 for launch in facts.launches):
        return []
    alone, first = most_repeated(facts.seen("world-of-one")), most_repeated(facts.seen("rank-zero"))
    if alone and (facts.ranks or _side_by_side(alone)):
        return alone
    return first if len(first) == facts.ranks and _side_by_side(first) and not facts.seen("later-rank") else []


def each_has_first_gpu(facts: Facts) -> list[Match]:
    """nccl-tests' list of devices, with rank 0 in more processes than there are launches."""
    placed = [each for each in facts.seen("rank-on-gpu") if "pid" in each.values]
    first = {each.values["pid"]: each for each in placed if each.number("rank") == 0}
    every_process = len(first) == len({each.values["pid"] for each in placed}) > max(len(facts.launches), 1)
    copies = list(first.values())
    return copies if every_process and (facts.ranks or _side_by_side(copies, 10)) else []


def _each_reports(facts: Facts) -> list[Match]:
    """HPL's banner once for each rank, or again before the report that it opened can have ended."""
    if facts.problem and facts.problem.ranks > 1:
        return []
    banners = facts.seen("banner")
    if len(banners) == facts.ranks and len(facts.launches) == 1 and not facts.launches[0].command.nested:
        return banners
    ends = [each.quote for each in facts.seen("end-of-tests", "job-died", "job-cancelled", "stalled")]
    ends += [Quote(each.file, each.line, "") for each in facts.reports]
    for first, second in pairwise(banners):
        file, start, stop = first.quote.file, first.quote.line, second.quote.line
        if _side_by_side([first, second]) and not any(end.file == file and start < end.line < stop for end in ends):
            return [each for each in banners if each.quote.file == file]
    return []


def _side_by_side(matches: list[Match], within: int = _CLOSE_LINES) -> bool:
    pairs = pairwise(each.quote for each in matches[:2])
    return any(first.file == second.file and second.line - first.line < within for first, second in pairs)
