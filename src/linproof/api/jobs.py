"""The public function that explains a job."""

from typing import TYPE_CHECKING

from linproof.api.functions import Answer, answer_of, public
from linproof.core.outputs import Outputs
from linproof.core.overwriting import json_kind
from linproof.doctor.options import DoctorOptions
from linproof.workloads.measurement import OnProgress

if TYPE_CHECKING:
    from linproof.doctor.answer import Diagnosed, DoctorDocument


@public(DoctorOptions)
def diagnose(options: DoctorOptions, progress: OnProgress) -> "Answer[Diagnosed, DoctorDocument]":
    """Explain a failed or slow job from its logs, job script and HPL.dat, as `linproof doctor` does."""
    from linproof.doctor.answer import DoctorDocument, diagnose_files

    outputs = Outputs(*options.files, json=(options.json, json_kind(DoctorDocument)))
    diagnosed = diagnose_files(options.files)
    return answer_of(diagnosed, diagnosed.document, outputs)
