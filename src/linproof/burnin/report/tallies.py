"""The figures of one campaign: for each unit, each load and each kind of node."""

from collections import Counter
from statistics import median

import msgspec

from linproof.burnin.analysis.judge import Assessment, State
from linproof.burnin.analysis.steadiness import slow_runs
from linproof.burnin.loads import Load
from linproof.burnin.log import Log
from linproof.burnin.records import Checkup, Work
from linproof.core.text import count_of
from linproof.hardware.machine import Gpu


class SlowRun(msgspec.Struct, frozen=True):
    at: float
    rate: float | None
    shared: bool


class UnitTally(msgspec.Struct, frozen=True):
    """A GPU, or a node that has none."""

    host: str
    state: State
    gpu: int | None = None
    model: str | None = None
    serial: str | None = None
    uuid: str | None = None
    pci_address: str | None = None
    power_limit_watts: float | None = None
    # Of its main load.
    load: Load | None = None
    n: int | None = None
    runs: int = 0
    rate: float | None = None
    of_median: float | None = None
    digests: tuple[str, ...] = ()
    slow_runs: tuple[SlowRun, ...] = ()
    # The medians over its runs.
    temperature: float | None = None
    watts: float | None = None
    clock_mhz: float | None = None


class LoadTally(msgspec.Struct, frozen=True):
    load: Load
    hardware: str
    n: int | None
    units: int
    runs: int
    bad_runs: int
    digests: int
    # Over the units' medians.
    slowest: float | None
    median: float | None
    fastest: float | None
    # The least that any node had tested.
    memory_bytes: int | None


class Configuration(msgspec.Struct, frozen=True):
    hosts: tuple[str, ...]
    facts: dict[str, str]


def blank_tally(host: str, state: State, gpu: Gpu | None) -> UnitTally:
    if gpu is None:
        return UnitTally(host, state)
    number, limit = gpu.index if gpu.index >= 0 else None, gpu.readings.power_limit_watts if gpu.readings else None
    return UnitTally(host, state, number, gpu.name, gpu.serial, gpu.uuid, gpu.pci_address, limit)


def unit_tallies(assessment: Assessment) -> dict[tuple[str, str | None], UnitTally]:
    log = assessment.log
    tallies = {name: blank_tally(name[0], state, log.gpu(name)) for name, state in assessment.states.items()}
    for peers in assessment.groups:
        for unit in peers.units:
            if unit.name in tallies and tallies[unit.name].load is None:
                tallies[unit.name] = msgspec.structs.replace(
                    tallies[unit.name],
                    model=tallies[unit.name].model or peers.hardware,
                    load=peers.load,
                    n=peers.n,
                    runs=len(unit.runs),
                    rate=unit.level,
                    of_median=unit.level / peers.level,
                    digests=tuple(dict.fromkeys(run.digest for run in unit.runs if run.digest)),
                    slow_runs=tuple(SlowRun(run.at, run.rate, run.shared) for run in slow_runs(peers, unit)),
                    **{name: unit.typical(name) for name in ("temperature", "watts", "clock_mhz")},
                )
    return tallies


def _load_tally(load: Load, hardware: str, n: int | None, works: list[Work]) -> LoadTally:
    rates: dict[object, list[float]] = {}
    for work in works:
        rates.setdefault((work.hosts, work.gpu, work.port), []).extend(
            [work.rate] if work.rate and work.is_good else ()
        )
    levels = [median(each) for each in rates.values() if each]
    return LoadTally(
        load,
        hardware,
        n,
        units=len(rates),
        runs=len(works),
        bad_runs=sum(not work.is_good for work in works),
        digests=len({work.digest for work in works if work.digest}),
        slowest=min(levels, default=None),
        median=median(levels) if levels else None,
        fastest=max(levels, default=None),
        memory_bytes=min((work.memory_bytes for work in works if work.memory_bytes), default=None),
    )


def load_tallies(log: Log) -> list[LoadTally]:
    groups: dict[tuple[Load, str, int | None], list[Work]] = {}
    for work in log.works:
        groups.setdefault((work.load, work.hardware, work.n), []).append(work)
    tallies = (_load_tally(*key, works) for key, works in groups.items())
    return sorted(tallies, key=lambda each: list(Load).index(each.load))


def _counted(values: list[object]) -> str:
    return ", ".join(f"{count} x {value}" for value, count in Counter(values).items())


def _facts(checkup: Checkup) -> dict[str, str]:
    machine, readings = checkup.machine, [gpu.readings for gpu in checkup.machine.gpus if gpu.readings]

    def of_gpus(name: str, form: str = "{}") -> str:
        values = (getattr(each, name) for each in readings)
        words = (("off", "on")[value] if isinstance(value, bool) else value for value in values if value is not None)
        return ", ".join(sorted({form.format(word) for word in words}))

    nics = [f"{nic.gigabits or 0:g} Gb/s {nic.link_layer or ''}".strip() for nic in machine.nics if nic.active]
    facts = {
        "GPUs": _counted([gpu.name or "unknown" for gpu in machine.gpus]),
        "Driver": machine.driver_version,
        "VBIOS": of_gpus("vbios"),
        "Power limit": of_gpus("power_limit_watts", "{:g} W"),
        "ECC": of_gpus("ecc"),
        "PCIe width": of_gpus("pcie_width", "x{}"),
        "CPUs": machine.cpu_model and f"{count_of(len(machine.cores), 'core')} of {machine.cpu_model}",
        "Kernel": machine.system and machine.system.kernel,
        "Active ports": _counted(list(nics)),
    }
    return {name: value for name, value in facts.items() if value}


def configurations(log: Log) -> list[Configuration]:
    """The commonest first."""
    kinds: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for host, checkup in log.first.items():
        kinds.setdefault(tuple(_facts(checkup).items()), []).append(host)
    found = (Configuration(tuple(hosts), dict(facts)) for facts, hosts in kinds.items())
    return sorted(found, key=lambda each: -len(each.hosts))
