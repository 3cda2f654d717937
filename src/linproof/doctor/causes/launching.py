"""Faults that keep a launcher from starting the ranks."""

from collections.abc import Iterator

from linproof.doctor.diagnosis import Diagnosis, advice, cause, guess
from linproof.doctor.facts import Facts
from linproof.doctor.fixes import in_brackets, launch_of, launch_with, per_node, request_for


def too_few_slots(facts: Facts) -> Iterator[Diagnosis]:
    seen, launch = facts.seen("no-slots"), facts.launch
    allocation = facts.batch_script.allocation if facts.batch_script else None
    slots = (launch and sum(launch.hosts.values())) or (allocation and allocation.tasks) or None
    ranks = facts.ranks or facts.number("ranks", "no-slots")
    if not seen:
        if (facts.has_log and not facts.died) or not (launch and slots and ranks and ranks > slots):
            return
        # Hydra reuses its hosts in turn, and srun counts cores and not tasks.
        has_spare_cores = facts.launcher == "srun" and allocation and allocation.has_spare_cores
        by_mapping = launch.args.has("ppn", "npernode", "N") and launch.hosts
        lenient = "oversubscribe" in facts.script_text.lower() or facts.launcher == "Hydra"
        if lenient or has_spare_cores or by_mapping or launch.args.has("overcommit", "hostfile", "machinefile"):
            return
    why = f"The job asks for more ranks{in_brackets(ranks)} than its hosts have slots{in_brackets(slots)}."
    fix = "Ask the scheduler for as many tasks as ranks, or give each host its slots: `HOST slots=N` in the host file."
    if ranks:
        each = per_node(facts, ranks)
        if launch and launch.hosts:
            hosts = ",".join(f"{host}:{each}" for host in launch.hosts)
            fix = f"Give each host its slots: {launch_with(launch, f'-H {hosts}', instead_of='H|hosts?')}"
        elif allocation:
            fix = f"Write: {request_for(facts, each)}"
            if slots and slots > (facts.nodes or 1):
                fix += f" Or start only as many ranks as there are slots: {launch_of(launch, slots)}"
        elif launch and launch.args.has("hostfile", "machinefile"):
            fix = f"Write `HOST slots=N` for each host in the host file, so that they add up to {ranks}."
        elif launch:
            fix = f"Open MPI counts cores, not threads. Start fewer, or: {launch_with(launch, '--oversubscribe')}"
    proofs = (seen or facts.died, facts.launch_quotes, facts.directives("select|nodes|tasks|-n"))
    yield (cause if seen or not facts.has_log else guess)("not-enough-slots", why, fix, *proofs)


def as_root(facts: Facts) -> Iterator[Diagnosis]:
    if seen := facts.seen("as-root"):
        fix = f"Run as an ordinary user (docker run --user), or: {launch_with(facts.launch, '--allow-run-as-root')}"
        yield cause("run-as-root", "Open MPI's launcher refuses to run as root.", fix, seen, facts.launch_quotes)


def remote_launch(facts: Facts) -> Iterator[Diagnosis]:
    hosts = facts.values("host", "ssh-unreachable") or list(facts.launch.hosts if facts.launch else ())[1:]
    host = hosts[0] if hosts else "HOST"
    failed = facts.seen("daemon-failed", "daemon-lost")
    if seen := facts.seen("daemon-not-found"):
        why = "The launcher's daemon cannot start on another node: a shell there does not find this MPI."
        daemon = facts.value("daemon", "daemon-not-found") or "orted"
        fix = (
            "Install the same MPI at the same path on every node, and call mpirun by its full path, "
            f"or with --prefix. Check with: ssh {host} which {daemon}"
        )
    elif seen := facts.seen("ssh-refused"):
        why = "The launcher cannot log in to another node without a password or a prompt."
        fix = f"Set up keys and known hosts until this works: ssh -o BatchMode=yes {host} true (ssh-copy-id {host})"
    elif seen := facts.seen("ssh-unreachable"):
        why = f"The launcher cannot reach {host}: the name does not resolve, or no sshd answers there."
        fix = f"Correct the host list or /etc/hosts, and start sshd, until this works: ssh {host} true"
    elif seen := facts.seen("ssh-missing"):
        why, fix = "The launcher finds no ssh to start its daemons with.", "Install an ssh client (openssh-client)."
    elif seen := facts.seen("daemon-failed"):
        why = "The launcher could not start its daemon on another node."
        fix = f"Check that `ssh {host} mpirun --version` prints this MPI's version with no prompt. Check the firewall."
    else:
        if failed and not facts.finished:
            why = "The launcher lost its daemon on another node: the node died, or the daemon could not connect back."
            yield advice("daemon-lost", why, "Look at that node's dmesg and firewall.", failed)
        return
    yield cause("remote-launch-failed", why, fix, seen, failed, facts.launch_quotes)


def no_program(facts: Facts) -> Iterator[Diagnosis]:
    if seen := facts.seen("no-program"):
        fix = "Give its full path, which must exist on every node and inside any container, and run: chmod +x PROGRAM"
        why = "The launcher cannot find or execute the program."
        yield guess("program-missing", why, fix, seen, facts.launch_quotes)


def out_of_time(facts: Facts) -> Iterator[Diagnosis]:
    if seen := facts.seen("time-limit"):
        why = "The scheduler ended the job at its time limit: it hung, or needed longer."
        fix = "If the log shows progress up to the end, ask for more time. If not, run again with NCCL_DEBUG=INFO."
        yield guess("time-limit", why, fix, seen)


RULES = (too_few_slots, as_root, remote_launch, no_program, out_of_time)
