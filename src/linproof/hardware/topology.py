"""Nearness on the PCI tree and over NVLink, whichever source described the machine."""

from collections.abc import Iterable
from typing import NamedTuple

from linproof.hardware.machine import Distance


class PciPlace(NamedTuple):
    # The host bridge, then each bridge below it on the way to the device.
    bridges: tuple[str, ...]
    numa: int | None


def distance(one: PciPlace, other: PciPlace) -> Distance:
    shared = sum(a == b for a, b in zip(one.bridges, other.bridges, strict=False))
    if shared == 0:
        return Distance.NODE if one.numa == other.numa else Distance.SYS
    if shared == 1:
        return Distance.PHB
    # Below a switch they share, each device has only its own port.
    return Distance.PIX if max(len(one.bridges), len(other.bridges)) <= shared + 1 else Distance.PXB


def link_domains(count: int, links: Iterable[tuple[int, int]]) -> list[int]:
    """For each of `count` devices, the lowest device that a chain of links joins it to."""
    domains = list(range(count))
    for one, other in links:
        kept, merged = sorted((domains[one], domains[other]))
        if kept != merged:
            domains = [kept if domain == merged else domain for domain in domains]
    return domains


def fabric_name(cluster: str, clique: int | str) -> str | None:
    """NVLink joins the GPUs of one clique of one cluster. A fabric that ends at the node has a cluster of zeros."""
    return f"{cluster}.{clique}" if cluster.strip("0-") else None


def pci_address(text: str) -> str:
    """In sysfs's spelling: NVML writes `00000000:3B:00.0` for `0000:3b:00.0`."""
    domain, _, rest = text.lower().partition(":")
    return f"{domain.lstrip('0').zfill(4)}:{rest}"
