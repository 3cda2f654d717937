"""The fan-out, with shells in place of hosts."""

import os
import time
from pathlib import Path

import msgspec

from linproof.core.children import Children, Command
from linproof.core.messages import as_line
from linproof.core.version import __version__
from linproof.launch.fanout import Fanout, Greeting, Question


class Done(msgspec.Struct, tag=True):
    pass


ANSWER = f"printf %s '{as_line(Greeting(__version__))}{as_line(Done())}'"
HANG = "exec sleep 60"


def asked(scripts, fanout, seconds):
    """`scripts` has the routes of each host."""

    def routes(host):
        return [Command(["sh", "-c", each], dict(os.environ)) for each in scripts[host]]

    question = Question(routes, lambda host, left: host, Done, 1)
    asking = Fanout(list(scripts), question, fanout, seconds, time.monotonic())
    with Children() as children:
        asking.run(children, lambda: None)
        children.end_within(0.2)
    assert sorted([*asking.answers, *asking.silences]) == sorted(scripts)
    return asking


def test_no_more_hosts_than_the_fanout_are_asked_at_a_time():
    # The first hosts end only once three have started.
    script = f"echo + >>log; until sleep 0.05; [ $(grep -c + log) -ge 3 ]; do :; done; echo - >>log; {ANSWER}"
    assert len(asked({f"n{each}": [script] for each in range(12)}, 3, 60).answers) == 12
    marks = Path("log").read_text().split()
    assert max(marks[:at].count("+") - marks[:at].count("-") for at in range(len(marks))) == 3


def test_silent_hosts_and_routes_do_not_keep_the_others_from_their_turn():
    scripts = {"a": [HANG], "b": [HANG], "c": [HANG, ANSWER], "d": ["exit 1", ANSWER], "e": [ANSWER]}
    assert sorted(asked(scripts, 3, 4).answers) == ["c", "d", "e"]


def test_a_host_whose_turn_never_came_is_told_from_a_silent_one():
    asking = asked({"deaf": ["trap '' TERM; echo $$ >pid; exec sleep 60"], "last": [ANSWER]}, 1, 0.8)
    assert "no answer" in asking.silences["deaf"].evidence and "not asked" in asking.silences["last"].evidence
    assert os.waitpid(int(Path("pid").read_text()), 0)[1] == 9


def test_garbage_is_no_answer():
    scripts = {
        "nested": ["printf '@linproof '; yes [ | head -50000 | tr -d '\\n'"],
        "lines": ["yes"],
        "errors": ["yes >&2"],
    }
    assert not asked(scripts, 3, 60).answers
