"""Read a machine from a file, whose content shows its format. What the file does not hold stays unknown."""

from xml.etree.ElementTree import ParseError

import msgspec

from linproof.core.errors import bad_usage
from linproof.core.files import parse_stored, read_text
from linproof.hardware.hwloc_xml import parse_hwloc
from linproof.hardware.machine import Machine
from linproof.hardware.nvidia.smi_topology import is_topology_matrix, parse_topology_matrix
from linproof.hardware.nvidia.smi_xml import parse_smi
from linproof.hardware.saved_limits import LIMIT_BYTES, check_machine, parse_xml

_FIX = "Save it with `linproof inventory --json`, `nvidia-smi -q -x`, `nvidia-smi topo -m` or `lstopo --of xml`."
_MASKED_CHARACTERS = 1 << 16


class _Document(msgspec.Struct):
    machine: Machine


def load_machine(path: str) -> Machine:
    text = read_text(path, LIMIT_BYTES, "a machine file").strip()
    try:
        check_machine(machine := _parse(text))
    except (ValueError, ParseError) as error:
        reason = "a key or keyword in it is not UTF-8" if isinstance(error, UnicodeError) else _masked(str(error))
        raise bad_usage(path, f"It cannot be read as a machine file: {reason[:300]}.", _FIX) from None
    return machine


def _parse(text: str) -> Machine:
    if text.startswith("{"):
        document: _Document = parse_stored(text, _Document)
        return document.machine
    if text.startswith("<"):
        root = parse_xml(text)
        if parse := {"topology": parse_hwloc, "nvidia_smi_log": parse_smi}.get(root.tag):
            return parse(root)
    elif is_topology_matrix(text):
        return parse_topology_matrix(text)
    if not text:
        raise ValueError("it is empty")
    raise ValueError(f"its format is unknown, and it begins with {_masked(text)[:80]!r}")


def _masked(text: str) -> str:
    """Return the first line, with its credentials masked."""
    # Imported only for an error, so that a check starts faster.
    from linproof.core.credentials.masking import masked_line

    return masked_line(text[:_MASKED_CHARACTERS].splitlines() or [""], 0)
