"""The numbers that Linux shows for each RDMA port, read apart from the GPU driver."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from linproof.hardware import deadline, sysfs
from linproof.hardware.readings import Port

# In place of a GPU's number in the probe's name, so that a probe that hangs here is not blamed on the GPU driver.
_ADAPTERS = -2


class PortNumbers(NamedTuple):
    port: Port
    # The number in each file that could be read, by its path below the port's folder.
    numbers: dict[str, int]


def _numbers(root: Path, port: Port, files: Collection[str]) -> PortNumbers:
    folder = root / "sys/class/infiniband" / port.adapter / "ports" / str(port.number)
    # A state reads "4: ACTIVE", and a counter that the adapter lacks may read "N/A (no PMA)".
    texts = {file: (sysfs.read(folder / file) or "").partition(":")[0] for file in files}
    return PortNumbers(port, {file: int(text) for file, text in texts.items() if text.isdecimal()})


def read_port_numbers(root: Path, files: Collection[str], seconds: float) -> list[PortNumbers] | None:
    """Read these files of each port of the network. Return None if an adapter's firmware does not answer in time."""

    def read(send: deadline.Send) -> None:
        deadline.name_thread(seconds, _ADAPTERS)
        for port in sysfs.ports(root):
            send(_numbers(root, port, files))

    if not any((root / "sys/class/infiniband").glob("*")):
        return []
    if _ADAPTERS in deadline.still_stuck():
        return None
    answers = deadline.within(seconds, read)
    return answers.all(PortNumbers) if answers.complete else None
