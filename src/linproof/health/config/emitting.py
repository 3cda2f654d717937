"""Files for systemd, Slurm, Grid Engine, Prometheus and Grafana, with this installation's paths in them."""

import os
import re
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.core.units import format_cpus
from linproof.hardware.machine import Gpu, Machine
from linproof.health.config.changes import SETTINGS, Command, device_node_commands, smi_arguments, wanted_settings
from linproof.health.rules.views import NodeView

RECIPES = {
    "prolog": "prolog.sh",
    "epilog": "prolog.sh",
    "healthcheck": "healthcheck.sh",
    "usage-epilog": "usage-epilog.sh",
    "load-sensor": "load-sensor.sh",
    "monitor-unit": "monitor.service",
    "mps-unit": "mps.service",
    "alerts": "alerts.yml",
    "dashboard": "dashboard.json",
}
# These files describe the node, which must therefore be read.
NODE_KINDS = ("settings-unit", "gres")
KINDS = ("policy", *NODE_KINDS, *RECIPES)
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def _filled(name: str, **values: str) -> str:
    text = (files("linproof.health.config") / "recipes" / name).read_text()
    return re.sub(r"@([A-Z]+)@", lambda match: values[match[1].lower()], text)


def _for_systemd(command: Command) -> str:
    def word(text: str) -> str:
        if re.search(r"[\x00-\x1f]", text):
            raise bad_usage(text, "A unit cannot hold a path with a control character.", "Rename it.")
        text = text.replace("%", "%%").replace("$", "$$")
        return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"' if re.search(r"[\s\"'\\;]", text) else text

    return " ".join(map(word, command))


def recipe(kind: str, policy: str | None) -> str:
    """Return a recipe with absolute paths, since Slurm sets no PATH and systemd's has no virtual environment."""
    folders = (os.path.dirname(path) for path in map(shutil.which, ("scontrol", "nvidia-smi")) if path)
    quote = _for_systemd if kind.endswith("-unit") else shlex.join
    return _filled(
        RECIPES[kind],
        role=kind.title(),
        path=shlex.quote(":".join(dict.fromkeys((*folders, *_SYSTEM_PATH)))),
        linproof=quote((sys.executable, "-P", "-m", "linproof")),
        policy="" if policy is None else " " + quote(("--policy", os.path.abspath(policy))),
    )


def _working_gpus(node: NodeView) -> tuple[Gpu, ...]:
    gpus = node.machine.gpus
    if not gpus or any(gpu.error for gpu in gpus):
        evidence = "It cannot be described: " + ("a GPU is out of order." if gpus else "it shows no GPU.")
        raise LinproofError(Finding("no-gpu", "fail", node.host, evidence, "Run this on a healthy GPU node."))
    return gpus


def _boot_commands(node: NodeView) -> Iterator[Command]:
    wanted = {gpu.index: wanted_settings(node.site_policy.for_gpu(gpu)) for gpu in _working_gpus(node)}
    for key in (key for key, setting in SETTINGS.items() if not setting.survives_reboot and key != "mig"):
        by_value: dict[Command, list[str]] = {}
        for index, settings in wanted.items():
            if key in settings:
                by_value.setdefault(smi_arguments(key, settings[key]), []).append(str(index))
        for arguments, indices in by_value.items():
            # GPUs are named by number and not by UUID, so that one unit fits all nodes of a type.
            yield "nvidia-smi", *(() if len(indices) == len(wanted) else ("-i", ",".join(indices))), *arguments


def settings_unit(node: NodeView) -> str:
    lines = [f"ExecStart={_for_systemd(command)}" for command in _boot_commands(node)]
    # The dash ignores a failure: a node whose udev makes the device nodes may not have nvidia-modprobe.
    first = [f"ExecStart=-{_for_systemd(command)}" for command in device_node_commands(node)]
    return _filled("settings.service", commands="\n".join(first + lines))


def _slurm_cores(machine: Machine, gpu: Gpu) -> str:
    """Return a GPU's cores in Slurm's numbering, as whole sockets. Slurm drains a node that lists part of one."""
    near = {core.socket for core in machine.cores if set(core.cpus) & set(gpu.cpus or ())} - {None}
    sockets = sorted((core.socket for core in machine.cores), key=lambda socket: socket or 0)
    return format_cpus(number for number, socket in enumerate(sockets) if socket in near)


def gres(node: NodeView) -> str:
    def word(text: str) -> str:
        return re.sub(r"[^a-z0-9.-]+", "_", text.lower()).strip("_")

    gpus = _working_gpus(node)
    host = f"NodeName={re.sub(r'[^A-Za-z0-9_-]', '_', node.host.partition('.')[0])} " if node.machine.host else ""
    if any(gpu.mig_devices is not None for gpu in gpus):
        return f"# Slurm must find MIG devices for itself.\n{host}AutoDetect=nvml\n"
    types = [word(gpu.name or "gpu") for gpu in gpus]
    counts = ",".join(f"gpu:{kind}:{count}" for kind, count in Counter(types).items())
    lines = [f"# In slurm.conf: GresTypes=gpu, and Gres={counts}"]
    if any(gpu.minor is None for gpu in gpus):
        lines.append("# The device files are not known, and are assumed to be in bus order.")
    elif any(gpu.minor != gpu.index for gpu in gpus):
        lines.append("# The device files are not in bus order: add AutoDetect=nvml, or Slurm's numbers will differ.")
    for gpu, kind in zip(gpus, types, strict=True):
        cores, minor = _slurm_cores(node.machine, gpu), gpu.index if gpu.minor is None else gpu.minor
        lines.append(f"{host}Name=gpu Type={kind} File=/dev/nvidia{minor}" + (f" Cores={cores}" if cores else ""))
    return "".join(f"{line}\n" for line in lines)
