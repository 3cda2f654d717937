"""Rules for a GPU's settings, against the policy and the node's other GPUs, and for the processes that use it."""

from statistics import mode

from linproof.core.units import format_cpus
from linproof.hardware.nvidia.data_sheets import bypasses_pcie, is_desktop_card, is_in_laptop, model_of
from linproof.hardware.readings import ClockEvent, Readings
from linproof.health.rules.views import Absent, Answers, Fault, GpuView, Measured, NotAsked, Rule, known
from linproof.policy.site import matches_model

CONFIG = "`linproof config` prints the change."
# Clocks move in steps of this size.
CLOCK_STEP_MHZ = 15
# A power limit below this fraction of the board's default costs speed, and fails unless the policy asks for it.
_LEAST_POWER_FRACTION = 0.9
_UNSET = "The policy does not say."


def _on(flag: bool) -> str:
    return "on" if flag else "off"


def _identity(view: GpuView) -> Answers:
    if (model := view.node.policy.gpu_model) is None:
        raise NotAsked(_UNSET)
    yield Measured(name := known(view.gpu.name))
    if name.endswith("...") and not matches_model(model, view.gpu):
        raise Absent("nvidia-smi's table has cut its name.")
    if not matches_model(model, view.gpu):
        evidence = f"It is a {name}, and the policy expects a {model}."
        yield Fault("gpu-model", "fail", evidence, "Fit the right board, or correct the policy.")


def _boards_like(view: GpuView, reading: str) -> list[Readings]:
    """Return the readings of the node's GPUs that have this one's model, and its value of this reading."""
    alike = (gpu.readings for gpu in view.node.machine.gpus if gpu.name == view.gpu.name and not gpu.error)
    return [each for each in alike if each and getattr(each, reading) == getattr(view.readings, reading)]


def _firmware(view: GpuView, vbios: str) -> str:
    """Return the part of a VBIOS version that like GPUs share. On a card with several, the end tells the position."""
    return (vbios.rpartition(".")[0] if model_of(view.gpu).has_several_gpus else vbios).lower()


def _vbios(view: GpuView) -> Answers:
    vbios = view.need("vbios")
    yield Measured(vbios)
    # Many makers sell desktop cards under one name, each with a VBIOS of its own.
    if is_desktop_card(view.gpu) and not (view.policy.vbios or view.readings.part_number):
        return
    # The rule `drift` fails what the policy demands to be the same.
    cluster = view.node.site_policy.cluster
    if not view.policy.vbios and "vbios" in (*cluster.same_settings, *cluster.differing_settings):
        return
    versions = [each.vbios for each in _boards_like(view, "part_number") if each.vbios]
    usual = mode(_firmware(view, version) for version in versions)
    expected = view.policy.vbios or next(version for version in versions if _firmware(view, version) == usual)
    if _firmware(view, vbios) != _firmware(view, expected):
        evidence = f"Its VBIOS is {vbios}, and {'the policy' if view.policy.vbios else 'a sibling'} has {expected}."
        fix = "Ask the vendor for the same firmware on all boards of this model."
        yield Fault("vbios-differs", "fail" if view.policy.vbios else "warn", evidence, fix)


def _ecc_mode(view: GpuView) -> Answers:
    now, pending, wanted = view.need("ecc"), view.readings.ecc_after_reset, view.policy.ecc
    yield Measured(_on(now))
    if wanted is not None and now != wanted:
        fix = "It is set already, and waits for a reboot." if pending == wanted else CONFIG
        yield Fault("ecc-mode", "fail", f"ECC is {_on(now)}, and the policy wants it {_on(wanted)}.", fix)
    elif pending not in (None, now):
        fix = f"If that is not intended: nvidia-smi -i {{gpu}} -e {int(now)}"
        yield Fault("ecc-mode", "warn", f"ECC is {_on(now)}, and the next reset switches it {_on(not now)}.", fix)


def _switch(key: str, title: str) -> Rule[GpuView]:
    def rule(view: GpuView) -> Answers:
        wanted = known(getattr(view.policy, key), _UNSET)
        yield Measured(_on(now := view.need(key)))
        if now != wanted:
            evidence = f"{title} is {_on(not wanted)}, and the policy wants it {_on(wanted)}."
            yield Fault(f"{key}-mode", "fail", evidence, CONFIG)

    return Rule(rule, keys={key: "{}"})


def _compute_mode(view: GpuView) -> Answers:
    now, wanted = known(view.gpu.compute_mode, "It is not known."), view.policy.compute_mode
    yield Measured(now)
    if now == "prohibited" != wanted:
        yield Fault("gpu-prohibited", "fail", "Its compute mode is prohibited.", "As root: nvidia-smi -i {gpu} -c 0")
    elif wanted not in (None, now):
        yield Fault("compute-mode", "fail", f"Its compute mode is {now}, and the policy wants {wanted}.", CONFIG)


