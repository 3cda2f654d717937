"""Each rule, on a node that breaks it and on one that does not."""

import dataclasses

import pytest
from kernel_logs import parse_lines
from machines import platform, server
from msgspec.structs import replace

from linproof.hardware.kernel.records import KernelLog
from linproof.hardware.machine import Nic, Peer
from linproof.hardware.readings import Imex, PciDevice, Port, Readings, System
from linproof.health.history import History, after_seeing
from linproof.health.rules.judge import GPU_RULES, NODE_RULES, TESTS, drains, judge
from linproof.health.rules.measured import judge_measurements
from linproof.health.rules.views import NodeView
from linproof.policy.references import peer_floor
from linproof.policy.site import ClusterPolicy, Floor, GpuPolicy, NodePolicy, Policy
from linproof.workloads.measurement import Measurement

ZERO = """recovery_action corrected_errors uncorrected_errors corrected_rows uncorrected_rows banks_without_spare
single_bit_pages double_bit_pages pcie_corrected pcie_nonfatal pcie_fatal hw_thermal_ns power_brake_ns nvlink_replays
nvlink_recoveries nvlink_crc_errors nvlink_uncorrected_errors nvlink_effective_ber nvlink_symbol_ber
remap_pending remap_failed retirement_pending sram_threshold_exceeded repair_pending
unrepairable_memory accounting mig in_guest least_margin"""
READINGS = Readings(
    **dict.fromkeys(ZERO.split(), 0),
    **dict.fromkeys(("inforom_valid", "persistence", "ecc", "ecc_after_reset"), True),
    vbios="96.00",
    bar1_bytes=1 << 37,
    pcie_width=16,
    pcie_max_width=16,
    pcie_replays=150,
    pcie_generation=1,
    pcie_max_generation=5,
    temperature=40,
    margin=47,
    slowdown_margin=-2,
    memory_temperature=45,
    max_memory_temperature=95,
    clock_events=0x005,
    sm_clock_mhz=1980,
    memory_clock_mhz=2619,
    power_limit_watts=700,
    default_power_limit_watts=700,
    nvlinks_up=18,
    remote_processes=(),
    fabric_state=3,
    fabric_status="Success",
    fabric_health=1,
    lifetime_uncorrected_errors=4,
)
ABOVE = ("pci0000:00", "0000:00:01.0", "0000:01:00.0")
PCI = (
    *(PciDevice(f"0000:02:0{n}.0", "bridge", ABOVE, width=16, max_width=16, acs_redirects=False) for n in (0, 1)),
    *(
        PciDevice(f"0000:e{n}:00.0", "gpu", (*ABOVE, f"0000:02:0{n}.0"), iommu="identity", fatal_errors=0)
        for n in (0, 1)
    ),
    PciDevice("0000:06:00.0", "nvswitch"),
)
PORT = Port("mlx5_0", 1, "ACTIVE", "LinkUp", 400, "InfiniBand", 0)
SYSTEM = System(
    uptime_seconds=100,
    architecture="x86_64",
    kernel="5.4.0",
    is_guest=False,
    pci=PCI,
    modules=("nvidia", "nvidia_uvm", "nvidia_peermem"),
    nouveau_blocked=True,
    ports=(PORT,),
    device_nodes=("nvidiactl", "nvidia-uvm", "nvidia0", "nvidia1"),
    fabric_manager_running=True,
)
GPUS = tuple(
    replace(gpu, readings=READINGS, pci_address=f"0000:e{n}:00.0", minor=n, serial=f"165{n}", processes=())
    for n, gpu in enumerate(replace(gpu, compute_mode="default") for gpu in server(2).gpus)
)
HEALTHY = server(
    2, system=SYSTEM, kernel_log=KernelLog(), pci_gpus=tuple(gpu.pci_address for gpu in GPUS), in_container=False
)
HEALTHY = replace(HEALTHY, gpus=GPUS)
BEFORE_HOPPER = {"fabric_state": None, "every": True}


