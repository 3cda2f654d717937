"""Making changes, each after its old value is safe on disk, and undoing them."""

import contextlib
import re
import shlex
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.files import read_stored, write_atomically
from linproof.core.finding import Finding
from linproof.core.text import KEEP_BYTES
from linproof.hardware.machine import describe_gpu
from linproof.hardware.system import sysroot
from linproof.health import state
from linproof.health.config.changes import Change, Command, RestorePoint, Saved, Value
from linproof.health.config.gpu_settings import SETTINGS, Locks, setting_change, smi_arguments
from linproof.health.config.host_settings import OWN_FILES, initramfs_commands
from linproof.health.rules.views import NodeView

# An initramfs for each of several kernels takes minutes.
_PATIENCE_SECONDS = {"update-initramfs": 900, "dracut": 900}


def point_file(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        raise bad_usage("--name", f"{name[:70]!r} cannot name a restore point.", "Use letters, digits, - and _.")
    return f"restore-{name}.json"


def _load(path: Path) -> tuple[Saved, ...]:
    try:
        saved: tuple[Saved, ...] = read_stored(path, RestorePoint).saved
        for each in saved:
            smi_arguments(each.setting, each.old) if each.gpu else OWN_FILES[each.setting]
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except (OSError, ValueError, KeyError) as error:
        fix = "Set the old values by hand, and remove the file."
        raise bad_usage(str(path), f"This restore point cannot be read: {error}.", fix) from None
    return saved


def locked_clocks(node: NodeView) -> Locks:
    """NVML does not say to what a clock is locked, so only the restore points know."""
    saved: list[Saved] = []
    boot = node.machine.system and node.machine.system.boot_id
    for path in state.state_folder().glob("restore-*.json") if node.is_live else ():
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
            refusals.append(Finding("gpu-in-use", "fail", describe_gpu(node.host, gpu), evidence, fix))
    if refusals:
        raise LinproofError(*refusals)


def _failure(change: Change, evidence: str) -> LinproofError:
    fix = "It takes root. `linproof config --restore` undoes what was changed before it."
    return LinproofError(Finding("change-failed", "fail", change.subject, evidence, fix))


def _run(change: Change, command: Command) -> None:
    seconds = _PATIENCE_SECONDS.get(command[0], 60)
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors=KEEP_BYTES
        )
        said = " ".join(process.communicate(timeout=seconds)[0].split())[-300:]
    except OSError as error:
        raise _failure(change, f"{command[0]} cannot be run: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        # It is not waited for: a stuck driver may never let it go.
        process.kill()
        raise _failure(change, f"`{shlex.join(command)}` gave no answer within {seconds} s.") from None
    # nvidia-smi calls it a warning, and exits with 0, where a card has no such setting.
    if process.returncode or (change.gpu and "not supported" in said.lower()):
        raise _failure(change, f"`{shlex.join(command)}` failed: {said}")


def _path(file: str) -> Path:
    return sysroot() / file.lstrip("/")


def _make(change: Change) -> None:
    try:
        if change.file and change.lines:
            _path(change.file).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(_path(change.file), "".join(f"{line}\n" for line in change.lines))
        elif change.file:
            _path(change.file).unlink(missing_ok=True)
    except OSError as error:
        raise _failure(change, f"{change.file} cannot be written: {error.strerror}.") from None
    for command in change.commands:
        _run(change, command)


def _held_by(file: str) -> Value:
    with contextlib.suppress(OSError):
        return _path(file).read_text(errors=KEEP_BYTES)
    return None


def apply(node: NodeView, changes: Sequence[Change], name: str) -> Iterator[Change]:
    """Yields each once it is made. A point keeps the first value that it saw, however often it is applied."""
    changes = [change for change in changes if not change.by_hand]
    saved = {(each.gpu, each.setting): each for each in _load(state.state_folder() / point_file(name))}
    _refuse_busy_gpus(node, changes)

    def save(change: Change, old: Value, new: Value) -> None:
        saved[change.gpu, change.setting] = Saved(
            change.setting, change.gpu, old, new, node.system.boot_id, time.time()
        )
        state.save(point_file(name), RestorePoint(tuple(saved.values())))

    for change in changes:
        earlier = saved.get((change.gpu, change.setting))
        old = earlier.old if earlier else _held_by(change.file) if change.file else change.old
        if change.gpu or change.file:
            save(change, old, change.old)
        _make(change)
        if change.gpu:
            save(change, old, change.new)
        yield change


def _undoing(node: NodeView, saved: Saved) -> Change | None:
    if saved.gpu is None:
        file, lines = OWN_FILES[saved.setting], tuple(str(saved.old or "").splitlines())
        commands = initramfs_commands(node) if saved.setting == "forbidden-modules" else ()
        return Change(saved.setting, node.host, f"{'restore' if lines else 'remove'} {file}", commands, file, lines)
    gpu = next(gpu for gpu in node.machine.gpus if gpu.key == saved.gpu)
    # Whatever a clock is locked to now, it is set.
    return setting_change(node.host, gpu, saved.setting, saved.old, {(gpu.key, saved.setting): "its lock"})


def restore(node: NodeView, name: str, only: set[str] | None) -> Iterator[Change]:
    """Of the GPUs in `only`, or of all and the host. What cannot be restored now stays in the point."""
    path, order = state.state_folder() / point_file(name), list(SETTINGS)
    saved = list(_load(path))
    working = {gpu.key for gpu in node.machine.gpus if not gpu.error}
    due = [each for each in saved if only is None or each.gpu in only]
    # Persistence goes last, as it came first.
    due.sort(key=lambda each: -order.index(each.setting) if each.gpu else 0)
    steps = [(each, _undoing(node, each)) for each in due if each.gpu is None or each.gpu in working]
    _refuse_busy_gpus(node, [change for _, change in steps if change])
    for each, change in steps:
        if change:
            _make(change)
        saved.remove(each)
        state.save(path.name, RestorePoint(tuple(saved)))
        if change:
            yield change
    if not saved:
        path.unlink(missing_ok=True)
    if absent := sorted({each.gpu for each in due if each.gpu and each.gpu not in working}):
        evidence = f"The settings of {', '.join(absent)} were not restored: the driver does not serve it."
        fix = f"Restore again after the repair. If the board was replaced, remove {path}."
        raise LinproofError(Finding("restore-incomplete", "fail", node.host, evidence, fix))
