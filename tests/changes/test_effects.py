"""Telling a real change from scatter, and blaming it on the right group, in simulated fleets."""

import pytest
from shifts import DRIVER, KINDS, board, causes, pairs, trials

from linproof.changes.causes import causes_of
from linproof.changes.effects import judge_pairs
from linproof.changes.records import Change, Figure, Kind, Pair
from linproof.changes.settings import changes_between

BIOS = Change("bios", "BIOS", "1.2", "1.4")
QUIET = {"scatter": 0.004, "kinds": KINDS[:2]}


def blamed(found):
    return [(each.is_loss, len(each.boards), sorted(change.name for change in each.suspects)) for each in found]


@pytest.mark.parametrize(("gpus", "fleets"), [(1, 100), (8, 40), (64, 8)])
def test_false_alarms_are_rare_and_losses_are_found_at_the_assumed_scatter(gpus, fleets):
    alarms, of_all, of_a_node, of_one = trials(gpus, range(fleets))
    assert alarms <= 0.04
    assert min(of_all, of_a_node, of_one) >= 0.85


@pytest.mark.parametrize("options", [{"scatter": 0.05}, {"scatter": 0.05, "runs": 5}, {"by_node": 0.02}])
def test_a_fleet_that_scatters_more_than_is_assumed_raises_no_alarm(options):
    assert [seed for seed in range(3) if causes(256, seed, kinds=KINDS[:2], **options)] == []


def test_repeats_and_agreement_each_show_a_loss_that_one_run_cannot():
    def found(gpus, runs):
        return bool(causes(gpus, 1, scatter=0.002, runs=runs, kinds=KINDS[:1], factor=lambda each: 0.972))

    assert (found(1, 1), found(1, 10), found(16, 1)) == (False, True, True)


def test_the_precisions_together_show_a_loss_that_is_within_the_scatter_of_each():
    found = [causes(64, seed, scatter=0.02, factor=lambda each: 1 if each else 0.88) for seed in range(5)]
    assert [[each.board for each in own] for own in found] == [[board(0)]] * 5


def test_a_change_under_two_percent_never_counts():
    assert causes(500, 1, scatter=0.0001, kinds=KINDS[:1], factor=lambda each: 0.985) == []


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("updated", [8, 16, 32, 56, 64])
def test_those_that_got_a_change_share_one_loss_however_many_they_are(seed, updated):
    def changes(number):
        return [BIOS, DRIVER] if number < updated else [BIOS]

    found = causes(64, seed, **QUIET, factor=lambda each: 0.95 if each < updated else 1, changes=changes)
    assert blamed(found) == [(True, updated, ["bios", "driver"] if updated > 32 else ["driver"])]


def test_a_change_that_only_some_got_is_not_blamed_for_what_all_lost():
    found = causes(64, 1, **QUIET, factor=lambda each: 0.95, changes=lambda each: [DRIVER][: each < 48])
    assert blamed(found) == [(True, 64, [])]


def test_a_node_and_a_board_that_lost_more_than_the_rest_are_named_too():
    def factor(number):
        return 0.95 * (0.9 if number < 8 else 0.85 if number == 20 else 1)

    found = causes(64, 1, **QUIET, factor=factor, changes=lambda each: [DRIVER])
    assert blamed(found) == [(True, 64, ["driver"]), (True, 8, []), (True, 1, [])]
    assert (found[1].hosts, found[2].board) == (("node0001",), board(20))


def test_a_board_that_kept_its_speed_has_not_gained():
    assert blamed(causes(8, 1, **QUIET, factor=lambda each: 0.9 if each else 1)) == [(True, 7, [])]


@pytest.mark.parametrize(("gpus", "slow"), [(2, 1), (4, 2), (8, 4)])
def test_half_of_the_boards_are_each_named(gpus, slow):
    found = causes(gpus, 1, **QUIET, factor=lambda each: 0.8 if each < slow else 1, changes=lambda each: [DRIVER])
    assert blamed(found) == [(True, 1, [])] * slow


def test_one_run_among_many_that_is_just_past_the_limit_is_doubtful():
    def doubts(factor, kinds):
        judged = judge_pairs([*pairs(64, 1, scatter=0.002, kinds=kinds, factor=lambda each: 1 if each else factor)])
        return [each.is_doubtful for each in causes_of(judged)]

    assert [doubts(0.95, KINDS[:1]), doubts(0.95, KINDS[:2]), doubts(0.8, KINDS[:1])] == [[True], [False], [False]]


@pytest.mark.parametrize(("is_slow", "gpus"), [(lambda ends: "3" in ends, 1), (lambda ends: ends == {"3", "5"}, 2)])
def test_slow_copies_are_blamed_on_their_gpu_or_their_link(is_slow, gpus):
    kind = Kind("peer", "one-way", (), "GB/s", "gpu")
    ends = [(one, other) for one in "01234567" for other in "01234567" if one != other]
    rates = {each: (370, 250 if is_slow(set(each)) else 370) for each in ends}
    copies = (Pair(*(Figure(kind, ("node",), each, rate) for rate in both)) for each, both in rates.items())
    [found] = causes_of(judge_pairs([*copies]))
    assert found.boards == {("node", key) for key in "35"[:gpus]}


def test_only_a_setting_that_both_sides_have_can_change():
    before = {"memory": "2,015.5 GiB", "kernel-options": "iommu=pt quiet", "bios": "1", "nic-firmware mlx5_0": "28.39"}
    after = {"memory": "2,015.4 GiB", "kernel-options": "quiet", "bmc": "2", "nic-firmware mlx5_0": "28.40"}
    assert list(map(str, changes_between(before, after))) == [
        "kernel command line with iommu=pt -> without iommu=pt",
        "NIC firmware 28.39 -> 28.40",
    ]