def node(gpu=None, system=None, machine=None, pci=None, port=None, wants=None, log=(), every=False, **readings):
    """Return a node two minutes after a check found it healthy. The changes apply to GPU 1, or to `every` GPU."""
    changed = {"readings": replace(READINGS, **readings), **(gpu or {})}
    devices = tuple(replace(each, **(pci or {}).get(each.address, {})) for each in PCI)
    now = replace(
        SYSTEM, **{"uptime_seconds": 220, "pci": devices, "ports": (replace(PORT, **port or {}),)} | (system or {})
    )
    gpus = tuple(replace(each, **changed) if every or each.index else each for each in GPUS)
    seen = replace(HEALTHY, **{"gpus": gpus, "system": now, "kernel_log": parse_lines(log)} | (machine or {}))
    tables = (
        kind(**{key: value for key, value in (wants or {}).items() if key in kind.__struct_fields__})
        for kind in (NodePolicy, GpuPolicy)
    )
    policy = Policy(1, *tables, cluster=ClusterPolicy(same=(wants or {}).get("same")))
    return NodeView(seen, policy, True, after_seeing(History("boot"), HEALTHY), between_jobs=True)


def xid(code, words=""):
    return f"NVRM: Xid (PCI:0000:e1:00): {code}, {words}"


def sxid(code, words):
    return f"nvidia-nvswitch0: SXid (PCI:0000:06:00.0): {code}, {words}"


def with_ports(*changes, count=8):
    """Return `count` equal ports, with one of the `changes` applied to each of the first."""
    changed = (*changes, *[{}] * (count - len(changes)))
    return {"system": {"ports": tuple(replace(PORT, adapter=f"mlx5_{n}", **each) for n, each in enumerate(changed))}}


def with_lanes(*widths, gigabits=400):
    """Return an adapter of 16 lanes for each link width."""
    nics = tuple(Nic(f"mlx5_{n}", 1, True, gigabits, pci_address=f"0000:1{n}:00.0") for n in range(len(widths)))
    devices = (
        PciDevice(nic.pci_address, "nic", width=width, max_width=16, generation=5)
        for nic, width in zip(nics, widths, strict=True)
    )
    return {"machine": {"nics": nics}, "system": {"pci": (*PCI, *devices)}}


def in_rack(in_container=False, **imex):
    """Return a tray of an NVL72, with these changes to a healthy IMEX."""
    state = Imex(**{"channels": ("channel0",), "is_set_up": True, "domain": "UP"} | imex)
    return {"gpu": {"nvlink_fabric": "rack.1"}, "system": {"imex": state}, "machine": {"in_container": in_container}}


def pinned(**wants):
    return {"machine": {"platform": platform(), "cpu_model": "Xeon 8480C"}, "wants": wants}


# The check, its finding, the policy's key, a value that `platform()` meets, and one that it does not.
PINS = [
    ("bios", "bios", "bios", "2.4", "2.4.10"),
    ("bmc", "bmc", "bmc", "7.10", "7.1"),
    ("microcode", "microcode", "microcode", "0x2B000603", "0x2b"),
    ("ofed", "ofed", "ofed", "24.10", "inbox"),
    ("kernel", "kernel", "kernel", "6.8", "6.5"),
    ("nic-firmware", "nic-firmware", "nic_firmware", ("32.1", "28.41.1000"), ("28.39",)),
    ("kernel-options", "kernel-options", "kernel_options", ("iommu=pt",), ("iommu=pt", "nosmt")),
    ("cpu-model", "cpu", "cpu_model", "8480c", "8480"),
    ("governor", "governor", "governor", "performance", "powersave"),
    ("host-memory-size", "memory", "memory_gib", 2000, 2040),
]


def named(name, **changes):
    return {"gpu": {"name": name}, "every": True, **changes}


