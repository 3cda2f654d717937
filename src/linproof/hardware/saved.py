"""Read a machine from files, whose content shows their format. What the files do not hold stays unknown."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from xml.etree.ElementTree import ParseError

import msgspec
from msgspec.structs import replace

from linproof.core.errors import UsageError, bad_usage
from linproof.core.files import as_text, parse_stored, read_start
from linproof.core.finding import Finding, Severity
from linproof.core.logs import Block, unpasted
from linproof.core.text import name_hosts
from linproof.hardware.combining import combine, with_numbers
from linproof.hardware.hwloc_xml import parse_hwloc
from linproof.hardware.kernel.log import LogReader, short_name
from linproof.hardware.kernel.records import KernelLog
from linproof.hardware.machine import NO_NUMBER, Machine, caveats_of, describe_gpu
from linproof.hardware.nvidia import bug_report
from linproof.hardware.nvidia.smi_xml import parse_smi
from linproof.hardware.one_node import difference
from linproof.hardware.saved_groups import SavedFile, group_by_node, names_of
from linproof.hardware.saved_limits import (
    BUG_REPORT_LIMIT_BYTES,
    FLEET_LIMIT_BYTES,
    LIMIT_BYTES,
    MOST,
    check_count,
    check_machine,
    parse_xml,
)
from linproof.hardware.saved_names import machine_files
from linproof.hardware.saved_output import Output, Source
from linproof.hardware.tags import Part, other_lines, outputs_by_part, tagged_parts

UNREADABLE = "file-unreadable"
_KIND = "a machine file"
_FIX = (
    "Save it again, straight to a file: `linproof inventory --json FILE`, or the output of `nvidia-smi -q`,"
    " `nvidia-smi topo -m`, `lspci -vv` or `lstopo --of xml`."
)
_GZIP = b"\x1f\x8b"
_SMI_START, _SMI_END = "<nvidia_smi_log>", "</nvidia_smi_log>"
# dmesg's time, syslog's tag, or the driver's own prefix. Other programs write dates too, so a date proves no log.
_CERTAIN_KERNEL_LINE = re.compile(r"\[ {0,8}[0-9]{1,12}\.[0-9]{6}\] | kernel: |NVRM: ")
# How much of a file's start is searched for a bug report's title, or for credentials.
_START = 1 << 16


class _Node(msgspec.Struct):
    host: str
    machine: Machine | None
    findings: tuple[Finding, ...] = ()


class _Document(msgspec.Struct):
    machine: Machine


class _Nodes(msgspec.Struct):
    # Only the JSON of a check or an inventory of many nodes lacks it. In others, `nodes` may mean anything.
    machine: Machine | None = None
    nodes: object = None


def load_machine(*paths: str) -> Machine:
    """Read the files of one node, and combine them. Raise UsageError if they are from several nodes."""
    files = [file for path in machine_files(paths) for file in read_file(path)]
    groups = group_by_node(files)
    if groups[1:]:
        if not any(file.listed_as for file in files):
            # This names a fact in which the first two differ, if there is one.
            machine_of([*groups[0], *groups[1]])
        evidence = f"It names {len(groups):,} nodes ({_masked(name_hosts(names_of(groups)))}), and this takes one."
        raise bad_usage("--machine", evidence, "Give the files of one node. Only check and inventory take many.")
    if files[0].errors:
        raise UsageError(*files[0].errors)
    return machine_of(files)


def machine_of(files: Sequence[SavedFile]) -> Machine:
    outputs = [output for file in files for output in file.outputs]
    if all(output.source == Source.SYSTEM_LOG for output in outputs):
        fix = "Use: linproof check --kernel-log FILE"
        raise bad_usage(outputs[0].file, "It is a kernel log, and not a machine file.", fix)
    return one_machine(outputs)


def read_file(path: str) -> list[SavedFile]:
    """Return what a file says of each node in it. Only linproof's own JSON may hold several."""
    text = _read(path)
    try:
        if (nodes := _listed_nodes(text)) is not None:
            return list(_files_of(nodes, path))
        return [SavedFile(path, _checked_outputs(io.StringIO(text, newline=None).read(), path))]
    except UsageError:
        raise
    except (ValueError, ParseError) as error:
        reason = "a key or keyword in it is not UTF-8" if isinstance(error, UnicodeError) else _masked(str(error))
        raise bad_usage(path, f"It cannot be read as a machine file: {reason[:300]}.", _FIX) from None


