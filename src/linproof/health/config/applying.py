"""Making and undoing changes. Each old value is saved on disk before it is changed."""

import contextlib
import re
import shlex
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.files import read_stored, write_atomically
from linproof.core.finding import Finding
from linproof.core.text import KEEP_BYTES, decode, encode
from linproof.hardware.live import sysroot
from linproof.health import state
from linproof.health.config.changes import SETTINGS, Change, Command, Locks, Saved, Value, undo_change
from linproof.health.rules.views import NodeView

_POINT_FILE = "restore-{}.json"
# Rebuilding the initramfs of several kernels takes minutes.
_TIMEOUT_SECONDS = {"update-initramfs": 900, "dracut": 900}


class RestorePoint(msgspec.Struct, frozen=True):
    saved: tuple[Saved, ...] = ()


def parse_name(flag: str, name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        raise bad_usage(flag, f"{name[:70]!r} cannot name a restore point.", "Use letters, digits, - and _.")
    return name


def _load(path: Path) -> tuple[Saved, ...]:
    try:
        saved: tuple[Saved, ...] = read_stored(path, RestorePoint).saved
        for each in saved:
            each.validate()
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except (OSError, ValueError, KeyError) as error:
        fix = "Set the old values by hand, and remove the file."
        raise bad_usage(str(path), f"This restore point cannot be read: {error}.", fix) from None
    return saved


def locked_clocks(node: NodeView) -> Locks:
    """Return the clocks that were locked during this boot. NVML does not report them, so read the restore points."""
    saved: list[Saved] = []
    boot = node.machine.system and node.machine.system.boot_id
    for path in state.state_folder().glob(_POINT_FILE.format("*")) if node.is_live else ():
        with contextlib.suppress(LinproofError):
            saved += (each for each in _load(path) if each.boot_id == boot)
    return {(each.gpu, each.setting): each.new for each in sorted(saved, key=lambda each: each.time) if each.gpu}


def _refuse_busy_gpus(node: NodeView, changes: Sequence[Change]) -> None:
    refusals = []
    for gpu in node.machine.gpus:
        if gpu.processes != () and any(change.gpu == gpu.key for change in changes):
            pids = ", ".join(map(str, gpu.processes or ()))
            evidence = f"It is in use by process {pids}." if pids else "The driver does not say whether it is in use."
            fix = "Nothing was changed. Wait until it is idle, or leave it out with --gpus."
            refusals.append(Finding("gpu-in-use", "fail", node.describe(gpu), evidence, fix))
    if refusals:
        raise LinproofError(*refusals)


def _failure(change: Change, evidence: str) -> LinproofError:
    fix = "It needs root. `linproof config --restore` undoes the changes made so far."
    return LinproofError(Finding("change-failed", "fail", change.subject, evidence, fix))


def _run(change: Change, command: Command) -> None:
    seconds = _TIMEOUT_SECONDS.get(command[0], 60)
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors=KEEP_BYTES
        )
        output = " ".join(process.communicate(timeout=seconds)[0].split())[-300:]
    except OSError as error:
        raise _failure(change, f"{command[0]} cannot be run: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        # Do not wait for it: a process that is stuck in the driver may never exit.
        process.kill()
        raise _failure(change, f"`{shlex.join(command)}` gave no answer within {seconds} s.") from None
    # If a card has no such setting, nvidia-smi only warns, and exits with 0.
    if process.returncode or (change.gpu and "not supported" in output.lower()):
        raise _failure(change, f"`{shlex.join(command)}` failed: {output}")


def _path(file: str) -> Path:
    return sysroot() / file.lstrip("/")


def _make_change(change: Change) -> None:
    try:
        if change.file and change.text is not None:
            _path(change.file).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(_path(change.file), encode(change.text))
        elif change.file:
            _path(change.file).unlink(missing_ok=True)
    except OSError as error:
        raise _failure(change, f"{change.file} cannot be written: {error.strerror}.") from None
    for command in change.commands:
        _run(change, command)


def _contents(file: str) -> Value:
    with contextlib.suppress(OSError):
        return decode(_path(file).read_bytes())
    return None


def apply(node: NodeView, changes: Sequence[Change], name: str) -> Iterator[Change]:
    """Make the changes, and yield each when it is done. A restore point always keeps the first old value."""
    changes = [change for change in changes if not change.by_hand]
    path = state.state_folder() / _POINT_FILE.format(name)
    saved = {(each.gpu, each.setting): each for each in _load(path)}
    _refuse_busy_gpus(node, changes)

    def save(change: Change, old: Value, new: Value) -> None:
        setting, gpu = change.setting, change.gpu
        saved[gpu, setting] = Saved(setting, gpu, old, new, node.system.boot_id, time.time())
        state.save(path.name, RestorePoint(tuple(saved.values())))

    for change in changes:
        earlier = saved.get((change.gpu, change.setting))
        old = earlier.old if earlier else _contents(change.file) if change.file else change.old
        if change.gpu or change.file:
            save(change, old, change.old)
        _make_change(change)
        if change.gpu:
            save(change, old, change.new)
        yield change


def restore(node: NodeView, name: str, only: set[str] | None) -> Iterator[Change]:
    """Restore the GPUs in `only`, or else all GPUs and the host. What cannot be restored now stays saved."""
    path, order = state.state_folder() / _POINT_FILE.format(name), list(SETTINGS)
    saved = list(_load(path))
    working = {gpu.key for gpu in node.machine.gpus if not gpu.error}
    due = [each for each in saved if only is None or each.gpu in only]
    # Restore in reverse order, so that persistence is last.
    due.sort(key=lambda each: -order.index(each.setting) if each.gpu else 0)
    steps = [(each, undo_change(node, each)) for each in due if each.gpu is None or each.gpu in working]
    _refuse_busy_gpus(node, [change for _, change in steps if change])
    for each, change in steps:
        if change:
            _make_change(change)
        saved.remove(each)
        state.save(path.name, RestorePoint(tuple(saved)))
        if change:
            yield change
    if not saved:
        path.unlink(missing_ok=True)
    if absent := sorted({each.gpu for each in due if each.gpu and each.gpu not in working}):
        evidence = f"The settings of {', '.join(absent)} were not restored: the GPU is missing or out of order."
        fix = f"Restore again after the repair. If the board was replaced, remove {path}."
        raise LinproofError(Finding("restore-incomplete", "fail", node.host, evidence, fix))
