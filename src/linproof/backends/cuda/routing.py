"""Choosing the route of a rank's row and column: the fastest that passes its test."""

import os
import socket
from contextlib import ExitStack
from functools import partial

from linproof.backends.comm.base import DeviceComm, Grid, NoPeers, PivotComm, Routing
from linproof.backends.comm.mpi import MpiHostComm, StagedDeviceComm
from linproof.backends.cuda.errors import HIDDEN_GPUS_FIX
from linproof.backends.cuda.gpu import Gpu
from linproof.backends.cuda.peer_comm import PeerComm
from linproof.backends.cuda.peer_memory import SharedWorkspace
from linproof.backends.cuda.pivot_comm import PeerPivots, RelayedPivots
from linproof.backends.cuda.proofs import RouteError, prove_comm, prove_peer_access
from linproof.core.errors import LinproofError
from linproof.core.finding import Finding

# Peer access needs no connecting, so its test is quick.
_PEER_DEADLINE_SECONDS = 20.0
_BROKEN_FIX = (
    "Turn off PCIe ACS, and put the IOMMU in passthrough mode (iommu=pt). "
    "`linproof check --level extended` tests each pair of GPUs."
)


class Router:
    """Connects one rank to its grid. All ranks of the grid make the same calls."""

    def __init__(self, gpu: Gpu, uuid: str, routing: Routing, closing: ExitStack) -> None:
        self._gpu, self._uuid, self._routing, self._closing = gpu, uuid, routing, closing
        self._host = socket.gethostname().partition(".")[0]
        self._findings: list[Finding] = []

    def connect(self, comm: MpiHostComm, row: MpiHostComm, column: MpiHostComm) -> Grid:
        # NCCL must hear of broken peer access before it first starts, so that is tested first.
        row_has_peers, column_has_peers = self._has_peer_access(row), self._has_peer_access(column)
        if self._routing.gpus_hidden or any(
            comm.allgather(any(finding.severity == "warn" for finding in self._findings))
        ):
            os.environ["NCCL_P2P_DISABLE"] = "1"

        workspace = SharedWorkspace(self._gpu)
        for line, has_peers in ((row, row_has_peers), (column, column_has_peers)):
            if has_peers:
                workspace.share_with(line)
        row_comm = self._peer_comm(row, workspace) if row_has_peers else self._message_comm(row, is_column=False)
        if column_has_peers:
            swaps, panels = self._peer_comm(column, workspace), self._peer_comm(column, workspace)
            grid = Grid(comm, row_comm, swaps, swaps, (panels, panels))
        else:
            grid = Grid(comm, row_comm, self._message_comm(column, is_column=True))
        pivot_comm = self._pivot_comm(comm, column, has_peers=column_has_peers)
        self._closing.callback(workspace.release)
        finding = max(self._findings, key=lambda each: each.severity == "warn", default=None)
        return grid._replace(pivot_comm=pivot_comm, allocate_shared=workspace.allocate, finding=finding)

    def _has_peer_access(self, line: MpiHostComm) -> bool:
        if line.size == 1 or "peer" not in self._routing.routes or any(line.allgather(line.node())):
            return False
        offered = [self._gpu.can_access(uuid) for uuid in line.allgather(self._uuid) if uuid != self._uuid]
        answers = {each for answers in line.allgather(offered) for each in answers}
        if False in answers:
            evidence = "The driver offers no peer access between some of its GPUs, so they take a slower route."
            self._findings.append(Finding("no-peer-access", "info", self._host, evidence))
            return False
        try:
            prove_peer_access(self._gpu, line, min(self._routing.deadline, _PEER_DEADLINE_SECONDS))
        except RouteError as error:
            if None in answers:
                evidence = f"Ranks cannot reach the GPUs of other ranks, and take a slower route: {error}."
                self._findings.append(Finding("gpus-hidden", "warn", self._host, evidence, HIDDEN_GPUS_FIX))
            else:
                evidence = f"Peer access between its GPUs failed a test, so they take a slower route: {error}."
                self._findings.append(Finding("peer-access-broken", "warn", self._host, evidence, _BROKEN_FIX))
            return False
        return True

    def _peer_comm(self, line: MpiHostComm, workspace: SharedWorkspace) -> PeerComm:
        comm = PeerComm(self._gpu, line, partial(workspace.of, line))
        self._closing.callback(comm.close)
        return comm

    def _message_comm(self, line: MpiHostComm, *, is_column: bool) -> DeviceComm:
        if line.size == 1:
            return NoPeers()
        if "nccl" in self._routing.routes:
            from linproof.backends.cuda.nccl import NcclDeviceComm

            over_nccl = NcclDeviceComm(line, self._gpu)
            try:
                prove_comm(self._gpu, line, self._routing.deadline, over_nccl.connect, is_column=is_column)
            except RouteError as error:
                over_nccl.abort()
                self._nccl_failed(error)
            else:
                self._closing.callback(over_nccl.close)
                return over_nccl
        return StagedDeviceComm(line, self._gpu, self._gpu.allocate_pinned)

    def _nccl_failed(self, error: RouteError) -> None:
        fix = "NCCL_DEBUG=INFO shows NCCL's reason."
        if "mpi" not in self._routing.routes:
            fix += " Without --transport nccl, linproof takes another route."
            raise LinproofError(Finding("nccl-failed", "fail", self._host, f"NCCL failed a test: {error}.", fix))
        evidence = f"NCCL failed a test, so messages go through host memory and MPI, which is slower: {error}."
        self._findings.append(Finding("nccl-failed", "warn", self._host, evidence, fix))

    def _pivot_comm(self, comm: MpiHostComm, column: MpiHostComm, *, has_peers: bool) -> PivotComm | None:
        if column.size == 1 or not self._routing.distributed_panel:
            return None
        # The method changes the bits of the result, so all columns use the same.
        if not all(comm.allgather(self._gpu.can_distribute_panel)):
            if not self._gpu.can_distribute_panel:
                evidence = "Ranks that share a GPU got no multiprocessors of their own, so one rank gathers each panel."
                fix = "Check that the MPS daemon runs, and that the driver supports CUDA 12.5 or later."
                self._findings.append(Finding("gpu-not-partitioned", "warn", self._host, evidence, fix))
            return None
        if not has_peers or self._routing.pivots == "host":
            return RelayedPivots(self._gpu, column)
        through_peers = PeerPivots(self._gpu, column)
        self._closing.callback(through_peers.close)
        return through_peers
