"""The files of the commands that read logs."""

import os

from linproof.core.errors import bad_usage
from linproof.core.logs import STDIN


def files_or_stdin(files: list[str] | None, command: str) -> list[str]:
    """Each file once: twice the same log would look like two copies of the program."""
    if not files and os.isatty(0):
        raise bad_usage(f"linproof {command}", "No file is named.", "Name the files, or pipe their text in.")
    return list({os.path.realpath(name): name for name in files or [STDIN]}.values())
