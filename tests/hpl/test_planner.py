"""Sizes, grids, bindings and refusals, for machines that exist only as records."""

import os
import random
import re
import shlex

import pytest
from machines import H100_BYTES, H100_FREE, found, launched, planned, resources, server, with_gpu
from msgspec.structs import replace
from support import write_dat

from linproof.backends.cuda.backend import routes_in
from linproof.core.units import format_cpus
from linproof.hardware.machine import Gpu, MigDevice, Nic
from linproof.hardware.nvidia.data_sheets import data_sheet_gflops, usable_cuda
from linproof.hardware.nvidia.software import GpuSoftware
from linproof.hpl import loading
from linproof.hpl.options import RunOptions
from linproof.hpl.plan.grids import grids_for
from linproof.hpl.plan.planner import plan_for_nodes
from linproof.hpl.problem import Problem
from linproof.hpl.solver.workspace import workspace_bytes
from linproof.launch.network import tcp_fallback


def offered(finding):
    """Return the options of the command that a finding suggests."""
    words = shlex.split(re.search(r"Run: .*?linproof run(.*?)(\. To share|$)", finding.fix)[1])
    dat = {"dat": words.pop(0)} if words and not words[0].startswith("-") else {}
    return dat | {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}


def test_one_h100_is_filled():
    for size in (None, "max"):
        [test] = planned(server(1), size=size).forecasts
        assert 8 * test.n**2 >= 0.88 * H100_BYTES
        assert (test.rank_bytes < H100_FREE, test.seconds < 60) == (True, True)


def test_the_default_size_takes_about_a_minute_where_memory_would_allow_more():
    weak = with_gpu(server(1), 0, name="NVIDIA H20")
    for machine in (weak, server(0)):
        [default], [largest] = (planned(machine, size=size).forecasts for size in (None, "max"))
        assert 45 < default.seconds <= 60 < largest.seconds


def test_a_share_of_memory():
    [test] = planned(server(4), size="50%").forecasts
    assert 0.48 < 8 * test.n**2 / (4 * H100_BYTES) <= 0.5


@pytest.mark.parametrize("grid", [(p, q) for p in (1, 2, 4, 8) for q in (1, 2, 4, 8)])
def test_the_matrix_gets_80_percent_of_gpu_memory(grid):
    ranks = grid[0] * grid[1]
    plan = planned(server(), nodes=-(-ranks // 8), size="max", grid=grid)
    assert not plan.failed
    assert 8 * plan.dat.ns[0] ** 2 / ranks >= 0.8 * H100_BYTES


@pytest.mark.parametrize(
    ("changes", "source"),
    [({"available_bytes": 40 * 10**9}, "free RAM"), ({"cgroup_available_bytes": 40 * 10**9}, "cgroup")],
)
def test_host_memory_limits_n(changes, source):
    plan = planned(server(0, **changes), size=80_000)
    refusal = found(plan, "host-out-of-memory")
    largest = int(re.search(r"fits is (\d+)", refusal.fix)[1])
    assert (plan.refused, source in refusal.evidence) == (True, True)
    assert 0.85 * 40e9 < 8 * largest**2 < 0.95 * 40e9
    assert not planned(server(0, **changes), size=largest).failed


@pytest.mark.slow
def test_what_is_offered_fits_and_a_little_more_does_not():
    chance = random.Random(3)
    for _ in range(40):
        options = {"nb": chance.choice([64, 288, 1024]), "grid": chance.choice(["1x1", "2x3", "4x2", "1x8"])}
        options["gpu_memory"] = f"{chance.randint(8, 80)}GB"
        largest = int(
            re.search(r"fits is (\d+)", found(planned(server(), size=10**6, **options), "gpu-out-of-memory").fix)[1]
        )
        assert not planned(server(), size=largest, **options).failed
        assert planned(server(), size=int(1.01 * largest) + 4 * options["nb"], **options).failed


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2, 3, 8])
def test_the_grid_is_the_one_that_the_model_finds_fastest(nodes):
    plan = planned(server(), nodes, size="max")
    rates = [planned(server(), nodes, size="max", grid=grid).forecasts[0].gflops for grid in grids_for(8 * nodes)]
    assert plan.forecasts[0].gflops >= 0.995 * max(rates) > min(rates)
    assert (plan.dat.pmap, plan.transport) == ("column", "peer" if nodes == 1 else "nccl")


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [64, 128])
def test_large_clusters_are_predicted_to_keep_the_rate_of_one_gpu(nodes):
    [one], [test] = (
        planned(machine, count, size="max").forecasts for machine, count in ((server(1), 1), (server(), nodes))
    )
    assert test.gflops / (8 * nodes) >= 0.88 * one.gflops
    assert 8 * test.n**2 / (8 * nodes) >= 0.85 * H100_BYTES


