"""Running a workload on this machine."""

from linproof.core.children import Children
from linproof.launch.targets import Place


def measurements_of(workload, *gpus):
    made = []
    with Children() as children:
        child = workload.start(Place(hosts=("here",), gpus=gpus), children, made.append)
        children.serve_until(lambda: child.is_gone)
    return made
