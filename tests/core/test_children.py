"""The supervisor of child processes."""

import os
import signal
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest
from support import command, processes_marked, wait_for

from linproof.core import children as module
from linproof.core.children import Child, Children, Command, Exit


def shell(script, mark=""):
    return Command(["sh", "-c", script], {**os.environ, "LINPROOF_TEST": mark})


def supervised(started, **options):
    """Run a command to its end, and return its messages, its other output and its `Exit`."""
    messages, output, endings = [], [], []
    with Children() as children:
        child = children.start(started, Child(int, messages.append, endings.append, on_output=output.append, **options))
        children.serve_until(lambda: child.is_gone)
    [ending] = endings
    return messages, b"".join(output), ending


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ("echo fine", Exit(0, None)),
        ("echo a >&2; echo b >&2; exit 3", Exit(3, 'It ended with status 3. Its last output: "a / b"')),
        ("printf 'no line end'; exit 1", Exit(1, 'It ended with status 1. Its last output: "no line end"')),
        ("echo TOKEN=hunter2; exit 1", Exit(1, 'It ended with status 1. Its last output: "TOKEN=***"')),
        ("kill -9 $$", Exit(-9, "It was ended by Killed (9).")),
    ],
)
def test_an_exit_is_reported_once_with_the_last_output(script, ending):
    assert supervised(shell(script))[2] == ending


def test_a_program_that_cannot_be_started():
    assert supervised(Command(["/absent"], {}))[2] == Exit(
        None, "/absent cannot be started: No such file or directory."
    )


def test_messages_are_separated_from_other_output():
    script = r"echo '@linproof 1'; printf 'noise \377@linproof 2\n@linproof {cut\ntext\n'"
    assert supervised(shell(script)) == ([1, 2], b"noise \xfftext\n", Exit(0, None))


def test_a_message_larger_than_a_pipe_reaches_stdin():
    echoed = []
    child = Child(str, echoed.append)
    child.send("x" * 200_000)
    with Children() as children:
        children.start(shell("head -n 1"), child)
        children.serve_until(lambda: child.is_gone)
    assert echoed == ["x" * 200_000]


def test_a_child_that_sends_no_message_times_out():
    ending = supervised(shell("exec sleep 600"), timeout=0.3)[2]
    assert ending == Exit(None, "It did not respond for 0.30 s.", timed_out=True)


@pytest.mark.timing
def test_each_message_restarts_the_timeout():
    script = "for i in $(seq 20); do echo @linproof $i; sleep 0.1; done"
    assert supervised(shell(script), timeout=1) == (list(range(1, 21)), b"", Exit(0, None))


def test_what_a_child_leaves_behind_is_killed():
    mark = uuid.uuid4().hex
    assert supervised(shell("sleep 600 & exit 0", mark))[2] == Exit(0, None)
    wait_for(lambda: not processes_marked(mark))


def test_leaving_the_block_kills_a_process_group_that_ignores_sigterm(monkeypatch):
    monkeypatch.setattr(module, "_GRACE_SECONDS", 0.2)
    mark, messages, endings = uuid.uuid4().hex, [], []
    with Children() as children:
        script = "trap '' TERM; sleep 600 & echo @linproof 1; wait"
        child = children.start(shell(script, mark), Child(int, messages.append, endings.append))
        children.serve_until(lambda: messages)
    assert (child.is_gone, endings) == (True, [])
    wait_for(lambda: not processes_marked(mark))


def test_a_thread_can_supervise():
    ended = []
    thread = threading.Thread(target=lambda: ended.append(supervised(shell("true"))[2]))
    thread.start()
    thread.join()
    assert ended == [Exit(0, None)]


INTERRUPTED = """import os, signal, subprocess, sys
from linproof.core.children import Child, Children, Command
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupt = lambda: signal.raise_signal(signal.SIGINT)
if sys.argv[1] == "in a hook of fork":
    os.register_at_fork(after_in_parent=lambda: interrupt())
else:
    start = subprocess.Popen
    subprocess.Popen = lambda *arguments, **options: (start(*arguments, **options), interrupt())[0]
child = Child()
try:
    with Children() as children:
        children.start(Command(["sleep", "600"], dict(os.environ)), child)
except KeyboardInterrupt:
    print(child.is_gone, repr(open(f"/proc/self/task/{os.getpid()}/children").read()))
"""


@pytest.mark.parametrize("moment", ["in a hook of fork", "after exec"])
def test_a_signal_during_a_start_is_not_lost_and_leaves_no_child(moment):
    assert command(sys.executable, "-c", INTERRUPTED, moment).stdout == "True ''\n"


def test_children_end_when_their_supervisor_is_killed():
    script = """import os, pathlib, signal, time
from linproof.core.children import Child, Children, Command
signal.signal(signal.SIGTERM, signal.SIG_IGN)
Children().start(Command(["sleep", "600"], dict(os.environ)), Child())
pathlib.Path("started").touch()
time.sleep(600)"""
    mark = uuid.uuid4().hex
    with subprocess.Popen([sys.executable, "-c", script], env={**os.environ, "LINPROOF_TEST": mark}) as supervisor:
        try:
            wait_for(Path("started").exists)
            assert len(processes_marked(mark)) == 2
        finally:
            supervisor.send_signal(signal.SIGKILL)
    wait_for(lambda: not processes_marked(mark))
