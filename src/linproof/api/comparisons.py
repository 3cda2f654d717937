"""The public function that says what has changed between two results."""

from typing import TYPE_CHECKING

from linproof.api.functions import Answer, answer_of, public
from linproof.comparison.options import CompareOptions
from linproof.core.outputs import Outputs
from linproof.core.overwriting import json_kind
from linproof.workloads.measurement import OnProgress

if TYPE_CHECKING:
    from linproof.comparison.answer import Comparison
    from linproof.comparison.document import CompareDocument


@public(CompareOptions)
def compare(options: CompareOptions, progress: OnProgress) -> "Answer[Comparison, CompareDocument]":
    """Say what has changed from one run, bench, check, inventory or burn to another: `compare(before, after)`."""
    from linproof.comparison.answer import Comparison
    from linproof.comparison.document import CompareDocument
    from linproof.comparison.reading import read_sides

    outputs = Outputs(*options.files, json=(options.json, json_kind(CompareDocument)))
    found = Comparison(*read_sides(*options.files), options.scatter and options.scatter / 100)
    return answer_of(found, found.document, outputs)
