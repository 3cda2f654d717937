"""The doctor's findings on files, without a process of its own."""

from linproof.core.logs import read_blocks
from linproof.doctor.examination import examine
from linproof.doctor.papers import Papers


def diagnose(*paths):
    papers = Papers()
    for path in paths:
        papers.add(str(path), read_blocks(str(path)))
    return examine(papers).diagnoses


def ids(diagnoses, severity="fail"):
    return sorted(each.id for each in diagnoses if each.severity == severity)
