"""Whether each rank has a GPU, and one of its own."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from linproof.core.text import count_of
from linproof.doctor.causes import rank_command
from linproof.doctor.diagnosis import Diagnosis, advice, cause, guess
from linproof.doctor.facts import Facts
from linproof.doctor.patterns import Match, Quote
from linproof.doctor.remedies import launch_of, launch_with, own_gpu_each, problem_for, request_for, with_option

# Ways to put several ranks on a GPU on purpose.
_SHARES_ON_PURPOSE = re.compile(r"cuda-mps|CUDA_MPS|ranks-per-gpu|ntasks-per-gpu|\$\(\([^)]{0,80}[%/]|gmx|namd|\blmp")


def no_gpu(facts: Facts) -> Iterator[Diagnosis]:
    blind = facts.seen("no-device", "no-driver", "step-without-gpus")
    # Scripts for CPUs call nvidia-smi too, just to describe the node.
    if not facts.seen("banner") or facts.matrix_on_gpus:
        blind += facts.seen("no-smi")
    # CUDA calls a driver that is not there insufficient.
    maybe_blind = blind or facts.seen("driver-insufficient")
    foreseen = not facts.has_log and facts.script_needs_gpus
    closed = [each for each in facts.containers if not each.has_gpus]
    opened = len(closed) < len(facts.containers)
    grant = facts.grant
    if told := facts.seen("no-container-toolkit"):
        fix = "Install nvidia-container-toolkit. For Docker: nvidia-ctk runtime configure --runtime=docker; restart it."
        yield cause("container-without-gpus", "The host lacks NVIDIA's tools for passing GPUs in.", fix, told)
    elif told := facts.seen("host-without-driver"):
        fix = "Make `nvidia-smi` work on the host itself: install the driver, or load it with `modprobe nvidia`."
        yield cause("no-gpu", "The host has no NVIDIA driver loaded, so it has no GPU to pass in.", fix, told)
    elif closed and (maybe_blind or (foreseen and not opened)):
        option = "--gpus all" if closed[0].line.tool == "docker" else "--nv"
        option = "--device nvidia.com/gpu=all" if "podman " in closed[0].command else option
        fix = f"Run: {with_option(closed[0].command, 'run|exec|shell', option)}"
        why = f"The container is started without {option}, so it has neither GPUs nor their driver."
        yield cause("container-without-gpus", why, fix, maybe_blind, [closed[0].quote])
    elif maybe_blind and (hidden := facts.variable("NVIDIA_VISIBLE_DEVICES")) in ("void", "none", ""):
        why = f"NVIDIA_VISIBLE_DEVICES={hidden} keeps the GPUs out of the container."
        yield cause("container-without-gpus", why, "Write: export NVIDIA_VISIBLE_DEVICES=all", maybe_blind)
    elif grant and not grant.asks_for_gpus and (blind or (maybe_blind and not facts.seen("driver"))):
        yield _not_requested(facts, maybe_blind)
    elif grant and not grant.asks_for_gpus and foreseen and not grant.whole_nodes:
        yield _not_requested(facts, [])
    elif facts.finished or not blind:
        return
    elif facts.seen("container-banner", "in-container") or (facts.seen("no-driver", "no-smi") and _runs_image(facts)):
        fix = (
            "Start it with GPUs: docker run --gpus all, apptainer exec --nv, or NVIDIA_VISIBLE_DEVICES=all for Enroot."
        )
        yield cause("container-without-gpus", "The container sees no GPU driver.", fix, blind)
    elif facts.seen("step-without-gpus") or (facts.seen("srun-spoke") and not grant):
        yield _not_requested(facts, blind)
    else:
        why = "The program finds no GPU, and the files do not show why."
        fix = "Run nvidia-smi and `echo $CUDA_VISIBLE_DEVICES` as the program is run. Give the doctor the script too."
        yield cause("no-gpu", why, fix, blind)


def _runs_image(facts: Facts) -> bool:
    return bool(facts.containers or re.search("enroot|container-image", facts.script_text))


def _not_requested(facts: Facts, told: list[Match]) -> Diagnosis:
    each = facts.ranks_per_node or (facts.grant and facts.grant.tasks_per_node) or min(facts.ranks or 1, 4)
    request = request_for(facts, each, each, facts.nodes or math.ceil((facts.ranks or 1) / each))
    fix = "Drop --gres=none from srun." if "gres=none" in facts.script_text else f"Write: {request}"
    why = "The scheduler is not asked for GPUs, so the tasks see none, even on a node that has some."
    return cause("gpu-not-requested", why, fix, told, facts.directives("."))


def _chooses_badly(facts: Facts) -> bool:
    return any(any(rule(facts)) for rule in rank_command.RULES)


def _sharing(facts: Facts) -> list[Match]:
    """Lines of the log that show two ranks on one GPU."""
    users: defaultdict[tuple[str, ...], dict[str, Match]] = defaultdict(dict)
    # Where each task is shown one GPU, all call theirs number 0.
    isolated = facts.grant and facts.grant.isolates_gpus
    wrapped = "VISIBLE_DEVICES=$" in facts.script_text and not _chooses_badly(facts)
    for host, ranks in facts.placed.items():
        for rank, each in ranks.items():
            renumbered = isolated or (wrapped and not re.search("lrank|VISIBLE_DEVICES", each.quote.text))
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
    """Lines of a script that send all ranks to one GPU."""
    quotes = []
    for script in facts.scripts:
        for command in script.commands:
            listed = re.search(r"--gpu-affinity[ =]([\d:]+)|map_gpu:([\d,]+)", command.raw)
            gpus = re.split("[:,]", listed[1] or listed[2])[: facts.ranks_per_node] if listed else []
            is_fixed = re.fullmatch(r"\d+", facts.variable("CUDA_VISIBLE_DEVICES") or "") and len(facts.launches) == 1
            if len(set(gpus)) < len(gpus) or (is_fixed and re.search(r"CUDA_VISIBLE_DEVICES=.?\d", command.raw)):
                quotes.append(script.quote(command.line))
    return (
        quotes if (facts.ranks_per_node or 1) > 1 and not re.search("VISIBLE_DEVICES=.?[$]", facts.script_text) else []
    )


def ranks_against_gpus(facts: Facts) -> Iterator[Diagnosis]:
    told = [each for each in facts.seen("not-enough-gpus") if each.values.get("gpus") != "0"]
    shared, pinned = _sharing(facts), _pinned_together(facts)
    gpus = facts.gpus_per_node
    ranks = max(facts.numbers("ranks", "not-enough-gpus"), default=facts.ranks_per_node)
    on_purpose = _SHARES_ON_PURPOSE.search(facts.script_text)
    symptoms = told or facts.seen("bad-ordinal", "no-device", "gpu-busy") or shared
    isolated = facts.grant and facts.grant.isolates_gpus
    if told or (gpus and ranks and ranks * facts.gpus_per_rank > gpus):
        why, fix = "A node runs more ranks than it has GPUs.", _one_rank_a_gpu(facts, gpus, ranks)
        if gpus and ranks:
            why = f"A node runs {count_of(ranks, 'rank')}, and has {count_of(gpus, 'GPU')} for them."
        if facts.gpus_per_rank > 1:
            why, fix = f"{why} Each takes {facts.gpus_per_rank}.", f"Give the program -g 1 -t 1. {fix}"
        proofs = (symptoms, facts.launch_quotes, facts.gpu_quotes)
        # nvidia-smi's output beside a run on CPUs proves nothing.
        asked = facts.grant and facts.grant.gpus_per_node
        doomed = not on_purpose and (
            facts.seen("gpu-memory-full") or (not facts.has_log and (asked or facts.script_needs_gpus))
        )
        if told or doomed or (symptoms and not (facts.finished and on_purpose)):
            yield cause("more-ranks-than-gpus", why, fix, *proofs)
        elif not on_purpose and (asked or facts.matrix_on_gpus):
            if facts.died:
                yield guess("more-ranks-than-gpus", why, fix, facts.died, *proofs)
            yield advice("more-ranks-than-gpus", why, fix, *proofs)
    elif facts.seen("duplicate-gpu") or (
        (shared or pinned or (facts.seen("gpu-busy") and (ranks or 1) > 1)) and not on_purpose
    ):
        idle = f", though the node has {gpus}" if gpus else ""
        fix = f"Give each rank its own{'' if gpus else ', with no more ranks a node than GPUs'}: {own_gpu_each(facts)}"
        if _chooses_badly(facts):
            fix = "Correct the script as shown above."
        elif ranks and "gpu-affinity" in facts.script_text:
            fix = f"Write: --gpu-affinity {':'.join(map(str, range(min(ranks, 64))))}"
        elif pinned and "VISIBLE_DEVICES" in pinned[0].text:
            fix = f"Drop the setting on line {pinned[0].line}. {fix}"
        yield cause("ranks-share-one-gpu", f"Several ranks land on the same GPU{idle}.", fix, symptoms, pinned)
    elif (missing := facts.seen("bad-ordinal")) and not isolated:
        why = "A rank asks for a GPU number that it cannot see: it has fewer GPUs than the node has ranks."
        fix = "Start one rank for each GPU of `nvidia-smi -L`. Where each rank is shown one GPU, it must use number 0."
        if gpus and ranks:
            why = f"A rank asks for a GPU number that it cannot see, though {gpus} GPUs are enough for {ranks} ranks."
            fix = f"Choose the GPU by the rank on its node, not in the job: {own_gpu_each(facts)}"
        kind = "wrong-local-rank-variable" if gpus and ranks else "more-ranks-than-gpus"
        yield (guess if gpus and ranks else cause)(kind, why, fix, missing, facts.launch_quotes)


def _one_rank_a_gpu(facts: Facts, gpus: int | None, ranks: int | None) -> str:
    if not gpus:
        return "Start one rank for each GPU that `nvidia-smi -L` lists, and make P x Q their number."
    total = gpus * (facts.nodes or 1)
    start = request_for(facts, gpus) if facts.grant else launch_of(facts.launch, total)
    if not facts.grant and facts.launch and facts.launch.line.has("hostfile", "machinefile", "f"):
        start = launch_with(
            facts.launch, f"{'-ppn' if facts.launcher == 'Hydra' else '-N'} {gpus}", instead_of="n|np|N|ppn"
        )
    fix = f"Start {count_of(gpus, 'rank')} a node: {start}"
    if facts.grant and facts.launch and facts.launch.line.has("n", "np", "ntasks"):
        fix += f" and {launch_of(facts.launch, total)}"
    fix += f". Then set {problem_for(facts, total)}." if facts.problem else "."
    return fix + (f" Or ask for {ranks} GPUs a node." if facts.grant and ranks else "")


def hidden_peers(facts: Facts) -> Iterator[Diagnosis]:
    isolated = facts.grant and facts.grant.isolates_gpus
    told = facts.seen("ipc-failed") or (facts.seen("peer-unreachable", "bad-ordinal") if isolated else [])
    if told and (isolated or not facts.seen("gpu-memory-full")):
        gpus = facts.gpus_per_node or facts.ranks_per_node or "N"
        why = "Each task is shown only its own GPU, so it cannot open the memory of its peers through CUDA IPC."
        change = f"Ask with --gpus-per-node={gpus} in place of --gpus-per-task, or add --gpu-bind=none"
        if any(each.line.has("gpu-bind") for each in facts.launches) or facts.directives("gpu-bind"):
            change = "Write --gpu-bind=none"
        fix = f"{change}, and let each rank choose its GPU by $SLURM_LOCALID."
        if not isolated:
            why = "A rank cannot open a peer's GPU memory through CUDA IPC: most often it is not shown that GPU."
            fix = f"Show every rank all of the node's GPUs. Containers need --ipc=host. Under Slurm: {fix}"
        yield cause(
            "gpu-isolation-breaks-ipc", why, fix, told, facts.directives("gpus-per-task|gpu-bind"), facts.launch_quotes
        )


RULES = (no_gpu, ranks_against_gpus, hidden_peers)
