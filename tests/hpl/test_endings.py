"""However a run ends, all ranks end with it and the finished results are kept."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from long_job import running
from support import ON_CPU, XHPL, command, hydra, processes_marked, wait_for, write_dat

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_to_linproof(number, ranks):
    with running(ranks=ranks) as job:
        os.killpg(job.process.pid, number)
        status, messages = job.ending()
    assert (status, messages.count(f"ended by {number.name}")) == (128 + number, 1)


def test_ctrl_c_under_a_launcher():
    with running(hydra(2)) as job:
        os.killpg(job.process.pid, signal.SIGINT)
        status, _ = job.ending()
    assert status != 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_do_not_outlive_a_killed_linproof(ranks):
    with running(ranks=ranks) as job:
        job.process.kill()
        assert job.ending()[0] == -signal.SIGKILL


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.timing
def test_a_rank_that_is_killed(rank):
    with running() as job:
        os.kill(job.rank(rank), signal.SIGKILL)
        status, messages = job.ending()
    assert (status, f"{os.uname().nodename}: A rank died" in messages) == (1, True)


@pytest.mark.parametrize("launched", [False, True])
@pytest.mark.timing
def test_a_rank_that_hangs_is_named(launched):
    with running(hydra(3) if launched else (), ["--timeout", "4"], ranks=3) as job:
        os.kill(job.rank(1), signal.SIGSTOP)
        status, messages = job.ending()
    assert status != 0
    assert messages.count(f"rank 1 on {os.uname().nodename}: It has sent no heartbeat") == 1


@pytest.mark.timing
def test_a_job_that_is_suspended_as_a_whole_carries_on():
    with running(options=["--timeout", "3"]) as job:
        ranks = [job.rank(0), job.rank(1)]
        for pid in ranks:
            os.kill(pid, signal.SIGSTOP)
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(7)
        for pid in ranks:
            os.kill(pid, signal.SIGCONT)
        finished = Path("out").read_text().count("PASSED")
        wait_for(lambda: Path("out").read_text().count("PASSED") > finished + 1)


@pytest.mark.timing
def test_a_lone_rank_that_hangs():
    with running(options=["--timeout", "3"], ranks=1) as job:
        [rank] = set(processes_marked(job.mark)) - {job.process.pid}
        os.kill(rank, signal.SIGSTOP)
        status, messages = job.ending()
    assert (status, "No rank has reported" in messages) == (1, True)


@pytest.mark.timing
def test_a_step_that_never_ends():
    # Rank 0 is alive, but stuck opening a file that nobody writes.
    os.mkfifo("HPL.dat")
    done = command(*hydra(2), XHPL, *ON_CPU, "--timeout", "1")
    assert (done.returncode != 0, done.stderr.count("has made no progress")) == (True, 1)


@pytest.mark.timing
def test_a_rank_that_never_joins():
    write_dat()
    start = '[ "$PMI_RANK" = 1 ] && exec sleep 100; exec "$0" --device=cpu --timeout=1'
    done = command(*hydra(2), "sh", "-c", start, XHPL, timeout=60)
    assert (done.returncode != 0, done.stderr.count("MPI did not start within")) == (True, 1)


def test_its_own_ranks_open_no_tcp_port(program):
    with running(ranks=4) as job:
        sockets = command(program("ss"), "--tcp", "--udp", "--all", "--processes").stdout
        pids = processes_marked(job.mark)
    assert len(pids) == 6
    assert not [pid for pid in pids if f"pid={pid}," in sockets]


DYING_MID_MESSAGE = """import os, signal
from mpi4py import MPI
from linproof.launch.watchdog import Watchdog, ending_job_on_failure
from linproof.hardware.processes import start_of
class Comm:
    rank, size = 1, 1
    def allgather(self, mine):
        return [type(mine)(mine.host, child, start_of(child)), mine]
child = os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "60")
watchdog = Watchdog(Comm(), "n1", 60, lambda finding: print(finding.id, finding.subject, flush=True))
with ending_job_on_failure(watchdog, Comm()):
    os.kill(child, signal.SIGKILL)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    raise MPI.Exception(MPI.ERR_OTHER)
"""


def test_a_message_that_fails_because_its_sender_died_names_the_sender():
    done = command(sys.executable, "-c", DYING_MID_MESSAGE)
    assert (done.returncode, done.stdout) == (1, "rank-lost rank 0 on n1\n"), done.stderr