GEFORCE, LAPTOP = "NVIDIA GeForce RTX 5090", "NVIDIA GeForce RTX 4070 Laptop GPU"
NO_LINKS_READ = {"nvlinks_up": None, "every": True}
OLD_LIMITS = {"margin": None, "max_temperature": 85, "slowdown_temperature": 89}
# The check, what it finds (with ! where that drains the node), and the changes to the node.
FIRING = [
    ("driver", "gpu-lost fail !", {"gpu": {"error": "GPU is lost"}}),
    ("driver", "driver-stuck fail !", {"gpu": {"error": "No answer", "stuck": True}}),
    ("driver", "reading-failed warn", {"gpu": {"failed_readings": ("fan speed",)}}),
    ("kernel-log", "kernel-log-earlier info", {"log": [xid(79), "-- Reboot --"]}),
    ("gpu-board", "board-incomplete warn", {"machine": {"attached_gpus": 7}}),
    ("nvlink-peers", "nvlink-missing warn", {"gpu": {"peers": (Peer(0, nvlink=False),)}, **NO_LINKS_READ}),
    ("pci-devices", "pci-device-lost fail", {"machine": {"lspci": PCI, "lspci_unreachable": ("0000:06:00.0",)}}),
    ("driver", "driver-stuck fail !", {"machine": {"stuck": "No answer"}}),
    ("driver", "driver-missing fail !", {"machine": {"gpus": (), "driver_error": "Driver Not Loaded"}}),
    ("driver", "driver-missing fail !", {"machine": {"gpus": (), "pci_gpus": ()}, "wants": {"gpus": 2}}),
    ("driver", "driver-library-mismatch fail !", {"machine": {"gpus": (), "driver_error": "version mismatch"}}),
    ("gpu-count", "gpus-missing fail !", {"machine": {"gpus": GPUS[:1]}}),
    ("gpu-count", "gpus-missing fail !", {"machine": {"gpus": GPUS[:1], "pci_gpus": ("0000:e0:00.0",)}}),
    ("gpu-count", "gpus-missing fail !", {"wants": {"gpus": 4}}),
    ("gpu-count", "gpus-unexpected fail", {"wants": {"gpus": 1}}),
    ("driver-version", "driver-differs fail", {"wants": {"driver": "58"}}),
    ("kernel-log", "xid-hardware fail !", {"log": [xid(48)]}),
    ("kernel-log", "xid-hardware warn", {"log": [xid(94)]}),
    ("kernel-log", "xid-application info", {"log": [xid(31)] * 1000}),
    ("kernel-log", "xid-unknown warn", {"log": [xid(999)]}),
    ("kernel-log", "sxid-fatal fail !", {"log": [sxid(20034, "Fatal, Link 48 LTSSM Fault Up")]}),
    ("kernel-log", "sxid-too-hot warn", {"log": [sxid(10004, "Non-fatal, thermal")]}),
    ("kernel-log", "sxid-notice info", {"log": [sxid(10004, "Non-fatal, thermal"), sxid(10005, "Non-fatal, end")]}),
    ("forbidden-modules", "module-forbidden fail", {"system": {"modules": ("nouveau",)}}),
    ("nouveau-blocked", "nouveau-not-blocked warn", {"system": {"nouveau_blocked": False}}),
    *((check, f"{name}-differs fail", pinned(**{key: wrong})) for check, name, key, _, wrong in PINS),
    ("drift", "drift-vbios fail", {"vbios": "96.01", "wants": {"same": ("vbios",)}}),
    ("uvm", "uvm-not-loaded warn", {"system": {"modules": ("nvidia",)}}),
    ("device-nodes", "device-nodes-missing warn", {"system": {"device_nodes": ("nvidiactl",)}}),
    ("bars", "bar-unassigned fail !", {"bar1_bytes": 0}),
    ("gpudirect-rdma", "gpudirect-missing fail", {"system": {"modules": ()}, "wants": {"gpudirect_rdma": True}}),
    ("acs", "pcie-acs warn", {"pci": {"0000:02:01.0": {"acs_redirects": True}}}),
    ("iommu", "iommu-translates warn", {"pci": {"0000:e1:00.0": {"iommu": "DMA-FQ"}}}),
    ("error-reporting", "pci-errors-unreported info", {"pci": {"0000:e1:00.0": {"fatal_errors": None}}}),
    ("fabric-manager", "fabric-manager-down fail", {"system": {"fabric_manager_running": False}, **BEFORE_HOPPER}),
    ("rdma-ports", "port-down warn", {"port": {"state": "DOWN"}}),
    ("rdma-ports", "port-down fail !", {"port": {"state": "DOWN"}, "wants": {"rdma_ports": ("mlx5_0",)}}),
    ("rdma-ports", "port-missing fail", {"wants": {"rdma_ports": ("mlx5_9",)}}),
    ("rdma-ports", "port-not-managed warn", {"port": {"state": "INIT"}}),
    ("rdma-ports", "port-slow warn", {"port": {"gigabits": 200}}),
    ("rdma-ports", "port-slow fail !", {"wants": {"rdma_ports": ("mlx5_0:1",), "rdma_gigabits": 800}}),
    ("rdma-flaps", "port-flaps warn", {"port": {"times_down": 3}}),
    ("recovery-action", "gpu-recovery-needed fail !", {"recovery_action": 4}),
    ("ecc-uncorrected", "ecc-uncorrected fail !", {"uncorrected_errors": 1}),
    ("ecc-corrected", "ecc-corrected-rate warn", {"corrected_errors": 121}),
    ("row-remapping", "row-remap-failed fail !", {"remap_failed": True}),
    ("row-remapping", "row-remap-pending fail !", {"remap_pending": True}),
    ("row-remapping", "rows-worn warn", {"uncorrected_rows": 512}),
    ("row-remapping", "rows-worn warn", {"banks_without_spare": 1}),
    ("retired-pages", "page-retirement-pending fail !", {"retirement_pending": True}),
    ("retired-pages", "pages-retired warn", {"single_bit_pages": 60}),
    ("retired-pages", "pages-retired fail !", {"single_bit_pages": 63}),
    ("retired-pages", "pages-retired fail !", {"double_bit_pages": 16}),
    ("sram", "sram-worn fail !", {"sram_threshold_exceeded": True}),
    ("repairs", "repair-pending fail !", {"repair_pending": True}),
    ("repairs", "memory-unrepairable fail !", {"unrepairable_memory": True}),
    ("inforom", "inforom-corrupt warn", {"inforom_valid": False}),
    ("pcie-width", "pcie-width warn", {"pcie_width": 8}),
    ("pcie-width", "pcie-width warn", {"pci": {"0000:02:01.0": {"width": 4}}}),
    ("pcie-width", "pcie-width fail !", {"pcie_width": 8, "wants": {"pcie_width": 16}}),
    ("pcie-width", "pcie-width info", {"pcie_width": 8, "in_guest": True, "every": True}),
    ("pcie-generation", "pcie-generation warn", {"pcie_max_generation": 4}),
    ("pcie-generation", "pcie-generation fail !", {"pcie_max_generation": 4, "wants": {"pcie_generation": 5}}),
    ("pcie-replays", "pcie-replays warn", {"pcie_replays": 150 + 63}),
    ("pcie-errors", "pcie-errors fail !", {"pcie_fatal": 1}),
    ("pcie-errors", "pcie-errors warn", {"pcie_nonfatal": 1}),
    ("nvlink-state", "nvlink-down fail !", {"nvlinks_up": 17}),
    ("nvlink-errors", "nvlink-errors fail !", {"nvlink_recoveries": 1}),
    ("nvlink-errors", "nvlink-errors fail !", {"nvlink_replays": 1}),
    ("nvlink-errors", "nvlink-errors warn", {"nvlink_crc_errors": 12_000}),
    ("nvlink-errors", "nvlink-errors fail !", {"nvlink_uncorrected_errors": 1, "nvlink_crc_errors": None}),
    ("nvlink-ber", "nvlink-errors fail !", {"nvlink_effective_ber": 11e-13}),
    ("nvlink-ber", "nvlink-errors fail !", {"nvlink_symbol_ber": 1e-17}),
    ("nvlink-ber", "nvlink-errors fail !", {"nvlink_symbol_ber": 1e-17, "nvlink_effective_ber": None}),
    ("imex-domain", "imex-down fail", in_rack(domain="DOWN")),
    ("imex-domain", "imex-down fail", in_rack(domain="DEGRADED")),
    ("imex-channels", "imex-channel-missing warn", in_rack(channels=None)),
    ("imex-channels", "imex-channel-missing info", in_rack(channels=())),
    ("imex-channels", "imex-channel-missing info", in_rack(channels=None, is_set_up=False)),
    ("imex-channels", "imex-channel-missing info", in_rack(channels=None, in_container=True)),
    ("fabric", "fabric-manager-down warn", {"fabric_state": 2, "system": {"pci": PCI[:-1]}}),
    ("fabric", "fabric-manager-down fail", named("NVIDIA B300 SXM6 AC", fabric_state=2, system={"pci": PCI[:-1]})),
    ("pcie-width", "pcie-width info", named(GEFORCE, pcie_width=8)),
    ("pcie-width", "pcie-width warn", named(GEFORCE, pcie_width=1)),
    ("pcie-width", "pcie-width info", named(LAPTOP, pcie_width=4)),
    ("pcie-generation", "pcie-generation-low info", named(GEFORCE, pcie_gpu_generation=5, pcie_max_generation=4)),
    ("pcie-generation", "pcie-generation-low warn", named(GEFORCE, pcie_gpu_generation=5, pcie_max_generation=3)),
    ("pcie-generation", "pcie-generation-low warn", {"pcie_max_generation": 3, "in_guest": True, "every": True}),
    ("power-limit", "power-limit warn", named(GEFORCE, power_limit_watts=400)),
    ("power-limit", "power-limit warn", named("NVIDIA GH200 120GB", power_limit_watts=500)),
    ("power-limit", "power-limit fail", named("NVIDIA RTX PRO 6000 Blackwell Server Edition", power_limit_watts=400)),
    ("clock-events", "gpu-throttled warn", {"clock_events": 0x021, "margin": 1}),
    ("fabric", "fabric-manager-down fail", {"fabric_state": 2}),
    ("fabric", "fabric-manager-down fail", {"fabric_status": "Unknown Error"}),
    ("fabric", "fabric-unhealthy fail !", {"fabric_health": 2}),
    ("fabric", "fabric-unhealthy warn", {"fabric_health": 3}),
    ("temperature", "gpu-too-hot warn", {"margin": 5}),
    ("temperature", "gpu-too-hot fail !", {"margin": -2}),
    ("temperature", "gpu-too-hot warn", {"temperature": 80, **OLD_LIMITS}),
    ("temperature", "gpu-too-hot fail !", {"temperature": 89, **OLD_LIMITS}),
    ("temperature", "gpu-too-hot warn", {"wants": {"warn_temperature": 40}}),
    ("memory-temperature", "memory-too-hot warn", {"memory_temperature": 90}),
    ("clock-events", "gpu-throttled fail !", {"clock_events": 0x048}),
    ("clock-events", "gpu-throttled fail !", {"clock_events": 0x088}),
    ("clock-events", "gpu-throttled fail !", {"clock_events": 0x008, "slowdown_lasts": True}),
    ("clock-events", "gpu-throttled warn", {"clock_events": 0x020}),
    ("past-slowdowns", "gpu-was-throttled warn", {"power_brake_ns": 10**9}),
    ("identity", "gpu-model fail", {"wants": {"gpu_model": "H10"}}),
    ("vbios", "vbios-differs warn", {"vbios": "97.00"}),
    ("persistence", "persistence-mode fail", {"persistence": False, "wants": {"persistence": True}}),
    ("accounting", "accounting-mode fail", {"wants": {"accounting": True}}),
    ("mig", "mig-mode fail", {"wants": {"mig": True}}),
    ("ecc-mode", "ecc-mode fail", {"wants": {"ecc": False}}),
    ("ecc-mode", "ecc-mode warn", {"ecc_after_reset": False}),
    ("compute-mode", "gpu-prohibited fail", {"gpu": {"compute_mode": "prohibited"}}),
    ("compute-mode", "compute-mode fail", {"wants": {"compute_mode": "exclusive"}}),
    ("power-limit", "power-limit warn", {"power_limit_watts": 650}),
    ("power-limit", "power-limit fail", {"power_limit_watts": 500}),
    ("power-limit", "power-limit fail", {"power_limit_watts": 400, "every": True}),
    ("power-limit", "power-limit fail", {"wants": {"power_limit_watts": 650}}),
    ("clocks", "clocks-set fail", {"wants": {"clock_mhz": 1410}}),
    ("memory-clock", "clocks-set fail", {"wants": {"memory_clock_mhz": 1593}}),
    ("vbios", "vbios-differs fail", {"wants": {"vbios": "97.00"}}),
    ("ecc-corrected", "ecc-corrected-rate fail", {"corrected_errors": 30, "wants": {"corrected_errors_a_minute": 10}}),
    ("pcie-generation", "pcie-generation-low warn", {"pcie_max_generation": 4, "every": True}),
    ("pcie-generation", "pcie-generation-low fail", {"pcie_max_generation": 3, "every": True}),
    ("rdma-ports", "port-slow fail !", {"wants": {"rdma_gigabits": 800}}),
    ("rdma-ports", "port-missing fail", {"wants": {"rdma_gigabits": 400}, "system": {"ports": ()}}),
    ("rdma-like-ports", "nic-down fail", with_ports({"state": "DOWN", "gigabits": 10})),
    ("rdma-like-ports", "nic-down fail", with_ports({"state": "INIT"})),
    ("rdma-like-ports", "nic-slow fail", with_ports({"gigabits": 200})),
    ("nic-pcie-width", "nic-pcie-width fail", with_lanes(8, 16)),
    ("nic-pcie-width", "nic-pcie-width fail", with_lanes(8, 8)),
    ("nic-pcie-width", "nic-pcie-width warn", with_lanes(8, 8, gigabits=200)),
    ("leftover-work", "gpu-in-use fail", {"gpu": {"processes": (7,)}}),
    ("affinity", "ranks-far-from-gpu warn", {"remote_processes": (7,)}),
]
# Cases that come close to breaking a rule. Every other rule passes on the unchanged node.
QUIET = [
    ("driver-version", {"wants": {"driver": "580"}}),
    ("gpu-count", {"wants": {"gpus": 2}}),
    ("kernel-log", {"log": [xid(119), xid(154, "GPU recovery action changed from 0x1 (Reset) to 0x0 (None)")]}),
    ("kernel-log", {"log": [xid(119)], "wants": {"harmless_xids": (119,)}}),
    ("gpudirect-rdma", {"wants": {"gpudirect_rdma": True}}),
    (
        "gpudirect-rdma",
        {"system": {"modules": (), "open_driver": True, "kernel": "5.15"}, "wants": {"gpudirect_rdma": True}},
    ),
    ("fabric-manager", BEFORE_HOPPER),
    ("rdma-ports", with_ports({}, {"state": "DOWN"})),
    ("rdma-ports", with_ports({}, {"link_layer": "Ethernet", "gigabits": 25}) | {"wants": {"rdma_gigabits": 400}}),
    ("rdma-like-ports", with_ports({})),
    ("rdma-like-ports", with_ports({"link_layer": "Ethernet", "state": "DOWN"})),
    ("rdma-like-ports", with_ports({"state": "DOWN"}) | {"wants": {"rdma_ports": ("mlx5_1", "mlx5_2", "mlx5_3")}}),
    (
        "rdma-like-ports",
        with_ports({"state": "DOWN"}, *[{"gigabits": 100}] * 4, count=13) | {"machine": {"gpus": GPUS * 4}},
    ),
    ("nic-pcie-width", with_lanes(16, 16)),
    ("pcie-generation", {"pcie_max_generation": 3, "every": True, "wants": {"pcie_generation": 3}}),
    ("memory-clock", {"wants": {"memory_clock_mhz": 2619}}),
    ("rdma-flaps", {"port": {"times_down": 2}}),
    *((check, pinned(**{key: right})) for check, _, key, right, _ in PINS),
    ("drift", pinned(same=("firmware",))),
    ("ecc-corrected", {"corrected_errors": 120}),
    ("row-remapping", {"corrected_rows": 9, "uncorrected_rows": 511}),
    ("retired-pages", {"single_bit_pages": 44, "double_bit_pages": 15}),
    ("pcie-width", {"pcie_width": 8, "wants": {"pcie_width": 8}}),
    ("pcie-width", {"pcie_width": 1, "gpu": {"name": "NVIDIA GH200 480GB"}}),
    ("pcie-replays", {"pcie_replays": 150 + 62}),
    ("pcie-replays", {"pcie_replays": 0}),
    ("nvlink-state", {"nvlinks_up": 12, "gpu": {"name": "NVIDIA H100 PCIe"}, "every": True}),
    ("nvlink-errors", {"nvlink_crc_errors": 11_999}),
    ("nvlink-errors", {"nvlink_crc_errors": None, "nvlink_replays": None}),
    ("nvlink-ber", {"nvlink_effective_ber": 10e-13, "nvlink_symbol_ber": 15e-238}),
    ("imex-domain", in_rack()),
    ("imex-channels", in_rack()),
    ("vbios", {"vbios": "97.00", "part_number": "another"}),
    ("power-limit", {"power_limit_watts": 750, "default_power_limit_watts": 750}),
    ("clock-events", named(LAPTOP, clock_events=0x025)),
    ("temperature", {"margin": None, "slowdown_temperature": 0, "max_temperature": 87}),
    ("memory-temperature", {"max_memory_temperature": 0}),
    ("bars", {"bar1_bytes": None, "pci": {"0000:e1:00.0": {"bar1_bytes": 0}}}),
    ("temperature", {"margin": 6}),
    ("temperature", {"temperature": 79, **OLD_LIMITS}),
    ("clock-events", {"clock_events": 0x008, "slowdown_lasts": False}),
    ("identity", {"wants": {"gpu_model": "h100"}}),
    ("nvlink-peers", {"gpu": {"peers": (Peer(0, nvlink=True),)}, "every": True}),
    ("gpu-board", {"machine": {"attached_gpus": 8}}),
    ("pci-devices", {"machine": {"lspci": PCI}}),
    ("persistence", {"wants": {"persistence": True}}),
    ("accounting", {"wants": {"accounting": False}}),
    ("mig", {"wants": {"mig": False}}),
    ("power-limit", {"power_limit_watts": 500, "every": True, "wants": {"power_limit_watts": 500}}),
]


