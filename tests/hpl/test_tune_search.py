"""`tune`'s estimates and decisions, on made-up times, for machines that we do not have."""

import pytest
from machines import resources, server
from msgspec.structs import replace
from support import write_dat

from linproof import UsageError
from linproof.backends.comm.base import ONE_BY_ONE, Routing
from linproof.backends.cpu.device import CpuDevice
from linproof.hpl.dat.reader import read_dat
from linproof.hpl.events import Planned
from linproof.hpl.options import TuneOptions
from linproof.hpl.plan.planner import make_plan
from linproof.hpl.problem import Problem
from linproof.hpl.solver.system import System
from linproof.hpl.tune import windows
from linproof.hpl.tune.answer import Tuning
from linproof.hpl.tune.search import Allowance, Search, Timing
from linproof.hpl.tune.space import Space, for_tuning
from linproof.hpl.tune.trial import Trial


class Simulated:
    """A tuning of 8 H100s, whose rate in TFLOP/s is a function of the setting and of the number of its trial."""

    def __init__(self, rate=lambda setting, trial: 300, *, seconds=10_000, steps=8, **given):
        self.options, ranks = TuneOptions.parse(**{"size": 200_000} | given).with_dat(), [resources(server())] * 8
        self.plan = for_tuning(make_plan(self.options, ranks))
        if "transport" not in given:
            self.plan = replace(self.plan, routing=Routing(("peer", "nccl", "mpi")))
        self.space, self.tried, self.left = Space(self.options, ranks, self.plan), [], seconds
        search = Search(self.space, seconds)
        while chosen := search.next_trial(self.left):
            setting = chosen[0]
            problem = self.space.planning(setting).problem
            whole = problem.flops / rate(setting, self.tried.count(setting)) / 1e12
            solving = whole * windows.least_share(problem)
            search.record(setting, Timing(whole, steps, solving), solving + 1)
            self.tried.append(setting)
            self.left -= solving + 1
        self.standings, self.findings = search.standings(), [each.id for each in search.findings(self.left)]

    def document(self):
        tuning = Tuning(self.options)
        tuning(Planned(self.plan))
        tuning(self.standings)
        return tuning.document()


@pytest.mark.parametrize("blocks", [30, 100, 1000])
@pytest.mark.parametrize("q", [1, 4])
@pytest.mark.parametrize(("panel", "latency"), [(0, 0), (0.1, 0.002), (0.4, 0.01), (3, 0)])
def test_windows_add_up_to_the_whole_however_much_of_it_the_panel_takes(blocks, q, panel, latency):
    problem = Problem(blocks * 64 - 5, 64, 1, q)

    def parts(block):
        left = windows.order_at(problem, block) / problem.n
        return left**2, panel * left + latency

    def seconds(first, stop):
        """Each update hides the next panel. Nothing hides the first panel."""
        hidden = (max(parts(block)[0], parts(block + 1)[1]) for block in range(first, stop - 1))
        return parts(first)[1] + sum(hidden) + parts(stop - 1)[0]

    steps, firsts = windows.lengths(problem)[0], windows.first_blocks(problem)
    singles, longer = ({first: seconds(first, first + count) for first in firsts} for count in (1, 1 + steps))
    assert windows.with_overlap(problem, singles, longer, steps) == pytest.approx(seconds(0, blocks), rel=0.03)


def test_every_window_is_within_the_matrix_and_holds_whole_turns():
    for problem in (Problem(blocks, 1, 1, q) for blocks in range(1, 200) for q in (1, 2, 3, 8)):
        firsts = windows.first_blocks(problem)
        assert (firsts[-1], firsts[0] < problem.blocks) == (0, True)
        assert all(steps % problem.q == 0 and firsts[0] + steps < problem.blocks for steps in windows.lengths(problem))


def test_a_trial_is_whole_if_that_is_cheap_and_stops_when_its_time_is_up():
    def trial(n, left, allowance):
        return Trial(System(Problem(n, 4), CpuDevice(1), ONE_BY_ONE), lambda: left, lambda: None).run(allowance)

    whole, shortened = trial(600, 1e9, Allowance(1e9, None)), trial(600, 1e9, Allowance(0, 2))
    assert (whole.steps, shortened.steps, whole.seconds > 0, shortened.seconds > 0) == (0, 2, True, True)
    assert trial(40, 1e9, Allowance(0, None)).steps == 0
    stopped = trial(600, 0, Allowance(1e9, None))
    assert (stopped.seconds, stopped.needed_seconds > 0) == (None, True)


