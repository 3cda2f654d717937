"""A simulated GPU node for the commands: a small /sys and /proc, and the stand-in NVML."""

import json
import os
import shutil
from pathlib import Path

from support import TESTS, document, linproof

STAND_INS = TESTS / "stand_ins"
UNCORRECTED = {"TotalEccErrors 1 0": 2}
WARM = {"TemperatureV": {"temperature": 84}, "MarginTemperature": {"marginTemperature": 3}}
# Room for a matrix of a few megabytes.
SMALL = {"bytes": 1_512_000_000}
# So that a collective's buffers are small.
TINY = {"bytes": 1 << 23}
HANGS = {"PcieReplayCounter": "hang"}


def platform_files(adapters=0, **changes):
    """Return the files in which Linux shows a server's firmware and software. A change to None leaves a file out."""
    values = {
        "product": "GS-8",
        "serial": "S0001",
        "bios": "2.4.1",
        "bmc": "7.10",
        "nic_firmware": "28.41.1000",
        "ofed": "24.10-1.1.4",
        "kernel": "6.8.0",
        "options": "ro iommu=pt modprobe.blacklist=nouveau",
        "cpu": "Xeon 8480C",
        "microcode": "0x2b000603",
        "governor": "performance",
        "memory_kib": 2_113_480_000,
    } | changes
    files = {
        "sys/class/dmi/id/sys_vendor": "Example",
        "sys/class/dmi/id/product_name": values["product"],
        "sys/class/dmi/id/product_serial": values["serial"],
        "sys/class/dmi/id/board_name": "MB-1",
        "sys/class/dmi/id/bios_version": values["bios"],
        "sys/class/dmi/id/bios_date": "03/01/2026",
        "sys/devices/platform/ipmi_bmc.0/firmware_revision": values["bmc"],
        "sys/module/mlx5_core/version": values["ofed"],
        "sys/devices/system/cpu/cpu0/cpufreq/scaling_governor": values["governor"],
        "proc/sys/kernel/osrelease": values["kernel"],
        "proc/cmdline": values["options"],
        "proc/cpuinfo": f"processor\t: 0\nmodel name\t: {values['cpu']}\nmicrocode\t: {values['microcode']}\n",
        "proc/meminfo": f"MemTotal: {values['memory_kib']} kB",
    }
    port = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
    adapter = {"hca_type": "MT4129", "board_id": "MT_0000000838", "fw_ver": values["nic_firmware"]}
    adapter |= {f"ports/1/{name}": text for name, text in port.items()}
    files |= {
        f"sys/class/infiniband/mlx5_{at}/{name}": text for at in range(adapters) for name, text in adapter.items()
    }
    return {name: text for name, text in files.items() if text is not None}


def write_tree(root, files):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())


def add_pci_device(root, path, files):
    """Add a device to sysfs. `path` leads from its host bridge down to it."""
    folder = Path(root, "sys/devices", path)
    write_tree(folder, files)
    link = Path(root, "sys/bus/pci/devices", folder.name)
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(folder.resolve())
    return folder


