"""`linproof report` on stored campaigns: whole, damaged and old ones."""

import json
import shutil
from pathlib import Path

import pytest
from burns import stored
from fleets import Fleet, saved, with_a_slow_gpu
from support import TESTS, document, finding, linproof

from linproof.burnin import store


def test_the_verdict_the_requirements_and_the_boards_to_pull_come_first():
    done = linproof("report", saved(with_a_slow_gpu()), "out/")
    (verdict,), (heading, first, *_), (title, _, board) = (part.splitlines() for part in done.stdout.split("\n\n")[:3])
    assert heading.split() == ["requirement", "required", "measured", "status"]
    assert first.endswith("failed (15 of 16 meet it)")
    assert (done.returncode, verdict) == (1, "Failed: 16 GPUs on 2 nodes, after 90 s of load. 1 failed, 15 passed.")
    assert (title, board.split()[:3]) == ("Boards to pull:", ["node0002", "3", "1650000000011"])


def test_a_campaign_of_format_1_opens_whole():
    report = document("report", TESTS / "stored/campaign-format-1", status=1)
    assert [(each["serial"], each["reasons"]) for each in report["pull"]] == [("1650001", ["silent-corruption"])]
    runs = sum('"work"' in text for text in stored(TESTS / "stored/campaign-format-1").values())
    assert (report["campaigns"][0]["runs"], "incomplete" in str(report["findings"])) == (runs, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage", [None, b"", b'{"format": 1, "kind": "wo', b"\xff\0", b'{"kind": "work"}', b"[" * 10**5]
)
def test_a_damaged_entry_is_said_to_be_missing_and_the_rest_are_read(damage):
    saved(Fleet(8))
    path = Path(list(stored())[7])
    path.unlink() if damage is None else path.write_bytes(damage)
    report = document("report", "out", status=1)
    assert (report["verdict"], report["campaigns"][0]["runs"]) == ("incomplete", 32)
    assert "7" in finding(report, "incomplete")["evidence"].rpartition("sitting-1")[2]


@pytest.mark.parametrize(
    "entry",
    [
        {"kind": "work", "load": "gpu", "hosts": ["n1"], "temperature": 1e300},
        {
            "kind": "incident",
            "blame": {"gpu": "GPU-0", "finding": {"id": "x", "severity": "fail", "subject": "", "evidence": ""}},
        },
    ],
)
def test_an_entry_that_no_burn_can_have_written_is_damaged(entry):
    saved(Fleet(8))
    Path(path := list(stored())[7]).write_text(json.dumps({"format": 1, **entry}))
    assert store.load("out").damaged == [path]


def test_copies_drafts_and_an_editors_saving_change_nothing():
    saved(with_a_slow_gpu())
    clean = document("report", "out", status=1)
    path = Path(list(stored())[7])
    for name in (f".{path.name}.1f2e3d4c", f"{path.name}.bak", f"{path.stem} (copy).json"):
        shutil.copy(path, path.with_name(name))
    for each in (path, Path("out/campaign.json")):
        each.write_text(json.dumps(json.loads(each.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    shutil.copytree("out", "backup")
    assert document("report", "backup", "out", status=1) == clean


@pytest.mark.parametrize(
    ("text", "words"), [(None, "holds no campaign.json"), ("{", "cannot be read"), ('{"format": 2}', "Upgrade")]
)
def test_a_folder_that_is_no_campaign_is_refused(text, words):
    Path("out").mkdir()
    if text:
        Path("out/campaign.json").write_text(text)
    done = linproof("report", "out")
    assert (done.returncode, words in done.stderr) == (2, True)


def test_a_stored_burn_is_neither_overwritten_nor_resumed_with_another_load():
    saved(Fleet(1))
    before = stored(), Path("out/campaign.json").read_text()
    attempts = (
        ("burn", "--out=out", "--here"),
        ("burn", "--out=out", "--here", "--resume", "--", "true"),
        ("report", "out", "--json=out/campaign.json"),
        ("report", "out", "--learn=out/campaign.json"),
    )
    assert [linproof(*each).returncode for each in attempts] == [2] * 4
    assert (stored(), Path("out/campaign.json").read_text()) == before


def test_names_do_not_drive_the_terminal():
    done = linproof("report", saved(with_a_slow_gpu(hosts=("a\x1b[2J", "b\x07\n"))))
    assert ("a\\x1b[2J" in done.stdout, {"\x1b", "\x07"} & set(done.stdout)) == (True, set())
