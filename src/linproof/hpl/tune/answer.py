"""The answer of `linproof tune`: its events, collected into a document with the best command or HPL.dat."""

import os
import time
from functools import cached_property

from msgspec.structs import replace

from linproof.core.files import Document
from linproof.core.finding import Finding, failures
from linproof.core.outputs import Outputs
from linproof.core.overwriting import STDOUT, is_stream, json_kind
from linproof.hpl.dat.layout import format_dat
from linproof.hpl.events import Noted, Planned, Stopped
from linproof.hpl.options import RunOptions, TuneOptions
from linproof.hpl.plan.record import Plan
from linproof.hpl.problem import Math, Matrix
from linproof.hpl.tune.record import Candidate, Setting, Standings, TuneEvent
from linproof.launch.binding import Placement
from linproof.launch.launchers import world_to_join


class TuneDocument(Document, frozen=True, kw_only=True):
    COMMANDS = "`linproof tune`"
    OPTIONAL_KEYS = ("math", "matrix")

    # With "mixed" the rates are of HPL-MxP, on this matrix. Any other run has no `matrix`.
    math: Math = "fp64"
    matrix: Matrix | None = None
    # Whether the search came to its end. It may still have left candidates untried.
    complete: bool
    budget_seconds: float
    spent_seconds: float
    candidates: tuple[Candidate, ...]
    default_setting: Setting | None
    # These three are None if nothing was timed. With `emit`, the command runs the HPL.dat that `emitted` holds.
    best: Setting | None
    command: str | None
    emitted: str | None
    # The fraction by which a candidate had to beat the default. None if nothing was compared with it.
    noise: float | None
    ranks: tuple[Placement, ...]
    findings: tuple[Finding, ...]


class Tuning:
    """A listener that collects the events of a tuning. The budget is counted from when it is made."""

    def __init__(self, options: TuneOptions) -> None:
        self.options, self.began = options, time.monotonic()
        self.launcher = world_to_join(os.environ)
        self.writes = self.launcher is None or self.launcher.rank == 0
        self.plan: Plan | None = None
        self.standings = Standings()
        self.findings: list[Finding] = []

    @cached_property
    def _outputs(self) -> Outputs:
        options = self.options
        json = options.json if self.writes else None
        return Outputs(options.dat, options.hostfile, json=(json, json_kind(TuneDocument)))

    def check_outputs(self) -> None:
        _ = self._outputs

    def __call__(self, event: TuneEvent) -> None:
        match event:
            case Planned(plan):
                # Under a launcher this is the first check, since an error here reaches all ranks.
                self.check_outputs()
                self.plan = plan
                self.findings += plan.findings
            case Standings():
                self.standings = event
            case Noted(finding):
                self.findings.append(finding)
            case Stopped():
                self.findings += event.findings

    @property
    def spent_seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def succeeded(self) -> bool:
        return self.standings.is_final and not failures(self.findings)

    def _recommendation(self) -> tuple[str | None, str | None]:
        """Return the best command, and the HPL.dat for it if one was asked for."""
        best, plan, asked = self.standings.best, self.plan, self.options
        if not (best and plan and plan.dat):
            return None, None
        setting, emitted = best.setting, None
        options = replace(asked.part(RunOptions), json=None, program="linproof run", transport=setting.transport)
        grid = setting.p, setting.q
        if asked.emit:
            dat = replace(plan.dat, ns=(best.n,), nbs=(setting.nb,), grids=(grid,), pmap=setting.pmap)
            emitted = format_dat(dat, plan.solver)
            options = replace(options, dat="HPL.dat", size=None, nb=None, grid=None, pmap=None)
        else:
            # The planner finds the same N again, unless it was one of several, or another transport leaves more room.
            size = best.n if plan.dat.ns[1:] or setting.transport != asked.transport else asked.size
            pmap = setting.pmap if setting.has_rank_order else None
            options = replace(options, size=size, nb=setting.nb, grid=grid, pmap=pmap)
        if self.launcher:
            return replace(options, ranks=None).command(self.launcher.name, len(plan.placements), plan.nodes), emitted
        return options.command(), emitted

    def document(self) -> TuneDocument:
        standings, (command, emitted) = self.standings, self._recommendation()
        return TuneDocument(
            math=self.options.math,
            matrix=self.options.matrix if self.options.is_mixed else None,
            complete=standings.is_final,
            budget_seconds=self.options.budget,
            spent_seconds=self.spent_seconds,
            candidates=standings.candidates,
            default_setting=standings.default.setting if standings.default else None,
            best=standings.best.setting if standings.best else None,
            command=command,
            emitted=emitted,
            noise=standings.noise,
            ranks=self.plan.placements if self.plan else (),
            findings=tuple(self.findings),
        )

    def write(self, document: TuneDocument, text: str | bytes) -> None:
        """Write the JSON, and then the text to stdout. A tuning that timed nothing leaves the last one's file."""
        name = self.options.json
        keeps_file = document.best is None and name not in (None, STDOUT) and not is_stream(name or "")
        (Outputs() if keeps_file else self._outputs).write(text, json=document.to_json)
