"""Simulated campaigns: records as a burn would store them, with rates drawn from a seeded generator."""

import random
from itertools import count, groupby, pairwise

from figures import linked, sound_figures
from msgspec.structs import replace

from linproof.backends.comm.collective import OPERATIONS
from linproof.burnin import store
from linproof.burnin.analysis.judge import ending_of, suspects_of
from linproof.burnin.loads import CHOICES, Load
from linproof.burnin.log import Log
from linproof.burnin.phases import round_robin, with_new_partners
from linproof.burnin.records import Campaign, Checkup, Ending, StoredRun, Trace
from linproof.burnin.report.report import Report
from linproof.cluster.records import Point
from linproof.hardware.kernel.records import KernelLog
from linproof.hardware.machine import Core, Gpu, Machine, Nic
from linproof.hardware.readings import Port, Readings, System
from linproof.policy.site import Policy

MODEL = "NVIDIA H100 80GB HBM3"
RATE, ORDER, SECONDS = 50_000.0, 86_016, 9.0
# HPL-MxP on one GPU: the rate of a whole solve, its share of the LU's rate, and N.
MIXED_RATE, LU_SHARE, MIXED_ORDER = 520_000.0, 0.95, 122_880
PORTS = ("mlx5_0", "mlx5_1")
_BEGAN = 1_790_000_000
_burns = count()
_LOADS = {
    "gemm": Load.GEMM,
    "memory-bandwidth": Load.GPU_MEMORY,
    "host-bandwidth": Load.HOST,
    "peer-bandwidth": Load.PEER,
}


def board(number, index):
    readings = Readings(
        power_limit_watts=700,
        default_power_limit_watts=700,
        ecc=True,
        vbios="96.00.99.00.01",
        pcie_width=16,
        temperature=35,
        max_temperature=87,
        slowdown_temperature=89,
        clock_events=1,
        uncorrected_errors=0,
        nvlinks_up=18,
        sm_clock_mhz=345,
    )
    return Gpu(
        index,
        f"GPU-{number:08x}-51a1",
        MODEL,
        f"165{number:010}",
        f"0000:{0x18 + 0x10 * index:02x}:00.0",
        memory_bytes=85 * 10**9,
        readings=readings,
    )