def test_no_buffer_of_a_distributed_panel_grows_with_n():
    small, large = (workspace_bytes(Problem(65_536 * p, 1024, p, p, distributed_panel=True)) for p in (2, 64))
    assert large <= small


def test_the_panel_is_gathered_where_a_message_for_each_column_would_be_slow():
    volta = with_gpu(server(2), 1, compute_capability=(7, 5))
    cases = (server(2), 1), (server(1, mps_running=True), 2), (server(1), 2), (volta, 1), (server(0), 1)
    routings = [planned(machine, size=1000, ranks_per_gpu=sharers).routing for machine, sharers in cases]
    assert [(each.distributed_panel, each.routes[0]) for each in routings] == [
        (True, "peer"),
        (True, "peer"),
        (False, "mpi"),
        (False, "peer"),
        (False, "mpi"),
    ]
    assert found(planned(server(0), size=1000, transport="peer"), "peer-unavailable").severity == "fail"


def test_memory_is_left_for_every_nvlink_peer_of_nccl():
    """NCCL's 32 channels take 0.47 GB for each peer and 0.4 GB for each communicator. It is limited to a quarter."""
    tray = replace(server(4), gpus=tuple(replace(gpu, nvlink_fabric="rack") for gpu in server(4).gpus))
    for machine, nodes, grid, peers in ((server(), 1, "1x8", 3), (server(), 1, "8x1", 7), (tray, 18, "8x9", 7 + 4)):
        [test] = planned(machine, nodes, size="max", grid=grid, transport="nccl").forecasts
        assert H100_FREE - test.rank_bytes > 1.5e9 + 0.5e9 + (0.47e9 * peers + 0.8e9) / 4


def test_low_predicted_efficiency_is_a_warning():
    assert not planned(server(), size="max").findings
    assert found(planned(server(), nodes=8, size=100_000), "low-predicted-efficiency").severity == "warn"
    [inside], [across] = (
        planned(server(), 8, dat=write_dat([700_000], [1024], [(8, 8)], lines={9: pmap})).forecasts for pmap in "10"
    )
    assert across.efficiency < inside.efficiency


def test_each_rank_gets_its_gpu_whole_cores_near_it_and_the_nearest_nic():
    places = [
        (each.gpu, format_cpus(each.cpus), each.threads, each.numa, each.nic) for each in planned(server(4)).placements
    ]
    assert places == [
        (0, "0-7,32-39", 8, 0, "mlx5_0"),
        (1, "8-15,40-47", 8, 0, "mlx5_1"),
        (2, "16-23,48-55", 8, 1, "mlx5_2"),
        (3, "24-31,56-63", 8, 1, "mlx5_3"),
    ]


def test_a_nic_that_is_down_is_replaced_by_the_next_nearest():
    machine = server(4)
    machine = replace(machine, nics=(replace(machine.nics[0], active=False), *machine.nics[1:]))
    assert [each.nic for each in planned(machine).placements] == ["mlx5_1", "mlx5_1", "mlx5_2", "mlx5_3"]


