"""What a job script requests and starts. It is read as its author meant it, with pasted characters corrected."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile, takewhile
from typing import NamedTuple

from linproof.doctor.allocation import Allocation, allocation_of, known_product
from linproof.doctor.command_line import CommandLine, read_options, whole_number
from linproof.doctor.patterns import Quote, quote_of
from linproof.doctor.shell import Command, Word, split_script

DIRECTIVE = re.compile(r"[ \t]*#(SBATCH|PBS|BSUB|\$)[ \t\xa0](.*)")
LAUNCHER = re.compile(r"(?:mpirun|mpiexec)(?:[._](?:hydra|openmpi|mpich|rsh))?|orterun|prterun|srun|jsrun|aprun")
SHELL = re.compile(r"(?:ba|da|z)?sh")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_STARTS_A_JOB = re.compile(
    rf"(?<![\w.-])(?:{LAUNCHER.pattern}|docker|podman|apptainer|singularity|enroot|hpl\.sh)(?!\S)"
)
_RUNTIMES = dict.fromkeys(("docker", "nvidia-docker", "podman"), "docker")
_RUNTIMES |= dict.fromkeys(("apptainer", "singularity"), "apptainer")
_ACTIONS = {"docker": ("run",), "apptainer": ("run", "exec", "shell")}
# These commands may name a program, but do not run it.
_NOT_RUNNING = re.compile(r"echo|printf|which|type|command|ldd|ls|grep|man|alias|module|ml|cat|\[\[?|test|chmod|cp|ln")
_HPL = re.compile(r"xhpl(?!_?cg)\S*|hpl(?:-mxp|-ai)?\.sh|run_linpack\S*|hpcc|(?:run_)?rochpl")
_HOUSEKEEPING = re.compile(r"hostname|nvidia-smi|ip|env|true|mkdir|cp|rm|echo|date|nproc|ibstat|free|lscpu|ulimit")
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u201e\xa0\u2010\u2011\u2212", '\'\'""" ---', "\u200b")
_NODE_FILE = r"\"?\$\{?PBS_NODEFILE\}?\"?"
_LINES_OF_NODE_FILE = re.compile(rf"(?:\$\(|`) ?(?:wc -l ?< ?{_NODE_FILE}|cat {_NODE_FILE} ?\| ?wc -l) ?[)`]")
_DEEPEST_SHELL = 3
_MOST_LAUNCHES = 50
_LONGEST_VALUE = 500


def retyped(text: str) -> str:
    """Replace typographic characters. A long dash becomes `--`, or `-` before a letter or an option such as `np`."""
    text = re.sub("-?[\u2013\u2014]-?(?=(?:np|ppn|genv|[A-Za-z])\\b(?!-))", "-", text.translate(_PLAIN))
    return re.sub("-?[\u2013\u2014]-?", "--", text)


def base_name(word: Word) -> str:
    return word.text.rpartition("/")[2]


def starts_a_job(command: Command) -> bool:
    return bool(_STARTS_A_JOB.search(command.raw))


def is_hpl(words: Sequence[Word]) -> bool:
    return any(_HPL.fullmatch(part.rpartition("/")[2]) for word in words for part in re.split(r"[\s;]", word.text))


class Container(NamedTuple):
    args: CommandLine
    command: str
    quote: Quote
    has_gpus: bool


class Launch(NamedTuple):
    args: CommandLine
    command: Command
    quote: Quote
    # The job's allocation, changed by srun's own options.
    allocation: Allocation | None
    ranks: int | None
    # The slots of each host.
    hosts: dict[str, int]
    nodes: int | None
    ranks_per_node: int | None


