"""The files that a command writes. Each is checked before the work, and a failure to write one stops no other."""

import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import TextIO

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.files import is_taken
from linproof.core.options import flag_of
from linproof.core.overwriting import STDOUT, Kind, is_same_file, is_stream, refuse_to_destroy, replace_own
from linproof.core.streams import put, writing_to


def attempt_each(*writes: Callable[[], object]) -> None:
    """Call every function, even if some fail. Then raise one error with the findings of all failures."""
    errors = []
    for write in writes:
        try:
            write()
        except LinproofError as error:
            errors.append(error)
    if errors:
        raise type(errors[0])(*dict.fromkeys(finding for each in errors for finding in each.findings))


class Destination:
    """One output. A file is replaced as a whole, while stdout, a pipe or a device is appended to."""

    def __init__(self, flag: str, name: str, kind: Kind, *inputs: str | None, to_come: str | None = None) -> None:
        """Refuse an output that cannot be written or must not be replaced. The command will create `to_come`."""
        self.flag, self.name, self._kind = flag, name, kind
        self.is_file = name != STDOUT and not is_stream(name)
        self._is_replaced = self.is_file and _has_writable_folder(name, to_come)
        if name != STDOUT and (os.path.isdir(name or ".") or not (self._is_replaced or os.access(name, os.W_OK))):
            raise bad_usage(flag, f"{name} cannot be written.", "Name a file in a folder that you may write to.")
        if self.is_file:
            refuse_to_destroy(flag, name, kind, inputs, to_come)

    def collides_with(self, other: "Destination") -> bool:
        if self.is_file and other.is_file:
            return is_same_file(self.name, other.name)
        return os.path.normpath(self.name) == os.path.normpath(other.name) != os.devnull

    def save(self, text: str) -> None:
        with writing_to(self.name):
            if self.name == STDOUT:
                put(sys.stdout, text)
            elif self.is_file:
                replace_own(self.name, self._kind, text, in_place=not self._is_replaced)
            else:
                with open(self.name, "a", encoding="utf-8") as stream:
                    put(stream, text)


def open_locked(name: str, *, create: bool = False) -> TextIO:
    """Open a file, locked until it is closed. Two runs that wrote one file would lose the results of one."""

    def opener(path: str, flags: int) -> int:
        return os.open(path, flags if create else flags & ~os.O_CREAT, 0o666)

    file = open(name, "a", encoding="utf-8", opener=opener)  # noqa: SIM115
    if os.path.isfile(name) and is_taken(file):
        file.close()
        raise bad_usage(name, "Another run is writing it.", "Wait for that one, or name another file or folder.")
    return file


class LockedDestination(Destination):
    """An output that is written during a run. A file is locked meanwhile, so that another run is refused."""

    def __init__(self, flag: str, name: str, kind: Kind, *inputs: str | None) -> None:
        super().__init__(flag, name, kind, *inputs)
        self.locked_file: TextIO | None = None
        self._renew_lock()

    def save(self, text: str) -> None:
        self._renew_lock()
        super().save(text)
        self._renew_lock()

    def unlock(self) -> None:
        if self.locked_file:
            self.locked_file.close()
            self.locked_file = None

    def _renew_lock(self) -> None:
        """Lock the file again. A lock belongs to a file and not to its name, and each save makes a new file."""
        self.unlock()
        if self.is_file and os.path.isfile(self.name) and os.access(self.name, os.W_OK):
            with writing_to(self.name):
                self.locked_file = open_locked(self.name)


def _has_writable_folder(name: str, to_come: str | None) -> bool:
    """Return whether a new file can be created in this file's folder."""
    try:
        folder = os.path.dirname(os.path.realpath(name))
    except OSError:  # The working folder has been removed.
        return False
    if to_come and os.path.realpath(to_come) == folder and not os.path.exists(folder):
        return True
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


class Outputs:
    """A command's output files, by the names of their options, such as `json` and `html`."""

    def __init__(self, *inputs: str | None, to_come: str | None = None, **files: tuple[str | None, Kind]) -> None:
        """Refuse any file that cannot be written, or that is one of the `inputs`."""
        self._destinations = {
            option: Destination(flag_of(option), name, kind, *inputs, to_come=to_come)
            for option, (name, kind) in files.items()
            if name is not None
        }
        for first, second in combinations(self._destinations.values(), 2):
            if first.collides_with(second):
                evidence = f"It cannot be used with {first.flag}: both would go to the same place."
                raise bad_usage(second.flag, evidence, "Name another file for one of them.")
        self._shows_text = all(name != STDOUT for name, _ in files.values())

    def write(self, text: str | bytes, /, **documents: Callable[[], str]) -> None:
        """Write the files, and then the text to stdout. The text is last, since a pager may block it or exit early."""

        def save(option: str) -> None:
            self._destinations[option].save(documents[option]())

        saves = (partial(save, option) for option in self._destinations)
        attempt_each(*saves, *([partial(put, sys.stdout, text)] if text and self._shows_text else []))