def results_of(view, check):
    return [result for result in judge(view) if result.check == check]


def findings_in(found):
    findings = (result.finding for result in found if result.finding)
    return {f"{each.id} {each.severity}" + " !" * drains(each) for each in findings}


@pytest.mark.parametrize(("check", "expected", "changes"), FIRING, ids=[each[1] for each in FIRING])
def test_a_rule_fires(check, expected, changes):
    found = results_of(node(**changes), check)
    assert findings_in(found) == {expected}
    for result in (each for each in found if each.finding):
        assert result.finding.evidence
        assert (result.finding.severity == "fail") == bool(result.outcome and result.outcome.status == "failed")
        assert result.finding.severity == "info" or result.finding.fix
        assert "{gpu}" not in result.finding.fix
        assert result.gpu is None or f"serial {GPUS[0].serial[:3]}" in result.finding.subject


@pytest.mark.parametrize(("check", "changes"), QUIET, ids=[each[0] for each in QUIET])
def test_a_rule_keeps_quiet(check, changes):
    assert {result.passed for result in results_of(node(**changes), check)} == {True}


def test_every_rule_has_a_case_of_each_kind():
    healthy = list(judge(node()))
    assert findings_in(healthy) == set()
    assert {each[0] for each in FIRING} == {*NODE_RULES, *GPU_RULES}
    assert {each.check for each in healthy if each.passed} | {each[0] for each in QUIET} == {*NODE_RULES, *GPU_RULES}


