"""Starting a bench, under a launcher or by itself."""

import os
import shlex

from msgspec.structs import replace

from linproof.benchmark.coordinated import CoordinatedBench
from linproof.benchmark.launched import run_launched
from linproof.benchmark.options import BenchOptions
from linproof.benchmark.record import Bench
from linproof.cluster.records import AttributedFinding
from linproof.core.errors import LinproofError
from linproof.health.site_policy import site_policy
from linproof.launch.launchers import world_to_join
from linproof.launch.targets import find_target, place_with_all_nodes, target_finding
from linproof.workloads.base import new_seed
from linproof.workloads.measurement import OnProgress


def run_bench(options: BenchOptions, progress: OnProgress) -> Bench:
    bench = Bench(options, site_policy(options.policy), new_seed() if options.seed is None else options.seed)
    if world_to_join(os.environ):
        run_launched(bench, progress)
        return bench
    place = place_with_all_nodes(find_target(options, os.environ), os.environ)
    note = target_finding(place.target, options, os.environ)
    if note and note.severity == "fail":
        here = shlex.join(["linproof", "bench", *replace(options, here=True).as_words()])
        raise LinproofError(replace(note, fix=f"Run it inside a job, or give --hosts. To run on this node: {here}"))
    if note:
        fix = "For more nodes, give --hostfile." if place.target.is_here else note.fix
        bench.incidents.append(AttributedFinding(replace(note, fix=fix)))
    CoordinatedBench(bench, place, progress).run()
    return bench
