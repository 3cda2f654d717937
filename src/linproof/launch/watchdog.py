"""Ending the whole job when one rank fails, dies or hangs. The others would wait for it for ever."""

import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from linproof.backends.comm.base import HostComm
from linproof.backends.cuda import errors as cuda_errors
from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.units import format_seconds
from linproof.hardware.processes import start_of

# Time is counted in ticks, and not by the clock, so that a suspended job does not wake to a false alarm.
_TICK_SECONDS = 0.5
# How long a rank that is computing may give no sign of life, if the timeout is not shorter still.
SILENCE_SECONDS = 15
# The last word may have to load the doctor, on a busy node.
_LAST_WORD_SECONDS, _ABORT_SECONDS = 10, 3
# On an abort srun drops what it has not yet forwarded.
_FORWARDING_SECONDS = 0.25
# What a supervisor adds to the timeout: time for ranks to start, and for their watchdogs, which know more, to report.
LAST_RESORT_SECONDS = 20
# A launcher that ends the job when a rank dies has done so by then.
_GONE_SECONDS = 2
_LOOK_THERE = "Look on that host for an out-of-memory kill, a crash or a network fault (dmesg)."


class _Process(NamedTuple):
    host: str
    pid: int
    # Tells it from a process with its number in another container.
    started: float | None

    def is_here(self) -> bool:
        return start_of(self.pid) == self.started


class Watchdog:
    def __init__(self, world: HostComm, host: str, timeout: float, on_stop: Callable[[Finding], None]) -> None:
        self._world, self._rank, self._timeout, self._on_stop = world, world.rank, timeout, on_stop
        self._turn = min(world.rank, 3)
        self._processes = world.allgather(_Process(host, os.getpid(), start_of(os.getpid())))
        self._near = [rank for rank, each in enumerate(self._processes) if each.host == host and each.is_here()]
        # Its death shows at once, where its silence must be waited out. A rank that is alone here has itself.
        self._neighbour = self._near[self._near.index(world.rank) - 1]
        self._heartbeat = None
        if world.size > 1:
            from linproof.backends.comm.heartbeat import Heartbeat

            self._heartbeat = Heartbeat()
        self._stalled_seconds = 0.0
        self._waiting = False
        # Loading libraries from a slow file system holds up every thread of a rank.
        self._silence_allowed = timeout
        self.before_ending: Callable[[], None] = lambda: None
        self._ending = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def progressed(self) -> None:
        self._stalled_seconds = 0.0

    def all_ranks_loaded(self) -> None:
        self._silence_allowed = min(self._timeout, SILENCE_SECONDS)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a rank that sits a test out: no progress is expected of it."""
        self._waiting = True
        yield
        self.progressed()
        self._waiting = False

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        if self._heartbeat:
            self._heartbeat.close()
        # No rank leaves while another still watches it.
        self._world.barrier()

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self._processes[rank].host}"

    def _death_of(self, rank: int) -> Finding:
        return Finding("rank-lost", "fail", self.name(rank), "It has died.", _LOOK_THERE)

    def death_nearby(self) -> Finding | None:
        """Of any rank of this node. It waits a moment, since a process loses its memory before it is gone."""
        time.sleep(_TICK_SECONDS)
        return next((self._death_of(rank) for rank in self._near if not self._processes[rank].is_here()), None)

    def _watch(self) -> None:
        parent, silent_seconds, gone_seconds = os.getppid(), 0.0, 0.0
        # A lost rank stalls all the others too. Whoever hears its silence knows more, and must speak first.
        patience = self._timeout + (8 + self._turn) * _TICK_SECONDS
        while not self._done.wait(_TICK_SECONDS):
            silent_seconds = (
                0.0 if self._heartbeat is None or self._heartbeat.beat() else silent_seconds + _TICK_SECONDS
            )
            self._stalled_seconds += 0.0 if self._waiting else _TICK_SECONDS
            gone_seconds += 0.0 if self._processes[self._neighbour].is_here() else _TICK_SECONDS
            if os.getppid() != parent:
                self.end_job(Finding("launcher-lost", "fail", self.name(self._rank), "Its launcher has gone."))
            if gone_seconds >= _GONE_SECONDS:
                self.end_job(self._death_of(self._neighbour))
            if self._heartbeat and silent_seconds > max(self._silence_allowed, 3 * _TICK_SECONDS):
                evidence = f"It has given no sign of life for {format_seconds(silent_seconds)}: it is dead or stopped."
                self.end_job(Finding("rank-lost", "fail", self.name(self._heartbeat.watched), evidence, _LOOK_THERE))
            if self._stalled_seconds > patience:
                evidence = (
                    f"It has made no progress for {format_seconds(self._timeout)}. No rank has died, "
                    "so a GPU or a link of this rank or of one that it waits for is stuck."
                )
                fix = "Look for Xid errors on the job's hosts (dmesg). If a step really takes so long, raise --timeout."
                self.end_job(Finding("rank-hung", "fail", self.name(self._rank), evidence, fix))

    def end_job(self, finding: Finding) -> NoReturn:
        """Without any clean-up: freeing GPU memory or NCCL can hang as well."""
        self._ending.acquire()
        # Where all ranks fail alike, the lowest then speaks alone.
        time.sleep(self._turn * _TICK_SECONDS)
        signal.alarm(_LAST_WORD_SECONDS)
        try:
            self.before_ending()
            self._on_stop(finding)
            signal.alarm(_ABORT_SECONDS)
            time.sleep(_FORWARDING_SECONDS)
            if self._heartbeat:
                self._heartbeat.abort()
        finally:
            os._exit(1)


@contextmanager
def ending_job_on_failure(watchdog: Watchdog, world: HostComm) -> Iterator[None]:
    try:
        yield
    except LinproofError as error:
        watchdog.end_job(error.findings[0])
    except Exception as error:
        if os.environ.get("LINPROOF_DEBUG"):
            traceback.print_exc()
        # A message that was on its way from a rank that died fails here, at the survivor.
        death = watchdog.death_nearby() if type(error).__module__.startswith("mpi4py") else None
        watchdog.end_job(death or _failure(error, watchdog.name(world.rank)))
    except KeyboardInterrupt:
        watchdog.end_job(Finding("interrupted", "fail", watchdog.name(world.rank), "It was ended by SIGINT."))


def _failure(error: Exception, subject: str) -> Finding:
    evidence = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or cuda_errors.is_out_of_memory(evidence):
        fix = "Something took memory after the check, or `ulimit -v` is set: lower N."
    elif known := cuda_errors.fix_for(evidence):
        fix = known
    elif isinstance(error, ImportError) or re.search(r"\.so\b", evidence):
        fix = "A library does not load: reinstall linproof with its CUDA extra, and check that nvidia-smi works."
    elif isinstance(error, PermissionError):
        fix = "Give this user access to it. LINPROOF_DEBUG=1 shows what asked for it."
    else:
        fix = "Look for hardware errors on that host (dmesg). LINPROOF_DEBUG=1 shows where it happened."
    return Finding("rank-failed", "fail", subject, evidence, fix)