class Node:
    def __init__(self, *gpus, on_bus=None):
        self.folder = Path("node").resolve()
        self.root, self.seconds, self.records = self.folder / "root", 1000, 0
        shutil.rmtree(self.folder, ignore_errors=True)
        count = len(gpus) if on_bus is None else on_bus
        self.write(
            {
                "proc/sys/kernel/random/boot_id": "first",
                "proc/sys/kernel/osrelease": "6.8.0",
                "proc/uptime": "1000.00 1.00",
                "proc/modules": "nvidia_uvm 1 0\nnvidia 1 0",
                "proc/cmdline": "ro modprobe.blacklist=nouveau",
                "etc/os-release": 'ID=ubuntu\nID_LIKE="debian"',
                **dict.fromkeys(["dev/kmsg", "dev/nvidiactl", "dev/nvidia-uvm"], ""),
                **{f"dev/nvidia{index}": "" for index in range(count)},
            }
        )
        for index in range(count):
            files = {"vendor": "0x10de", "class": "0x030200", "numa_node": 0, "aer_dev_fatal": "TOTAL_ERR_FATAL 0"}
            add_pci_device(self.root, f"pci0000:d0/0000:d0:0{index}.0/0000:e{index}:00.0", files)
        self.become(*gpus)
        self.env = {
            "PYTHONPATH": str(STAND_INS),
            "PATH": f"{STAND_INS / 'bin'}:{os.environ['PATH']}",
            "STAND_IN_GPUS": str(self.folder / "gpus.json"),
            "LINPROOF_SYSROOT": str(self.root),
        }

    def with_cupy(self, faults=None):
        self.env["PYTHONPATH"] += f":{STAND_INS / 'with_cupy'}"
        self.env["STAND_IN_FAULTS"] = json.dumps({f"GPU-{gpu}0000000-aaaa": how for gpu, how in (faults or {}).items()})
        return self

    def with_solver(self):
        """Run the real solver on the CPU in place of each GPU. The GPUs should have SMALL memories."""
        self.env["PYTHONPATH"] += f":{STAND_INS / 'with_solver'}"
        self.env["STAND_IN_LIVE"] = "1"
        return self

    def with_platform(self, adapters=0, **changes):
        """Give the node a BIOS, a BMC and the rest of `platform_files`."""
        self.write(platform_files(adapters, **changes))
        return self

    def without_cupy(self):
        """Hide CuPy, in case this machine has it."""
        return self._at_start('import sys; sys.modules["cupy"] = None')

    def named(self, host):
        return self._at_start(f"import socket; socket.gethostname = lambda: {host!a}")

    def _at_start(self, code):
        write_tree(self.folder, {"startup/sitecustomize.py": code})
        self.env["PYTHONPATH"] += f":{self.folder / 'startup'}"
        return self

    def write(self, files):
        write_tree(self.root, files)

    def become(self, *gpus, seconds_later=0):
        """Change the GPUs' readings, and advance the node's uptime."""
        self.seconds += seconds_later
        self.write({"proc/uptime": f"{self.seconds}.00 1.00"})
        (draft := self.folder / "draft").write_text(json.dumps(gpus))
        draft.replace(self.folder / "gpus.json")

    def log(self, *lines):
        with open(self.root / "dev/kmsg", "a") as kmsg:
            for line in lines:
                self.records += 1
                print(f"4,{self.records},{self.seconds * 10**6 + self.records},-;{line}", file=kmsg)

    @property
    def commands(self):
        """The commands that the stand-in programs have logged since this was last read."""
        (log := self.folder / "commands").touch()
        lines = log.read_text().splitlines()
        log.unlink()
        return lines

    def linproof(self, *arguments, env=None, **options):
        return linproof(*arguments, env=self.env | (env or {}), **options)

    def document(self, *arguments, env=None, **options):
        return document(*arguments, env=self.env | (env or {}), **options)


def policy(text, name="policy.toml"):
    Path(name).write_text(text)
    return f"--policy={Path(name).resolve()}"


def xid(gpu, code, words="pid=7, name=app"):
    return f"NVRM: Xid (PCI:0000:e{gpu}:00): {code}, {words}"


def faults(report):
    """Return each failure and warning as "id severity", followed by the GPU's number if it has one."""
    return sorted(
        " ".join([each["id"], each["severity"], *each["subject"].partition("GPU ")[2].partition("(")[0].split()])
        for each in report["findings"]
        if each["severity"] != "info"
    )


def skipped(report, check):
    return [each["reason"] for each in report["skipped"] if each["check"] == check]


def unmet(report):
    """Return the name and status of each requirement that is not met."""
    return sorted({f"{each['name']} {each['status']}" for each in report["requirements"] if each["status"] != "met"})


def requirement(report, name):
    return next((each for each in report["requirements"] if each["name"] == name), None)


def passed(report):
    return [each["check"] for each in report["passed"]]
