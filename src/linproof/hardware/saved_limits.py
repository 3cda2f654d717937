"""Limits on a machine file. Readers check a count before any work that grows with its square."""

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


def _has_only_plain_numbers(machine: Machine) -> bool:
    # A loop over a growing list, since recursion took a third of the time of reading a machine.
    values = [msgspec.to_builtins(machine)]
    for value in values:
        kind = type(value)
        if kind is int or kind is float:
            if not -_LARGEST_NUMBER < value < _LARGEST_NUMBER:
                return False
        elif kind is dict:
            values += value.values()
        elif kind is list or kind is tuple:
            values += value
    return True


def check_machine(machine: Machine) -> None:
    check_count(len(machine.gpus), "GPUs")
    check_count(sum(len(gpu.mig_devices or ()) for gpu in machine.gpus), "MIG devices")
    check_count(len(machine.nics), "NICs")
    check_count(sum(len(core.cpus) for core in machine.cores), "CPUs")
    check_count(len(machine.numa_nodes), "NUMA nodes")
    if not _has_only_plain_numbers(machine):
        raise ValueError("a number in it is not finite, or has over 64 bits")