class Fleet:
    """Its units are (host, UUID). A test plants a fault in `speeds`, `boards` or `faults` before the burn."""

    def __init__(self, gpus, *, seed=0, between_boards=0.01, between_runs=0.02, per_node=8, hosts=None, policy=None):
        self.random, self.between_runs = random.Random(seed), between_runs
        # HPL-MxP has its own generator, so that a seed gives the other loads the same rates with it and without.
        self._mixed_random = random.Random(f"mixed {seed}")
        self.hosts = hosts or tuple(f"node{number + 1:04}" for number in range(-(-gpus // per_node)))
        self.boards = {host: [] for host in self.hosts}
        for number in range(gpus):
            self.boards[self.hosts[number // per_node]].append(board(number, number % per_node))
        # The UUIDs that CUDA_VISIBLE_DEVICES hides.
        self.hidden = set()
        self.speeds = {unit[1]: self.random.gauss(1, between_boards) for unit in self.units}
        # Each is given every run with its number among that unit's, and returns it as it came out.
        self.faults = []
        self.policy = policy or Policy()
        # For each host: changes to its machine, and the results of its active tests.
        self.machines, self.measurements = {}, {}
        self.order, self.seconds, self.memory_bytes = ORDER, SECONDS, 10**12
        # A host that has never restarted has no boot id, so that only the clocks put its burns in order.
        self.boots, self.uptime = {}, 1000
        # Whether its ending lists the failures, as a real burn's does. That doubles the time of a simulation.
        self.repeats_failures = False
        self.has_benchmarks = False

    def with_benchmarks(self):
        """Run all the workloads of a default burn. Otherwise it has those of the first release."""
        self.boards = {host: linked(gpus) for host, gpus in self.boards.items()}
        self.has_benchmarks = True
        return self

    @property
    def units(self):
        return [(host, gpu.key) for host in self.hosts for gpu in self.loaded(host)]

    def loaded(self, host):
        return tuple(gpu for gpu in self.boards[host] if gpu.key not in self.hidden)

    def restart(self, host):
        self.boots[host] = f"{host} {self.random.random()}"

    def change(self, unit, **readings):
        self.boards[unit[0]] = [
            replace(gpu, readings=replace(gpu.readings, **readings)) if gpu.key == unit[1] else gpu
            for gpu in self.boards[unit[0]]
        ]

    def fault(self, concerns, change):
        self.faults.append(lambda run, number: replace(run, **change(run, number)) if concerns(run) else run)

    def machine(self, host):
        nics = tuple(Nic(name, active=True, gigabits=400, link_layer="InfiniBand") for name in PORTS)
        ports = tuple(Port(name, 1, "ACTIVE", "LinkUp", 400, "InfiniBand") for name in PORTS)
        machine = Machine(
            host,
            "Xeon 8480C",
            cores=(Core((0,)), Core((1,))),
            nics=nics,
            gpus=tuple(self.boards[host]),
            driver_version="580.65.06",
            system=System(self.boots.get(host), self.uptime, kernel="6.8.0", ports=ports),
            kernel_log=KernelLog(is_live=True),
        )
        return replace(machine, **self.machines.get(host, {}))

    def add(self, entry):
        if isinstance(entry, StoredRun):
            number = next(
                self._counts.setdefault((entry.load, entry.hosts, entry.gpu, entry.port, entry.variant), count())
            )
            for fault in self.faults:
                entry = fault(entry, number)
        self.entries.append(replace(entry, at=self.clock))
        self.log.add(self.entries[-1], self._time(self.clock, len(self.attempts) - 1))

    def check(self, when):
        self.uptime += 1
        for host in self.hosts:
            first = {"gpus": self.loaded(host), "measurements": self.measurements.get(host, ())}
            self.add(Checkup(host, when, self.machine(host), **(first if when == "before" else {})))

    def _solve(self, load, hosts, gpu, gpus, speed, rerun):
        rate = RATE * gpus * speed * self.random.gauss(1, self.between_runs)
        state = {"temperature": round(self.random.gauss(64, 1.5)), "watts": 697.0, "clock_mhz": 1700 * speed}
        n = int(self.order * gpus**0.5)
        blank = StoredRun(
            Load(load), hosts, gpu, hardware=f"{gpus} x {MODEL}", n=n, seconds=self.seconds, rate=rate, rerun=rerun
        )
        self.add(replace(blank, residual=0.003, digest=f"{n:064x}", numerics=f"N={n}", **(state if gpu else {})))

    def solve_alone(self, *, rerun=False):
        self.clock += SECONDS
        first = len(self.entries)
        for host, key in self.units:
            self._solve("gpu", (host,), key, 1, self.speeds[key], rerun)
        points = {}
        for run in self.entries[first:]:
            point = Point(run.gpu, run.temperature, run.watts, run.clock_mhz, 100, run.clock_events, 0, 0, 1)
            points[run.hosts[0]] = (*points.get(run.hosts[0], ()), point)
        self.add(Trace(points))
        if self.has_benchmarks:
            self.run_benchmarks(rerun)

    def run_benchmarks(self, rerun):
        seed = round(self.clock / SECONDS)
        for host in self.hosts:
            for made in sound_figures(host, self.loaded(host), seed):
                load = _LOADS.get(made.test, Load.NODE_COLLECTIVES)
                speed = self.speeds[made.gpus[0]] if load is Load.GEMM else 1
                made = replace(made, value=made.value * speed * self.random.gauss(1, self.between_runs), seconds=2)
                self.add(StoredRun.from_measurement(load, made, is_full_size=False, rerun=rerun))
            for gpu in self.loaded(host):
                self.add(StoredRun(Load.SWING, (host,), gpu.key, rate=21, seconds=6))
                self._solve_mixed(host, gpu.key, rerun)

    def _solve_mixed(self, host, gpu, rerun):
        rate = MIXED_RATE * self.speeds[gpu] * self._mixed_random.gauss(1, self.between_runs)
        run = StoredRun(Load.GPU_MIXED, (host,), gpu, hardware=f"1 x {MODEL}", n=MIXED_ORDER, seconds=2.4, rate=rate)
        answer = {"residual": 3.0, "digest": f"{MIXED_ORDER:064x}", "numerics": "mixed", "iterations": 3}
        self.add(replace(run, rerun=rerun, lu_share=LU_SHARE, **answer))

    def load_hosts(self):
        for host in self.hosts:
            self.add(StoredRun(Load.MEMORY, (host,), memory_bytes=self.memory_bytes, seconds=SECONDS, rate=200))

    def solve_together(self, load, hosts, *, rerun=False):
        speeds = [self.speeds[gpu.key] for host in hosts for gpu in self.loaded(host)]
        self._solve(load, hosts, None, len(speeds), 0.92 * min(speeds), rerun)

    def pair_wave(self, pairs, *, rerun=False):
        for hosts in pairs:
            for port in PORTS:
                rate = 46 * self.random.gauss(1, self.between_runs)
                link = StoredRun(
                    Load.LINK, hosts, port=port, hardware="400 Gb/s, over NCCL", nominal_rate=50, rerun=rerun
                )
                self.add(replace(link, rate=rate, seconds=0.6))
            self.solve_together("pair", hosts, rerun=rerun)

    def begin(self, duration, command=()):
        """Start a new campaign, and run it up to its first health check."""
        number = next(_burns)
        campaign = Campaign(f"{number:032x}", "0.1.0", _BEGAN + 86400 * number, duration, self.hosts)
        campaign = replace(campaign, workloads=tuple(CHOICES)) if self.has_benchmarks else campaign
        self.log = Log(replace(campaign, policy=self.policy, command=command), f"burn-{number}")
        self.entries, self.clock, self._counts, self.attempts = [], 0.0, {}, []
        self.resume()

    def resume(self):
        """Start a new attempt. If `end` was not called before, the last attempt was killed."""
        self.attempts.append(len(self.entries))
        self.log.begin_attempt()
        self.check("before")

    def run_loads(self, repeats=5, *, joint_rounds=0, retries=2):
        """Run the loads, and run suspects again as a real burn does."""
        for _ in range(repeats):
            self.solve_alone()
        for turn in range(joint_rounds):
            self.load_hosts()
            for host in (host for host in self.hosts if self.loaded(host)[1:]):
                self.solve_together("node", (host,))
            self.pair_wave(round_robin(self.hosts, turn) if self.hosts[1:] else ())
            if self.hosts[2:]:
                self.solve_together("all", self.hosts)
            for name in OPERATIONS if self.has_benchmarks and self.hosts[1:] else ():
                whole = StoredRun(Load.COLLECTIVES, self.hosts, variant=name, ranks=len(self.units), bytes=1 << 30)
                self.add(replace(whole, hardware="all GPUs", rate=92 * self.random.gauss(1, self.between_runs)))
            for hosts in round_robin(self.hosts, turn) if self.has_benchmarks and self.hosts[2:] else ():
                self.add(StoredRun(Load.HALVING, hosts, variant="all-reduce", rate=120))
        paired = {hosts for hosts, _, _ in self.log.runs.places(Load.PAIR)}
        self.pair_wave(with_new_partners(set(self.hosts).difference(*paired), self.hosts, paired) if paired else ())
        for _ in range(retries):
            if not (suspects := suspects_of(self.log)):
                break
            self._retry(suspects)

    def end(self):
        self.check("after")
        self.add(ending_of(self.log) if self.repeats_failures else Ending())
        return self.log

    def burn(self, repeats=5, *, command=(), **options):
        self.begin(repeats * SECONDS, command)
        self.run_loads(repeats, **options)
        return self.end()

    def _retry(self, suspects):
        by_load = {load: {host for each, host in suspects if each == load} for load in ("gpu", "node", "pair")}
        for _ in range(5 if by_load["gpu"] or any(load.is_benchmark for load, _ in suspects) else 0):
            self.solve_alone(rerun=True)
        for host in self.hosts * (5 if by_load["node"] else 0):
            self.solve_together("node", (host,), rerun=True)
        tried = {hosts for hosts, _, _ in self.log.runs.places(Load.PAIR)}
        self.pair_wave(with_new_partners(by_load["pair"], self.hosts, tried), rerun=True)

    def report(self, *arguments, **options):
        return Report([self.burn(*arguments, **options)])

    def save(self, folder, *, one_by_one=False):
        """Save the latest burn through the product's own store. Entries of one kind and time share a file."""
        log = Log(self.log.campaign, folder)
        together = id if one_by_one else lambda entry: (type(entry), entry.at)
        with store.locked(folder):
            for number, (first, end) in enumerate(pairwise([*self.attempts, len(self.entries)])):
                attempt = store.Attempt(log)
                for _, entries in groupby(self.entries[first:end], together):
                    batch = list(entries)
                    attempt.store(batch, self._time(batch[0].at, number))
                log.entry_counts.append(attempt.files)
        return folder

    def _time(self, at, attempt):
        """Return the time of day of an entry. Ten minutes pass before each resume."""
        return self.log.campaign.started + at + 600 * attempt


def unmet(report):
    """Return the name and status of each requirement that is not met."""
    return sorted({(each.name, each.status) for each in report.requirements if each.status != "met"})


def named(report, severity="fail"):
    """Return the id, first host and GPU of each finding."""
    found = (each for each in report.findings if each.finding.severity == severity)
    return sorted((each.finding.id, next(iter(each.hosts), ""), each.gpu or "") for each in found)


def detection(gpus, between_boards, seeds):
    """Return the share of fleets in which a GPU 10% slow is failed, and of healthy fleets that do not pass."""
    caught = alarms = 0
    for seed in seeds:
        alarms += Fleet(gpus, seed=2 * seed, between_boards=between_boards).report().verdict != "passed"
        fleet = Fleet(gpus, seed=2 * seed + 1, between_boards=between_boards)
        slow = fleet.random.choice(fleet.units)
        fleet.speeds[slow[1]] *= 0.9
        caught += ("slow-unit", *slow) in named(fleet.report())
    return caught / len(seeds), alarms / len(seeds)


def saved(fleet, folder="out", **options):
    fleet.burn(**options)
    return fleet.save(folder)


def with_a_slow_gpu(gpus=16, **options):
    fleet = Fleet(gpus, **options)
    fleet.speeds[fleet.units[11][1]] = 0.8
    return fleet
