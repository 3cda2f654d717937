"""A run that goes on until a test ends it."""

import os
import signal
import subprocess
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from support import XHPL, processes_marked, strict_json, wait_for, write_dat


def _is_abandoned(path):
    """Tell whether a shared-memory file exists that no process uses. A test that runs beside this one may use it."""
    if path.exists():
        for maps in Path("/proc").glob("[0-9]*/maps"):
            with suppress(OSError):
                if bytes(path) in maps.read_bytes():
                    return False
    return path.exists()


class Job:
    """A run of one quick problem and then many slow ones, which no test waits for."""

    def __init__(self, launcher, options, env, ranks):
        write_dat([50, *[4000] * 19], [64], [(1, ranks)], lines={16: "20", 17: "4 " * 20})
        self.shared_memory = set(Path("/dev/shm").glob("mpich_*"))
        self.mark = uuid.uuid4().hex
        with open("out", "w") as out, open("err", "w") as err:
            self.process = subprocess.Popen(
                [*map(str, launcher), XHPL, "--device=cpu", "--json", "run.json", *options],
                env={**os.environ, **env, "LINPROOF_TEST": self.mark},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def rank(self, number):
        [pid] = [
            pid for pid, variables in processes_marked(self.mark).items() if variables.get("PMI_RANK") == str(number)
        ]
        return pid

    def ending(self):
        """Wait until the job has left nothing behind, and return its exit status and messages."""
        status = self.process.wait(60)
        wait_for(lambda: not processes_marked(self.mark), 15)
        saved, messages = strict_json(Path("run.json").read_text()), Path("err").read_text()
        assert (saved["results"][0]["n"], saved["complete"]) == (50, False)
        assert "PASSED" in Path("out").read_text()
        assert "Traceback" not in messages
        new = set(Path("/dev/shm").glob("mpich_*")) - self.shared_memory
        wait_for(lambda: not any(map(_is_abandoned, new)), 30)
        return status, messages


@contextmanager
def running(launcher=(), options=(), env=None, ranks=2, here=True):
    job = Job(launcher, [*options, "--here"] if here else options, env or {}, ranks)
    try:
        wait_for(lambda: Path("run.json").exists() and "digest" in Path("run.json").read_text())
        yield job
    finally:
        for pid in processes_marked(job.mark):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        job.process.wait()
