"""Work that is spread over several processes."""

import os
import signal

import pytest

from linproof.core.errors import LinproofError
from linproof.core.parallel import map_in_processes


def dies_at_70(item):
    if item == 70:
        os.kill(os.getpid(), signal.SIGKILL)
    return item


def test_a_killed_worker_is_an_error_with_a_cause_and_a_fix(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert list(map_in_processes(dies_at_70, range(70))) == list(range(70))
    with pytest.raises(LinproofError, match="lack of memory") as raised:
        list(map_in_processes(dies_at_70, range(100)))
    [finding] = raised.value.findings
    assert "more memory" in finding.fix