def test_what_cannot_be_read_is_never_passed():
    bare = replace(HEALTHY, system=None, kernel_log=None, gpus=tuple(replace(gpu, readings=Readings()) for gpu in GPUS))
    found = list(judge(NodeView(bare, Policy(), is_live=True)))
    assert {each.check for each in found if not each.skipped} == {"driver", "gpu-count", "compute-mode"}
    not_shown = {each.check for each in found if each.outcome and each.outcome.status == "not-shown"}
    assert {"kernel-log", "temperature", "clock-events", "ecc-uncorrected"} <= not_shown


@pytest.mark.parametrize(("check", "key", "right"), [(check, key, right) for check, _, key, right, _ in PINS])
def test_a_version_that_cannot_be_read_does_not_meet_the_policy(check, key, right):
    unread = node(wants={key: right}, system={"kernel": None})
    assert [each.outcome.status for each in results_of(unread, check)] == ["not-shown"]


def test_a_few_errors_between_two_quick_checks_are_no_high_rate():
    assert findings_in(judge(node(pcie_replays=160, corrected_errors=30, system={"uptime_seconds": 101}))) == set()


def test_a_job_that_sees_only_some_gpus_reports_none_missing_and_cannot_confirm_the_count():
    for confined in ({"system": {"gpus_denied": True}}, {}):
        shown = {"machine": {"gpus": GPUS[:1], "in_container": not confined}, **confined}
        assert results_of(node(**shown), "gpu-count") == []
        [result] = results_of(node(**shown, wants={"gpus": 2}), "gpu-count")
        assert (result.skipped, result.outcome.status) == ("This job or container is shown 1 of 2 GPUs.", "not-shown")