def test_a_management_port_is_not_chosen_even_if_it_is_nearest():
    nics = (
        Nic("mlx5_0", 1, True, 25, "Ethernet"),
        Nic("mlx5_1", 1, True, 200, "Ethernet"),
        Nic("mlx5_2", 1, True, 200, "InfiniBand"),
    )
    assert {each.nic for each in planned(server(4, nics=nics)).placements} == {"mlx5_2"}


def test_a_small_grid_gets_whole_nodes():
    plan = planned(server(), nodes=3, grid="4x4")
    assert ([each.node for each in plan.placements], found(plan, "nodes-idle").severity) == ([0] * 8 + [1] * 8, "warn")


def test_binding_stays_inside_any_cpuset_and_shares_a_core_only_when_it_must():
    chance = random.Random(5)
    for _ in range(200):
        cpus = tuple(sorted(chance.sample(range(64), chance.randint(1, 64))))
        plan = launched([resources(server(4), cpus=cpus)] * 4, size=1000)
        used = [cpu for each in plan.placements for cpu in each.cpus]
        assert set(used) <= set(cpus)
        assert all(each.cpus for each in plan.placements)
        assert (len(set(used)) < len(used)) == ("too-few-cores" in {finding.id for finding in plan.findings})
        owners = [{cpu % 32 for cpu in each.cpus} for each in plan.placements]
        assert len(set(used)) < len(used) or sum(map(len, owners)) == len(set().union(*owners))


def test_a_cpuset_on_the_wrong_socket_is_a_warning():
    plan = launched([resources(server(2), cpus=tuple(range(16)))] * 2)
    assert [format_cpus(each.cpus) for each in plan.placements] == ["0-7", "8-15"]
    assert ("rank 1" in found(plan, "far-from-gpu").evidence, plan.refused) == (True, False)


def test_cpu_runs_get_a_rank_for_each_numa_node_and_no_more_threads_than_the_quota():
    assert [(each.numa, each.threads) for each in planned(server(0)).placements] == [(0, 16), (1, 16)]
    assert [each.threads for each in planned(server(0, cpu_quota=4.0)).placements] == [2, 2]


def test_tasks_that_each_see_one_gpu_as_number_0_are_told_apart_by_uuid():
    machine = server(2)
    own = [resources(replace(machine, gpus=(replace(gpu, index=0),))) for gpu in machine.gpus]
    assert [each.gpu_uuid for each in launched(own, "Slurm").placements] == ["GPU-0abc", "GPU-1abc"]


def test_ranks_that_cannot_reach_each_others_gpus_get_a_route_that_works_and_the_flag_for_the_fast_one():
    machine = server(2)
    plan = launched([resources(replace(machine, gpus=(gpu,))) for gpu in machine.gpus], "Slurm")
    assert (plan.routing.routes, plan.routing.gpus_hidden, plan.refused) == (("nccl", "mpi"), True, False)
    assert "--gres-flags=allow-task-sharing" in found(plan, "gpus-hidden").fix
    # CUDA_VISIBLE_DEVICES alone does not keep a process from mapping another GPU's memory.
    assert launched([resources(machine, gpus=(gpu,)) for gpu in machine.gpus], "Slurm").transport == "peer"


def test_nccl_gets_both_ports_of_each_gpu(monkeypatch):
    machine = server(2, nics=tuple(Nic(f"mlx5_{port}", active=True, gigabits=200) for port in range(4)))
    monkeypatch.setattr(os, "environ", {"NCCL_CONF_FILE": "none"})
    monkeypatch.setattr(loading, "pin", lambda placement, machine: None)
    monkeypatch.setattr(loading, "_backend_for", lambda placement, plan: None)
    loading.bind_and_load(planned(machine), 0, resources(machine))
    assert os.environ["NCCL_IB_HCA"] == "=mlx5_0:1,mlx5_1:1,mlx5_2:1,mlx5_3:1"


