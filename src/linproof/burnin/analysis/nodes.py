"""Each node's hardware against that of its peers and its own earlier checkups, and the counters that moved."""

from collections import Counter
from collections.abc import Iterator

from linproof.burnin.analysis.health import GPU_COUNT, HEALTH
from linproof.burnin.analysis.interruptions import has_restarted
from linproof.burnin.analysis.outcomes import Asked, Found, breaking, is_switched_off, resume_command
from linproof.burnin.analysis.telemetry import SENSORS
from linproof.burnin.log import Log, blame_hosts
from linproof.burnin.records import Checkup, UnitName
from linproof.cluster.records import LONGEST_UNWATCHED_SECONDS
from linproof.core.finding import Severity
from linproof.core.text import count_of
from linproof.hardware.machine import Gpu, Machine
from linproof.health.history import samples_of
from linproof.health.rules.heat import COOLING, POWER
from linproof.health.rules.ports import CABLE

# Fewer errors on the wire during a burn are within what InfiniBand allows.
_MANY_PORT_ERRORS = 10
COUNT_FIX = "Compare `linproof inventory` with a good node's."


def _like_nodes(log: Log) -> Iterator[list[Checkup]]:
    """By their CPUs and the model of their GPUs. One with no GPU counts among the commonest of its CPUs."""
    groups: dict[str | None, dict[str | None, list[Checkup]]] = {}
    for checkup in log.first.values():
        model = next((gpu.name for gpu in checkup.machine.gpus if gpu.name), None)
        groups.setdefault(checkup.machine.cpu_model, {}).setdefault(model, []).append(checkup)
    for by_model in groups.values():
        without, like = by_model.pop(None, []), sorted(by_model.values(), key=len, reverse=True) or [[]]
        yield like[0] + without
        yield from like[1:]


def boards_loaded(log: Log, host: str) -> int:
    """MIG devices have their board's number."""
    return len({gpu.index for gpu in log.gpus_of(host)})


def _gpu_counts(log: Log, like: list[Checkup]) -> Iterator[Found]:
    """Where the policy gives the number, the checkups are held to it, and here only the GPUs that were loaded."""
    stated = {each.host: log.campaign.policy.for_host(each.host).gpus for each in like}
    # A few nodes that the policy gives another number are no measure for the rest.
    by_number = Counter(stated.values())
    usual = [each for each in like if stated[each.host] is None or 2 * by_number[stated[each.host]] >= len(like)]
    most = max((len(each.machine.gpus) for each in usual), default=0)
    most_loaded = max((boards_loaded(log, each.host) for each in usual), default=0)
    by_default = "as many as like nodes" if like[1:] else "as many as at the start"
    for each in (each for each in like if not is_switched_off(log, each.host, GPU_COUNT)):
        host, number, shown = each.host, stated[each.host], len(each.machine.gpus)
        asked = Asked(GPU_COUNT, by_default if number is None else f"{number}", number is not None)
        if (loaded := boards_loaded(log, host)) < (most_loaded if number is None else number):
            reason = (
                f"Only {count_of(loaded, 'GPU')} had load. A job, a container or CUDA_VISIBLE_DEVICES may hide some."
            )
            yield asked.not_shown(
                log, (host, None), reason, f"With all GPUs visible: {resume_command(log)}", f"{loaded} loaded"
            )
        elif number is None and most:
            yield asked.judged(log, (host, None), "met", f"{shown}", "From NVML.", shown)
        if number is None and shown < most:
            evidence = f"It shows {count_of(shown, 'GPU')}, and like nodes show {most}."
            fix = f'{COUNT_FIX} If meant, set gpus under [host."{host}"].'
            yield from breaking(GPU_COUNT, [blame_hosts((host,), "gpus-missing", "fail", evidence, fix)])


def is_hidden(gpu: Gpu, machine: Machine) -> bool:
    """Whether its slot still holds a board, which this job or container was not shown."""
    is_confined = machine.in_container or (machine.system and machine.system.gpus_denied)
    return bool(is_confined) and gpu.pci_address in set(machine.pci_gpus) - {each.pci_address for each in machine.gpus}


