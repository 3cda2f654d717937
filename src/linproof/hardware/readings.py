"""The state of a node's parts, which a health check reads and a run does not need. An unknown value is None."""

from enum import IntFlag, StrEnum

import msgspec

# GT/s on one lane, by PCIe generation.
GIGATRANSFERS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}


class ClockEvent(IntFlag):
    """Why a GPU's clocks are below their maximum, with NVML's bits."""

    IDLE = 0x001
    APPLICATION_CLOCKS = 0x002
    SW_POWER_CAP = 0x004
    HW_SLOWDOWN = 0x008
    SYNC_BOOST = 0x010
    SW_THERMAL = 0x020
    HW_THERMAL = 0x040
    HW_POWER_BRAKE = 0x080
    DISPLAY_CLOCKS = 0x100
    BOARD_LIMIT = 0x200
    RELIABILITY = 0x400


class FabricFault(StrEnum):
    """The details of an NVLink fabric's health. Drivers report them since before they had a summary."""

    DEGRADED_BANDWIDTH = "degraded bandwidth"
    ROUTE_RECOVERY = "a route in recovery"
    UNHEALTHY_ROUTE = "an unhealthy route"
    TIMEOUT_RECOVERY = "a recovery from an access timeout"
    INCORRECT_CONFIGURATION = "an incorrect configuration"


class GemmRates(msgspec.Struct, frozen=True):
    """The rates of short matrix products on a GPU."""

    fp64_gflops: float
    # None where the GPU is too old for --math emulated.
    int8_tops: float | None = None


class Readings(msgspec.Struct, frozen=True):
    """The settings, counters and sensors of one GPU."""

    vbios: str | None = None
    # Whether it is passed to a virtual machine, whole or as a vGPU.
    in_guest: bool | None = None
    # NVML's number of the action that the GPU needs, or 0 for none.
    recovery_action: int | None = None
    inforom_valid: bool | None = None
    bar1_bytes: int | None = None

    persistence: bool | None = None
    accounting: bool | None = None
    mig: bool | None = None
    ecc: bool | None = None
    ecc_after_reset: bool | None = None

    # ECC errors since the driver was loaded, and over the board's life.
    corrected_errors: int | None = None
    uncorrected_errors: int | None = None
    lifetime_corrected_errors: int | None = None
    lifetime_uncorrected_errors: int | None = None
    corrected_rows: int | None = None
    uncorrected_rows: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    banks_without_spare: int | None = None
    single_bit_pages: int | None = None
    double_bit_pages: int | None = None
    retirement_pending: bool | None = None
    sram_threshold_exceeded: bool | None = None
    repair_pending: bool | None = None
    unrepairable_memory: bool | None = None

    pcie_width: int | None = None
    pcie_max_width: int | None = None
    # The current generation, the highest that both GPU and host support, and the highest that the GPU supports.
    pcie_generation: int | None = None
    pcie_max_generation: int | None = None
    pcie_gpu_generation: int | None = None
    pcie_replays: int | None = None
    pcie_corrected: int | None = None
    pcie_nonfatal: int | None = None
    pcie_fatal: int | None = None

    # Degrees Celsius. From Ada on, the GPU's limits are margins, which fall as it warms.
    temperature: int | None = None
    max_temperature: int | None = None
    slowdown_temperature: int | None = None
    margin: int | None = None
    least_margin: int | None = None
    slowdown_margin: int | None = None
    memory_temperature: int | None = None
    max_memory_temperature: int | None = None

    clock_events: int | None = None
    # Whether a hardware slowdown was still there a moment later.
    slowdown_lasts: bool | None = None
    power_cap_ns: int | None = None
    sw_thermal_ns: int | None = None
    hw_thermal_ns: int | None = None
    power_brake_ns: int | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    max_memory_clock_mhz: int | None = None

    power_watts: float | None = None
    energy_millijoules: int | None = None
    # The limit in force, which the server may hold below the one that was set.
    power_limit_watts: float | None = None
    set_power_limit_watts: float | None = None
    default_power_limit_watts: float | None = None
    min_power_limit_watts: float | None = None
    max_power_limit_watts: float | None = None

    nvlinks_up: int | None = None
    nvlink_replays: int | None = None
    nvlink_recoveries: int | None = None
    nvlink_crc_errors: int | None = None
    nvlink_kibibytes: int | None = None
    # The state and health are NVML's numbers. The status is "Success" or an error.
    fabric_state: int | None = None
    fabric_status: str | None = None
    fabric_health: int | None = None

    used_bytes: int | None = None
    reserved_bytes: int | None = None
    gpu_percent: int | None = None
    memory_percent: int | None = None
    encoder_percent: int | None = None
    decoder_percent: int | None = None
    vgpu_licensed: bool | None = None
    # Compute processes that may run on none of the GPU's own CPUs.
    remote_processes: tuple[int, ...] | None = None
    # Fractions of the time, and bytes per second. Only the monitor reads them, on Hopper and later GPUs.
    engine_active: float | None = None
    tensor_active: float | None = None
    memory_active: float | None = None
    pcie_sent: float | None = None
    pcie_received: float | None = None

    # Boards of one model may come with different part numbers, each with its own VBIOS.
    part_number: str | None = None
    # NVLink 5: the errors that forward error correction has let through, and the bit error rates after it.
    nvlink_uncorrected_errors: int | None = None
    nvlink_effective_ber: float | None = None
    nvlink_symbol_ber: float | None = None
    # The values of `FabricFault` that the driver reports.
    fabric_faults: tuple[str, ...] | None = None
    # This is measured only for a run, on a model whose data sheet is not known.
    gemm_rates: GemmRates | None = None

    # The driver's reason, for each reading that it did not give.
    unread: dict[str, str] = {}