def test_the_search_climbs_all_four_axes_from_the_planners_choice():
    def rate(setting, trial):
        wins = setting.nb == 2048, setting.p == 4, setting.pmap == "row", setting.transport == "nccl"
        return 300 * 1.1 ** sum(wins)

    tuned = Simulated(rate, math="fp64", timeout="2m", json="tune.json")
    assert (tuned.tried[0], tuned.findings) == (tuned.space.default, [])
    best = "linproof run --size 200000 --nb 2048 --grid 4x2 --pmap row --transport nccl --timeout 120"
    assert tuned.document().command == best
    assert tuned.space.planning(tuned.standings.best.setting).routing.routes == ("nccl",)


def test_an_hpl_dat_comes_with_the_flags_that_it_cannot_hold(tmp_path):
    dat = write_dat([1000, 150_000, 900_000], [512, 1024], [(2, 4), (4, 2)], lines={13: "8.0"})
    tuned = Simulated(
        lambda each, _: 300 + 50 * (each.transport == "mpi") + each.nb / 10, dat=dat, size=None, emit="dat"
    )
    document = tuned.document()
    (tmp_path / "best.dat").write_text(document.emitted)
    best = read_dat("best.dat")
    assert (best.ns, best.nbs, best.threshold, tuned.plan.failed) == ((150_000,), (1024,), 8, False)
    assert document.command == "linproof run HPL.dat --transport mpi"
    assert {each.nb for each in tuned.tried} == {512, 1024}


def test_options_fix_or_list_their_axes():
    tuned = Simulated(nb=[512, 640], grid="2x4", pmap="row", transport="mpi")
    assert {each.label for each in tuned.tried} == {f"NB = {nb}, 2x4, row-major, over mpi" for nb in (512, 640)}


def test_the_first_neighbours_come_in_the_models_order():
    tuned = Simulated()
    rates = [tuned.space.planning(each).forecast.gflops for each in dict.fromkeys(tuned.tried)][1:]
    assert (len(rates) > 10, rates) == (True, sorted(rates, reverse=True))


@pytest.mark.parametrize(
    ("rates", "steps", "wins"),
    [
        ([306] * 5, 8, False),
        ([306] * 5, 0, True),
        ([400, 299, 299, 299, 299], 0, False),
        ([300, 330, 315, 300, 330], 0, False),
        ([330, 150, 330, 330, 330], 8, True),
    ],
)
def test_the_default_stays_unless_another_wins_by_more_than_the_noise(rates, steps, wins):
    tuned = Simulated(lambda setting, trial: rates[trial] if setting.nb == 768 else 300, steps=steps)
    assert (tuned.standings.best.setting.nb == 768) == wins
    assert tuned.tried.count(tuned.space.default) == 5


def test_uneven_trials_are_a_warning():
    assert Simulated(lambda setting, trial: 300 + 30 * trial).findings == ["trials-noisy"]


@pytest.mark.parametrize(("seconds", "found"), [(1, "budget-too-small"), (8, "budget-spent"), (30, "budget-spent")])
def test_no_trial_starts_that_the_budget_cannot_hold(seconds, found):
    tuned = Simulated(seconds=seconds)
    assert (tuned.left > 0, tuned.findings, bool(tuned.standings.best)) == (True, [found], seconds > 1)
    assert {each.setting for each in tuned.standings.timed} == set(tuned.tried)
    assert "not-tried" in {each.status for each in tuned.standings.candidates}


def test_each_candidate_has_its_own_largest_n_and_one_that_does_not_fit_is_skipped():
    sizes = {each.setting.nb: each.n for each in Simulated(size="max", grid="2x4").standings.timed}
    assert sizes[4096] < sizes[1024]
    tuned = Simulated(size=sizes[1024])
    too_large = {each.setting for each in tuned.standings.candidates if each.status == "does-not-fit"}
    assert (4096 in {each.nb for each in too_large}, too_large & set(tuned.tried)) == (True, set())


@pytest.mark.parametrize(("given", "words"), [({"grid": "2x4,2x2"}, "same number of ranks"), ({"size": 0}, "nothing")])
def test_what_cannot_be_compared_is_refused(given, words):
    with pytest.raises(UsageError, match=words):
        Simulated(**given)