def test_the_policy_switches_a_check_off_and_that_is_no_pass():
    found = results_of(node(uncorrected_errors=1, wants={"skip": ("ecc-uncorrected",)}), "ecc-uncorrected")
    assert {result.skipped for result in found} == {"The policy switches it off."}


MEASURED = [
    ("host-bandwidth", 38, 42, {}, "host-bandwidth-low warn"),
    ("host-bandwidth", 25, 42, {}, "host-bandwidth-low fail"),
    ("host-bandwidth", 20, 48, {"host_bandwidth": Floor(48, 21)}, "host-bandwidth-low fail"),
    ("host-bandwidth", 20, 48, {"host_bandwidth": Floor(48)}, "host-bandwidth-low fail"),
    ("host-bandwidth", 9, 10, {"host_bandwidth": Floor(10)}, "host-bandwidth-low warn"),
    ("pcie-under-load", 4, 5, {}, "pcie-generation warn"),
    ("pcie-under-load", 3, 5, {}, "pcie-generation-low fail"),
    ("pcie-under-load", 4, 5, {"pcie_generation": 5}, "pcie-generation fail !"),
    ("peer-bandwidth", 300, 335, {}, "peer-bandwidth-low warn"),
    ("peer-bandwidth", 200, 335, {}, "peer-bandwidth-low fail"),
    ("memory-bandwidth", 2300, 2400, {}, "memory-bandwidth-low warn"),
    ("memory-bandwidth", 1800, 2400, {}, "memory-bandwidth-low fail"),
    ("all-reduce", 459, 460, {"all_reduce_bandwidth": Floor(460)}, "all-reduce-low warn"),
    ("all-reduce", 260, 363, {}, "all-reduce-low warn"),
    ("all-reduce", 170, 363, {}, "all-reduce-low fail"),
    ("linpack", 47_000, 50_600, {}, "linpack-low warn"),
    ("linpack", 39_000, 50_600, {}, "linpack-low fail"),
]


