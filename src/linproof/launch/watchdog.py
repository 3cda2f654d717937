"""Ending the whole job when one rank fails, dies or hangs. Otherwise the other ranks would wait forever."""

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

# Time is counted in ticks, so that a job that was suspended raises no false alarm when it resumes.
_TICK_SECONDS = 0.5
# How long a computing rank may send no heartbeat, unless the timeout is shorter.
_HEARTBEAT_TIMEOUT_SECONDS = 15
# Reporting a failure may have to load the doctor, on a busy node.
_REPORT_SECONDS, _ABORT_SECONDS = 10, 3
# On an abort srun drops what it has not yet forwarded.
_FORWARDING_SECONDS = 0.25
# How long to wait after a rank's death, so that a launcher that reports it can do so first.
_GONE_SECONDS = 2
_LOST_FIX = "Look on that host for an out-of-memory kill, a crash or a network fault (dmesg)."


class _Process(NamedTuple):
    host: str
    pid: int
    # Distinguishes it from a process with the same pid in another container.
    started: float | None

    def is_alive(self) -> bool:
        return start_of(self.pid) == self.started


class Watchdog:
    """A thread that watches this rank's progress, its launcher, and the heartbeat of another rank."""

    def __init__(self, world: HostComm, host: str, timeout: float, on_stop: Callable[[Finding], None]) -> None:
        self._world, self._rank, self._timeout, self._on_stop = world, world.rank, timeout, on_stop
        self._delay_ticks = min(world.rank, 3)
        self._processes = world.allgather(_Process(host, os.getpid(), start_of(os.getpid())))
        self._local_ranks = [rank for rank, each in enumerate(self._processes) if each.host == host and each.is_alive()]
        # Watching a local process finds a death sooner than a heartbeat does. A rank that is alone watches itself.
        self._neighbour = self._local_ranks[self._local_ranks.index(world.rank) - 1]
        self._heartbeat = None
        if world.size > 1:
            from linproof.backends.comm.heartbeat import Heartbeat

            self._heartbeat = Heartbeat()
        self._stalled_seconds = 0.0
        self._waiting = False
        # It is long at first, since loading libraries from a slow file system blocks every thread of a rank.
        self._heartbeat_timeout = timeout
        self.before_ending: Callable[[], None] = lambda: None
        self._ending = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def progressed(self) -> None:
        self._stalled_seconds = 0.0

    def all_ranks_loaded(self) -> None:
        self._heartbeat_timeout = min(self._timeout, _HEARTBEAT_TIMEOUT_SECONDS)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Expect no progress within the block, while this rank takes no part in a test."""
        self._waiting = True
        yield
        self.progressed()
        self._waiting = False

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        if self._heartbeat:
            self._heartbeat.close()
        # No rank may exit while another still watches it.
        self._world.barrier()

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self._processes[rank].host}"

    def _death(self, rank: int) -> Finding:
        return Finding("rank-lost", "fail", self.name(rank), "It has died.", _LOST_FIX)

    def local_death(self) -> Finding | None:
        """Return a finding if a rank of this node has died. It waits first, since a dying process lingers briefly."""
        time.sleep(_TICK_SECONDS)
        return next((self._death(rank) for rank in self._local_ranks if not self._processes[rank].is_alive()), None)

    def _watch(self) -> None:
        parent, silent_seconds, gone_seconds = os.getppid(), 0.0, 0.0
        # A lost rank stalls all the others too. The rank that misses its heartbeat knows more, so it reports first.
        stall_limit = self._timeout + (8 + self._delay_ticks) * _TICK_SECONDS
        while not self._done.wait(_TICK_SECONDS):
            has_heartbeat = self._heartbeat is None or self._heartbeat.beat()
            silent_seconds = 0.0 if has_heartbeat else silent_seconds + _TICK_SECONDS
            self._stalled_seconds += 0.0 if self._waiting else _TICK_SECONDS
            gone_seconds += 0.0 if self._processes[self._neighbour].is_alive() else _TICK_SECONDS
            if os.getppid() != parent:
                self.end_job(Finding("launcher-lost", "fail", self.name(self._rank), "Its launcher has exited."))
            if gone_seconds >= _GONE_SECONDS:
                self.end_job(self._death(self._neighbour))
            if self._heartbeat and silent_seconds > max(self._heartbeat_timeout, 3 * _TICK_SECONDS):
                evidence = f"It has sent no heartbeat for {format_seconds(silent_seconds)}: it is dead or stopped."
                self.end_job(Finding("rank-lost", "fail", self.name(self._heartbeat.watched), evidence, _LOST_FIX))
            if self._stalled_seconds > stall_limit:
                evidence = (
                    f"It has made no progress for {format_seconds(self._timeout)}. All ranks are alive, "
                    "so a GPU or a link is stuck, either on this rank or on one that it waits for."
                )
                fix = "Look for Xid errors on the job's hosts (dmesg). If a step needs this long, raise --timeout."
                self.end_job(Finding("rank-hung", "fail", self.name(self._rank), evidence, fix))

    def end_job(self, finding: Finding) -> NoReturn:
        """Report a failure and end the job. There is no clean-up, since freeing GPU memory or NCCL can hang too."""
        self._ending.acquire()
        # If all ranks fail in the same way, only the lowest gets to report it.
        time.sleep(self._delay_ticks * _TICK_SECONDS)
        signal.alarm(_REPORT_SECONDS)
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
        death = watchdog.local_death() if type(error).__module__.startswith("mpi4py") else None
        watchdog.end_job(death or _failure(error, watchdog.name(world.rank)))
    except KeyboardInterrupt:
        watchdog.end_job(Finding("interrupted", "fail", watchdog.name(world.rank), "It was ended by SIGINT."))


def _failure(error: Exception, subject: str) -> Finding:
    evidence = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or cuda_errors.is_out_of_memory(evidence):
        fix = "Another process took memory after the plan was checked, or `ulimit -v` is set: lower N."
    elif known := cuda_errors.fix_for(evidence):
        fix = known
    elif isinstance(error, ImportError) or re.search(r"\.so\b", evidence):
        fix = "A library does not load: reinstall linproof with its CUDA extra, and check that nvidia-smi works."
    elif isinstance(error, PermissionError):
        fix = "Give this user access to it. LINPROOF_DEBUG=1 shows what asked for it."
    else:
        fix = "Look for hardware errors on that host (dmesg). LINPROOF_DEBUG=1 shows where it happened."
    return Finding("rank-failed", "fail", subject, evidence, fix)
