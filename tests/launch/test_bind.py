"""`linproof bind` on one node, with GPUs behind a stand-in NVML."""

import ctypes.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from machines import resources, server, stand_in_gpus
from support import (
    LINPROOF,
    LOOPBACK,
    NOTING_FAILURE,
    TESTS,
    UNTIL_A_FAILURE,
    command,
    hydra,
    linproof,
    missing,
    wait_for,
)

from linproof.launch.binding import Placement
from linproof.launch.pinning import pin
from linproof.launch.task_binding import BindOptions, bind_task

SHOW = (
    sys.executable,
    "-c",
    "import json, os; os.write(1, (json.dumps([os.environ.get(name) for name in "
    "('CUDA_VISIBLE_DEVICES', 'OMP_NUM_THREADS')] + [sorted(os.sched_getaffinity(0))]) + '\\n').encode())",
)


def bound(*launcher, options=(), env):
    done = command(*launcher, LINPROOF, "bind", *options, "--", *SHOW, env=env)
    assert done.returncode == 0, done.stderr
    return sorted(map(json.loads, done.stdout.splitlines())), done.stderr


@pytest.mark.parametrize("name", ["hydra", "open_mpi"])
def test_each_rank_gets_its_own_gpu_and_cores(name, request):
    launcher = hydra(2) if name == "hydra" else [*request.getfixturevalue(name), "-n", 2]
    (first, second), _ = bound(*launcher, env=stand_in_gpus({}, {}, {}, CUDA_VISIBLE_DEVICES="2,0") | LOOPBACK)
    assert (first[0], second[0]) == ("GPU-00000000-aaaa", "GPU-20000000-aaaa")
    assert set(first[2]).isdisjoint(second[2]) == (len(os.sched_getaffinity(0)) > 1)
    assert 1 <= int(first[1]) <= len(first[2])


@pytest.mark.parametrize(
    "variables",
    [
        {"PALS_RANKID": "3", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "2"},
        {"JSM_NAMESPACE_RANK": "3", "JSM_NAMESPACE_SIZE": "4", "JSM_NAMESPACE_LOCAL_RANK": "1"},
        {"FLUX_TASK_RANK": "3", "FLUX_JOB_SIZE": "4", "FLUX_TASK_LOCAL_ID": "1", "FLUX_JOB_NNODES": "2"},
    ],
)
def test_pbs_lsf_and_flux_by_their_variables(variables):
    assert bound(env=stand_in_gpus({}, {}) | variables)[0][0][0] == "GPU-10000000-aaaa"


def test_visible_all_puts_the_gpus_in_the_order_of_the_ranks():
    tasks, _ = bound(*hydra(2), options=("--visible", "all", "--gpu-affinity", "2:0"), env=stand_in_gpus({}, {}, {}))
    assert {task[0] for task in tasks} == {"GPU-20000000-aaaa,GPU-00000000-aaaa,GPU-10000000-aaaa"}


def test_too_many_tasks_are_refused_unless_sharing_is_asked_for():
    done = command(*hydra(3), LINPROOF, "bind", "--", "echo", "ran", env=stand_in_gpus({}, {}))
    assert (done.returncode, done.stdout) == (1, "")
    assert "mpiexec -n 2 linproof bind -- echo ran" in done.stderr
    assert len(bound(*hydra(3), options=("--ranks-per-gpu", 2), env=stand_in_gpus({}, {}))[0]) == 3


def test_a_wrapper_may_show_each_task_its_own_gpu_but_not_all_the_same_one():
    def wrapper(gpu):
        return ("sh", "-c", f'CUDA_VISIBLE_DEVICES={gpu} "$@"', "wrapper")

    tasks, _ = bound(*hydra(2), *wrapper("$MPI_LOCALRANKID"), env=stand_in_gpus({}, {}))
    assert [task[0][:5] for task in tasks] == ["GPU-0", "GPU-1"]
    task = (*NOTING_FAILURE, *wrapper(0), LINPROOF, "bind", "--", "sh", "-c", UNTIL_A_FAILURE)
    done = command(*hydra(2), *task, env=stand_in_gpus({}, {}))
    assert (done.returncode != 0, "other tasks have" in done.stderr) == (True, True)


def test_tasks_that_see_one_gpu_each_on_one_socket_split_its_cores():
    machine, cpus = server(8), []
    for task in range(4):
        step = {
            "SLURM_STEP_ID": "0",
            "SLURM_PROCID": str(task),
            "SLURM_LOCALID": str(task),
            "SLURM_STEP_TASKS_PER_NODE": "4",
        }
        own = resources(machine, gpus=machine.gpus[task : task + 1])
        step |= {"SLURM_GPUS_ON_NODE": "4", "SLURM_CPUS_ON_NODE": "64"}
        cpus += bind_task(own, BindOptions(), step, ()).placement.cpus
    assert sorted(cpus) == list(machine.gpus[0].cpus)


def test_idle_gpus_are_a_warning_once():
    assert bound(*hydra(2), env=stand_in_gpus({}, {}, {}))[1].count("2 tasks for 3 GPUs") == 1


