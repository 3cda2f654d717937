"""Asking many hosts one question, a bounded number at a time, and within one deadline."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from linproof.core.children import Child, Children, Command, Exit
from linproof.core.errors import Interrupted
from linproof.core.units import format_seconds
from linproof.core.version import __version__

# What a host may send in all, and how much of that may be banners and other text.
_MOST_BYTES, _MOST_TEXT_BYTES = 32 << 20, 256 << 10
_SHORTEST_TURN_SECONDS = 1
# How long a host's first route may take to start the program, if there is another route.
_LONGEST_FIRST_TRY_SECONDS = 20
# How long a command may go on after its answer.
_LINGER_SECONDS = 2


class Greeting(msgspec.Struct, frozen=True, tag=True):
    """A host's first message. It never changes, so that any two releases can tell that they differ."""

    version: str


class Question(NamedTuple):
    # The commands that reach a host, in the order in which to try them.
    routes: Callable[[str], Sequence[Command]]
    # The message for a host's stdin. It gets the host and the seconds that are left.
    order: Callable[[str, float], object]
    # The type of the answer: tagged structs.
    kind: Any
    # How long the program may need on a host.
    work_seconds: float


class Silence(NamedTuple):
    """Why a host gave no answer."""

    evidence: str
    fix: str


def waves(hosts: int, fanout: int) -> int:
    return math.ceil(hosts / fanout)


class _Attempt(Child):
    """One try at one host. A host that floods it with output is cut off."""

    def __init__(self, host: str, route: int, kind: Any, owner: "Fanout") -> None:
        super().__init__(Greeting | kind, lambda sent: owner.take(self, sent), lambda end: owner.ended(self, end))
        self.host, self.route, self.began = host, route, time.monotonic()
        self.has_next_route = self.has_greeted = False
        self.program = ""
        self._bytes = self._text_bytes = 0

    def _cut_off(self) -> None:
        self.report(Exit(None, "It sent far more output than an answer has."))

    def take_stdout(self, data: bytes) -> None:
        self._bytes += len(data)
        if self._bytes > (_MOST_BYTES if self.has_greeted else _MOST_TEXT_BYTES):
            self._cut_off()
        if not self.is_over:
            # Deeply nested JSON is no message.
            with contextlib.suppress(RecursionError):
                super().take_stdout(data)

    def take_output(self, data: bytes) -> None:
        self._text_bytes += len(data)
        super().take_output(data)
        if self._text_bytes > _MOST_TEXT_BYTES:
            self._cut_off()


