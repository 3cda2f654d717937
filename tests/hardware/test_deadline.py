"""A probe never outlives its command, whenever a signal comes. Each test forks from a Python of its own."""

import subprocess
import sys

import pytest
from support import command, wait_for

from linproof.hardware.processes import start_of

PRELUDE = """
import itertools, os, signal, sys, time
from linproof.cli.signals import raise_on_signal
from linproof.core.errors import Interrupted
from linproof.hardware import deadline

parent = os.getpid()

def hang(send):
    signal.alarm(0)
    time.sleep(60)

def signal_at(wanted, is_ours):
    '''Raise SIGTERM before that line of deadline.py, counted as they run. The list that is returned then names it.'''
    lines, place = itertools.count(), []

    def trace(frame, event, argument):
        if frame.f_code.co_filename == deadline.__file__:
            if event == "line" and is_ours() and next(lines) == wanted:
                place.append(f"line {frame.f_lineno}")
                signal.raise_signal(signal.SIGTERM)
            return trace

    sys.settrace(trace)
    return place
"""


def run(script):
    done = command(sys.executable, "-c", PRELUDE + script, timeout=300)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout.split()


def test_a_signal_at_any_line_ends_the_probe_while_the_caller_lives_on():
    [lines] = run("""
from linproof.hardware.processes import start_of
probes, fork = [], os.fork
os.fork = lambda: probes.append(fork()) or probes[-1]
for line in itertools.count():
    raise_on_signal()
    place = signal_at(line, lambda: os.getpid() == parent)
    try:
        deadline.within(0.01, hang)
        assert not place, f"the signal at {place} was lost"
        break
    except Interrupted:
        sys.settrace(None)
    assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN, f"the handler's work at {place} was undone"
    end = time.monotonic() + 30
    while probes and start_of(probes[-1]):
        assert time.monotonic() < end, f"the signal at {place} left the probe running"
        time.sleep(0.002)
print(line)
""")
    assert int(lines) > 10


def test_a_signal_to_a_probe_that_is_starting_ends_only_the_probe():
    [lines] = run("""
raise_on_signal()
for line in itertools.count():
    signal_at(line, lambda: os.getpid() != parent)
    try:
        answers = deadline.within(60, lambda send: sys.settrace(None))
    finally:
        if os.getpid() != parent:
            os.write(2, b"the probe ran its parent's clean-up")
            os._exit(1)
    assert not answers.late
    if answers.complete:
        break
print(line)
""")
    assert int(lines) > 5


@pytest.mark.parametrize("hook", ["before", "after_in_parent"])
def test_a_signal_inside_a_fork_hook_is_not_lost(hook):
    """Python drops an exception that is raised in such a hook, and `logging` registers some."""
    assert run(f"""
os.register_at_fork({hook}=lambda: signal.raise_signal(signal.SIGTERM))
raise_on_signal()
try:
    deadline.within(2, hang)
except Interrupted:
    print("interrupted")
""") == ["interrupted"]


def test_a_handler_that_returns_does_not_cut_the_probe_short():
    assert run("""
def handler(number, frame):
    print("handled")
    open("handled", "w").close()

def work(send):
    os.kill(parent, signal.SIGTERM)
    while not os.path.exists("handled"):
        time.sleep(0.01)

signal.signal(signal.SIGTERM, handler)
print(deadline.within(60, work).complete, signal.getsignal(signal.SIGTERM) is handler)
""") == ["handled", "True", "True"]


def test_a_thread_can_run_a_probe():
    assert run("""
import threading
threading.Thread(target=lambda: print(deadline.within(60, lambda send: send(7)).first(int))).start()
""") == ["7"]


KILLED = {
    "while the probe works": """
def work(send):
    os.kill(parent, signal.SIGKILL)
    hang(send)
""",
    "before the probe has started": """
def kill_parent():
    os.kill(parent, signal.SIGKILL)
    while os.getppid() == parent:
        time.sleep(0.01)

work = hang
os.register_at_fork(after_in_child=kill_parent)
""",
}


@pytest.mark.parametrize("when", KILLED)
def test_a_probe_dies_with_a_parent_that_is_killed(when):
    announce = "os.register_at_fork(after_in_child=lambda: print(os.getpid(), flush=True))"
    script = f"{PRELUDE}{announce}{KILLED[when]}deadline.within(60, work)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        probe = int(parent.stdout.readline())
    wait_for(lambda: start_of(probe) is None, 30)