def measurement_results(test, wants=None, **outcome):
    view = node(wants=wants, gpu={"peers": (Peer(0, nvlink=True), Peer(1, nvlink=True))}, every=True)
    keys = tuple(gpu.key for gpu in GPUS[: 2 if test in ("peer-bandwidth", "all-reduce") else 1])
    return list(judge_measurements(view, [Measurement(test, keys, n=92_160, **outcome)], "again"))


@pytest.mark.parametrize(
    ("name", "links", "neighbours", "sound"),
    [("NVIDIA H100 80GB HBM3", 18, 3, 125), ("NVIDIA H100 PCIe", 12, 1, 250), ("Tesla V100-SXM2-32GB", 6, 4, 23)],
)
def test_without_a_switch_a_gpus_links_are_divided_among_its_neighbours(name, links, neighbours, sound):
    peers = tuple(Peer(index, nvlink=True) for index in range(1, 1 + neighbours))
    gpu = replace(GPUS[0], name=name, peers=peers, readings=Readings(nvlinks_up=links))
    floor = peer_floor(replace(HEALTHY, system=None), gpu, replace(gpu, index=1)).floor
    assert (floor.missed_by(sound), floor.missed_by(sound / 2)[0]) == (None, "fail")


@pytest.mark.parametrize(("test", "low", "enough", "wants", "expected"), MEASURED)
def test_a_measurement_against_its_floor(test, low, enough, wants, expected):
    assert findings_in(measurement_results(test, wants, value=low)) == {expected}
    assert [result.passed for result in measurement_results(test, wants, value=enough)] == [True]


