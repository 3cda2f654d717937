"""Rules for a GPU's memory, and for the recovery actions that the driver asks for."""

from linproof.core.text import count_of
from linproof.hardware.nvidia.data_sheets import has_ecc_memory
from linproof.hardware.nvidia.xids import RECOVERY_ACTIONS, REPLACE, RESET
from linproof.health.rules.views import Answers, Fault, GpuView, Measured, Rule

_CORRECTED_A_MINUTE = 60
_MANY_UNCORRECTED_ROWS = 512
_PAGES_TO_REPLACE, _PAGES_TO_FAIL, _MANY_DOUBLE_BIT_PAGES = 60, 63, 15
_TEST_IT = "Test its memory when it is idle: linproof check --level extended"


def recovery_fault(action: int, source: str) -> Fault:
    needs, fix = RECOVERY_ACTIONS.get(action, (f"recovery action {action}", "Drain and reboot the node."))
    return Fault("gpu-recovery-needed", "fail", f"{source} asks for {needs}.", fix)


def _recovery_action(view: GpuView) -> Answers:
    if action := view.need("recovery_action"):
        yield recovery_fault(action, "The driver")
    yield Measured(f"action {action}" if action else "none")


def _counts_ecc_errors(view: GpuView) -> bool:
    is_on = view.gpu.readings.ecc if view.gpu.readings else None
    return has_ecc_memory(view.gpu) if is_on is None else is_on


def _uncorrected_errors(view: GpuView) -> Answers:
    count, repaired = view.need("uncorrected_errors"), view.node.repaired
    yield Measured(f"{count:,}", count)
    acknowledged = repaired and repaired.samples.get(view.gpu.key)
    if count and not (acknowledged and acknowledged.counters.get("uncorrected_errors") == count):
        evidence = f"It has had {count_of(count, 'uncorrectable ECC error')} since the driver was loaded."
        yield Fault("ecc-uncorrected", "fail", evidence, f"{RESET} Replace it if they come back.")


def _corrected_errors(view: GpuView) -> Answers:
    rate, stated = view.per_minute("corrected_errors"), view.policy.corrected_errors_a_minute
    yield Measured(f"{rate:,.0f} a minute", rate)
    if rate > (most := stated or _CORRECTED_A_MINUTE):
        evidence = f"It corrects {rate:,.0f} ECC errors a minute, and the limit is {most:g}."
        yield Fault("ecc-corrected-rate", "fail" if stated else "warn", evidence, _TEST_IT)


def _row_remapping(view: GpuView) -> Answers:
    readings = view.readings
    if view.need("remap_failed"):
        yield Fault("row-remap-failed", "fail", "A bad row of memory could not be remapped.", REPLACE)
    yield Measured("failed" if readings.remap_failed else "pending" if readings.remap_pending else "none")
    if readings.remap_pending:
        yield Fault("row-remap-pending", "fail", "A bad row of memory stays in use until a reset.", RESET)
    if (readings.uncorrected_rows or 0) >= _MANY_UNCORRECTED_ROWS:
        evidence = f"{readings.uncorrected_rows} rows were remapped after uncorrectable errors."
        yield Fault("rows-worn", "warn", evidence, "Plan to replace the board.")
    elif readings.banks_without_spare:
        evidence = f"There is no spare row left in {count_of(readings.banks_without_spare, 'bank')}."
        yield Fault("rows-worn", "warn", evidence, "Plan to replace the board.")


def _retired_pages(view: GpuView) -> Answers:
    double = view.need("double_bit_pages")
    pages = double + (view.readings.single_bit_pages or 0)
    yield Measured(count_of(pages, "page") + (", one pending" if view.readings.retirement_pending else ""), pages)
    if view.readings.retirement_pending:
        yield Fault("page-retirement-pending", "fail", "A bad page of memory stays in use until a reset.", RESET)
    if pages >= _PAGES_TO_FAIL:
        yield Fault("pages-retired", "fail", f"{pages} pages of memory are retired, which is the maximum.", REPLACE)
    elif pages >= _PAGES_TO_REPLACE:
        yield Fault("pages-retired", "warn", f"{pages} pages of memory are retired.", "Ask for a replacement.")
    elif double > _MANY_DOUBLE_BIT_PAGES and (new := view.increase("double_bit_pages")) > 1:
        evidence = f"{double} pages were retired after double-bit errors, {new} of them during this boot."
        yield Fault("pages-retired", "fail", evidence, REPLACE)


def _sram(view: GpuView) -> Answers:
    yield Measured("over it" if view.need("sram_threshold_exceeded") else "within it")
    if view.readings.sram_threshold_exceeded:
        yield Fault("sram-worn", "fail", "Its SRAM has had more uncorrectable errors than NVIDIA allows.", REPLACE)


def _repairs(view: GpuView) -> Answers:
    if view.readings.unrepairable_memory:
        yield Fault("memory-unrepairable", "fail", "It has bad memory that cannot be repaired.", REPLACE)
    if view.need("repair_pending"):
        yield Fault("repair-pending", "fail", "A memory channel or compute unit waits for its repair.", RESET)
    yield Measured("needed" if view.readings.unrepairable_memory or view.readings.repair_pending else "none")


def _inforom(view: GpuView) -> Answers:
    if not view.need("inforom_valid"):
        evidence = "Its InfoROM, which keeps its error history, is corrupt."
        yield Fault("inforom-corrupt", "warn", evidence, "Ask the vendor to flash it again.")


RULES = {
    "recovery-action": Rule(_recovery_action, "no reset or reboot needed"),
    "ecc-uncorrected": Rule(_uncorrected_errors, "no uncorrectable error", is_essential=_counts_ecc_errors),
    "ecc-corrected": Rule(_corrected_errors, keys={"corrected_errors_a_minute": "at most {} a minute"}),
    "row-remapping": Rule(_row_remapping, "none failed or pending"),
    "retired-pages": Rule(_retired_pages, f"under {_PAGES_TO_FAIL}, none pending"),
    "sram": Rule(_sram, "errors within NVIDIA's limit"),
    "repairs": Rule(_repairs, "no repair needed"),
    "inforom": Rule(_inforom),
}
