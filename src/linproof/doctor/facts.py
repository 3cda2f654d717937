"""What the files say of the job, before any judgement. What they do not say is None."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from linproof.doctor.command_line import CommandLine, read_options, whole_number
from linproof.doctor.grant import Grant, size_in_bytes
from linproof.doctor.job_files import JobFiles
from linproof.doctor.patterns import Match, Quote, message_names
from linproof.doctor.script import Container, Launch, Script, base_name, is_hpl
from linproof.hpl.dat import layout
from linproof.hpl.problem import Problem

GIB = 1 << 30
# Where nothing tells the nodes, so many ranks are taken to be on one.
RANKS_OF_A_NODE = 8
# NVIDIA's HPL prints no model: by compute capability and multiprocessors.
_MODELS = {(80, 108): "A100", (80, 56): "A30", (90, 132): "H100 SXM", (90, 114): "H100 PCIe", (100, 148): "B200"}
_OPEN_MPI = re.compile(
    r"(?i)open-?mpi|hpc-?x|orterun|prterun|-mca |allow-run-as-root|report-bindings|oversubscribe| -x "
)
_HYDRA = re.compile(r"(?i)mpich|\bimpi\b|intel-?mpi|intel.{0,20}/mpi|mvapich|hydra|I_MPI_| -genv| --?ppn ")
_HIDES_LAUNCH = re.compile(r"\$\{?\w+\}?|\S+\.sh|flux|poe|(?:\S*/)?\w*(?:run|mpiexec)\w*")
_PRINTS_A_NUMBER = re.compile(r"nproc|ulimit -[a-z]|[^#=]{0,200} wc -l")
# These take the problem from their options: the names of N, NB, P and Q.
_PROBLEM_OPTIONS = {"(?:(?:mpi)?run_)?rochpl": ("N", "NB", "P", "Q"), r"\S*hpl.mxp\S*": ("n", "nb", "nprow", "npcol")}
_GPU_WORK = re.compile(r"(?i)hpl\.sh|hpc-benchmarks|nvcr\.io|cuda|cupy|nvidia-smi|--nv\b|_perf\b|nccl|rochpl")


def _largest(ns: Iterable[int], nbs: Iterable[int], grids: Iterable[tuple[int, int]]) -> Problem:
    return Problem(max(ns), max(nbs), *max(grids, key=math.prod))


class Facts:
    def __init__(self, files: JobFiles) -> None:
        self.files, self.reports = files, files.reports
        self.has_log = any("log" in kinds for kinds in files.kinds.values())
        # Those at a prompt only repeat a script, where there is one.
        self.scripts = [each for each in files.scripts if not each.typed] or files.scripts

    def seen(self, *messages: str) -> list[Match]:
        assert message_names().issuperset(messages), messages
        return [each for message in messages for each in self.files.matches.get(message, ())]

    def values(self, name: str, *messages: str) -> list[str]:
        return list(dict.fromkeys(each.values[name] for each in self.seen(*messages) if name in each.values))

    def numbers(self, name: str, *messages: str) -> list[int]:
        return [number for each in self.seen(*messages) if (number := each.number(name)) is not None]

    def variable(self, name: str) -> str | None:
        return next((script.variables[name] for script in self.scripts if name in script.variables), None)

    @cached_property
    def script_text(self) -> str:
        """Without comments."""
        return "\n".join(command.raw for script in self.scripts for command in script.commands)

    @cached_property
    def launches(self) -> list[Launch]:
        return [launch for script in self.scripts for launch in script.launches]

    @cached_property
    def launch(self) -> Launch | None:
        """The one that the job is about: HPL's, or else the largest, or else the last."""
        return max(reversed(self.launches), key=lambda each: (is_hpl(each.line.rest), each.ranks or 0), default=None)

    @cached_property
    def launch_is_hidden(self) -> bool:
        """It may be in a variable, in a script that was not handed in, or by a launcher that is not known here."""
        commands = (command.words for script in self.scripts for command in script.unlaunched)
        return any(_HIDES_LAUNCH.fullmatch(words[0].text) and not is_hpl(words[:1]) for words in commands)

    @property
    def starts_one_process(self) -> bool:
        return self.ranks == 1 or bool(self.scripts and not self.launches and not self.launch_is_hidden)

    @property
    def launch_quotes(self) -> list[Quote]:
        return [self.launch.quote] if self.launch else []

    @cached_property
    def containers(self) -> list[Container]:
        return [container for script in self.scripts for container in script.containers]

    @cached_property
    def batch_script(self) -> Script | None:
        return next((script for script in self.scripts if script.request), None)

    @cached_property
    def grant(self) -> Grant | None:
        return (self.launch and self.launch.grant) or (self.batch_script and self.batch_script.grant) or None

    def directives(self, pattern: str) -> list[Quote]:
        return [quote for script in self.scripts for quote in script.directives if re.search(pattern, quote.text)]

    @cached_property
    def launcher(self) -> str | None:
        return self.family(self.launch)

    def family(self, launch: Launch | None) -> str | None:
        """One of "srun", "Open MPI", "Hydra", "jsrun" or "aprun"; "mpirun" where it is unclear whose that is."""
        if launch and launch.line.tool in ("srun", "jsrun", "aprun"):
            return launch.line.tool
        for text in (launch.command.raw, self.script_text) if launch else ():
            # What a launcher prints tells more than the modules that a script loads.
            if text is self.script_text and self.seen("open-mpi-spoke", "hydra-spoke"):
                break
            if bool(_OPEN_MPI.search(text)) != bool(_HYDRA.search(text)):
                return "Hydra" if _HYDRA.search(text) else "Open MPI"
        if self.seen("open-mpi-spoke", "hydra-spoke"):
            return "Open MPI" if self.seen("open-mpi-spoke") else "Hydra"
        return "mpirun" if launch else "srun" if self.seen("srun-spoke") else None

    @cached_property
    def placed(self) -> dict[str, dict[int, Match]]:
        """The ranks that told their GPU, by host."""
        hosts: defaultdict[str, dict[int, Match]] = defaultdict(dict)
        for each in self.seen("rank-on-gpu"):
            hosts[each.values.get("host", "")].setdefault(each.number("rank") or 0, each)
        return dict(hosts)

    @cached_property
    def ranks(self) -> int | None:
        """How many the launcher was to start."""
        return self.launch.ranks if self.launch else None

    @cached_property
    def nodes(self) -> int | None:
        hosts = {host.partition(".")[0] for host in (*self.values("host", "host"), *self.placed) if host}
        asked = self.launch.nodes if self.launch else self.grant and self.grant.nodes
        return max(len(hosts), *self.numbers("nodes", "node-count"), asked or 0) or None

    @property
    def several_nodes(self) -> bool:
        # A log may be one node's alone.
        return (self.nodes or 1) > 1 or bool(not self.launch and self.seen("over-the-network"))

    @cached_property
    def ranks_per_node(self) -> int | None:
        """On the fullest node."""
        shown = max((len(ranks) for host, ranks in self.placed.items() if host), default=0)
        if self.launch and self.launch.ranks_per_node and (self.launch.nodes or 1) >= (self.nodes or 1):
            return max(self.launch.ranks_per_node, shown)
        if not shown and not self.launch and not self.several_nodes and self.problem:
            shown = self.problem.ranks if self.nodes or self.problem.ranks <= RANKS_OF_A_NODE else 0
        return shown or None

    @cached_property
    def gpus_per_node(self) -> int | None:
        """The fewest that the node, the scheduler and the container allow."""
        counts = self.numbers("gpus", "gpu-count", "not-enough-gpus")
        # Each isolated task lists only its own.
        if not (self.grant and self.grant.isolates_gpus):
            counts.append(max(self.numbers("index", "gpu-listed"), default=-1) + 1)
        counts += [*self.numbers("gpus", "gpus-in-view"), self._gpus_dealt_round]
        counts += [each.count(",") + 1 for each in self.values("list", "gpus-in-view")]
        counts.append(whole_number(self.printed("nvidia-smi.* wc -l")) or 0)
        counts.append((self.grant and self.grant.gpus_per_node) or 0)
        for container in self.containers:
            asked = (container.line.value("gpus") or "").strip("\"'")
            counts.append(asked.count(",") + 1 if re.fullmatch(r"device=[\d,]+", asked) else whole_number(asked) or 0)
        visible = self.variable("CUDA_VISIBLE_DEVICES") or ""
        # One GPU by name may be a way to choose, and not all that there is.
        counts.append(visible.count(",") + 1 if re.fullmatch(r"\d+(,\d+)+", visible) else 0)
        return min(filter(None, counts), default=None)

    @property
    def _gpus_dealt_round(self) -> int:
        """Ranks 0 and 2 on one GPU, and 1 and 3 on another, were dealt two."""
        pairs = [each for each in self.seen("duplicate-gpu") if "bus" in each.values]
        gaps = {abs((each.number("first") or 0) - (each.number("second") or 0)) for each in pairs}
        gpus = len(self.values("bus", "duplicate-gpu"))
        return gpus if gpus > 1 and gaps == {gpus} else 0

    def printed(self, command: str) -> str | None:
        """The bare number that this command of the script wrote, such as `nproc`."""
        lines = (line.strip() for script in self.scripts for line in script.lines)
        numbers = (each.text for each in self.files.log_lines if re.fullmatch(r"\d{1,12}|unlimited", each.text))
        pairs = zip(filter(_PRINTS_A_NUMBER.fullmatch, lines), numbers, strict=False)
        return next((number for line, number in pairs if re.fullmatch(command, line)), None)

    @property
    def gpus_per_rank(self) -> int:
        """nccl-tests take several with -g and -t."""
        for each in self.seen("gpus-of-a-rank"):
            return (each.number("threads") or 1) * (each.number("gpus") or 1)
        options = self._options_of(r"\w+_perf(?:_mpi)?")
        return (options.number("g", "ngpus") or 1) * (options.number("t", "nthreads") or 1)

    def _options_of(self, program: str) -> CommandLine:
        """Of the job's program, if its name fits this pattern."""
        alone = [word for script in self.scripts for command in script.unlaunched for word in command.words]
        words = self.launch.line.rest if self.launch else alone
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
        asked = re.findall(
            r"(?i)\b(?:[ahv][12]00|mi\d+x?)\S{1,12}", " ".join(each.text for each in self.directives("."))
        )
        named = re.findall(r"(?i)(?<![a-z\d])(\d{2,3}GB)", self.gpu_name or " ".join(asked))
        sizes = self.values("size", "gpu-memory") or named
        return min(filter(None, map(size_in_bytes, sizes)), default=None)

    @cached_property
    def host_bytes(self) -> float | None:
        """Of one node, or what the job may use of it."""
        sizes = [self.grant and self.grant.bytes_per_node]
        sizes += [size_in_bytes(each.line.value("memory", "m")) for each in self.containers]
        for each in self.seen("host-memory"):
            size = each.values.get("size") or f"{each.values.get('megabytes')}m"
            if unit := each.values.get("unit") or "".join(re.findall(r"\bfree -([kmg])\b", self.script_text)[:1]):
                sizes.append(size_in_bytes(size, unit.lower()))
                continue
            # `free` names no unit: take the one that makes it a server's memory.
            guesses = (size_in_bytes(size, unit) for unit in " kmg")
            sizes.append(next((guess for guess in guesses if guess and guess >= 3.5 * GIB), size_in_bytes(size, "g")))
        return min(filter(None, sizes), default=None)

    @cached_property
    def problem(self) -> Problem | None:
        """The largest N and grid that the log echoes, or else that the options or HPL.dat hold."""
        echoed: defaultdict[str, list[int]] = defaultdict(list)
        for each in self.seen("parameter"):
            echoed[each.values["name"].lower()] = [int(word[:10]) for word in each.values["values"].split()]
        if all(any(echoed[name]) for name in ("n", "nb")) and all(echoed["p"] + echoed["q"]):
            grids = list(zip(echoed["p"], echoed["q"], strict=False))
            if grids:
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
        """Where to change the problem."""
        if self._problem_by_options:
            return " in the program's options"
        return f" on {layout.lines_of(*fields)} of HPL.dat"

    def problem_quotes(self, *fields: layout.Field) -> list[Quote]:
        """Where N, NB, P or Q is set."""
        for each in self.files.dats:
            if each.dat and not each.dat.dialect:
                return [each.quote(layout.LINES[field]) for field in fields]
        names = [field.name for field in fields]
        return [each.quote for each in self.seen("parameter") if each.values["name"].upper() in names][: len(names)]

    @cached_property
    def runs_hpl(self) -> bool:
        return bool(self.launch and is_hpl(self.launch.line.rest))

    @cached_property
    def matrix_on_gpus(self) -> bool:
        """The ports of the Fermi line keep it in host memory, as netlib does, and so does HPL-MxP its FP64 copy."""
        spilled = self.variable("HPL_OOC_MODE") == "1" or re.search("hpl.mxp", self.script_text)
        named = re.search(r"hpl\.sh|hpc-benchmarks|rochpl", self.script_text)
        return not spilled and bool(self.seen("nvidia-hpl", "rochpl") or named)

    @cached_property
    def script_needs_gpus(self) -> bool:
        return bool(_GPU_WORK.search(self.script_text))

    @cached_property
    def finished(self) -> bool:
        """A benchmark came to its end, and no launcher reported a death."""
        return bool(self.reports or self.seen("benchmark-ended")) and not self.died

    @cached_property
    def died(self) -> list[Match]:
        return self.seen("job-died")
