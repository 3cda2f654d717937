"""Ranks that have no GPU, or share one."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from linproof.core.text import count_of
from linproof.doctor.causes.script_faults import quoting, rank_variable
from linproof.doctor.diagnosis import Diagnosis, advice, cause, guess
from linproof.doctor.facts import Facts
from linproof.doctor.fixes import launch_of, launch_with, own_gpu_each, problem_for, request_for, with_option
from linproof.doctor.patterns import Match, Quote

# Ways to put several ranks on a GPU on purpose.
_SHARES_ON_PURPOSE = re.compile(r"cuda-mps|CUDA_MPS|ranks-per-gpu|ntasks-per-gpu|\$\(\([^)]{0,80}[%/]|gmx|namd|\blmp")


def no_gpu(facts: Facts) -> Iterator[Diagnosis]:
    missing = facts.seen("no-device", "no-driver", "step-without-gpus")
    # Scripts for CPUs call nvidia-smi too, just to describe the node.
    if not facts.seen("banner") or facts.matrix_on_gpus:
        missing += facts.seen("no-smi")
    # CUDA also reports an insufficient driver when there is no driver at all.
    maybe_missing = missing or facts.seen("driver-insufficient")
    predicted = not facts.has_log and facts.script_needs_gpus
    without_gpus = [each for each in facts.containers if not each.has_gpus]
    any_has_gpus = len(without_gpus) < len(facts.containers)
    runs_image = facts.containers or re.search("enroot|container-image", facts.script_text)
    allocation = facts.allocation
    if seen := facts.seen("no-container-toolkit"):
        fix = "Install nvidia-container-toolkit. For Docker: nvidia-ctk runtime configure --runtime=docker; restart it."
        yield cause("container-without-gpus", "The host lacks NVIDIA's tools for passing GPUs in.", fix, seen)
    elif seen := facts.seen("host-without-driver"):
        fix = "Make `nvidia-smi` work on the host itself: install the driver, or load it with `modprobe nvidia`."
        yield cause("no-gpu", "The host has no NVIDIA driver loaded, so it has no GPU to pass in.", fix, seen)
    elif without_gpus and (maybe_missing or (predicted and not any_has_gpus)):
        option = "--gpus all" if without_gpus[0].args.tool == "docker" else "--nv"
        option = "--device nvidia.com/gpu=all" if "podman " in without_gpus[0].command else option
        fix = f"Run: {with_option(without_gpus[0].command, 'run|exec|shell', option)}"
        why = f"The container is started without {option}, so it has neither GPUs nor their driver."
        yield cause("container-without-gpus", why, fix, maybe_missing, [without_gpus[0].quote])
    elif maybe_missing and (hidden := facts.variable("NVIDIA_VISIBLE_DEVICES")) in ("void", "none", ""):
        why = f"NVIDIA_VISIBLE_DEVICES={hidden} keeps the GPUs out of the container."
        yield cause("container-without-gpus", why, "Write: export NVIDIA_VISIBLE_DEVICES=all", maybe_missing)
    elif allocation and not allocation.asks_for_gpus and (missing or (maybe_missing and not facts.seen("driver"))):
        yield _not_requested(facts, maybe_missing)
    elif allocation and not allocation.asks_for_gpus and predicted and not allocation.whole_nodes:
        yield _not_requested(facts, [])
    elif facts.finished or not missing:
        return
    elif facts.seen("container-banner", "in-container") or (facts.seen("no-driver", "no-smi") and runs_image):
        fix = "Give it GPUs: docker run --gpus all, apptainer exec --nv, or NVIDIA_VISIBLE_DEVICES=all for Enroot."
        yield cause("container-without-gpus", "The container sees no GPU driver.", fix, missing)
    elif facts.seen("step-without-gpus") or (facts.seen("srun-output") and not allocation):
        yield _not_requested(facts, missing)
    else:
        why = "The program finds no GPU, and the files do not show why."
        fix = "Run nvidia-smi and `echo $CUDA_VISIBLE_DEVICES` in place of the program. Give the doctor the script too."
        yield cause("no-gpu", why, fix, missing)


def _not_requested(facts: Facts, seen: list[Match]) -> Diagnosis:
    each = facts.ranks_per_node or (facts.allocation and facts.allocation.tasks_per_node) or min(facts.ranks or 1, 4)
    request = request_for(facts, each, each, facts.nodes or math.ceil((facts.ranks or 1) / each))
    fix = "Drop --gres=none from srun." if "gres=none" in facts.script_text else f"Write: {request}"
    why = "The scheduler is not asked for GPUs, so the tasks see none, even on a node that has some."
    return cause("gpu-not-requested", why, fix, seen, facts.directives("."))


def _chooses_badly(facts: Facts) -> bool:
    return any(quoting(facts)) or any(rank_variable(facts))


def _sharing(facts: Facts) -> list[Match]:
    """Return the lines of the log that show two ranks on one GPU."""
    users: defaultdict[tuple[str, ...], dict[str, Match]] = defaultdict(dict)
    # If each task sees only one GPU, all of them call it number 0.
    wrapped = "VISIBLE_DEVICES=$" in facts.script_text and not _chooses_badly(facts)
    for host, ranks in facts.rank_gpus.items():
        for rank, each in ranks.items():
            renumbered = facts.isolates_gpus or (wrapped and not re.search("lrank|VISIBLE_DEVICES", each.quote.text))
            is_comparable = not renumbered and (host or not facts.several_nodes)
            if gpu := each.values.get("bus") or (each.values.get("index") if is_comparable else None):
                users[host, gpu][str(rank)] = each
    for each in facts.seen("rank-in-communicator"):
        users[each.values["host"], each.values["bus"], each.values["id"]][each.values["rank"]] = each
    # A process works where it holds the most memory: it may have a small context on other GPUs too.
    by_memory = sorted(facts.seen("gpu-process"), key=lambda each: each.number("mib") or 0)
    processes = {each.values["pid"]: each for each in by_memory}
    if len(facts.values("index", "gpu-process")) < len(processes) or facts.numbers("mib", "gpu-process"):
        for pid, each in processes.items():
            users[each.values["index"], each.values["program"]][pid] = each
    shared = [each for ranks in users.values() if len(ranks) > 1 for each in ranks.values()]
    return facts.seen("duplicate-gpu") or shared


def _pinned_together(facts: Facts) -> list[Quote]:
    """Return the lines of a script that put several ranks on one GPU."""
    quotes = []
    for script in facts.scripts:
        for command in script.commands:
            listed = re.search(r"--gpu-affinity[ =]([\d:]+)|map_gpu:([\d,]+)", command.raw)
            gpus = re.split("[:,]", listed[1] or listed[2])[: facts.ranks_per_node] if listed else []
            is_fixed = re.fullmatch(r"\d+", facts.variable("CUDA_VISIBLE_DEVICES") or "") and len(facts.launches) == 1
            if len(set(gpus)) < len(gpus) or (is_fixed and re.search(r"CUDA_VISIBLE_DEVICES=.?\d", command.raw)):
                quotes.append(script.quote(command.line))
    is_chosen_by_rank = re.search("VISIBLE_DEVICES=.?[$]", facts.script_text)
    return quotes if (facts.ranks_per_node or 1) > 1 and not is_chosen_by_rank else []


def ranks_against_gpus(facts: Facts) -> Iterator[Diagnosis]:
    seen = [each for each in facts.seen("not-enough-gpus") if each.values.get("gpus") != "0"]
    shared, pinned = _sharing(facts), _pinned_together(facts)
    gpus = facts.gpus_per_node
    ranks = max(facts.numbers("ranks", "not-enough-gpus"), default=facts.ranks_per_node)
    on_purpose = _SHARES_ON_PURPOSE.search(facts.script_text)
    is_busy = facts.seen("gpu-busy") and (ranks or 1) > 1
    symptoms = seen or facts.seen("bad-ordinal", "no-device", "gpu-busy") or shared
    if seen or (gpus and ranks and ranks * facts.gpus_per_rank > gpus):
        why, fix = "A node runs more ranks than it has GPUs.", _one_rank_a_gpu(facts, gpus, ranks)
        if gpus and ranks:
            why = f"A node runs {count_of(ranks, 'rank')}, and has {count_of(gpus, 'GPU')} for them."
        if facts.gpus_per_rank > 1:
            why, fix = f"{why} Each takes {facts.gpus_per_rank}.", f"Give the program -g 1 -t 1. {fix}"
        proofs = (symptoms, facts.launch_quotes, facts.gpu_quotes)
        # nvidia-smi's output beside a run on CPUs proves nothing.
        asked = facts.allocation and facts.allocation.gpus_per_node
        must_fail = facts.seen("gpu-memory-full") or (not facts.has_log and (asked or facts.script_needs_gpus))
        if seen or (must_fail and not on_purpose) or (symptoms and not (facts.finished and on_purpose)):
            yield cause("more-ranks-than-gpus", why, fix, *proofs)
        elif not on_purpose and (asked or facts.matrix_on_gpus):
            if facts.died:
                yield guess("more-ranks-than-gpus", why, fix, facts.died, *proofs)
            yield advice("more-ranks-than-gpus", why, fix, *proofs)
    elif facts.seen("duplicate-gpu") or ((shared or pinned or is_busy) and not on_purpose):
        idle = f", though the node has {gpus}" if gpus else ""
        fix = f"Give each rank its own{'' if gpus else ', with no more ranks a node than GPUs'}: {own_gpu_each(facts)}"
        if _chooses_badly(facts):
            fix = "Correct the script as shown above."
        elif ranks and "gpu-affinity" in facts.script_text:
            fix = f"Write: --gpu-affinity {':'.join(map(str, range(min(ranks, 64))))}"
        elif pinned and "VISIBLE_DEVICES" in pinned[0].text:
            fix = f"Drop the setting on line {pinned[0].line}. {fix}"
        yield cause("ranks-share-one-gpu", f"Several ranks use the same GPU{idle}.", fix, symptoms, pinned)
    elif (missing := facts.seen("bad-ordinal")) and not facts.isolates_gpus:
        why = "A rank asks for a GPU number that it cannot see: it has fewer GPUs than the node has ranks."
        fix = "Start one rank for each GPU of `nvidia-smi -L`. If each rank sees only one GPU, it must use number 0."
        if gpus and ranks:
            why = f"A rank asks for a GPU number that it cannot see, though {gpus} GPUs are enough for {ranks} ranks."
            fix = f"Choose the GPU by the rank on its node, not in the job: {own_gpu_each(facts)}"
        kind = "wrong-local-rank-variable" if gpus and ranks else "more-ranks-than-gpus"
        yield (guess if gpus and ranks else cause)(kind, why, fix, missing, facts.launch_quotes)


def _one_rank_a_gpu(facts: Facts, gpus: int | None, ranks: int | None) -> str:
    if not gpus:
        return "Start one rank for each GPU that `nvidia-smi -L` lists, and make P x Q their number."
    total = gpus * (facts.nodes or 1)
    start = request_for(facts, gpus) if facts.allocation else launch_of(facts.launch, total)
    if not facts.allocation and facts.launch and facts.launch.args.has("hostfile", "machinefile", "f"):
        option = "-ppn" if facts.launcher == "Hydra" else "-N"
        start = launch_with(facts.launch, f"{option} {gpus}", instead_of="n|np|N|ppn")
    fix = f"Start {count_of(gpus, 'rank')} a node: {start}"
    if facts.allocation and facts.launch and facts.launch.args.has("n", "np", "ntasks"):
        fix += f" and {launch_of(facts.launch, total)}"
    fix += f". Then set {problem_for(facts, total)}." if facts.problem else "."
    return fix + (f" Or ask for {ranks} GPUs a node." if facts.allocation and ranks else "")


def hidden_peers(facts: Facts) -> Iterator[Diagnosis]:
    seen = facts.seen("ipc-failed") or (facts.seen("peer-unreachable", "bad-ordinal") if facts.isolates_gpus else [])
    if seen and (facts.isolates_gpus or not facts.seen("gpu-memory-full")):
        gpus = facts.gpus_per_node or facts.ranks_per_node or "N"
        why = "Each task sees only its own GPU, so it cannot open the memory of its peers through CUDA IPC."
        change = f"Ask with --gpus-per-node={gpus} in place of --gpus-per-task, or add --gpu-bind=none"
        if any(each.args.has("gpu-bind") for each in facts.launches) or facts.directives("gpu-bind"):
            change = "Write --gpu-bind=none"
        fix = f"{change}, and let each rank choose its GPU by $SLURM_LOCALID."
        if not facts.isolates_gpus:
            why = "A rank cannot open a peer's GPU memory through CUDA IPC: most often it cannot see that GPU."
            fix = f"Let every rank see all of the node's GPUs. Containers need --ipc=host. Under Slurm: {fix}"
        proofs = (seen, facts.directives("gpus-per-task|gpu-bind"), facts.launch_quotes)
        yield cause("gpu-isolation-breaks-ipc", why, fix, *proofs)


RULES = (no_gpu, ranks_against_gpus, hidden_peers)
