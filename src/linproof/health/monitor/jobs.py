"""The jobs on each GPU, as dcgm-exporter's label `hpc_job`."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from linproof.core.errors import LinproofError, bad_usage
from linproof.core.files import as_text
from linproof.core.finding import Finding
from linproof.core.text import printable
from linproof.hardware.live import sysroot
from linproof.hardware.machine import Machine
from linproof.hardware.slurm_jobs import job_of
from linproof.health.monitor.points import Metric, Point

FOLDER_VARIABLE = "DCGM_HPC_JOB_MAPPING_DIR"
_LABEL = "hpc_job"
_JOB = Metric("linproof_gpu_job", "gauge", "1 for each job on the GPU.")
_FILE_NAME = re.compile(r"[0-9]+(\.[0-9]+)?")
_LIMIT_BYTES, _LONGEST_JOB = 1 << 20, 128
# Each job repeats all of its GPU's series.
_MOST_JOBS = 64
# The key is a GPU's number, or that and the id of a MIG instance, such as "2.7".
Jobs: TypeAlias = dict[str, list[str]]


def jobs_of_processes(machine: Machine) -> Jobs:
    root = sysroot()
    return {str(gpu.index): [job for pid in gpu.processes or () if (job := job_of(root, pid))] for gpu in machine.gpus}


def _read_jobs(file: Path) -> list[str]:
    """Return the lines of a mapping file as labels."""
    # A link could publish a file that only the monitor may read, and a pipe would block.
    with open(file, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as stream:
        text = as_text(stream.read(_LIMIT_BYTES + 1) or b"", str(file), _LIMIT_BYTES, "a list of jobs")
    jobs = list(dict.fromkeys(printable(job[:_LONGEST_JOB]) for job in map(str.strip, text.splitlines()) if job))
    if len(jobs) > _MOST_JOBS:
        evidence = f"It lists {len(jobs):,} jobs, and the limit is {_MOST_JOBS}."
        raise bad_usage(str(file), evidence, "Let the epilog remove each job that ends.")
    return jobs


def jobs_in_folder(folder: str) -> tuple[Jobs, list[Finding]]:
    """Read dcgm-exporter's mapping files. Also return a warning for each that cannot be used."""
    jobs, warnings = Jobs(), list[Finding]()

    def warn(path: object, evidence: str, fix: str) -> None:
        warnings.append(Finding("job-mapping-unread", "warn", str(path), f"{evidence} No job is taken from it.", fix))

    try:
        names = sorted(filter(_FILE_NAME.fullmatch, os.listdir(folder)))
    except OSError as error:
        names = []
        warn(folder, f"It cannot be listed: {error.strerror}.", "Name the folder that the prolog writes to.")
    for name in names:
        file = Path(folder, name)
        try:
            jobs[name] = _read_jobs(file)
        except FileNotFoundError:
            # An epilog has just removed it.
            continue
        except OSError as error:
            warn(file, f"It cannot be read: {error.strerror}.", "Make it a plain file that all may read, not a link.")
        except LinproofError as error:
            warn(file, error.findings[0].evidence, error.findings[0].fix)
    return jobs, warnings


def with_jobs(points: Iterable[Point], jobs: Jobs) -> Iterator[Point]:
    """Repeat each of dcgm-exporter's series for each job on its GPU, and add `linproof_gpu_job`.

    linproof's own series get no such label, so that a job's start or end restarts no alert.
    """
    # The series of a whole board get the jobs of its MIG instances too.
    merged: dict[str, dict[str, None]] = {}
    for key, its_jobs in jobs.items():
        for owner in (key, key.partition(".")[0]):
            merged.setdefault(owner, {}).update(dict.fromkeys(its_jobs))
    for point in points:
        metric, labels, value = point
        key = ".".join(labels[name] for name in ("gpu", "GPU_I_ID") if name in labels)
        labelled = [labels | {_LABEL: job} for job in list(merged.get(key, ()))[:_MOST_JOBS]]
        if labelled and metric.name.startswith("DCGM_"):
            yield from (Point(metric, each, value) for each in labelled)
            continue
        yield point
        if metric.name == "linproof_gpu_up":
            yield from (Point(_JOB, each, 1) for each in labelled)