def test_every_rank_on_gpu_0_is_refused():
    machine = server(4)
    plan = launched([resources(machine, gpus=machine.gpus[:1], visible_devices="0")] * 4)
    assert plan.refused
    assert "CUDA_VISIBLE_DEVICES=0" in found(plan, "ranks-share-one-gpu").evidence


def test_eight_ranks_on_four_gpus_are_refused_with_a_command_that_works():
    dat = write_dat([200_960], [288], [(4, 2)])
    refusal = found(launched([resources(server(4))] * 8, dat=dat, gpu_memory="40GB"), "more-ranks-than-gpus")
    assert "4x2 grid needs 8 GPUs for N = 200,960" in refusal.evidence
    assert "mpirun -n 4 linproof run HPL.dat --size" in refusal.fix
    plan = launched([resources(server(4))] * 4, **offered(refusal))
    assert (plan.failed, plan.dat.grids) == (False, ((2, 2),))


def test_ranks_piled_on_one_node_are_told_to_spread():
    plan = launched([resources(server(2))] * 3 + [resources(server(2), 1)], "Slurm")
    assert "--nodes=2 --ntasks-per-node=2" in found(plan, "more-ranks-than-gpus").fix


def test_too_few_ranks_for_the_grid():
    refusal = found(launched([resources(server())] * 2, "Hydra", grid="2x4"), "grid-rank-mismatch")
    assert "mpiexec -n 8 linproof run --grid 2x4" in refusal.fix
    assert not launched([resources(server())] * 2, **offered(refusal)).failed


def test_a_grid_for_a_whole_cluster_is_not_started_on_one_cpu_node():
    refusal = found(planned(server(0), grid="35x32"), "grid-rank-mismatch")
    assert not planned(server(0), **offered(refusal)).failed


def test_sharing_happens_only_on_request_and_divides_the_memory():
    assert found(planned(server(2), ranks=4), "more-ranks-than-gpus")
    plan = planned(server(2), ranks_per_gpu=2, size="max")
    assert ([each.gpu for each in plan.placements], plan.transport) == ([0, 0, 1, 1], "mpi")
    assert 2 * plan.forecasts[0].rank_bytes < H100_FREE
    assert "MPS" in found(planned(server(2, mps_running=True), ranks_per_gpu=2), "gpu-shared").evidence
    assert [each.gpu for each in planned(server(2), ranks_per_gpu=2, ranks=2).placements] == [0, 1]


def test_mig_devices_and_a_missing_nccl_go_through_the_host():
    sliced = with_gpu(server(1), 0, mig_devices=(MigDevice("MIG-a", 10**10), MigDevice("MIG-b", 10**10)))
    plan = planned(sliced)
    assert ([each.gpu_uuid for each in plan.placements], plan.transport) == (["MIG-a", "MIG-b"], "mpi")
    assert planned(sliced, transport="nccl").refused
    nodes = [resources(server(2), node, software=GpuSoftware(True, 13, has_nccl=False)) for node in (0, 0, 1, 1)]
    assert (launched(nodes[:2]).transport, launched(nodes).transport) == ("peer", "mpi")
    assert found(launched(nodes), "nccl-unavailable").severity == "warn"


