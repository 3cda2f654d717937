"""Limits on a machine file. Readers check a count before any work that grows with its square."""

from collections.abc import Iterator
from xml.etree import ElementTree

import msgspec

from linproof.core.text import escaped
from linproof.hardware.machine import Machine

LIMIT_BYTES = 16 << 20
BUG_REPORT_LIMIT_BYTES = 128 << 20
FLEET_LIMIT_BYTES = 512 << 20
# The limits on CPUs and NUMA nodes are Linux's own.
MOST = {
    "GPUs": 256,
    "MIG devices": 1024,
    "NICs": 256,
    "processes": 10_000,
    "CPUs": 8192,
    "NUMA nodes": 1024,
    "sockets": 1024,
    "ends of NVLinks": 512,
    "lines": 2_000_000,
    "PCI devices": 8192,
    "outputs of commands": 256,
    "tags of hosts or ranks": 10_000,
    "XML tags": 500_000,
}
_DEEPEST_XML = 64
_LARGEST_NUMBER = 1 << 64


def check_count(count: int, things: str) -> None:
    if count > MOST[things]:
        raise ValueError(f"it has over {MOST[things]:,} {things}, the limit")


def parse_xml(text: str) -> ElementTree.Element:
    check_count(text.count("<"), "XML tags")
    # Entities can multiply a file's size, and neither hwloc nor nvidia-smi writes any.
    if "<!ENTITY" in text:
        raise ValueError("it declares XML entities")
    level = [root := ElementTree.fromstring(escaped(text))]
    for _ in range(_DEEPEST_XML):
        level = [child for element in level for child in element]
    if level:
        raise ValueError(f"its parts are nested too deeply: the limit is {_DEEPEST_XML} levels")
    return root


def _numbers(value: object) -> Iterator[float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)


def check_machine(machine: Machine) -> None:
    check_count(len(machine.gpus), "GPUs")
    check_count(sum(len(gpu.mig_devices or ()) for gpu in machine.gpus), "MIG devices")
    check_count(len(machine.nics), "NICs")
    check_count(sum(len(core.cpus) for core in machine.cores), "CPUs")
    check_count(len(machine.numa_nodes), "NUMA nodes")
    if not all(abs(number) < _LARGEST_NUMBER for number in _numbers(msgspec.to_builtins(machine))):
        raise ValueError("a number in it is not finite, or has over 64 bits")