class Script:
    def __init__(self, name: str, text: str, *, typed: bool = False) -> None:
        """`typed` is true if the commands were found at a prompt in a log."""
        self.name, self.text, self.typed, self.lines = name, text, typed, text.split("\n")
        self._stripped = [line.strip() for line in self.lines]
        self.variables: dict[str, str] = {}
        self.launches: list[Launch] = []
        self.containers: list[Container] = []
        self.plain_commands: list[Command] = []
        self.directives: list[Quote] = []
        self.late_directives: list[Quote] = []
        self.request: CommandLine | None = None
        self.commands, self.documents = split_script(re.sub(r"\\[ \t]++(?:#.*)?$", r"\\", retyped(text), flags=re.M))
        self._read_directives()
        self._read_commands(self.commands, 0)
        for document in self.documents:
            if not self.launches and any(map(DIRECTIVE.match, document.text.split("\n"))):
                self._read_commands(split_script(document.text, document.line)[0], 1)

    def quote(self, line: int) -> Quote:
        return quote_of(self.name, line, self._stripped[min(line, len(self.lines)) - 1])

    @property
    def allocation(self) -> Allocation | None:
        return self.request and allocation_of(self.request)

    def _add_request(self, kind: str, words: Sequence[Word]) -> None:
        earlier = self.request.options if self.request and self.request.tool == kind else ()
        self.request = CommandLine(kind, earlier + read_options(kind, words).options, ())

    def _read_directives(self) -> None:
        is_one_script = self.commands and not self.documents and self.text.count("#!/") == 1
        for number, line in enumerate(self.lines, 1):
            if not ((match := DIRECTIVE.match(line)) and (found := split_script(retyped(match[2]))[0])):
                continue
            is_late = match[1] == "SBATCH" and is_one_script and number > self.commands[0].line
            self._add_request(match[1], () if is_late else found[0].words)
            (self.late_directives if is_late else self.directives).append(self.quote(number))
        if allocation := self.allocation:
            known = {"SLURM_NTASKS": allocation.tasks, "SLURM_CPUS_PER_TASK": allocation.cores_per_task}
            known |= {"SLURM_NNODES": allocation.nodes, "SLURM_JOB_NUM_NODES": allocation.nodes}
            known |= {
                "SLURM_NTASKS_PER_NODE": allocation.tasks_per_node,
                "SLURM_GPUS_ON_NODE": allocation.gpus_per_node,
            }
            known |= {"PBS_NP": allocation.tasks, "LSB_DJOB_NUMPROC": allocation.tasks}
            self.variables = {name: str(value) for name, value in known.items() if value}

    def _resolved(self, word: Word) -> list[Word]:
        """Expand the known variables in a word. An unquoted variable may give several words."""
        if not word.expands or len(word.text) > _LONGEST_VALUE:
            return [word]

        def product(match: re.Match[str]) -> str:
            factors = [whole_number(self.variables.get(each.strip(), each.strip())) for each in match[1].split("*")]
            return str(known_product(*factors) or match[0])

        text = _LINES_OF_NODE_FILE.sub("${PBS_NP}", word.text)
        text = re.sub(r"\$(?:\{(\w+)(?::?[-=]\w*)?\}|(\w+))", lambda m: self.variables.get(m[1] or m[2], m[0]), text)
        text = re.sub(r"\$\(\(([\w* ]+)\)\)", product, text)[:_LONGEST_VALUE]
        parts = text.split() if re.fullmatch(r"\$\{?\w+\}?", word.raw) and "$(" not in text else []
        return [word._replace(text=part) for part in parts or [text]]

    def _read_commands(self, commands: Sequence[Command], depth: int) -> None:
        for command in takewhile(lambda _: len(self.launches) < _MOST_LAUNCHES, _rejoined(commands)):
            words = [part for word in command.words for part in self._resolved(word)]
            if _NOT_RUNNING.fullmatch(words[0].text):
                continue
            for word in words:
                if match := ASSIGNMENT.fullmatch(word.text):
                    self.variables[match[1]] = "$unknown" if command.nested else match[2]
            if words[0].text in ("for", "read", "unset"):
                self.variables |= dict.fromkeys((word.text for word in words[1:2]), "$unknown")
            else:
                self._read_command(command, words, depth)

    def _read_command(self, command: Command, words: list[Word], depth: int) -> None:
        launched = False
        for at, word in enumerate(words[:200]):
            name, after = base_name(word), words[at + 1 :]
            if ASSIGNMENT.match(word.text) or not after:
                continue
            if name in _RUNTIMES:
                action, *options = list(dropwhile(lambda each: re.match("-|container$", each.text), after)) or after
                if action.text in _ACTIONS[_RUNTIMES[name]] and len(self.containers) < _MOST_LAUNCHES:
                    self._add_container(read_options(_RUNTIMES[name], options), command, word.line)
            elif name in ("sbatch", "salloc"):
                self._add_request("SBATCH", after)
            elif LAUNCHER.fullmatch(name) and not launched:
                launched = True
                self._add_launch(read_options(name, after), command, word.line)
            elif SHELL.fullmatch(name) and after[1:] and after[0].text.endswith("c") and not launched:
                if depth < _DEEPEST_SHELL:
                    self._read_commands(split_script(after[1].text, after[1].line)[0], depth + 1)
                return
        if not launched:
            self.plain_commands.append(command._replace(words=tuple(words)))

    def _add_container(self, args: CommandLine, command: Command, number: int) -> None:
        devices = " ".join(args.values("runtime", "device")) + ("nvidia" if "nvidia-docker " in command.raw else "")
        # A variable may hold the option.
        unknown = bool(args.rest) and args.rest[0].text.startswith(("$", "-")) and len(args.rest) > 1
        by_variable = any(name.endswith(("APPTAINER_NV", "SINGULARITY_NV")) for name in self.variables)
        has_gpus = args.has("gpus", "nv", "nvccli", "rocm") or bool(re.search("nvidia|kfd", devices))
        hidden = unknown and not re.search(r"(?i)\$\{?\w*(?:cont|im|sif)", args.rest[0].raw)
        self.containers.append(Container(args, command.raw, self.quote(number), has_gpus or by_variable or hidden))

    def _add_launch(self, args: CommandLine, command: Command, number: int) -> None:
        if args.has("version", "V", "help") or (args.rest and _HOUSEKEEPING.fullmatch(base_name(args.rest[0]))):
            return
        launch = (self._srun if args.tool == "srun" else self._mpirun)(args, command, self.quote(number))
        # Options in a variable, or a second program after a colon, change the count.
        hidden = args.rest[1:] and re.fullmatch(r'"?\$\{?\w*(?i:opt|arg|flag|param).*|-.*', args.rest[0].raw)
        if hidden or any(word.text == ":" for word in args.rest) or args.has("app", "configfile", "multi-prog"):
            launch = launch._replace(ranks=None, ranks_per_node=None)
        self.launches.append(launch)

    def _srun(self, args: CommandLine, command: Command, quote: Quote) -> Launch:
        inherited = self.request.options if self.request and self.request.tool == "SBATCH" else ()
        if args.has("ntasks-per-node") and not args.has("n", "ntasks"):
            inherited = tuple(option for option in inherited if option[0] not in ("n", "ntasks"))
        both = CommandLine("srun", inherited + args.options, ())
        allocation = allocation_of(both)
        counted = any("tasks" in name or name == "n" for name, _ in both.options)
        ranks = allocation.tasks or (allocation.nodes if inherited and not counted else None)
        per_node = allocation.tasks_per_node or (1 if ranks and not counted else None)
        return Launch(args, command, quote, allocation, ranks, {}, allocation.nodes, per_node)

    def _mpirun(self, args: CommandLine, command: Command, quote: Quote) -> Launch:
        allocation = self.allocation
        hosts: dict[str, int] = {}
        listed = ",".join(args.values("H", "host", "hosts"))
        for entry in filter(None, listed.split(",") if "$" not in listed else ()):
            host, _, slots = entry.partition(":")
            hosts[host] = hosts.get(host, 0) + (whole_number(slots) or 1)
        mapping = re.search(r"ppr:([0-9]+):node", args.value("map-by") or "")
        per_node = args.number("ppn", "npernode", "N", "perhost") or whole_number(mapping and mapping[1])
        from_file = args.has("hostfile", "machinefile", "f", "rankfile") or "$" in listed
        nodes = len(hosts) or (allocation.nodes if allocation else None if from_file else 1)
        ranks = args.number("n", "np")
        if args.tool == "jsrun":
            sets = args.number("n", "nrs")
            ranks = args.number("p", "np") or (sets and sets * (args.number("a", "tasks-per-rs") or 1))
            return Launch(args, command, quote, allocation, ranks, {}, nodes, None)
        if not args.has("n", "np"):
            if args.has("ppn", "npernode", "N", "perhost", "pernode") or "ppr" in (args.value("map-by") or ""):
                ranks = known_product(per_node, nodes)
            elif not from_file:
                ranks = sum(hosts.values()) or (allocation and allocation.slots) or None
        if ranks and per_node and not hosts and not allocation and from_file:
            nodes = math.ceil(ranks / per_node)
        if ranks and nodes:
            filled = min(max(hosts.values()), ranks) if hosts and sum(hosts.values()) == ranks else None
            per_node = min(per_node or filled or math.ceil(ranks / nodes), ranks)
        return Launch(args, command, quote, allocation, ranks, hosts, nodes, per_node)


def _rejoined(commands: Sequence[Command]) -> Iterator[Command]:
    """Join each line that starts with an option to the command before it."""
    words: list[Word] = []
    for command, following in zip(commands, [*commands[1:], None], strict=False):
        words += (word for word in command.words if word.text.strip() or not word.raw.startswith("\\"))
        if words and not (following and is_stray_option(following)):
            yield command._replace(words=tuple(word._replace(text=word.text.lstrip(" ")) for word in words))
            words = []


def is_stray_option(command: Command) -> bool:
    """Tell whether a command starts with an option, and is not a pattern of `case`."""
    return command.end not in ")|" and bool(re.match(r"--?[A-Za-z]", command.words[0].text))
