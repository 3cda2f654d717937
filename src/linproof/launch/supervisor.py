"""Running a launcher as a child, so that whatever ends this process ends the ranks too."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
from collections.abc import Callable, Iterator

from linproof.core.errors import LinproofError
from linproof.core.finding import Finding
from linproof.core.stderr_capture import stderr_for_launcher
from linproof.core.units import format_seconds
from linproof.launch.targets import Command

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 3
# Beyond the timeout: time for ranks to start, and for their own watchdogs, which know more, to speak first.
LAST_RESORT_SECONDS = 20
_prctl = ctypes.CDLL(None).prctl


def die_with_parent(by: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(by))


def supervise(command: Command, on_line: Callable[[str], None], timeout: float) -> int:
    """Hand over each line of the command's stdout, and return its exit status. Its stderr is ours.

    Ranks watch each other, but not before they have met, and a lone one has nobody: so silence ends them too.
    """
    with stderr_for_launcher() as stderr, _start(command, stderr) as process:
        try:
            for line in _lines(process, timeout + LAST_RESORT_SECONDS):
                on_line(line)
            return process.wait()
        finally:
            if process.poll() is None:
                _end(process)


def _prepare_child() -> None:
    die_with_parent(signal.SIGTERM)
    # gforker ends a dead rank's peers by SIGINT, which is a traceback in a Python that is still starting.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def _start(command: Command, stderr: int | None) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command.arguments,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            # Ctrl-C then comes to us alone, and we end the ranks in order.
            start_new_session=True,
            preexec_fn=_prepare_child,
        )
    except OSError as error:
        evidence = f"It cannot be started: {error.strerror}."
        fix = "Put it on PATH, or keep to this node with --here."
        raise LinproofError(Finding("launch-failed", "fail", command.arguments[0], evidence, fix)) from None


def _lines(process: subprocess.Popen[bytes], patience: float) -> Iterator[str]:
    assert process.stdout
    pending, silent_seconds = b"", 0
    # In ticks, so that the time for which a job was suspended does not count.
    while silent_seconds < patience:
        if not select.select([process.stdout], [], [], 1)[0]:
            silent_seconds += 1
            continue
        received, silent_seconds = os.read(process.stdout.fileno(), 1 << 16), 0
        *lines, pending = (pending + received).split(b"\n")
        yield from (line.decode(errors="replace") + "\n" for line in lines)
        if not received:
            return
    evidence = f"No rank has reported for {format_seconds(patience)}."
    fix = "Check that every node is up and can reach the others, or raise --timeout."
    raise LinproofError(Finding("rank-hung", "fail", "the job", evidence, fix))


def _end(process: subprocess.Popen[bytes]) -> None:
    """Gently first: only the launcher can end the ranks on other nodes."""
    try:
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