def _listed_nodes(text: str) -> list[_Node] | None:
    """Return the nodes of linproof's JSON of many nodes, or None for any other text."""
    if not (text[:_START].lstrip().startswith("{") and '"nodes"' in text):
        return None
    document: _Nodes = parse_stored(text, _Nodes)
    try:
        return None if document.machine else msgspec.convert(document.nodes, list[_Node], strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"in its nodes: {error}") from None


def _files_of(nodes: Sequence[_Node], path: str) -> Iterator[SavedFile]:
    if not 0 < len({node.host for node in nodes if node.host}) == len(nodes):
        raise ValueError("it lists no nodes, or not each under a name of its own")
    for node in nodes:
        if node.machine:
            check_machine(node.machine)
            # A file that could not be read then is still missing from the machine.
            errors = tuple(each for each in node.findings if each.id == UNREADABLE)
            yield SavedFile(path, [Output(Source.LINPROOF, node.machine, True, file=path)], errors, node.host)
        else:
            evidence, fix = (
                f"{path} holds nothing of it, since it gave no answer or could not be read.",
                "Check it again.",
            )
            yield SavedFile(path, errors=(Finding(UNREADABLE, "fail", node.host, evidence, fix),), listed_as=node.host)


def _checked_outputs(text: str, path: str) -> list[Output]:
    """Return the output of each command that a file holds."""
    outputs = list(islice(_outputs(text, path), MOST["outputs of commands"] + 1))
    check_count(len(outputs), "outputs of commands")
    for output in outputs:
        check_machine(output.machine)
    if not text.strip():
        raise ValueError("it is empty")
    if not outputs and "LnkSta:" in text:
        raise ValueError("it is an excerpt of lspci's output that does not show which kind of device it describes")
    if not outputs:
        raise ValueError(f"its format is unknown, and it begins with {_masked(text.strip())[:80]!r}")
    return [output._replace(file=path) for output in outputs]


def one_machine(outputs: Sequence[Output]) -> Machine:
    """Combine the outputs of one node. Raise UsageError if they are from several nodes."""
    if len(outputs) == 1 and outputs[0].source == Source.LINPROOF:
        return outputs[0].machine
    files, outputs = ", ".join(dict.fromkeys(each.file for each in outputs)), with_numbers(outputs)
    for one, other in combinations(outputs, 2):
        if differs := difference(one, other):
            evidence = f"This describes two nodes, or one node before and after a change. {_masked(differs)}"
            raise bad_usage(files, evidence, "Give the output of one node at a time.")
        if None not in (logs := (one.machine.kernel_log, other.machine.kernel_log)) and logs[0] != logs[1]:
            raise bad_usage(files, f"Both {one.file} and {other.file} hold a kernel log.", "Give one of them.")
    try:
        check_machine(machine := combine(outputs).machine)
    except ValueError as error:
        fix = "Save the whole output of each command, or give the excerpt alone."
        raise bad_usage(files, f"The outputs cannot be combined: {error}.", fix) from None
    return machine


def findings_for_a_plan(machine: Machine) -> Iterator[Finding]:
    """Yield what the reader of a plan must know about a saved machine. Without a working GPU, that is a failure."""
    yield from caveats_of(machine)
    severity: Severity = "fail" if all(gpu.error for gpu in machine.gpus) else "warn"
    host, fix = machine.host or "node", "For the cause and its fix: linproof check --machine FILE"
    for gpu in machine.gpus:
        if gpu.error:
            evidence = f"It is out of order, so the plan leaves it out: {gpu.error}."
            yield Finding("gpu-lost", severity, describe_gpu(host, gpu), evidence, fix)
    if machine.smi_error:
        from linproof.hardware.nvidia.smi_messages import explain

        message = explain(machine.smi_error)
        yield Finding(message.id, severity, host, message.evidence(machine.smi_error), message.fix)


