"""The host in place of a GPU that has peers: queues are threads, memory is shared, and kernels run by g++."""

import ctypes
import mmap
import os
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
from cuda_on_host import loader

from linproof.backends.cpu.device import CpuDevice, CpuKernels


class Queued:
    """Queues the calls of an object's methods."""

    def __init__(self, submit, target):
        self.submit, self.target = submit, target

    def __getattr__(self, name):
        found = getattr(self.target, name)
        return partial(self.submit, found) if callable(found) else Queued(self.submit, found)


class HostGpu(CpuDevice):
    """Some queue always lags behind the others, so that a missing wait gives a wrong answer.

    `fault` is how peer access fails: "refused", "absent", "hidden", "drops" (no data arrives) or "hangs".
    """

    concurrent, multiprocessors, can_distribute_panel = True, 1, True

    def __init__(self, folder, seed=0, fault=None, lag=0.002):
        self.cpu_kernels, self.compiled = CpuKernels(1), loader("g++", folder)
        self.chance, self.fault, self.lag, self.lagging = random.Random(seed), fault, lag, 0
        self.queues, self.thread, self.files, self.mapped = {}, threading.local(), {}, {}

    @property
    def queue(self):
        return getattr(self.thread, "queue", 0)

    @property
    def kernels(self):
        return Queued(self.submit, self.cpu_kernels)

    def submit(self, work, *arguments, **keywords):
        if self.chance.random() < 0.01:
            self.lagging = self.chance.randrange(4)
        delay = self.lag * self.chance.random() * (self.queue == self.lagging)

        def run():
            time.sleep(delay)
            try:
                work(*arguments, **keywords)
            except BaseException as error:
                print(f"{work}: {error!r}", flush=True)
                os._exit(1)

        if self.queue not in self.queues:
            self.queues[self.queue] = ThreadPoolExecutor(1)
        return self.queues[self.queue].submit(run)

    def load(self, *name, **manner):
        return partial(self.submit, self.compiled(*name, **manner))

    @contextmanager
    def on_queue(self, queue, after=()):
        previous, self.thread.queue = self.queue, queue
        for job in after:
            self.join(job)
        yield
        self.thread.queue = previous

    def on_spare_queue(self):
        return self.on_queue(f"spare {time.monotonic()}")

    def mark(self):
        return self.submit(int)

    def join(self, job):
        self.submit(job.result)

    def fork(self, work, queue):
        with self.on_queue(queue, [self.mark()]):
            work(self.kernels)
            return self.mark()

    def fork_on_cpu(self, work):
        with self.on_queue(99, [self.mark()]):
            return self.submit(work, self.cpu_kernels)

    def numerics(self, with_cpu=False):
        return "the host"

    def synchronize(self):
        for queue in [each for name, each in self.queues.items() if isinstance(name, int)]:
            queue.submit(int).result()

    def upload(self, to, host):
        self.submit(np.copyto, to, host, casting="unsafe").result()

    def download(self, vector, to=None):
        self.mark().result()
        return super().download(vector, to)

    def allocate(self, words):
        file = os.memfd_create("gpu")
        os.ftruncate(file, 8 * words + 8)
        mapping = mmap.mmap(file, 0)
        weakref.finalize(mapping, os.close, file)
        memory = np.frombuffer(mapping)[:words]
        memory[:] = np.nan
        self.files[memory.ctypes.data] = file
        return memory

    allocate_pinned = allocate

    def address(self, array):
        return array.ctypes.data

    def can_access(self, uuid):
        return {"absent": False, "hidden": None}.get(self.fault, True)

    def export_memory(self, memory):
        return f"/proc/{os.getpid()}/fd/{self.files[memory.ctypes.data]}".encode()

    def map_memory(self, handle):
        if self.fault in ("refused", "hidden"):
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        if self.fault == "hangs":
            threading.Event().wait()
        with open(handle, "r+b") as file:
            mapping = mmap.mmap(
                file.fileno(), 0, access=mmap.ACCESS_COPY if self.fault == "drops" else mmap.ACCESS_WRITE
            )
        memory = np.frombuffer(mapping)
        self.mapped[memory.ctypes.data] = memory
        return memory.ctypes.data

    def unmap_memory(self, address):
        del self.mapped[address]

    def copy_from_peer(self, to, peer_address):
        assert to.flags.c_contiguous
        self.submit(ctypes.memmove, to.ctypes.data, peer_address, to.nbytes)

    def signal_and_wait(self, signals, waits):
        def run():
            for address, value in signals:
                ctypes.c_uint32.from_address(address).value = value
            for address, value in waits:
                while ctypes.c_uint32.from_address(address).value < value:
                    time.sleep(0.0002)

        self.submit(run)