@pytest.mark.parametrize(
    ("machine", "options", "wanted", "severity", "words"),
    [
        (
            with_gpu(server(2), 0, processes=(77,)),
            {},
            "gpu-in-use",
            "fail",
            "CUDA_VISIBLE_DEVICES=GPU-1abc linproof run",
        ),
        (with_gpu(server(2), 0, processes=(77,)), {"gpu_memory": "9GB"}, "gpu-in-use", "warn", "Wait"),
        (
            with_gpu(server(2), 1, compute_mode="prohibited"),
            {},
            "gpu-prohibited",
            "fail",
            "-i GPU-1abc -c DEFAULT",
        ),
        (
            with_gpu(server(1), 0, compute_mode="exclusive"),
            {"ranks_per_gpu": 2},
            "gpu-exclusive",
            "fail",
            "mps-control",
        ),
        (
            with_gpu(server(2), 1, memory_bytes=4 * 10**10),
            {},
            "uneven-gpu-memory",
            "warn",
            "CUDA_VISIBLE_DEVICES",
        ),
        (with_gpu(server(2), 1, name="NVIDIA A100-SXM4-80GB"), {}, "uneven-gpu-models", "warn", "GPUs of one kind"),
        (server(shm_available_bytes=64 << 20, in_container=True), {"nodes": 2}, "shm-too-small", "fail", "--ipc=host"),
        (server(memlock_bytes=8 << 20), {"nodes": 2}, "memlock-limit", "fail", "ulimit -l"),
        (server(1, pci_gpus=("0000:01:00.0", "0000:02:00.0")), {}, "gpus-missing", "warn", "dmesg"),
        (server(2), {"mem_affinity": "1:0"}, "far-from-gpu", "warn", "no affinity flags"),
        (server(2), {"ucx_affinity": "mlx5_1:mlx5_0"}, "far-from-gpu", "warn", "no affinity flags"),
        (server(1), {"gpu_memory": "1GB"}, "gpu-out-of-memory", "fail", "a rank takes 1.5 GB"),
        (server(cgroup_available_bytes=10**9), {}, "host-out-of-memory", "warn", "--mem=0"),
        (server(), {"grid": "1x2"}, "gpus-idle", "warn", "one rank per GPU"),
        (server(4), {"gpu_affinity": "0:1:2:7"}, "gpu-binding-invalid", "fail", "Drop --gpu-affinity"),
        (server(4), {"gpu_affinity": "0:0:1:1"}, "ranks-share-one-gpu", "fail", "linproof run"),
        (server(2), {"cpu_affinity": "0-15:112-127"}, "cpu-binding-invalid", "fail", "Drop --cpu-affinity"),
        (server(4), {"cpu_affinity": "0-3:4-7"}, "cpu-binding-invalid", "fail", "Drop --cpu-affinity"),
        (server(2), {"mem_affinity": "2:3"}, "cpu-binding-invalid", "fail", "Drop --mem-affinity"),
        (
            server(2),
            {"ucx_affinity": "mlx5_0:mlx5_9"},
            "rdma-wrong-device-or-gid",
            "fail",
            "Drop --ucx-affinity",
        ),
        (server(0), {"device": "gpu"}, "no-gpu", "fail", "--device cpu"),
        (
            server(0, pci_gpus=("0000:01:00.0",), in_container=True),
            {},
            "container-without-gpus",
            "fail",
            "--gpus all",
        ),
        (server(1, cuda_version=(12, 4)), {}, "driver-too-old", "fail", ".[cuda12]"),
        (with_gpu(server(1), 0, compute_capability=(7, 0)), {}, "gpu-arch-mismatch", "fail", ".[cuda12]"),
    ],
)
def test_the_check_before_the_run(machine, options, wanted, severity, words):
    plan = planned(machine, **options)
    finding = found(plan, wanted)
    assert (finding.severity, plan.refused) == (severity, severity == "fail")
    assert words in finding.fix


def test_a_missing_cupy_names_the_extra_for_this_driver():
    plan = launched([resources(server(1, cuda_version=(12, 8)), software=GpuSoftware(False, None, False))])
    assert ".[cuda12]" in found(plan, "cupy-missing").fix
    assert [usable_cuda(server(1, cuda_version=version)) for version in ((11, 8), (12, 0), (13, 2), None)] == [
        None,
        12,
        13,
        None,
    ]


def test_uneven_nodes():
    plan = launched([resources(server(4))] * 3 + [resources(server(4), 1)], "Hydra")
    assert "mpiexec -n 4 -ppn 2" in found(plan, "uneven-ranks-per-node").fix
    plan = plan_for_nodes(RunOptions.parse(), [resources(server(4)), resources(server(2), 1)])
    assert (found(plan, "uneven-nodes").subject, len(plan.placements)) == ("n2", 4)
    assert plan_for_nodes(RunOptions.parse(), [resources(server(4)), resources(server(0), 1)]).refused


