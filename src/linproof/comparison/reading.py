"""Opening the two things to compare, and refusing those that cannot be compared."""

import gc
import os

from linproof.comparison.nodes import bench_side, nodes_side
from linproof.comparison.runs import run_side
from linproof.comparison.side import Side
from linproof.core.errors import bad_usage
from linproof.core.files import read_text
from linproof.core.logs import Block
from linproof.core.overwriting import MOST_DATA_BYTES
from linproof.results.documents import DocumentReader, Parsed

_WHAT = "the JSON of `linproof run`, `bench`, `check`, `inventory` or `burn`, or a burn's folder"
_READERS = {"run": run_side, "bench": bench_side, "check": nodes_side, "inventory": nodes_side}


def _document(name: str) -> Parsed:
    if os.path.isfile(name) and os.path.getsize(name) > MOST_DATA_BYTES:
        raise bad_usage(name, "It is over 1 GiB, the limit.", "Check the file's name.")
    reader = DocumentReader(name)
    reader.feed(Block(1, read_text(name, MOST_DATA_BYTES, "linproof's JSON", if_unread=f"Name {_WHAT}.")))
    match reader.documents():
        case [found]:
            document = found.parsed()
        case []:
            raise bad_usage(name, "It holds no JSON that linproof has written.", f"Name {_WHAT}. --json writes it.")
        case many:
            raise bad_usage(name, f"It holds {len(many):,} JSON documents.", "Save each in a file of its own.")
    if document.command not in (*_READERS, "burn"):
        whose = f"that of `linproof {document.command}`" if document.command else "not the JSON of a command"
        raise bad_usage(name, f"It cannot be compared: it is {whose}.", f"Name {_WHAT}.")
    return document


def _side(name: str, *, as_json: bool) -> Side:
    document = None if os.path.isdir(name) else _document(name)
    if document and document.command in _READERS:
        return _READERS[document.command](document)
    # A burn's analysis is slow to load.
    from linproof.comparison import burns

    if document or as_json:
        return burns.json_side(document or burns.folder_as_json(name))
    return burns.folder_side(name)


def read_sides(before: str, after: str) -> tuple[Side, Side]:
    """Read one after the other, so that only one burn at a time is in memory."""
    as_json = not (os.path.isdir(before) and os.path.isdir(after))
    first = _side(before, as_json=as_json)
    # A report's parts refer to each other, so only this frees them at once.
    gc.collect()
    second = _side(after, as_json=as_json)
    if first.command != second.command:
        evidence = f"It is from `linproof {second.command}`, and {before} is from `linproof {first.command}`."
        raise bad_usage(after, evidence, "Name two results of the same command.")
    return first, second