def test_a_program_without_mpi_or_with_another_is_a_warning(program, open_mpi):
    assert command(*hydra(2), LINPROOF, "bind", "--", "true").stderr.count("linked to no MPI") == 1
    dry_run = (LINPROOF, "bind", "--dry-run", "--", program("hpcc"))
    assert command(*hydra(2), *dry_run).stderr.count("linked to Open MPI, and this launcher serves MPICH") == 1
    assert "linked" not in command(*open_mpi, "-n", 2, *dry_run, env=LOOPBACK).stderr


def test_arguments_input_and_exit_status_pass_through():
    words = ["a b", "$HOME", "", "--help", "--", "'\"", "*", "\udcff"]
    script = "import sys; print(ascii([sys.stdin.read(), *sys.argv[1:]])); sys.exit(42)"
    done = linproof("bind", "--", sys.executable, "-c", script, *words, input="in")
    assert (done.returncode, done.stdout) == (42, ascii(["in", *words]) + "\n")
    assert linproof("bind", "--", "no-such-program").returncode == 127


def test_signals_reach_the_program_as_they_would_without_it():
    assert (
        linproof("bind", "--", "grep", "Sig[IB]", "/proc/self/status").stdout
        == command("grep", "Sig[IB]", "/proc/self/status").stdout
    )
    with subprocess.Popen([LINPROOF, "bind", "--", "sleep", "60"]) as task:
        wait_for(lambda: Path(f"/proc/{task.pid}/comm").read_text() == "sleep\n")
        task.send_signal(signal.SIGUSR1)
    assert task.returncode == -signal.SIGUSR1


def test_a_dry_run_runs_nothing_and_the_users_thread_count_stays():
    assert (
        "CUDA_VISIBLE_DEVICES=GPU-0" in linproof("bind", "--dry-run", "--", "touch", "x", env=stand_in_gpus({})).stdout
    )
    assert not Path("x").exists()
    assert bound(env={"OMP_NUM_THREADS": "77"})[0][0][1] == "77"


def test_on_a_large_machine_it_is_the_binding_that_run_would_give():
    environment = {
        "PMI_RANK": "6",
        "PMI_SIZE": "8",
        "MPI_LOCALRANKID": "2",
        "MPI_LOCALNRANKS": "4",
        "SLURM_CPUS_ON_NODE": "64",
    }
    task = bind_task(resources(server(4)), BindOptions(), environment, ())
    assert (task.placement.rank, task.placement.cpus[0], task.placement.numa) == (6, 16, 1)
    assert task.variables.items() >= {"UCX_NET_DEVICES": "mlx5_2:1", "OMP_NUM_THREADS": "8"}.items()


def test_nccl_gets_the_same_adapters_in_all_tasks_unless_the_site_has_chosen():
    def adapters(nics=None, **variables):
        options = BindOptions(ucx_affinity=nics)
        tasks = ({"PMI_RANK": task, "MPI_LOCALRANKID": task, "MPI_LOCALNRANKS": "2"} for task in "01")
        return {
            bind_task(resources(server(4)), options, each | variables, ()).variables.get("NCCL_IB_HCA")
            for each in tasks
        }

    assert adapters() == {"=mlx5_0:1,mlx5_1:1,mlx5_2:1,mlx5_3:1"}
    Path("nccl.conf").write_text("# Ours\nNCCL_IB_HCA=^mlx5_3\n")
    assert adapters(NCCL_CONF_FILE="nccl.conf") == adapters(NCCL_IB_HCA="mlx5") == {None}
    assert adapters(("mlx5_3", "mlx5_1"), NCCL_IB_HCA="mlx5") == {"=mlx5_1:1,mlx5_3:1"}


def memory_policy_refusal():
    """Ask the kernel, through libnuma, for a preference for node 0. Return its reason for refusing, or ""."""
    if not ctypes.util.find_library("numa"):
        missing("libnuma")
    script = """import ctypes, os
numa, preferred = ctypes.CDLL("libnuma.so.1", use_errno=True), 1
if numa.set_mempolicy(preferred, ctypes.byref(ctypes.c_ulong(1)), ctypes.c_ulong(65)):
    print(os.strerror(ctypes.get_errno()), end="")"""
    return command(sys.executable, "-c", script).stdout


def test_a_refusal_to_bind_memory_is_only_a_warning():
    refusal = pin(Placement(0, "n1", 0, numa=999), server())
    assert (refusal.id, refusal.severity) == ("numa-bind-denied", "warn")
    assert f"({memory_policy_refusal() or 'Invalid argument'})" in refusal.evidence


def test_memory_is_bound_exactly_if_the_kernel_allows_it():
    script = (
        "from machines import server; from linproof.launch.pinning import *; "
        "print(pin(Placement(0, '', 0, numa=0), server()) or open('/proc/self/numa_maps').read())"
    )
    shown = command(sys.executable, "-c", script, env={"PYTHONPATH": str(TESTS / "helpers")}).stdout
    reason = memory_policy_refusal()
    assert (f"Memory cannot be bound to a NUMA node ({reason})" if reason else " prefer:0 ") in shown