def test_a_fault_of_many_hosts_is_reported_once():
    assert found(planned(server(memlock_bytes=65536), nodes=9), "memlock-limit").subject == "n[1-9]"


def test_nvidias_flags_are_followed():
    flags = {
        "gpu_affinity": "3:0",
        "cpu_affinity": "16-19:0-1,32-33",
        "mem_affinity": "1:0",
        "ucx_affinity": "mlx5_2:mlx5_1",
    }
    places = [
        (each.gpu, format_cpus(each.cpus), each.threads, each.numa, each.nic)
        for each in planned(server(4), **flags).placements
    ]
    assert places == [(3, "16-19", 4, 1, "mlx5_2"), (0, "0-1,32-33", 2, 0, "mlx5_1")]


def test_a_request_survives_being_written_as_a_command():
    request = RunOptions.parse(
        dat="it's.dat", size="12.5%", grid="2x3", gpu_memory="1GiB", timeout="2m", cpu_affinity="0-3,8:9"
    )
    assert (
        RunOptions.parse(**offered(replace(found(planned(server(0)), "no-gpu"), fix=f"Run: {request.command()}")))
        == request
    )


def test_tcp_on_a_node_with_rdma_is_a_finding():
    log = """n1:7:7 [0] NCCL INFO Channel 00/1 : 1[0] -> 0[0] [receive] via NET/Socket/0/Shared
n1:7:7 [0] NCCL INFO Channel 01/0 : 0[0] -> 1[1] via P2P/CUMEM/read
n1:7:7 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct
n1:7:7 [0] NCCL INFO Channel 02/0 : 0[0] -> 8[0] [send] via NET/IB/3(2)/GDRDMA/Shared
n1:7:7 [0] NCCL INFO Channel 02/0 : 0[0] -> 8[0] [send] via NET/AWS Libfabric/0"""
    assert routes_in(log) == {"NET/Socket", "P2P", "SHM", "NET/IB/GDRDMA", "NET/AWS Libfabric"}
    assert tcp_fallback(resources(server()), {"NET/Socket"}).id == "tcp-fallback"
    assert tcp_fallback(resources(server()), {"NET/IB", "P2P"}) is None
    assert tcp_fallback(resources(server(nics=(Nic("mlx5_0", active=False),))), {"NET/Socket"}) is None


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 66_900),
        ("NVIDIA H100 PCIe", 51_200),
        ("NVIDIA H200", 66_900),
        ("NVIDIA A100-SXM4-40GB", 19_500),
        ("NVIDIA H200 NVL", 60_000),
        ("NVIDIA GB200", 40_000),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_data_sheet_is_never_used_for_another_model(name, peak):
    assert data_sheet_gflops(Gpu(0, name=name)) == peak


def test_a_given_nb_is_honoured_and_a_costly_one_is_named():
    plan = planned(server(1), size=80_000, nb=288)
    assert (plan.dat.nbs, found(plan, "nb-costly").fix) == ((288,), "Add --nb 4096.")
    for fine in ({"nb": 2048}, {"dat": write_dat([80_000], [288, 2048])}):
        assert "nb-costly" not in [each.id for each in planned(server(1), size=80_000, **fine).findings]


def test_an_emulated_run_is_sized_with_its_scratch_and_needs_ampere():
    plain, emulated = (planned(server(1), size="max", nb=4096, math=math).forecasts[0] for math in ("fp64", "emulated"))
    assert (emulated.fits, emulated.n <= plain.n, emulated.gflops > plain.gflops) == (True, True, True)
    assert found(planned(server(1), size=plain.n, nb=4096, math="emulated"), "gpu-out-of-memory")
    volta = planned(with_gpu(server(1), 0, compute_capability=(7, 5)), math="emulated")
    assert (volta.refused, found(volta, "gpu-cannot-emulate").fix) == (True, "Use --math fp64.")
