"""Ranks as threads, on devices that run their jobs in any order that a GPU may."""

import random
import threading
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Queue

import numpy as np
from lapack_oracle import assert_agrees_with_lapack

from linproof.backends.comm.base import Grid, allgather_by_exchange
from linproof.backends.cpu.device import CpuDevice, CpuKernels
from linproof.backends.memory import WORD
from linproof.hpl.solver.system import System
from linproof.hpl.solver.workspace import fullest_host_bytes, fullest_rank_bytes, workspace_bytes

TIMEOUT_SECONDS = 20


class ThreadComm:
    """A communicator of threads. No call returns until its peers have made theirs, as NCCL may require."""

    route = "mpi"

    def __init__(self, members, me, mailboxes):
        self.members, self.rank, self.size, self.mailboxes = members, members.index(me), len(members), mailboxes

    def mailbox(self, sender, receiver):
        return self.mailboxes.setdefault((self.members, sender, receiver), Queue())

    def exchange(self, sends, receives):
        receipts = []
        for peer, vector in sends:
            if len(vector):
                assert vector.flags.c_contiguous
                receipts.append(threading.Event())
                self.mailbox(self.rank, peer).put((vector, receipts[-1]))
        for peer, vector in receives:
            if len(vector):
                sent, receipt = self.mailbox(peer, self.rank).get(timeout=TIMEOUT_SECONDS)
                assert len(sent) == len(vector)
                vector[:] = sent
                receipt.set()
        assert all(receipt.wait(TIMEOUT_SECONDS) for receipt in receipts), "deadlock"

    def bcast(self, vector, root):
        others = [(peer, vector) for peer in range(self.size) if peer != root]
        self.exchange(*((others, []) if self.rank == root else ([], [(root, vector)])))

    def allgather(self, parts):
        allgather_by_exchange(self, self.rank, parts)

    def allreduce(self, vector):
        parts = [vector.copy() for _ in range(self.size)]
        for root, part in enumerate(parts):
            self.bcast(part, root)
        vector[:] = sum(parts)


class RandomOrderDevice(CpuDevice):
    """Runs each queue's jobs at any moment that a stream could, in memory that is full of NaNs."""

    concurrent = True

    def __init__(self, eagerness, seed):
        super().__init__(1)
        self.eagerness, self.chance, self.queues = eagerness, random.Random(seed), defaultdict(deque)
        self.allocated, self.on_host, self.jobs_on_cpu = [], np.empty(0), 0
        self.cpu_kernels, blas = CpuKernels(1), self.kernels.blas

        def blas_on_own_memory(routine, *arguments):
            arrays = (each for each in arguments if isinstance(each, np.ndarray) and routine in ("gemm", "trsm"))
            assert not any(np.may_share_memory(each, self.on_host) for each in arrays), (
                "BLAS on host memory would be limited by PCIe"
            )
            blas(routine, *arguments)

        self.kernels.blas = blas_on_own_memory

    def allocate(self, words):
        self.allocated.append(WORD * words)
        memory = super().allocate(words)
        memory[:] = np.nan
        return memory

    def allocate_mapped(self, words):
        self.on_host = self.allocate(words)
        return self.on_host, self.on_host

    def fork(self, work, queue):
        job = partial(work, self.cpu_kernels if queue == "cpu" else self.kernels)
        self.queues[queue].append(job)
        while self.chance.random() < self.eagerness and self.run_one_job():
            pass
        return queue, job

    def fork_on_cpu(self, work):
        self.jobs_on_cpu += 1
        return self.fork(work, "cpu")

    def join(self, job):
        while job and job[1] in self.queues[job[0]]:
            self.queues[job[0]].popleft()()

    def run_one_job(self):
        if busy := [jobs for jobs in self.queues.values() if jobs]:
            self.chance.choice(busy).popleft()()
        return bool(busy)

    def synchronize(self):
        while self.run_one_job():
            pass


class ThreadHostComm(ThreadComm):
    def allgather(self, value):
        values = np.empty((self.size, 1), object)
        values[self.rank, 0] = value
        super().allgather(values)
        return list(values[:, 0])

    def barrier(self):
        self.allgather(None)


def on_threads(problem, eagerness):
    mailboxes, everyone = {}, tuple(range(problem.ranks))

    def rank(me):
        row, column = problem.position(me)
        grid = Grid(
            ThreadHostComm(everyone, me, mailboxes),
            ThreadComm(tuple(other for other in everyone if problem.position(other)[0] == row), me, mailboxes),
            ThreadComm(tuple(other for other in everyone if problem.position(other)[1] == column), me, mailboxes),
        )
        device = RandomOrderDevice(eagerness, me)
        # This decides whether the ranks of a column share the triangular solve.
        device.concurrent = problem.ranks == 1 or problem.nb % 2 == 1
        system = System(problem, device, grid)
        assert sum(device.allocated[:2]) == workspace_bytes(problem, row, column) <= fullest_rank_bytes(problem)
        assert sum(device.allocated[2:]) <= fullest_host_bytes(problem)
        return assert_agrees_with_lapack(system).tobytes()

    with ThreadPoolExecutor(problem.ranks) as ranks:
        [solution] = set(ranks.map(rank, everyone))
    return solution
