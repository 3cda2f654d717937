"""A real burn in the background, and what it has stored so far."""

import json
import os
import signal
import subprocess
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from support import LINPROOF, processes_marked, strict_json, wait_for


def stored(folder="out"):
    """Return the text of each file of entries, by its path."""
    return {str(path): path.read_text() for path in sorted(Path(folder).glob("sitting-*/*/[0-9]*.json"))}


def _unpacked(entry):
    if entry["kind"] == "batch":
        return [each for own in entry["entries"] for each in _unpacked(own)]
    if entry["kind"] != "runs":
        return [entry]
    columns = {name: values for name, values in entry.items() if name not in ("kind", "shared", "where")}
    return [
        entry["shared"] | {"hosts": hosts, "gpu": gpu, "peer": peer} | {name: own[row] for name, own in columns.items()}
        for row, (hosts, gpu, peer) in enumerate(entry["where"])
    ]


def stored_entries(folder="out"):
    """Return the entries, with each run on its own. They are read as the manual describes them."""
    return [each for text in stored(folder).values() for each in _unpacked(json.loads(text))]


def stored_runs(folder="out", **wanted):
    return [each for each in stored_entries(folder) if each["kind"] == "work" and wanted.items() <= each.items()]


def stored_incidents():
    return [each for each in stored_entries() if each["kind"] == "incident"]


def failures(report):
    found = (each for each in report["findings"] if each["severity"] == "fail")
    return sorted(" ".join(filter(None, (each["id"], *each["hosts"], each["uuid"]))) for each in found)


class Burn:
    def __init__(self, options, launcher, env):
        self.mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [*launcher, LINPROOF, "burn", "--out=out", "--json=-", *map(str, options)],
            env={**os.environ, **env, "LINPROOF_TEST": self.mark},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def pids(self, **variables):
        return [pid for pid, own in processes_marked(self.mark).items() if variables.items() <= own.items()]

    def ending(self, seconds=120):
        """Wait until no process of the burn is left, and return its exit status."""
        self.out, self.messages = self.process.communicate(timeout=seconds)
        assert "Traceback" not in self.messages, self.messages
        wait_for(lambda: not self.pids(), 20)
        return self.process.returncode

    def report(self, status):
        assert self.ending() == status, self.messages + self.out
        return strict_json(self.out)


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@contextmanager
def burning(*options, launcher=(), env=None):
    burn = Burn(options, launcher, env or {})
    try:
        yield burn
    finally:
        send(burn.pids(), signal.SIGKILL)
        burn.process.communicate()
