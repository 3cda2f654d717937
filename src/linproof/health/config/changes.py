"""One change to a node, and the record by which it is undone."""

import shlex
from typing import Literal, TypeAlias

import msgspec

Value: TypeAlias = bool | float | str | None
Command: TypeAlias = tuple[str, ...]


class Change(msgspec.Struct, frozen=True):
    # A key of the policy's [gpu] table, or the name of a check of the node.
    setting: str
    subject: str
    what: str
    commands: tuple[Command, ...] = ()
    # A file of our own that is written first, and its lines.
    file: str | None = None
    lines: tuple[str, ...] = ()
    needs: Literal["reboot", "bios"] | None = None
    lost_at_reboot: bool = False
    # --apply leaves it to the admin: it edits files that are not ours, or can keep a node from booting.
    by_hand: bool = False
    # Of a GPU's setting: its UUID, and the values.
    gpu: str | None = None
    old: Value = None
    new: Value = None

    @property
    def script(self) -> list[str]:
        """For root's shell."""
        printing = shlex.join(["printf", r"%s\n", *self.lines])
        written = [f"{printing} > {shlex.quote(self.file)}"] if self.file else []
        return written + [shlex.join(command) for command in self.commands]


class Saved(msgspec.Struct, frozen=True):
    setting: str
    gpu: str | None
    # For a change to the node: what its file held, or None if there was none.
    old: Value
    new: Value
    boot_id: str | None
    # Seconds since 1970.
    time: float


class RestorePoint(msgspec.Struct, frozen=True):
    saved: tuple[Saved, ...] = ()
