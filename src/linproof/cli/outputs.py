"""The files that a command writes. One that cannot be written is found out before the work, and costs no other."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TextIO

from linproof import __version__
from linproof.cli.streams import put, writing_to
from linproof.records.errors import LinproofError, bad_usage
from linproof.records.files import document, is_taken, write_atomically

STDOUT = "-"
# Saving may take this share of a run's time. It matters only where tests take milliseconds.
_SAVING_SHARE = 0.1


def json_text(**fields: object) -> str:
    return document(version=__version__, **fields)


def attempt_each(*writes: Callable[[], object]) -> None:
    """Afterwards it raises the first failure, with the findings of all."""
    errors = []
    for write in writes:
        try:
            write()
        except LinproofError as error:
            errors.append(error)
    if errors:
        raise type(errors[0])(*dict.fromkeys(finding for each in errors for finding in each.findings))


def refuse_to_overwrite(output: str, *inputs: str | None) -> None:
    if os.path.isfile(output) and any(
        path and os.path.exists(path) and os.path.samefile(path, output) for path in inputs
    ):
        raise bad_usage(
            output, "It is an input of this command, and would be overwritten.", "Name another output file."
        )


def _claimed(name: str) -> TextIO:
    """Open, and ours until it is closed: two runs that write one file would lose the results of one."""
    file = open(name, "a", encoding="utf-8")  # noqa: SIM115
    if os.path.isfile(name) and is_taken(file):
        file.close()
        raise bad_usage(name, "Another run is writing it.", "Wait for that one, or name another file or folder.")
    return file


def open_report(output: str, *inputs: str | None) -> TextIO:
    """HPL.dat's output device."""
    if output in ("stdout", "stderr"):
        return sys.stdout if output == "stdout" else sys.stderr
    refuse_to_overwrite(output, *inputs)
    try:
        report = _claimed(output)
        if os.path.isfile(output):
            report.truncate(0)
    except OSError as error:
        fix = "Name another file on line 3 of the HPL.dat, or write 6 on line 4 for stdout."
        raise bad_usage(output, f"cannot open file {output}. {error.strerror}.", fix) from None
    return report


class Destination:
    """A file is replaced whole. Stdout, a pipe or a device is written to."""

    def __init__(self, flag: str, name: str, *inputs: str | None, to_come: str | None = None) -> None:
        """`to_come` is a folder that the command will make."""
        self.name = name
        is_stream = name == STDOUT or name.startswith(("/dev/std", "/dev/fd/"))
        self._is_file = not is_stream and (os.path.isfile(name) or not os.path.exists(name))
        self._is_replaced = self._is_file and _has_open_folder(name, to_come)
        if self._is_file:
            refuse_to_overwrite(name, *inputs)
        if os.path.isdir(name or ".") or not (name == STDOUT or self._is_replaced or os.access(name, os.W_OK)):
            raise bad_usage(flag, f"{name} cannot be written.", "Name a file in a folder that you may write to.")

    def save(self, text: str) -> None:
        with writing_to(self.name):
            if self.name == STDOUT:
                put(sys.stdout, text)
            elif self._is_replaced:
                write_atomically(Path(self.name), text)
            else:
                with open(self.name, "w" if self._is_file else "a", encoding="utf-8") as stream:
                    put(stream, text)


def _has_open_folder(name: str, to_come: str | None) -> bool:
    try:
        folder = os.path.dirname(os.path.realpath(name))
    except OSError:  # The working folder has been removed.
        return False
    if to_come and os.path.realpath(to_come) == folder and not os.path.exists(folder):
        return True
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


class RunDestination(Destination):
    """A file is kept up to date as a run goes. Anything else gets the final document alone."""

    _next_save = 0.0
    _claim: TextIO | None = None

    def save_so_far(self, text: Callable[[], str]) -> None:
        if self._is_replaced and (start := time.monotonic()) >= self._next_save:
            self.save(text())
            self._next_save = start + (time.monotonic() - start) / _SAVING_SHARE

    def save(self, text: str) -> None:
        self._renew_claim()
        super().save(text)
        self._renew_claim()

    def _renew_claim(self) -> None:
        """A lock is on a file and not on its name, and each save makes a new file."""
        if self._claim:
            self._claim.close()
        if self._is_file and os.path.isfile(self.name) and os.access(self.name, os.W_OK):
            with writing_to(self.name):
                self._claim = _claimed(self.name)


class Outputs:
    """A command's text for stdout, and its documents by the names of their options: `json`, `html`."""

    def __init__(self, *inputs: str | None, to_come: str | None = None, **names: str | None) -> None:
        self._destinations: dict[str, Destination] = {}
        flags: dict[str, str] = {}
        for kind, name in names.items():
            if name is not None:
                flag = f"--{kind.replace('_', '-')}"
                self._destinations[kind] = Destination(flag, name, *inputs, to_come=to_come)
                if (other := flags.setdefault(os.path.normpath(name), flag)) != flag:
                    evidence = f"It cannot be used with {other}: both would go to the same place."
                    raise bad_usage(flag, evidence, "Name another file for one of them.")
        self.shows_text = STDOUT not in names.values()

    def give(self, text: str | bytes, **documents: Callable[[], str]) -> None:
        """The text comes last: a pager may hold it up, or end without reading it."""

        def save(kind: str) -> None:
            self._destinations[kind].save(documents[kind]())

        saves = (partial(save, kind) for kind in self._destinations)
        attempt_each(*saves, partial(put, sys.stdout, text if self.shows_text else ""))
