"""The public function that gives the figures for the TOP500 and the Green500."""

from typing import TYPE_CHECKING

from linproof.api.functions import Answer, answer_of, public
from linproof.core.outputs import Outputs
from linproof.core.overwriting import json_kind
from linproof.submission.options import SubmitOptions
from linproof.workloads.measurement import OnProgress

if TYPE_CHECKING:
    from linproof.submission.document import SubmitDocument


@public(SubmitOptions)
def submit(options: SubmitOptions, progress: OnProgress) -> "Answer[SubmitDocument, SubmitDocument]":
    """Give a run's figures for the TOP500 and the Green500, or say why it does not qualify. It sends nothing."""
    from linproof.submission.answer import submission
    from linproof.submission.document import SubmitDocument

    outputs = Outputs(options.run, *options.power, json=(options.json, json_kind(SubmitDocument)))
    document = submission(options)
    return answer_of(document, lambda: document, outputs)
