"""A word in host memory from which a GPU can tell that this process has ended, even by SIGKILL."""

import ctypes
import threading
from functools import cache

from linproof.backends.cuda.gpu import Gpu
from linproof.backends.device import Array

_ROBUST = 1
# This is room for a pthread_mutex_t or its attributes, on every processor.
_WORDS = 8


@cache
def robust_mutex(gpu: Gpu) -> Array:
    """Return a mutex that is never released. Linux sets FUTEX_OWNER_DIED in its first word as the process ends."""
    mapped, on_host = gpu.allocate_mapped(_WORDS)
    libc, mutex = ctypes.CDLL(None), ctypes.c_void_p(on_host.ctypes.data)
    attributes, is_held = (ctypes.c_uint64 * _WORDS)(), threading.Event()
    libc.pthread_mutexattr_init(attributes)
    libc.pthread_mutexattr_setrobust(attributes, _ROBUST)
    libc.pthread_mutex_init(mutex, attributes)

    def hold(memory: Array) -> None:
        libc.pthread_mutex_lock(mutex)
        is_held.set()
        threading.Event().wait()

    threading.Thread(target=hold, args=(mapped,), daemon=True).start()
    is_held.wait()
    return mapped
