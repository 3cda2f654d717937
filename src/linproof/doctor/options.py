"""The options of `linproof doctor`."""

from typing import Annotated

from linproof.core.logs import log_files
from linproof.core.options import JsonFile, Option, Options


class DoctorOptions(Options, frozen=True, kw_only=True):
    files: Annotated[
        tuple[str, ...],
        Option(
            "One job's logs, job script and HPL.dat. With none, or `-`: stdin.", "FILE...", log_files, is_argument=True
        ),
    ]
    json: JsonFile = None
