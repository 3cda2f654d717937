"""Rules for a GPU's PCIe link, its NVLinks and its fabric."""

import math

from linproof.core.text import count_of
from linproof.hardware.machine import RESEAT
from linproof.hardware.nvidia.data_sheets import bypasses_pcie, data_sheet_nvlinks, data_sheet_pcie_generation
from linproof.hardware.nvidia.xids import RESET
from linproof.hardware.readings import GIGATRANSFERS
from linproof.health.rules.views import ONCE_REPAIRED, Absent, Answers, Fault, GpuView, Measured, Rule, known

_REPLAYS_A_MINUTE_A_GIGATRANSFER = 0.06
_CRC_ERRORS_A_SECOND = 100
_FABRIC_COMPLETED, _FABRIC_UNHEALTHY, _FABRIC_LIMITED = 3, 2, 3
FABRIC_MANAGER = "Install the Fabric Manager of the driver's version, and: systemctl enable --now nvidia-fabricmanager"


def _pcie_width(view: GpuView) -> Answers:
    width, expected, most = view.need("pcie_width"), view.policy.pcie_width, view.readings.pcie_max_width or 0
    yield Measured(f"x{width}", width)
    # The bridges that a hypervisor shows are not real.
    bridges = [] if view.in_guest else view.node.machine.pci_path(view.gpu)[:-1]
    narrow = next((each for each in bridges if each.width and each.width < (expected or width)), None)
    if expected and width < expected:
        yield Fault("pcie-width", "fail", f"Its PCIe link is x{width}, and the policy expects x{expected}.", RESEAT)
    elif narrow and (expected or narrow.width != narrow.max_width):
        evidence = f"Its own PCIe link is x{width}, but that of bridge {narrow.address} above it is x{narrow.width}."
        yield Fault("pcie-width", "fail" if expected else "warn", evidence, RESEAT)
    elif expected or bypasses_pcie(view.gpu):
        return
    elif width < (widest := max(view.sibling_values("pcie_width"))):
        yield Fault("pcie-width", "warn", f"Its PCIe link is x{width}, and a sibling's is x{widest}.", RESEAT)
    elif width < most and view.in_guest:
        evidence = f"Its PCIe link is x{width} of x{most}, as is common in a cloud."
        yield Fault("pcie-width", "info", evidence)
    elif width < most:
        fix = f"{RESEAT} If the slot is x{width}, write pcie_width = {width} in the policy."
        yield Fault("pcie-width", "warn", f"Its PCIe link is x{width} of x{most}.", fix)


def _pcie_generation(view: GpuView) -> Answers:
    """Judge the link's maximum generation, since an idle link slows down."""
    most, expected = view.need("pcie_max_generation"), view.policy.pcie_generation
    reaches = f"Its PCIe link reaches generation {most}"
    supported = view.readings.pcie_gpu_generation or data_sheet_pcie_generation(view.gpu) or 0
    own = 0 if bypasses_pcie(view.gpu) else supported
    yield Measured(f"generation {most}", most, f"generation {own - 1} or later" if own > 1 else None)
    if expected:
        if most < expected:
            yield Fault("pcie-generation", "fail", f"{reaches}, and the policy expects {expected}.", RESEAT)
    elif most < (best := max(view.sibling_values("pcie_max_generation"))) and most >= own - 1:
        yield Fault("pcie-generation", "warn", f"{reaches}, and a sibling's reaches {best}.", RESEAT)
    elif most < own:
        # Many healthy hosts are one generation older than their GPUs.
        fix = f"{RESEAT} If the host can do no more, write pcie_generation = {most} in the policy."
        evidence = f"{reaches}, and the GPU can do {own}."
        yield Fault("pcie-generation-low", "fail" if most < own - 1 else "warn", evidence, fix)


def pcie_under_load(value: float | None, view: GpuView) -> Answers:
    """Judge the generation at which the link ran during a copy."""
    stated = view.policy.pcie_generation
    expected = stated or view.need("pcie_max_generation")
    generation = known(value, "The driver does not give the link's speed.")
    yield Measured(f"generation {generation:g}", generation)
    if generation < expected and not bypasses_pcie(view.gpu):
        evidence = f"Under load its PCIe link runs at generation {generation:g}, and should reach {expected}."
        if stated or generation >= expected - 1:
            yield Fault("pcie-generation", "fail" if stated else "warn", evidence, RESEAT)
        else:
            yield Fault("pcie-generation-low", "fail", evidence, RESEAT)


def _pcie_replays(view: GpuView) -> Answers:
    rate, generation = view.per_minute("pcie_replays"), view.need("pcie_max_generation")
    lanes = GIGATRANSFERS.get(generation, max(GIGATRANSFERS.values())) * view.need("pcie_width")
    if rate > (most := math.ceil(_REPLAYS_A_MINUTE_A_GIGATRANSFER * lanes)):
        evidence = f"Its PCIe link replays {rate:,.0f} packets a minute, and {most} are allowed."
        yield Fault("pcie-replays", "warn", evidence, RESEAT)