@pytest.mark.parametrize("test", TESTS)
def test_wrong_data_and_a_hang_drain_but_a_software_error_does_not(test):
    wrong = "residual-failed" if test in ("solve", "linpack") else "data-corrupted"
    assert findings_in(measurement_results(test, value=1e9, wrong="1 word differs")) == {f"{wrong} fail !"}
    assert findings_in(measurement_results(test, stuck=True)) == {"driver-stuck fail !"}
    assert findings_in(measurement_results(test, error="ImportError")) == {"test-failed fail"}


def vbios_findings(name, *versions, **wants):
    gpus = tuple(
        replace(GPUS[0], index=index, name=name, readings=Readings(vbios=vbios)) for index, vbios in enumerate(versions)
    )
    return [each.gpu.index for each in results_of(node(machine={"gpus": gpus}, wants=wants), "vbios") if each.finding]


def test_a_vbios_is_compared_only_with_its_like():
    first, second, older = "80.21.25.00.01", "80.21.25.00.02", "80.21.1B.00.02"
    assert vbios_findings("Tesla K80", first, second, second, first) == []
    assert vbios_findings("Tesla K80", first, second, vbios=first) == []
    assert vbios_findings("Tesla K80", first, second, first, older) == [3]
    assert vbios_findings("NVIDIA H200", first, second, first) == [1]
    assert vbios_findings(GEFORCE, first, older) == []


def test_a_laptops_power_limit_is_judged_only_by_the_policy():
    assert results_of(node(**named(LAPTOP, power_limit_watts=35)), "power-limit") == []
    stated = node(**named(LAPTOP, power_limit_watts=35, wants={"power_limit_watts": 80}))
    assert findings_in(results_of(stated, "power-limit")) == {"power-limit fail"}


def test_leftover_work_is_no_fault_while_jobs_run():
    view = dataclasses.replace(node(gpu={"processes": (7,)}), between_jobs=False)
    assert findings_in(judge(view)) == set()


def test_only_gpus_count_towards_the_assigned_bars():
    assert [result.outcome.measured for result in judge(node()) if result.check == "bars"] == ["2 of 2 assigned"]
