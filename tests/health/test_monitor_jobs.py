"""The label hpc_job, from dcgm-exporter's mapping files and from the cgroups of a GPU's processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from monitoring import in_job, values
from nodes import UNCORRECTED, Node, write_tree
from support import document, linproof

from linproof.hardware.slurm_jobs import job_of
from linproof.health.monitor.jobs import jobs_in_folder

SLUID = "s5K1KKYAYG5D00"
SCOPE = "system.slice/slurmstepd.scope"


def add_process(pid, parent, title="python", uid=1000):
    name = title.partition(":")[0]
    files = {"stat": f"{pid} ({name}) S {parent}" + " 0" * 18, "comm": name, "cmdline": f"{title}\0"}
    write_tree(f"proc/{pid}", files | {"status": f"Name:\t{name}\nUid:\t{uid}\t1000\t{uid}\t1000"})


@pytest.mark.parametrize(
    ("cgroups", "job"),
    [
        ("5:cpuset:/\n4:devices:/slurm/uid_1000/job_41/step_0/task_0\n0::/system.slice/slurmd.service", "41"),
        ("3:freezer:/slurm_n1/uid_0/job_41/step_extern", "41"),
        (f"0::/{SCOPE}/job_41/step_batch/user/task_0", "41"),
        ("0::/gpu.slice/n1_slurmstepd.scope/job_41/step_0/user/task_0/slurmstepd.scope/job_5", "41"),
        ("0::/../../slurmstepd.scope/job_41/step_0/user/task_0", "41"),
        (f"0::/{SCOPE}/{SLUID}/step_extern/user/task_special", "3385"),
        (f"0::/{SCOPE}/sEKNKTV3WPV500/step_0/user/task_0", "sEKNKTV3WPV500"),
        (f"0::/{SCOPE}/system", None),
        ("0::/user.slice/user-1000.slice/job_41", None),
    ],
)
def test_each_of_slurms_cgroup_layouts(cgroups, job):
    add_process(60, 1, "slurmstepd: [3385.extern]", uid=0)
    write_tree(".", {"proc/70/cgroup": cgroups, f"sys/fs/cgroup/{SCOPE}/{SLUID}/step_extern/slurm/cgroup.procs": 60})
    assert (job_of(Path(), 70), job_of(Path(), 71)) == (job, None)


def test_without_cgroups_only_roots_slurmstepd_names_the_job():
    add_process(60, 1, "slurmstepd: [41.batch stepmgr]", uid=0)
    add_process(61, 60, "slurmstepd: [99.0]")
    add_process(70, 61)
    assert job_of(Path(), 70) == "41"


@pytest.mark.slow
def test_dcgm_exporters_series_are_repeated_for_each_job_and_linproofs_are_not():
    node = Node({"pids": [70, 71, 72, 73], **UNCORRECTED}, {}, {"mig": 2})
    for pid, job in ((70, 41), (71, 41), (72, 42)):
        in_job(node, pid, job)

    def jobs(text, name, **labels):
        return [job for job in ("41", "42", "7_1", r"a\"b\\x1b") if values(text, name, hpc_job=job, **labels)]

    text = node.linproof("monitor", "--once").stdout
    assert values(text, "DCGM_FI_DEV_GPU_TEMP") == [35] * 4
    assert jobs(text, "DCGM_FI_DEV_GPU_TEMP", gpu=0) == jobs(text, "linproof_gpu_job", gpu=0) == ["41", "42"]
    labelled = {line.partition("{")[0] for line in text.splitlines() if "hpc_job=" in line}
    assert {name for name in labelled if not name.startswith("DCGM_")} == {"linproof_gpu_job"}

    write_tree("map", {"1": 'a"b\x1b', "2.7": "7_1", "2.8": "", "9": "42"})
    variable = {"DCGM_HPC_JOB_MAPPING_DIR": "map"}
    text = node.linproof("monitor", "--once", env=variable).stdout
    assert [jobs(text, "DCGM_FI_DEV_GPU_TEMP", gpu=gpu) for gpu in range(3)] == [[], [r"a\"b\\x1b"], ["7_1"]]
    assert [jobs(text, "DCGM_FI_DEV_FB_FREE", GPU_I_ID=instance) for instance in (7, 8)] == [["7_1"], []]
    assert "hpc_job" not in node.linproof("monitor", "--once", "--no-jobs", env=variable).stdout
    done = node.linproof("monitor", "--once", "--hpc-job-mapping-dir=absent", env=variable)
    assert (done.returncode, "hpc_job" in done.stdout, "absent: It cannot be listed" in done.stderr) == (0, False, True)


def test_mapping_files_are_bounded_text():
    files = {"0": b"\xef\xbb\xbf41\r\n\r\n 42 \r\n41", "1": b"\xff\n" + b"x" * 5000, "0.bak": "9", "notes": "9"}
    unusable = {"2": "41".encode("utf-16"), "3": "\n".join(map(str, range(65))), "4": "4" * (1 << 20), "5/0": "9"}
    write_tree("map", files | unusable)
    Path("map/6").symlink_to("notes")
    os.mkfifo("map/7")
    jobs, warnings = jobs_in_folder("map")
    assert jobs == {"0": ["41", "42"], "1": ["\\udcff", "x" * 128], "7": []}
    assert [each.subject for each in warnings] == [f"map/{name}" for name in "23456"]


@pytest.mark.gpu
def test_a_real_gpu_gets_the_job_of_its_mapping_file():
    write_tree("map", {str(gpu): f"4{gpu}" for gpu in range(16)})
    text = linproof("monitor", "--once", "--hpc-job-mapping-dir=map").stdout
    assert values(text, "DCGM_FI_DEV_GPU_TEMP", gpu=0, hpc_job=40)
    assert values(text, "linproof_gpu_job", gpu=0) == values(text, "linproof_rdma_readable") == [1]


@pytest.mark.gpu
def test_a_real_gpu_gets_the_job_of_its_process():
    """The driver and its process are real. The cgroup is a file under LINPROOF_SYSROOT."""
    script = "import cupy; held = cupy.zeros(1); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        # In a container the driver may give the host's pids.
        pids = [pid for gpu in document("inventory")["machine"]["gpus"] for pid in gpu["processes"] or ()]
        write_tree("root", {f"proc/{pid}/cgroup": f"0::/{SCOPE}/job_41/step_0/user/task_0" for pid in pids})
        text = linproof("monitor", "--once", env={"LINPROOF_SYSROOT": str(Path("root").resolve())}).stdout
        process.communicate(b"\n")
    if not pids:
        pytest.skip("the driver shows this container no process")
    assert values(text, "DCGM_FI_DEV_POWER_USAGE", hpc_job=41)