def _pcie_errors(view: GpuView) -> Answers:
    fatal = view.increase("pcie_fatal")
    yield Measured(f"{fatal:,}", fatal)
    if fatal:
        evidence = f"Its PCIe link has had {count_of(fatal, 'new fatal error')}."
        yield Fault("pcie-errors", "fail", evidence, f"{RESEAT} {ONCE_REPAIRED}")
    elif nonfatal := view.increase("pcie_nonfatal"):
        evidence = f"Its PCIe link has had {count_of(nonfatal, 'new uncorrected error')}."
        yield Fault("pcie-errors", "warn", evidence, f"{RESEAT} {ONCE_REPAIRED}")
    elif (rate := view.per_minute("pcie_corrected")) > 60:
        yield Fault("pcie-errors", "warn", f"Its PCIe link corrects {rate:,.0f} errors a minute.", RESEAT)


def _nvlink_state(view: GpuView) -> Answers:
    up, expected, whose = view.need("nvlinks_up"), view.policy.nvlinks, "the policy expects"
    if view.readings.mig:
        raise Absent("MIG switches NVLink off.")
    if expected is None:
        model_links, siblings = data_sheet_nvlinks(view.gpu), view.sibling_values("nvlinks_up")
        if model_links and len(siblings) > 1 and not view.in_guest:
            expected, whose = model_links, "this model has"
        elif up or (model_links and len(siblings) > 1):
            expected, whose = max(siblings), "a sibling has"
        else:
            raise Absent("No link is up, as on a card without a bridge or a lone GPU.")
    yield Measured(f"{up} up", up, f"{expected} links up")
    if up < expected:
        evidence = f"It has {count_of(up, 'NVLink')} up, and {whose} {expected}."
        yield Fault("nvlink-down", "fail", evidence, f"{RESET} If they stay down, inspect the bridge or baseboard.")


def _should_have_nvlinks(view: GpuView) -> bool:
    machine = view.node.machine
    # A machine without `system` comes from nvidia-smi's XML, which does not list NVLinks.
    is_expected = bool(machine.system and machine.gpus[1:] and data_sheet_nvlinks(view.gpu))
    return is_expected and not view.in_guest and view.gpu.mig_devices is None


def _nvlink_errors(view: GpuView) -> Answers:
    recoveries = view.increase("nvlink_recoveries")
    # NVLink 5 counts no replays.
    replays = 0 if view.readings.nvlink_replays is None else view.increase("nvlink_replays")
    yield Measured(f"{recoveries + replays:,}", recoveries + replays)
    if recoveries or replays:
        evidence = f"Its NVLinks have had {replays:,} new replay errors and {recoveries:,} new recoveries."
        yield Fault("nvlink-errors", "fail", evidence, f"{RESET} Inspect both ends. {ONCE_REPAIRED}")
    elif (rate := view.per_minute("nvlink_crc_errors") / 60) >= _CRC_ERRORS_A_SECOND:
        evidence = f"Its NVLinks have {rate:,.0f} CRC errors a second."
        yield Fault("nvlink-errors", "warn", evidence, "Inspect both ends of its links.")


def _fabric(view: GpuView) -> Answers:
    state, status, health = view.need("fabric_state"), view.readings.fabric_status, view.readings.fabric_health
    has_joined = state == _FABRIC_COMPLETED and status in (None, "Success")
    yield Measured("not joined" if not has_joined else "unhealthy" if health == _FABRIC_UNHEALTHY else "joined")
    if state != _FABRIC_COMPLETED:
        switchless = view.node.machine.system and not view.node.machine.pci_devices_of("nvswitch")
        evidence = "It has not joined the NVLink fabric, so CUDA may fail with error 802."
        fix = "Check the Fabric Manager of the host or rack." if switchless else FABRIC_MANAGER
        yield Fault("fabric-manager-down", "warn" if switchless else "fail", evidence, fix)
    elif status not in (None, "Success"):
        yield Fault("fabric-manager-down", "fail", f"Joining the NVLink fabric ended in: {status}.", FABRIC_MANAGER)
    elif health == _FABRIC_UNHEALTHY:
        fix = f"Read the Fabric Manager's log. {RESET}"
        yield Fault("fabric-unhealthy", "fail", "The driver calls its NVLink fabric unhealthy.", fix)
    elif health == _FABRIC_LIMITED:
        fix = "Read the Fabric Manager's log for links that are down."
        yield Fault("fabric-unhealthy", "warn", "Its NVLink fabric runs at limited capacity.", fix)


RULES = {
    "pcie-width": Rule(_pcie_width, keys={"pcie_width": "x{} or wider"}),
    "pcie-generation": Rule(_pcie_generation, keys={"pcie_generation": "generation {} or later"}),
    "pcie-replays": Rule(_pcie_replays),
    "pcie-errors": Rule(_pcie_errors, "no new fatal error"),
    "nvlink-state": Rule(_nvlink_state, "all links up", {"nvlinks": "{} links up"}, _should_have_nvlinks),
    "nvlink-errors": Rule(_nvlink_errors, "no new replay or recovery"),
    "fabric": Rule(_fabric, "no fault of the NVLink fabric"),
}