class Fanout:
    """The state of one question. `answers` and `silences` are by host, and each host ends up in one of them."""

    def __init__(self, hosts: Sequence[str], question: Question, fanout: int, seconds: float, began: float) -> None:
        """`began` is the monotonic time from which the `seconds` count."""
        self._question, self._fanout, self._seconds, self.end = question, fanout, seconds, began + seconds
        # Even if every host hangs, each gets a turn of this length.
        self._turn = max(seconds / (waves(len(hosts), fanout) + 1), _SHORTEST_TURN_SECONDS)
        # Hosts with the number of their route. Those that have lost their turn wait until all others have had one.
        self._waiting, self._second_turns = deque((host, 0) for host in hosts), deque[tuple[str, int]]()
        self._running: list[_Attempt] = []
        self.answers: dict[str, Any] = {}
        self.silences: dict[str, Silence] = {}
        self.interruption: Interrupted | None = None

    @property
    def unanswered(self) -> list[str]:
        """Return the hosts that may yet answer."""
        running = (each.host for each in self._running if not each.is_over and each.host not in self.answers)
        return [*running, *(host for host, _ in (*self._waiting, *self._second_turns))]

    def run(self, children: Children, on_tick: Callable[[], None]) -> None:
        """Ask until all hosts are done, the time is up, or a signal ends linproof. The children are told to stop."""
        try:
            while (self._running or self._waiting or self._second_turns) and time.monotonic() < self.end:
                self._start_more(children)
                children.serve()
                self._running = [each for each in self._running if not each.is_gone]
                self._end_long_turns()
                on_tick()
        except Interrupted as interruption:
            self.interruption = interruption
        when = "before linproof was interrupted" if self.interruption else f"within {format_seconds(self._seconds)}"
        for host, _ in self._waiting:
            fix = "Give a longer --timeout, or a larger --fanout."
            self.silences.setdefault(host, Silence(f"It was not asked, since its turn did not come {when}.", fix))
        for attempt in self._running:
            self._time_out(attempt, when)
            # A signal may have come between a try's end and its report.
            if attempt.host not in self.answers:
                self.silences.setdefault(attempt.host, Silence(f"It gave no answer {when}.", "Ask it again."))

    def _start_more(self, children: Children) -> None:
        while len(self._running) < self._fanout and (queue := self._waiting or self._second_turns):
            if (left := self.end - time.monotonic()) <= 0:
                return
            host, route = queue[0]
            commands, attempt = self._question.routes(host), _Attempt(host, route, self._question.kind, self)
            attempt.program, attempt.has_next_route = commands[route].arguments[0], route + 1 < len(commands)
            attempt.send(self._question.order(host, left))
            self._running.append(attempt)
            queue.popleft()
            children.start(commands[route], attempt)

    def _end_long_turns(self) -> None:
        """End the tries that keep a host from its next route, or other hosts from their first turn."""
        needed = len(self._waiting) - (self._fanout - sum(not each.is_over for each in self._running))
        for attempt in (each for each in self._running if not each.is_over and each.host not in self.answers):
            age = time.monotonic() - attempt.began
            turn = max(self._turn, self._question.work_seconds if attempt.has_greeted else 0)
            if attempt.has_next_route and not attempt.has_greeted:
                if age > min(self._turn, _LONGEST_FIRST_TRY_SECONDS):
                    self._time_out(attempt, f"within {format_seconds(round(age))}")
                    self._waiting.append((attempt.host, attempt.route + 1))
            elif needed > 0 and age > turn:
                self._time_out(attempt, f"in its turn of {format_seconds(turn)}")
                self._second_turns.append((attempt.host, attempt.route))
                needed -= 1

    def _time_out(self, attempt: _Attempt, when: str) -> None:
        what = "linproof started on it, but did not finish" if attempt.has_greeted else "It gave no answer"
        attempt.report(Exit(None, f"{what} {when}.", timed_out=True))

    def take(self, attempt: _Attempt, message: object) -> None:
        if not isinstance(message, Greeting):
            self.answers[attempt.host] = message
            self.silences.pop(attempt.host, None)
            attempt.timeout = _LINGER_SECONDS
        elif message.version == __version__:
            attempt.has_greeted = True
        else:
            evidence = f"It has linproof {message.version[:40]}, whose rules may differ from those of {__version__}."
            self.silences[attempt.host] = Silence(evidence, "Install one version of linproof on all nodes.")
            attempt.stop()

    def ended(self, attempt: _Attempt, ending: Exit) -> None:
        if attempt.host in self.answers:
            return
        evidence = ending.error or "It ended without an answer."
        if ending.status:
            evidence = f"It gave no answer. {attempt.program.rpartition('/')[2]}{evidence.removeprefix('It')}"
        self.silences[attempt.host] = Silence(evidence, _fix(attempt, ending))
        if attempt.has_next_route and not (attempt.has_greeted or ending.timed_out):
            self._waiting.appendleft((attempt.host, attempt.route + 1))


def _fix(attempt: _Attempt, ending: Exit) -> str:
    if attempt.has_greeted:
        return "Run the command on the node itself to see where it stops, or give a longer --timeout."
    # 255 is ssh's own failure. Any other status is that of the remote shell or of Python.
    if ending.timed_out or ending.status in (None, 255):
        return "Check that it is up, and that `ssh -o BatchMode=yes HOST true` ends at once, with status 0."
    return f"Install linproof {__version__} on it, at the same path as here."
