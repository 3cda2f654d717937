"""Spreading pure Python work over this process's cores."""

import os
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from linproof.core.children import die_with_parent
from linproof.core.errors import LinproofError
from linproof.core.finding import Finding

Given = TypeVar("Given")
Made = TypeVar("Made")
_ITEMS_A_MESSAGE, _MESSAGES_AHEAD = 16, 8


def _prepare_worker() -> None:
    die_with_parent(signal.SIGKILL)
    # Ctrl-C reaches the parent too, which ends the work.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def _map(work: Callable[[Given], Made], items: Sequence[Given]) -> list[Made]:
    return list(map(work, items))


def map_in_processes(
    work: Callable[[Given], Made], items: Sequence[Given], *, items_a_process: int = 32, most_processes: int = 8
) -> Iterator[Made]:
    """Yield `work` of each item, in order. The function, the items and the results must be picklable.

    A process needs `items_a_process` to repay its start. Their number is limited, since a login node's other users
    need its remaining cores.
    """
    count = min(len(os.sched_getaffinity(0)), len(items) // items_a_process, most_processes)
    if count < 2:
        yield from map(work, items)
        return
    # Imported late, so that a check of one node starts faster.
    from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
    from multiprocessing import get_context

    pool, ahead = ProcessPoolExecutor(count, get_context("fork"), _prepare_worker), deque[Future[list[Made]]]()
    try:
        for first in range(0, len(items), _ITEMS_A_MESSAGE):
            ahead.append(pool.submit(_map, work, items[first : first + _ITEMS_A_MESSAGE]))
            # Otherwise the results would pile up in memory behind a slow caller.
            if len(ahead) > _MESSAGES_AHEAD * count:
                yield from ahead.popleft().result()
        yield from (made for each in ahead for made in each.result())
    except BrokenExecutor:
        evidence = "A process that was reading them ended suddenly. The kernel may have killed it for lack of memory."
        fix = "Run the command again with more memory, such as on a compute node."
        raise LinproofError(Finding("worker-died", "fail", "the files", evidence, fix)) from None
    finally:
        pool.shutdown(cancel_futures=True)
