"""Copies from each GPU straight to each other one: one way, and then both ways at once."""

from collections.abc import Sequence
from itertools import combinations, permutations

from msgspec.structs import replace

from linproof.hardware.machine import Gpu, Machine
from linproof.policy.floors import Expectation
from linproof.policy.references import nvlinks_of, peer_floor
from linproof.policy.site import Floor, Policy
from linproof.workloads.base import Step, Workload, whole_boards
from linproof.workloads.measurement import Measurement

ONE_WAY, BOTH_WAYS = "one-way", "both-ways"
_LEAST_SECONDS = 0.01
_AMPERE = (8, 0)


class PeerBandwidth(Workload, frozen=True, kw_only=True):
    name = "peer-bandwidth"
    bench_name = "peer"
    level = "quick"
    floor_key = "peer_bandwidth"
    if_slow = "Check its NVLinks, or ACS and the IOMMU on the PCIe path."
    if_all_slow = "Check the Fabric Manager and the NVSwitches, or ACS and the IOMMU: linproof config"
    peer_shares = Floor(0.88, 0.75)
    takes_turns = True

    both_ways: bool = False

    def steps(self, gpus: Sequence[Gpu]) -> list[Step]:
        boards = whole_boards(gpus)
        pairs = [(False, pair) for pair in permutations(boards, 2)] + [(True, pair) for pair in combinations(boards, 2)]
        return [Step(replace(self, both_ways=both, seconds=self.seconds / len(pairs)), pair) for both, pair in pairs]

    @classmethod
    def stated_floor(cls, made: Measurement, gpus: Sequence[Gpu], policy: Policy) -> Floor | None:
        return None if made.variant == BOTH_WAYS else super().stated_floor(made, gpus, policy)

    @classmethod
    def default_floor(
        cls, made: Measurement, gpus: Sequence[Gpu], machine: Machine, policy: Policy
    ) -> Expectation | None:
        expected = peer_floor(machine, *gpus) if len(gpus) == 2 else None
        if expected is None or made.variant != BOTH_WAYS:
            return expected
        # A site's own floor says that the default does not fit, and no source gives a floor to fail by.
        return None if policy.for_gpu(gpus[0]).peer_bandwidth else expected._replace(floor=Floor(expected.floor.warn))

    def variant(self) -> str:
        return BOTH_WAYS if self.both_ways else ONE_WAY

    def detail(self, gpus: Sequence[Gpu]) -> str:
        return f"to {'and from ' * self.both_ways}GPU {gpus[1].index}"

    def hardware(self, gpus: Sequence[Gpu]) -> str:
        source, target = gpus
        peer = next((each for each in source.peers if each.index == target.index), None)
        # Before Ampere, pairs had different numbers of NVLinks. A virtual machine hides the PCIe path.
        route = f"from GPU {source.index} to GPU {target.index}"
        if peer and peer.nvlink:
            is_even = (source.compute_capability or _AMPERE) >= _AMPERE
            route = f"over {min(map(nvlinks_of, gpus))} NVLinks" if is_even else route
        elif peer and peer.distance is not None and not (source.readings and source.readings.in_guest):
            route = f"over PCIe ({peer.distance.name})"
        return f"2 x {source.name}, {route}"

    def measure(self, gpus: Sequence[Gpu]) -> Measurement:
        from linproof.backends.cuda.bandwidth import copy_to_peer

        seconds = max(self.seconds, _LEAST_SECONDS)
        if copied := copy_to_peer(gpus[0], gpus[1], self.seed, seconds, both_ways=self.both_ways):
            return self.checked(gpus, *copied)
        return self.measurement(gpus, skipped=f"It has no peer access {self.detail(gpus)}.", absent=True)
