"""Spreading pure Python work over this process's cores."""

import os
import signal
from collections.abc import Callable, Sequence
from typing import TypeVar

from linproof.core.children import die_with_parent

Given = TypeVar("Given")
Made = TypeVar("Made")
# Fewer items than this do not repay a process's start. A login node's other users need its remaining cores.
_ITEMS_A_PROCESS, _MOST_PROCESSES = 32, 8
_ITEMS_A_MESSAGE = 8


def _prepare_worker() -> None:
    die_with_parent(signal.SIGKILL)
    # Ctrl-C reaches the parent too, which ends the work.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def map_in_processes(work: Callable[[Given], Made], items: Sequence[Given]) -> list[Made]:
    """Return `work` of each item, in order. The function, the items and the results must be picklable."""
    count = min(len(os.sched_getaffinity(0)), len(items) // _ITEMS_A_PROCESS, _MOST_PROCESSES)
    if count < 2:
        return list(map(work, items))
    # Imported late, so that a check of one node starts faster.
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    pool = ProcessPoolExecutor(count, get_context("fork"), _prepare_worker)
    try:
        return list(pool.map(work, items, chunksize=_ITEMS_A_MESSAGE))
    finally:
        pool.shutdown(cancel_futures=True)