def _departures(log: Log) -> Iterator[tuple[UnitName, Gpu, Machine]]:
    """Each board that one checkup shows and a later one does not, with that later machine."""
    seen: dict[str, dict[str, Gpu]] = {}
    for checkup in log.checkups:
        known, now = seen.setdefault(checkup.host, {}), checkup.machine.gpus
        # One that is out of order has failed already, and may not say who it is.
        keys, out_of_order = {gpu.key for gpu in now}, {gpu.index for gpu in now if gpu.error}
        for key, gpu in known.items():
            if key not in keys and gpu.index not in out_of_order and not checkup.machine.stuck:
                yield (checkup.host, key), gpu, checkup.machine
        known |= {gpu.key: gpu for gpu in now if gpu.uuid}


def replaced_boards(log: Log) -> set[UnitName]:
    """Those that another board has taken the place of, between two sittings."""
    known = {host: {gpu.key for gpu in checkup.machine.gpus} for host, checkup in log.first.items()}
    return {
        unit
        for unit, gpu, machine in _departures(log)
        if machine is log.latest[unit[0]].machine
        and any(each.pci_address == gpu.pci_address and each.key not in known[unit[0]] for each in machine.gpus)
    }


def lacking_hardware(log: Log) -> Iterator[Found]:
    replaced = replaced_boards(log)
    for unit, gpu, machine in _departures(log):
        if unit not in replaced and not is_hidden(gpu, machine):
            evidence = "It was there earlier in the burn, and a later health check did not find it."
            fix = "Inspect the board's power and seating, and look for an Xid in the log of that boot."
            yield from breaking(GPU_COUNT, [log.blame(unit, "gpus-missing", "fail", evidence, fix)])
    for like in _like_nodes(log):
        if log.campaign.device != "cpu":
            yield from _gpu_counts(log, like)
        active = {each.host: {nic.name for nic in each.machine.nics if nic.active} for each in like}
        counts = Counter(name for names in active.values() for name in names)
        usual = {name for name, count in counts.items() if 2 * count >= len(like)}
        for host, names in active.items():
            if (lacking := sorted(usual - names)) and log.campaign.policy.for_host(host).rdma_ports is None:
                evidence = f"It has no active port on {', '.join(lacking)}, as like nodes have."
                # With as many as they have, its adapters are only numbered differently.
                blame = blame_hosts(
                    (host,), "port-down", "fail" if len(names) < len(usual) else "info", evidence, CABLE
                )
                yield from breaking(HEALTH, [blame])


def _rises(log: Log) -> dict[tuple[str, str], Counter[str]]:
    """By host, and UUID or port: from the first checkup of each sitting to the next one of the same boot."""
    before, rises = dict[str, Checkup](), dict[tuple[str, str], Counter[str]]()
    for checkup in log.checkups:
        if (first := before.pop(checkup.host, None)) and not has_restarted(first, checkup):
            earlier = samples_of(first.machine)
            for key, sample in samples_of(checkup.machine).items():
                known = earlier[key].counters if key in earlier else {}
                moved = {
                    name: count - known[name]
                    for name, count in sample.counters.items()
                    if count > known.get(name, count)
                }
                if moved:
                    rises.setdefault((checkup.host, key), Counter()).update(moved)
        if checkup.when == "before":
            before[checkup.host] = checkup
    return rises


def moved_counters(log: Log) -> Iterator[Found]:
    """A GPU's errors are judged by its health check, and only listed here."""
    for (host, key), rises in _rises(log).items():
        listed = ", ".join(f"{name.replace('_', ' ')} by {count:,}" for name, count in rises.items())
        if log.gpu((host, key)) is None:
            evidence = f"Under load the counters of port {key} rose: {listed}."
            severity: Severity = (
                "fail" if rises["times_down"] else "warn" if rises.total() >= _MANY_PORT_ERRORS else "info"
            )
            yield from breaking(HEALTH, [blame_hosts((host,), "port-errors", severity, evidence, CABLE)])
            continue
        yield log.blame((host, key), "counters-rose", "info", f"Under load its counters rose: {listed}.")
        seconds = max(rises["hw_thermal_ns"], rises["power_brake_ns"]) / 1e9
        if seconds >= LONGEST_UNWATCHED_SECONDS and not is_switched_off(log, host, "clock-events"):
            evidence = f"By the driver's count, heat or the power brake held its clocks down for {seconds:,.0f} s."
            yield from breaking(
                SENSORS, [log.blame((host, key), "gpu-throttled", "fail", evidence, f"{COOLING} {POWER}")]
            )
