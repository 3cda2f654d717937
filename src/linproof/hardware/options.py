"""The options that say which node or GPUs to look at, which several commands share."""

import re
from collections.abc import Iterable
from typing import Annotated

from linproof.core.options import Option, bad_value, paths, seconds

LONGEST_TIMEOUT_SECONDS = 3600.0


def parse_gpu_names(flag: str, value: object) -> tuple[str, ...]:
    text = ",".join(map(str, value)) if isinstance(value, Iterable) and not isinstance(value, str) else str(value)
    names = tuple(name.strip() for name in text.split(","))
    if not all(re.fullmatch(r"[\w:./-]{1,100}", name, re.ASCII) for name in names):
        raise bad_value(flag, text, "a list of GPUs", "Write numbers, UUIDs or serials: 0,2.")
    return names


MachineFiles = Annotated[
    tuple[str, ...] | None,
    Option(
        "Use a saved machine: linproof's JSON, nvidia-bug-report.log, or the output of nvidia-smi, lspci or lstopo."
        " Repeat it for several files of one node.",
        "FILE",
        paths,
        entries=tuple,
    ),
]
NodeFiles = Annotated[
    tuple[str, ...] | None,
    Option(
        "Use saved nodes: linproof's JSON, nvidia-bug-report.log, or the output of nvidia-smi, lspci or lstopo."
        " It takes several files of one node or of many, and folders.",
        "FILE",
        paths,
        entries=tuple,
    ),
]
Gpus = Annotated[
    tuple[str, ...] | None,
    Option(
        "Only these GPUs, by number, UUID or serial, or `job` in a Slurm prolog or epilog.",
        "0,2",
        parse_gpu_names,
        ",".join,
    ),
]
DriverTimeout = Annotated[
    float | None,
    Option(
        "How long to wait for the GPU driver before calling it stuck. Default: 30s.",
        "TIME",
        seconds(LONGEST_TIMEOUT_SECONDS),
        short_flag="-t",
    ),
]
