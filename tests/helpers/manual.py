"""Parse the README and docs/, and validate documents against the published schemas."""

import json
import re
from functools import cache

from jsonschema import Draft202012Validator
from markdown_it import MarkdownIt
from referencing import Registry, Resource
from schemas import rewritten
from support import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = (REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(DOCS.glob("*.md")))
_COMMAND = re.compile(r"(?:(?:srun|sbatch|mpirun|mpiexec)\b.*?[ '])?((?:linproof|xhpl)(?: [^#']*|$))")


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def examples(page, language):
    return [token.content for token in _tokens(page) if token.type == "fence" and token.info == language]


def code_spans(page):
    return [each.content for each in _inline(page) if each.type == "code_inline"]


def links(page):
    return [each.attrs[key] for each in _inline(page) for key in ("href", "src") if key in each.attrs]


def anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    tokens = _tokens(page)
    titles = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def shown_commands(page):
    """Return the linproof commands in a page's shell examples, without their launchers."""
    lines = "".join(examples(page, "sh")).replace("\\\n", "").splitlines()
    return [" ".join(found[1].split()) for line in lines if (found := _COMMAND.match(line))]


@cache
def _validator(name, has_every_key):
    """Return a validator that, unlike the published schema, rejects unknown keys, so that every key is documented."""

    def closed(node):
        if "properties" not in node:
            return node
        every = {"required": [key for key in node["properties"] if key != "dat"]} if has_every_key else {}
        return node | every | {"additionalProperties": False}

    schema, records = (
        rewritten(json.loads((DOCS / "schemas" / f"{each}.json").read_text()), closed) for each in (name, "records")
    )
    return Draft202012Validator(
        schema, registry=Registry().with_resource("records.json", Resource.from_contents(records))
    )


def schema_errors(name, document, *, has_every_key=False):
    return [f"{error.json_path}: {error.message}" for error in _validator(name, has_every_key).iter_errors(document)]
