"""docs/schemas: the JSON Schemas of the commands' documents and of the policy, generated from their structs."""

import json

import msgspec

from linproof.benchmark.record import BenchDocument
from linproof.burnin.report.document import ReportDocument
from linproof.comparison.document import CompareDocument
from linproof.doctor.answer import DoctorDocument
from linproof.hardware.configuration import COMPARED, GROUPS
from linproof.health.config.answer import ConfigDocument
from linproof.health.fleet.records import FleetCheckDocument, FleetInventoryDocument
from linproof.health.inventory import InventoryDocument
from linproof.health.results import CheckDocument
from linproof.health.rules.judge import CHECKS
from linproof.health.usage import UsageDocument
from linproof.hpl.events import RunDocument
from linproof.hpl.plan.answer import PlanDocument
from linproof.hpl.tune.answer import TuneDocument
from linproof.policy.site import Policy
from linproof.results.answer import ResultsDocument
from linproof.submission.document import SubmitDocument

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_RECORDS = "records.json"
_FLOAT = {"anyOf": [{"type": "number"}, {"enum": ["nan", "inf", "-inf"]}]}
# Each has a file of its own name: RunDocument is run.json.
_DOCUMENTS = (
    RunDocument,
    PlanDocument,
    TuneDocument,
    BenchDocument,
    InventoryDocument,
    CheckDocument,
    FleetInventoryDocument,
    FleetCheckDocument,
    ConfigDocument,
    UsageDocument,
    ReportDocument,
    CompareDocument,
    SubmitDocument,
    ResultsDocument,
    DoctorDocument,
)


def rewritten(node, change):
    """Return a copy with `change` applied to every object, from the inside out."""
    if isinstance(node, dict):
        return change({key: rewritten(value, change) for key, value in node.items()})
    return [rewritten(each, change) for each in node] if isinstance(node, list) else node


def _bare(node):
    """Drop the defaults, and the records' names and docstrings, which are meant for maintainers."""
    if "properties" in node:
        return {key: value for key, value in node.items() if key not in ("title", "description")}
    return {key: value for key, value in node.items() if key != "default"}


def _as_written(node):
    """Match the JSON as it is written: NaN and infinity are strings, and `Any` in a union stands for null."""
    node = _bare(node)
    if {} in node.get("anyOf", ()):
        return {"anyOf": [each or {"type": "null"} for each in node["anyOf"]]}
    return {"$ref": f"{_RECORDS}#/$defs/Float"} if node == {"type": "number"} else node


def _as_toml(node):
    """Match the policy file: TOML has no null, and unknown keys are refused."""
    node = _bare(node)
    if "anyOf" in node:
        [node] = [each for each in node["anyOf"] if each != {"type": "null"}]
    return node | {"additionalProperties": False} if "properties" in node else node


def _schemas():
    _, records = msgspec.json.schema_components(_DOCUMENTS, ref_template=_RECORDS + "#/$defs/{name}")
    records = rewritten(records, _as_written)
    documents = {
        f"{kind.__name__.removesuffix('Document').lower()}.json": {"description": f"{kind.COMMANDS}."}
        | records.pop(kind.__name__)
        | {"required": [key for key in kind.__struct_fields__ if key not in kind.OPTIONAL_KEYS]}
        for kind in _DOCUMENTS
    }
    # One schema validates whatever a command writes, for one node or for many.
    for name in ("check.json", "inventory.json"):
        many = documents.pop(f"fleet{name}")
        documents[name] = {"description": documents[name].pop("description"), "anyOf": [documents[name], many]}
        del many["description"]
    policy = rewritten(msgspec.json.schema(Policy), _as_toml)
    policy["$defs"]["NodePolicy"]["properties"]["skip"]["items"] = {"enum": list(CHECKS)}
    for key in ("same", "may_differ"):
        policy["$defs"]["ClusterPolicy"]["properties"][key]["items"] = {"enum": [*GROUPS, *COMPARED]}
    return {**documents, _RECORDS: {"$defs": {"Float": _FLOAT, **records}}, "policy.json": policy}


def _text(node, indent=""):
    """Format a schema with one line for each property."""
    if not isinstance(node, dict) or not {"properties", "$defs", "$schema"} & node.keys():
        return json.dumps(node)
    inner = indent + "  "

    def block(lines, margin):
        return "{\n" + ",\n".join(f"{margin}  {json.dumps(key)}: {text}" for key, text in lines) + f"\n{margin}}}"

    def value(key):
        if key in ("properties", "$defs"):
            return block(((name, _text(each, inner + "  ")) for name, each in node[key].items()), inner)
        if key == "anyOf":
            return f"[{', '.join(_text(each, inner) for each in node[key])}]"
        return json.dumps(node[key])

    return block(((key, value(key)) for key in node), indent)


def schema_texts():
    return {name: _text(_DIALECT | schema) + "\n" for name, schema in _schemas().items()}
