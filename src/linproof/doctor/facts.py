"""What the files show about the job, before any judgement. An unknown value is None."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from linproof.doctor.allocation import binary_size
from linproof.doctor.command_line import CommandLine, mpi_of, read_options, whole_number
from linproof.doctor.job_files import JobFiles
from linproof.doctor.job_scripts import scripts_of_job
from linproof.doctor.patterns import Match, Quote, message_names
from linproof.doctor.script import Launch, base_name, is_hpl
from linproof.hpl.dat import layout
from linproof.hpl.problem import Problem

# If the number of nodes is unknown, up to this many ranks are assumed to be on one node.
USUAL_RANKS_PER_NODE = 8
_ENDED_FROM_OUTSIDE = ("time-limit", "cancelled-on-request", "preempted", "node-failed", "hung-up")
# NVIDIA's HPL does not print the GPU's model, but its compute capability and multiprocessor count identify it.
_MODELS = {(80, 108): "A100", (80, 56): "A30", (90, 132): "H100 SXM", (90, 114): "H100 PCIe", (100, 148): "B200"}
_OPEN_MPI = re.compile(
    r"(?i)open-?mpi|hpc-?x|orterun|prterun|-mca |allow-run-as-root|report-bindings|oversubscribe| -x "
)
_HYDRA = re.compile(r"(?i)mpich|\bimpi\b|intel-?mpi|intel.{0,20}/mpi|mvapich|hydra|I_MPI_| -genv| --?ppn ")
_HIDES_LAUNCH = re.compile(r"\$\{?\w+\}?|\S+\.sh|flux|poe|(?:\S*/)?\w*(?:run|mpiexec)\w*")
_PRINTS_A_NUMBER = re.compile(r"nproc|ulimit -[a-z]|[^#=]{0,200} wc -l")
# The programs that take the problem from their options, and their names for N, NB, P and Q.
_PROBLEM_OPTIONS = {"(?:(?:mpi)?run_)?rochpl": ("N", "NB", "P", "Q"), r"\S*hpl.mxp\S*": ("n", "nb", "nprow", "npcol")}
# NVIDIA's xhpl_mxp is not on PATH, so a bare one is linproof's.
_OWN_MXP = re.compile(r"(?<!\S)(?:\S{0,200}linproof\S{0,200}/)?xhpl_mxp(?!\S)|--math[ =]mixed\b")
_NVIDIAS_PACKAGE = re.compile(r"hpc.benchmarks|hpl-mxp(?:\.sh|-linux)")
_GPU_WORK = re.compile(r"(?i)hpl\.sh|hpc-benchmarks|nvcr\.io|cuda|cupy|nvidia-smi|--nv\b|_perf\b|nccl|rochpl")


def _mpi_named_in(text: str) -> str | None:
    named = [name for name, pattern in (("Open MPI", _OPEN_MPI), ("Hydra", _HYDRA)) if pattern.search(text)]
    return named[0] if len(named) == 1 else None


def _importance(launch: Launch) -> tuple[bool, bool, int]:
    """Order the launches. The main one is that of HPL, or else the largest, or else the last."""
    return is_hpl(launch.args.rest), launch.ranks != 1, launch.ranks or 0


def _largest(ns: Iterable[int], nbs: Iterable[int], grids: Iterable[tuple[int, int]]) -> Problem:
    return Problem(max(ns), max(nbs), *max(grids, key=math.prod))


class Facts:
    def __init__(self, files: JobFiles) -> None:
        self.files, self.reports = files, files.reports
        self.has_log = any("log" in kinds for kinds in files.kinds.values())
        # A script alone does not show how it is submitted, and a log of several hosts disproves the default of one.
        self.scripts = scripts_of_job(files.scripts, use_defaults=self.has_log and len(self._hosts) < 2)
        # Their commands, without comments.
        self.script_text = "\n".join(command.raw for script in self.scripts for command in script.commands)
        self.script_needs_gpus = bool(_GPU_WORK.search(self.script_text))
        self.batch_script = next((script for script in self.scripts if script.request), None)
        self.containers = [container for script in self.scripts for container in script.containers]
        self.docker = next((each for each in self.containers if each.args.tool == "docker"), None)

        self.launches = [launch for script in self.scripts for launch in script.launches]
        launch = max(reversed(self.launches), key=_importance, default=None)
        self.launch, self.launcher = launch, self.family(launch)
        self.launch_quotes = [launch.quote] if launch else []
        self.runs_hpl = bool(launch and is_hpl(launch.args.rest))
        # The number of ranks that the launcher was asked to start.
        self.ranks = launch.ranks if launch else None
        self.allocation = (launch and launch.allocation) or (self.batch_script and self.batch_script.allocation) or None
        self.isolates_gpus = bool(self.allocation and self.allocation.isolates_gpus)

        self.is_recent_nvidia_hpl = max(self.numbers("version", "nvidia-hpl"), default=0) >= 23
        self.died = self.seen("job-died")
        is_cut_short = self.seen(*_ENDED_FROM_OUTSIDE) and not self.seen("end-of-tests", "benchmark-ended")
        # A benchmark ran to its end, and no launcher reported a dead rank.
        self.finished = bool(self.reports or self.seen("benchmark-ended")) and not (self.died or is_cut_short)

    def seen(self, *messages: str) -> list[Match]:
        assert message_names().issuperset(messages), messages
        return [each for message in messages for each in self.files.matches.get(message, ())]

    def values(self, name: str, *messages: str) -> list[str]:
        return list(dict.fromkeys(each.values[name] for each in self.seen(*messages) if name in each.values))

    def numbers(self, name: str, *messages: str) -> list[int]:
        return [number for each in self.seen(*messages) if (number := each.number(name)) is not None]

    def value(self, name: str, *messages: str) -> str | None:
        return next(iter(self.values(name, *messages)), None)

    def number(self, name: str, *messages: str) -> int | None:
        return next(iter(self.numbers(name, *messages)), None)

    def variable(self, name: str) -> str | None:
        """Return a variable's value in the main launch, or in a script that launches nothing, such as a wrapper."""
        places = [self.launch.variables] if self.launch else []
        places += (script.variables for script in self.scripts if not script.launches)
        return next((variables[name] for variables in places if name in variables), None)

    @cached_property
    def launch_is_hidden(self) -> bool:
        """Tell whether a variable, a script that was not given, or an unknown launcher may start the ranks."""
        commands = (command.words for script in self.scripts for command in script.plain_commands)
        return any(_HIDES_LAUNCH.fullmatch(words[0].text) and not is_hpl(words[:1]) for words in commands)

    @property
    def starts_one_process(self) -> bool:
        return self.ranks == 1 or bool(self.scripts and not self.launches and not self.launch_is_hidden)

    def directives(self, pattern: str) -> list[Quote]:
        return [quote for script in self.scripts for quote in script.directives if re.search(pattern, quote.text)]

    def family(self, launch: Launch | None) -> str | None:
        """Return "srun", "Open MPI", "Hydra", "jsrun" or "aprun", or "mpirun" if its MPI is unknown."""
        by_output = "Open MPI" if self.seen("open-mpi-output") else "Hydra" if self.seen("hydra-output") else None
        if launch is None:
            return by_output or ("srun" if self.seen("srun-output") else None)
        if launch.args.tool in ("srun", "jsrun", "aprun"):
            return launch.args.tool
        # A launcher's output is better evidence than the modules that a script loads.
        by_command = _mpi_named_in(launch.command.raw) or mpi_of(launch.args)
        return by_command or by_output or _mpi_named_in(self.script_text) or "mpirun"

    @cached_property
    def rank_gpus(self) -> dict[str, dict[int, Match]]:
        """Return the lines in which ranks name their GPU, by host and rank."""
        hosts: defaultdict[str, dict[int, Match]] = defaultdict(dict)
        for each in self.seen("rank-on-gpu"):
            hosts[each.values.get("host", "")].setdefault(each.number("rank") or 0, each)
        return dict(hosts)

    @cached_property
    def processes_of_hosts(self) -> dict[str, int]:
        """Return how many processes name their GPU on each host. One of nccl-tests lists a rank for each GPU."""
        return {
            host: len({each.values.get("pid", rank) for rank, each in ranks.items()})
            for host, ranks in self.rank_gpus.items()
            if host
        }

    @cached_property
    def _hosts(self) -> set[str]:
        return {host.partition(".")[0] for host in (*self.values("host", "host"), *self.rank_gpus) if host}

    @cached_property
    def nodes(self) -> int | None:
        asked = self.launch.nodes if self.launch else self.allocation and self.allocation.nodes
        return max(len(self._hosts), *self.numbers("nodes", "node-count"), asked or 0) or None

    @property
    def several_nodes(self) -> bool:
        # The log may come from only one of the nodes.
        return (self.nodes or 1) > 1 or bool(not self.launch and self.seen("over-the-network"))

    @cached_property
    def ranks_per_node(self) -> int | None:
        """Return the number of ranks on the fullest node."""
        shown = max(self.processes_of_hosts.values(), default=0)
        if self.launch and self.launch.ranks_per_node and (self.launch.nodes or 1) >= (self.nodes or 1):
            return max(self.launch.ranks_per_node, shown)
        if not shown and not self.launch and not self.several_nodes and self.problem:
            shown = self.problem.ranks if self.nodes or self.problem.ranks <= USUAL_RANKS_PER_NODE else 0
        return shown or None

    @cached_property
    def gpus_per_node(self) -> int | None:
        """Return the smallest GPU count that the node, the scheduler or the container allows."""
        counts = self.numbers("gpus", "gpu-count", "not-enough-gpus")
        # Each isolated task lists only its own.
        if not self.isolates_gpus:
            counts.append(max(self.numbers("index", "gpu-listed"), default=-1) + 1)
        counts += [*self.numbers("gpus", "gpus-in-view"), self._round_robin_gpus]
        counts += [each.count(",") + 1 for each in self.values("list", "gpus-in-view")]
        counts.append(whole_number(self.printed("nvidia-smi.* wc -l")) or 0)
        counts.append((self.allocation and self.allocation.gpus_per_node) or 0)
        # Of several containers, it is not known which runs the ranks.
        for container in self.containers if len(self.containers) == 1 else ():
            asked = (container.args.value("gpus") or "").strip("\"'")
            counts.append(asked.count(",") + 1 if re.fullmatch(r"device=[\d,]+", asked) else whole_number(asked) or 0)
        visible = self.variable("CUDA_VISIBLE_DEVICES") or ""
        # A single number may only select one GPU of several.
        counts.append(visible.count(",") + 1 if re.fullmatch(r"\d+(,\d+)+", visible) else 0)
        return min(filter(None, counts), default=None)

    @property
    def _round_robin_gpus(self) -> int:
        """Infer the GPU count, or return 0. With ranks 0 and 2 on one GPU, and 1 and 3 on another, it is 2."""
        pairs = [each for each in self.seen("duplicate-gpu") if "bus" in each.values]
        gaps = {abs((each.number("first") or 0) - (each.number("second") or 0)) for each in pairs}
        gpus = len(self.values("bus", "duplicate-gpu"))
        return gpus if gpus > 1 and gaps == {gpus} else 0

    def printed(self, command: str) -> str | None:
        """Return the number that a command of the script, such as `nproc`, printed on a line of its own."""
        lines = (line.strip() for script in self.scripts for line in script.lines)
        numbers = (each.text for each in self.files.log_lines if re.fullmatch(r"\d{1,12}|unlimited", each.text))
        pairs = zip(filter(_PRINTS_A_NUMBER.fullmatch, lines), numbers, strict=False)
        return next((number for line, number in pairs if re.fullmatch(command, line)), None)

    @property
    def gpus_per_rank(self) -> int:
        """Return the GPUs that each rank uses. nccl-tests use several with -g and -t."""
        for each in self.seen("gpus-of-a-rank"):
            return (each.number("threads") or 1) * (each.number("gpus") or 1)
        options = self._options_of(r"\w+_perf(?:_mpi)?")
        return (options.number("g", "ngpus") or 1) * (options.number("t", "nthreads") or 1)

    def _options_of(self, program: str) -> CommandLine:
        """Return the options of the job's program, if its name matches this pattern."""
        alone = [word for script in self.scripts for command in script.plain_commands for word in command.words]
        words = self.launch.args.rest if self.launch else alone
        at = next((at for at, word in enumerate(words) if re.fullmatch(program, base_name(word))), len(words))
        return read_options(program, words[at + 1 :])

    @property
    def gpu_quotes(self) -> list[Quote]:
        return self.directives("gpu|-G") or [each.quote for each in self.seen("gpu-listed", "gpu-count")[-1:]]

    @cached_property
    def gpu_name(self) -> str | None:
        names = self.values("name", "gpu-listed", "gpu-named")
        chips = zip(self.numbers("sm", "sm-version"), self.numbers("count", "sm-count"), strict=False)
        return names[0].strip() if names else next(filter(None, map(_MODELS.get, chips)), None)

    @cached_property
    def gpu_bytes(self) -> float | None:
        directives = " ".join(each.text for each in self.directives("."))
        asked = re.findall(r"(?i)\b(?:[ahv][12]00|mi\d+x?)\S{1,12}", directives)
        named = re.findall(r"(?i)(?<![a-z\d])(\d{2,3}GB)", self.gpu_name or " ".join(asked))
        sizes = self.values("size", "gpu-memory") or named
        return min(filter(None, map(binary_size, sizes)), default=None)

    @cached_property
    def host_bytes(self) -> float | None:
        """Return one node's memory, or the part of it that the job may use."""
        sizes = [self.allocation and self.allocation.bytes_per_node]
        sizes += [binary_size(each.args.value("memory", "m")) for each in self.containers]
        for each in self.seen("host-memory"):
            size = each.values.get("size") or f"{each.values.get('megabytes')}m"
            if unit := each.values.get("unit") or "".join(re.findall(r"\bfree -([kmg])\b", self.script_text)[:1]):
                sizes.append(binary_size(size, unit.lower()))
                continue
            # `free` prints no unit, so take the first that gives a plausible size for a server.
            guesses = (binary_size(size, unit) for unit in ("", "k", "m", "g"))
            sizes.append(next((guess for guess in guesses if guess and guess >= 3.5 * 2**30), binary_size(size, "g")))
        return min(filter(None, sizes), default=None)

    @cached_property
    def problem(self) -> Problem | None:
        """Return the largest N and grid from the log, or else from the options or HPL.dat."""
        echoed: defaultdict[str, list[int]] = defaultdict(list)
        for each in self.seen("parameter"):
            echoed[each.values["name"].lower()] = [int(word[:10]) for word in each.values["values"].split()]
        grids = list(zip(echoed["p"], echoed["q"], strict=False))
        if grids and any(echoed["n"]) and any(echoed["nb"]) and all(echoed["p"] + echoed["q"]):
            return _largest(echoed["n"], echoed["nb"], grids)
        if self._problem_by_options:
            return self._problem_by_options
        dats = [each.dat for each in self.files.dats if each.dat]
        return _largest(dats[0].ns, dats[0].nbs, dats[0].grids) if len(dats) == 1 else None

    @cached_property
    def _problem_by_options(self) -> Problem | None:
        for program, names in _PROBLEM_OPTIONS.items():
            n, nb, p, q = map(self._options_of(program).number, names)
            if n and nb and p and q:
                return Problem(n, nb, p, q)
        return None

    def place_of(self, *fields: layout.Field) -> str:
        """Return a phrase that says where to change these fields."""
        if self.has_no_dat:
            return " in the program's options"
        return f" on {layout.lines_of(*fields)} of HPL.dat"

    def problem_quotes(self, *fields: layout.Field) -> list[Quote]:
        """Return the lines that set these fields."""
        for each in self.files.dats:
            if each.dat and not each.dat.dialect:
                return [each.quote(layout.LINES[field]) for field in fields]
        if self._problem_by_options and not self.seen("parameter"):
            commands = ((script, command) for script in self.scripts for command in script.plain_commands)
            return (
                self.launch_quotes or [script.quote(each.line) for script, each in commands if is_hpl(each.words)][:1]
            )
        names = [field.name for field in fields]
        return [each.quote for each in self.seen("parameter") if each.values["name"].upper() in names][: len(names)]

    @cached_property
    def has_no_dat(self) -> bool:
        """Tell whether the program takes its problem from options, and not from an HPL.dat."""
        return bool(self._problem_by_options or self.seen("nvidia-mxp") or re.search("hpl.mxp", self.script_text))

    @cached_property
    def is_own_mxp(self) -> bool:
        """Tell whether the job runs linproof's HPL-MxP, which starts its own ranks and stores only an FP32 matrix."""
        if self.seen("nvidia-mxp", "nvidia-hpl", "banner", "rochpl"):
            return False
        by_script = _OWN_MXP.search(self.script_text) and not _NVIDIAS_PACKAGE.search(self.script_text)
        return bool(self.seen("linproof-mxp-banner", "linproof-mxp") or by_script)

    @property
    def entry_bytes(self) -> int:
        """The memory that one entry of the matrix takes."""
        return 4 if self.is_own_mxp else 8

    @cached_property
    def matrix_on_gpus(self) -> bool:
        """Tell whether the matrix is in GPU memory. netlib's HPL, the Fermi ports and NVIDIA's HPL-MxP use the host."""
        if self.is_own_mxp:
            return not (self.seen("linproof-on-cpus") or re.search("--device[ =]cpu", self.script_text))
        spilled = self.variable("HPL_OOC_MODE") == "1" or re.search("hpl.mxp", self.script_text)
        named = re.search(r"hpl\.sh|hpc-benchmarks|rochpl", self.script_text)
        return not spilled and bool(self.seen("nvidia-hpl", "rochpl") or named)