class PciDevice(msgspec.Struct, frozen=True):
    address: str
    # "gpu", "nic", "nvswitch", or "bridge" for one above those. An adapter that manages NVSwitches counts as one.
    kind: str
    # The host bridge, then each bridge below it on the way here.
    bridges: tuple[str, ...] = ()
    driver: str | None = None
    width: int | None = None
    max_width: int | None = None
    generation: int | None = None
    # 0 where the firmware gave a GPU's large BAR no address.
    bar1_bytes: int | None = None
    acs_redirects: bool | None = None
    # As Linux names it: "DMA" and "DMA-FQ" translate, "identity" does not. "none" without an IOMMU.
    iommu: str | None = None
    corrected_errors: int | None = None
    nonfatal_errors: int | None = None
    fatal_errors: int | None = None
    # Whether lspci calls its link's width downgraded. An excerpt may show that without `max_width`.
    is_downgraded: bool = False


class Port(msgspec.Struct, frozen=True):
    """A port of an RDMA adapter."""

    adapter: str
    number: int
    # "ACTIVE", "INIT", "DOWN"; and "LinkUp", "Polling", "Disabled".
    state: str | None = None
    physical_state: str | None = None
    gigabits: float | None = None
    link_layer: str | None = None
    times_down: int | None = None
    # The counters of link errors, under the kernel's names.
    errors: dict[str, int] = {}

    @property
    def name(self) -> str:
        return f"{self.adapter}:{self.number}"


class Imex(msgspec.Struct, frozen=True):
    """The service through which the nodes of one NVLink fabric map each other's GPU memory."""

    # The channels in /dev, or None if their folder does not exist.
    channels: tuple[str, ...] | None = None
    # Whether it is installed, with a list of several nodes. None if that was not found out.
    is_set_up: bool | None = None
    # The domain's state, which is "UP", "DEGRADED" or "DOWN", and the state of each node by its address.
    domain: str | None = None
    nodes: dict[str, str] = {}
    # Why the domain's state is not known.
    unread: str | None = None


class System(msgspec.Struct, frozen=True):
    """The operating system, and what it shows of the hardware."""

    boot_id: str | None = None
    uptime_seconds: float | None = None
    architecture: str | None = None
    kernel: str | None = None
    # ID, then ID_LIKE, from os-release.
    distribution: tuple[str, ...] = ()
    is_guest: bool | None = None
    modules: tuple[str, ...] | None = None
    # Whether nouveau is blacklisted, or not installed.
    nouveau_blocked: bool | None = None
    open_driver: bool | None = None
    has_nvidia_modprobe: bool | None = None
    # The names in /dev that begin with nvidia, and whether this process is denied access to any GPU.
    device_nodes: tuple[str, ...] | None = None
    gpus_denied: bool | None = None
    fabric_manager_running: bool | None = None
    pci: tuple[PciDevice, ...] | None = None
    ports: tuple[Port, ...] = ()
    # This is read only where an NVLink fabric reaches beyond the node.
    imex: Imex | None = None


class Adapter(msgspec.Struct, frozen=True):
    """The model and firmware of an RDMA adapter."""

    name: str
    model: str | None = None
    # The id of its firmware image, which Mellanox calls the PSID. Only adapters with one id can run one firmware.
    board_id: str | None = None
    firmware: str | None = None
    guid: str | None = None


class Platform(msgspec.Struct, frozen=True):
    """The server, its firmware, and the system software that like nodes should share."""

    vendor: str | None = None
    product: str | None = None
    serial: str | None = None
    board_vendor: str | None = None
    board: str | None = None
    board_serial: str | None = None
    bios_vendor: str | None = None
    bios_version: str | None = None
    bios_date: str | None = None
    bmc_firmware: str | None = None
    # The version of MLNX_OFED or DOCA-OFED, or "inbox" for the kernel's own drivers.
    ofed: str | None = None
    kernel: str | None = None
    # The kernel's command line, sorted, without credentials and without what is particular to one node.
    kernel_options: tuple[str, ...] | None = None
    # What names a CPU that gives no model name.
    cpu_id: str | None = None
    microcode: str | None = None
    governor: str | None = None
    # The memory that the kernel manages, which is a little less than is installed.
    memory_bytes: int | None = None
    # The size in MiB of each DIMM that the memory controllers report.
    dimms: tuple[int, ...] | None = None
    adapters: tuple[Adapter, ...] = ()