def _power_limit(view: GpuView) -> Answers:
    watts, wanted = view.need("power_limit_watts"), view.policy.power_limit_watts
    if is_in_laptop(view.gpu) and not wanted:
        raise NotAsked("A laptop moves the limit with its load and its power source.")
    default = view.readings.default_power_limit_watts or 0
    # Owners often lower a desktop card's limit, and a Grace module divides one budget between its CPU and GPUs.
    least = 0 if is_desktop_card(view.gpu) or bypasses_pcie(view.gpu) else _LEAST_POWER_FRACTION * default
    yield Measured(f"{watts:g} W", watts, f"at least {least:g} W" if least else None)
    siblings = _boards_like(view, "default_power_limit_watts")
    expected, whose = max(each.power_limit_watts or 0 for each in siblings), "a sibling has"
    if wanted or default > expected:
        expected, whose = (wanted, "the policy has") if wanted else (default, "its default is")
    if abs(watts - expected) >= 1:
        fix = CONFIG if wanted else "Write the intended power_limit_watts in the policy, and run linproof config."
        if view.readings.set_power_limit_watts == expected:
            fix = "The server enforces a lower limit than is set: look for a power cap in the BMC."
        evidence = f"Its power limit is {watts:g} W, and {whose} {expected:g} W."
        yield Fault("power-limit", "fail" if wanted or watts < least else "warn", evidence, fix)


def _against_lock(clock: float, wanted: int, what: str = "It") -> Answers:
    """Judge a clock against its lock. NVML does not report locks, but a higher clock shows that there is none."""
    yield Measured(f"{clock:.0f} MHz", clock)
    if clock > wanted + CLOCK_STEP_MHZ:
        evidence = f"{what} runs at {clock:.0f} MHz, and the policy locks it to {wanted}."
        yield Fault("clocks-set", "fail", evidence, CONFIG)


def clock_under_load(clock: float, view: GpuView) -> Answers:
    """Judge the highest clock that a GPU had under load. The power limit may keep that below the lock."""
    return _against_lock(clock, known(view.policy.clock_mhz, _UNSET))


def _clocks(view: GpuView) -> Answers:
    if wanted := view.policy.clock_mhz:
        yield from _against_lock(clock := view.need("sm_clock_mhz"), wanted)
        if clock < wanted - CLOCK_STEP_MHZ:
            reason = f"It runs at {clock} MHz just now, and NVML does not say to what it is locked."
            raise Absent(reason, "linproof burn --duration 1m --out DIR")
    elif view.need("clock_events") & ClockEvent.APPLICATION_CLOCKS:
        evidence = "A setting holds its clocks down, and the policy has none."
        yield Fault("clocks-set", "info", evidence, "If that is not intended: nvidia-smi -i {gpu} -rgc")


def _memory_clock(view: GpuView) -> Answers:
    wanted = known(view.policy.memory_clock_mhz, _UNSET)
    yield from _against_lock(clock := view.need("memory_clock_mhz"), wanted, "Its memory")
    if clock < wanted - CLOCK_STEP_MHZ:
        raise Absent(f"Its memory runs at {clock} MHz just now.", "linproof check, while the GPU is under load")


def _leftover_work(view: GpuView) -> Answers:
    if not view.node.between_jobs:
        raise NotAsked("It is judged only between jobs, with --prolog.")
    if view.gpu.mig_devices is not None:
        raise NotAsked("Other jobs may have its other MIG devices.")
    processes = known(view.gpu.processes, "The driver does not list them.")
    yield Measured(f"{len(processes)}", len(processes))
    if processes:
        evidence = f"It is still in use by process {', '.join(map(str, processes))}."
        yield Fault("gpu-in-use", "fail", evidence, "End it, and find out why it outlived the last job.")


def _affinity(view: GpuView) -> Answers:
    if remote := known(view.readings.remote_processes, "Its processes or its own CPUs are not known."):
        pids, cpus = ", ".join(map(str, remote)), format_cpus(view.gpu.cpus or ())
        evidence = f"Process {pids} is not allowed to run on any of its local CPUs, {cpus}."
        yield Fault("ranks-far-from-gpu", "warn", evidence, "Start the program through: linproof bind --")


# The rules whose failures `linproof config` can correct.
CONFIGURABLE = {
    "persistence": _switch("persistence", "Persistence mode"),
    "ecc-mode": Rule(_ecc_mode, keys={"ecc": "{}"}),
    "compute-mode": Rule(_compute_mode, "not prohibited", {"compute_mode": "{}"}),
    "power-limit": Rule(_power_limit, keys={"power_limit_watts": "{} W"}),
    "clocks": Rule(_clocks, keys={"clock_mhz": "locked to {} MHz"}),
    "memory-clock": Rule(_memory_clock, keys={"memory_clock_mhz": "locked to {} MHz"}),
    "accounting": _switch("accounting", "Accounting"),
    "mig": _switch("mig", "MIG"),
}
RULES = {
    "identity": Rule(_identity, keys={"gpu_model": "{}"}),
    "vbios": Rule(_vbios, keys={"vbios": "{}"}),
    **CONFIGURABLE,
    "leftover-work": Rule(_leftover_work, "no process left on the GPU"),
    "affinity": Rule(_affinity),
}