def _read(path: str) -> str:
    data = read_start(path, BUG_REPORT_LIMIT_BYTES + 1, _KIND)
    if len(data) > BUG_REPORT_LIMIT_BYTES and _holds_many_nodes(data) and os.path.isfile(path):
        data = read_start(path, FLEET_LIMIT_BYTES + 1, _KIND)
    if data.startswith(_GZIP) and len(data) <= BUG_REPORT_LIMIT_BYTES:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(BUG_REPORT_LIMIT_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            fix = "Copy it again, or unpack what is left of it: zcat FILE > FILE.log"
            raise bad_usage(path, f"It is a damaged gzip file: {error}.", fix) from None
    if bug_report.TITLE.encode() in data[:_START]:
        # It quotes logs and device files, which may hold NULs.
        return as_text(data.replace(b"\0", b" "), path, BUG_REPORT_LIMIT_BYTES, "a bug report")
    if len(data) > LIMIT_BYTES and _holds_many_nodes(data):
        return as_text(data, path, FLEET_LIMIT_BYTES, "the JSON of many nodes")
    return as_text(data, path, LIMIT_BYTES, _KIND)


def _holds_many_nodes(data: bytes) -> bool:
    return b"{" in data[:8] and b'"nodes":' in data


def _outputs(text: str, path: str) -> Iterator[Output]:
    if _is_document(text):
        yield from _parse(text)
        return
    check_count(text.count("\n"), "lines")
    lines = text.split("\n")
    # A bug report is one host's, and the offsets in its dumps look like tags.
    parts = [] if _is_bug_report(text) else tagged_parts(lines)
    check_count(len(parts), "tags of hosts or ranks")
    tagged = outputs_by_part(parts, _parse_part)
    logs = _kernel_logs(text)
    _refuse_several([part.name for part, _ in tagged], path)
    _refuse_several(list({short_name(log.host): log.host for log in logs if log.host}.values()), path)
    for _, outputs in tagged:
        yield from outputs
    yield from _parse("\n".join(other_lines(lines, [part for part, _ in tagged])))
    yield from (Output(Source.SYSTEM_LOG, Machine(log.host, kernel_log=log)) for log in logs)


def _refuse_several(names: list[str], path: str) -> None:
    if len(names) > 1:
        evidence = f"It holds the output of {_masked(name_hosts(names))}, and a machine file describes one node."
        raise bad_usage(path, evidence, "Give one node's lines at a time, or the whole file to: linproof doctor FILE")


def _kernel_logs(text: str) -> tuple[KernelLog, ...]:
    """Return the log of each host whose kernel's lines are in the text."""
    reader, text = LogReader(numbers_lines=False, lists_hosts=True), unpasted(text)
    reader.feed(Block(1, text))
    logs = reader.logs()
    if _is_bug_report(text) or any(log.xids or log.events or log.earlier for log in logs):
        return logs
    # A log without faults meets a requirement, so it counts only if it is certain to be the kernel's.
    return (logs or (KernelLog(),)) if _CERTAIN_KERNEL_LINE.search(text) else ()


def _is_bug_report(text: str) -> bool:
    return bug_report.TITLE in text[:_START]


def _parse_part(part: Part) -> list[Output]:
    text = "\n".join(part.lines)
    try:
        return list(islice(_parse(text), MOST["outputs of commands"] + 1))
    except (ValueError, ParseError) as error:
        # A line such as `config: {` looks like tagged JSON, but is no machine file.
        if text.lstrip().startswith("{"):
            return []
        raise ValueError(f"among the lines of {part.name}, {error}") from None


def _is_document(text: str) -> bool:
    """Return whether the text is one piece of JSON or XML."""
    start = text[:_START].lstrip()
    is_xml = start.startswith(("<?xml", "<!DOCTYPE", "<topology", _SMI_START))
    return start.startswith("{") or (is_xml and not text.partition(_SMI_END)[2].strip())


def _parse(text: str) -> Iterator[Output]:
    if not _is_document(text):
        yield from _parse_text(text)
    elif text.lstrip().startswith("{"):
        document: _Document = parse_stored(text, _Document)
        yield Output(Source.LINPROOF, document.machine, is_complete=True)
    else:
        yield from _parse_xml(text.strip())


def _parse_xml(text: str) -> Iterator[Output]:
    root = parse_xml(text)
    if root.tag == "nvidia_smi_log":
        machine = parse_smi(root)
        yield Output(Source.SMI_QUERY, machine, (machine.attached_gpus or 0) <= len(machine.gpus))
    elif root.tag == "topology":
        machine = parse_hwloc(root)
        # hwloc's order is that of the bus, which need not be the driver's.
        yield Output(Source.HWLOC, replace(machine, gpus=tuple(replace(gpu, index=NO_NUMBER) for gpu in machine.gpus)))


def _parse_text(text: str) -> Iterator[Output]:
    # A command that reads no text starts faster without these readers.
    from linproof.hardware.saved_text import outputs_in

    lines = text.split("\n")
    if _is_bug_report(text):
        yield from outputs_in(bug_report.hardware_lines(lines))
    else:
        for after_start in text.split(_SMI_START)[1:]:
            yield from _parse_xml(_SMI_START + "".join(after_start.partition(_SMI_END)[:2]))
        yield from outputs_in(lines)


def _masked(text: str) -> str:
    """Return the first line, with its credentials masked."""
    # Imported only for an error, so that a check starts faster.
    from linproof.core.credentials.masking import masked_line

    return masked_line(text[:_START].splitlines() or [""], 0)
