"""Every reader, on files as people save them, on damaged files, and past its limits."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest
from diagnosing import diagnose
from machines import server
from saved_files import HWLOC, INI, KERNEL_LOG, MATRIX, SMI, lspci, query, table
from support import TESTS, dat_text, in_process

from linproof import UsageError, read_results
from linproof.burnin import store
from linproof.burnin.loads import Load
from linproof.burnin.log import Log
from linproof.burnin.records import Campaign, StoredRun
from linproof.core.files import document, read_stored
from linproof.hardware.saved import load_machine
from linproof.health import state
from linproof.health.check import saved_log
from linproof.health.history import History
from linproof.health.site_policy import site_policy
from linproof.hpl.dat.reader import read_dat
from linproof.launch.hosts import read_hostfile
from linproof.policy.healthmon_file import load_healthmon_file

STORED = TESTS / "stored"
INVENTORY = STORED / "inventory-format-1.json"
REPORT = "WR11C2R4 1000 64 2 2 0.33 2.0247e+00\n||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)= 0.002 ...... PASSED\n"
SCRIPT = "#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=8 --gpus-per-node=4\nsrun \\\n  ./hpl.sh --dat HPL.dat\n"


def causes(path):
    return [(each.id, each.fix) for each in diagnose(path)]


def with_comment(comment):
    return lambda data: data + comment % "Gr\xfc\xdfe".encode("latin-1")


HASH, XML = with_comment(b"# %s\n"), with_comment(b"<!-- %s -->\n")
# A clean text, its reader, and a function that adds a Latin-1 comment.
KINDS = {
    "dat": (dat_text([100, 200], [16], [(1, 2)]), read_dat, HASH),
    "report": (REPORT, read_results, HASH),
    "log": ("starting\n>>> Need at least 8 processes for these tests <<<\n", causes, HASH),
    "script": (SCRIPT, causes, HASH),
    "hosts": ("node01 slots=8 # rack 1\nnode02:8\nnode03\n", read_hostfile, HASH),
    "policy": ((STORED / "policy-format-1.toml").read_text(), site_policy, HASH),
    "ini": (INI, load_healthmon_file, HASH),
    "kernel-log": (KERNEL_LOG, saved_log, HASH),
    "inventory": (json.dumps(json.loads(INVENTORY.read_text()), indent=1), load_machine, None),
    "matrix": (MATRIX, load_machine, HASH),
    "hwloc": (HWLOC, load_machine, XML),
    "smi": (SMI, load_machine, XML),
    "smi-query": (query(), load_machine, HASH),
    "smi-table": (table(), load_machine, HASH),
    "lspci": (lspci(), load_machine, HASH),
}
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "mixed": lambda text: text.replace("\n", "\r\n", 2),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: re.sub(r"(?m)^ +|  +", "\t", text),
    "trailing-blanks": lambda text: re.sub(r"(?<!\\)\n", " \t\n", text),
    "no-final-newline": str.rstrip,
    "blank-lines-at-the-end": lambda text: text + "\n \n\n",
}


def read(kind, content):
    Path("file").write_bytes(content if isinstance(content, bytes) else content.encode())
    return KINDS[kind][1]("file")


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(kind):
    text, _, commented = KINDS[kind]
    assert (clean := read(kind, text))
    for name, save in SAVED.items():
        # CRLF line ends are a real fault in a script.
        if (kind, name) != ("script", "crlf"):
            assert read(kind, save(text)) == clean, name
    if commented:
        assert read(kind, commented(text.encode())) == clean
    with pytest.raises(UsageError, match="UTF-16"):
        read(kind, text.encode("utf-16"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(kind):
    rng, outcomes = random.Random(4), set()
    odd = ["", "0", "-1", "9" * 30, "9" * 5000, "nan", "\u0663", "\u00b2", "[", "{", "<", '"', "=", "\n", "\r", "."]
    for _ in range(40 if KINDS[kind][1] is causes else 150):
        pieces = re.findall(r"\d+|\w+|\W", KINDS[kind][0])
        for _ in range(rng.randint(1, 2)):
            pieces[rng.randrange(len(pieces))] = rng.choice(odd)
        try:
            outcomes.add(repr(read(kind, "".join(pieces))))
        except UsageError as refusal:
            assert all(each.subject.startswith("file") and each.fix for each in refusal.findings)
            outcomes.add("refused")
    assert len(outcomes) > 1


def topology(inner):
    return f"<topology>{inner}</topology>"


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        ("dat", lambda: " " * (2 << 20), "1 MiB"),
        ("hosts", lambda: "".join(f"n{number}\n" for number in range(16_385)), "16,384 hosts"),
        ("policy", lambda: "a." * 400_000 + "a = 1", "nested too deeply"),
        ("policy", lambda: "[gpu]\necc =\xa0true", r"The line is 'ecc =\\xa0true'"),
        ("ini", lambda: "[x]\n" + "a\n" * 2000, "2,000 lines"),
        ("ini", lambda: "[x]\na" + " " * 1_000_000 + "b", "Not an INI file"),
        ("kernel-log", lambda: "x" * (3 << 20), "limit for a line"),
        ("inventory", lambda: "", "it is empty"),
        ("inventory", lambda: "Usage: lstopo\nand so on", "begins with 'Usage: lstopo'"),
        ("inventory", lambda: b'{"format": 1, "machine": {"h\xf4te": "a"}}', "is not UTF-8"),
        ("inventory", lambda: '{"a":' * 100_000, "nested too deeply"),
        ("inventory", lambda: '{"format": 1, "machine": {"core_gflops": "nan"}}', "not finite"),
        ("inventory", lambda: document(machine={"available_bytes": 10**400}), "20 digits"),
        ("inventory", lambda: document(machine={"cores": [{"cpus": list(range(8193))}]}), "8,192 CPUs"),
        ("matrix", lambda: "GPU0 CPU Affinity\nGPU0 X " + "0-8000," * 100_000 + "1", "list of CPUs"),
        ("matrix", lambda: "GPU0 CPU Affinity\nGPU0 X 0-8192", "8,192 CPUs"),
        ("matrix", lambda: "a\n" * 2_000_001, "2,000,000 lines"),
        ("hwloc", lambda: '<?xml version="1.0"?><!DOCTYPE t [<!ENTITY a "x">]>' + topology("&a;"), "entities"),
        ("hwloc", lambda: topology("<a/>" * 500_000), "500,000 XML tags"),
        ("hwloc", lambda: topology("<a>" * 64 + "</a>" * 64), "64 levels"),
        ("hwloc", lambda: topology(f'<object type="PU" cpuset="{"0xffffffff," * 256}1"/>'), "8,192 CPUs"),
        ("hwloc", lambda: topology('<d name="NVLinkBandwidth"><u64values>1</u64values></d>'), "each pair"),
        ("smi", lambda: f"<nvidia_smi_log>{'<gpu/>' * 257}</nvidia_smi_log>", "256 GPUs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause_or_the_limit(kind, text, words):
    with pytest.raises(UsageError, match=words):
        read(kind, text())


def test_any_value_in_a_machine_file_gives_an_answer_or_a_refusal():
    rng, statuses = random.Random(3), set()
    texts = [INVENTORY.read_text(), document(machine=server(2))]
    for _ in range(40):
        text = rng.choice(texts)
        value = rng.choice(list(re.finditer(r'(?<=: )(?:[0-9.]+|null|"[^"]*")', text)))
        odd = rng.choice(["0", "-1", "null", "1e18", "1e300", '""', '"\\udce9"'])
        Path("file").write_text(text[: value.start()] + odd + text[value.end() :])
        statuses |= {in_process(name, "--machine=file")[0] for name in ("plan", "check", "inventory", "config")}
    assert statuses == {0, 1, 2}


def test_a_kernel_log_that_is_coloured_pasted_or_has_a_hole():
    clean = read("kernel-log", KERNEL_LOG)
    coloured = KERNEL_LOG.replace("NVRM: ", "\x1b[33mNVRM: \x1b[0m")
    for text in (coloured, KERNEL_LOG.replace(" ", "\xa0"), "\0" * 100_000 + KERNEL_LOG):
        assert read("kernel-log", text) == clean


def test_an_empty_kernel_log_is_pointed_out(capfd):
    Path("log").touch()
    in_process("check", "--machine", INVENTORY, "--kernel-log=log")
    assert "log: It is empty" in capfd.readouterr().out


def test_the_live_kernel_log_is_not_waited_for():
    with pytest.raises(UsageError, match="never ends"):
        saved_log("/dev/kmsg")


def test_a_reports_name_in_latin_1_stays_that_name():
    dat = read("dat", dat_text(lines={3: "gr\xf6\xdfe.out", 4: "8"}).encode("latin-1"))
    assert os.fsencode(dat.output) == b"gr\xf6\xdfe.out"


def test_a_burn_whose_command_is_not_utf_8_opens_again():
    word = os.fsdecode(b"caf\xe9")
    os.mkdir("out")
    attempt = store.Attempt(Log(Campaign("id", "0.1.0", 0, 1, ("a",), command=(word,)), "out"))
    attempt.store([StoredRun(Load.COMMAND, ("a",), error=f"{word} failed")])
    log = store.load("out")
    assert (log.campaign.command, next(iter(log.runs)).error, log.damaged) == ((word,), r"caf\udce9 failed", [])


def test_stored_json_after_an_editor_and_past_its_limits():
    state.save_history(History("boot", 7.0))
    path = state.state_folder() / "history.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert state.load_history("boot").seconds == 7
    for damage in ("", "[" * 100_000, '{"format": 2, "boot_id": "boot", "seconds": 7}'):
        path.write_text(damage)
        assert state.load_history("boot") == History("boot")
    shutil.copy(INVENTORY, "large")
    os.truncate("large", 65 << 20)
    os.mkfifo("fifo")
    for name in ("large", "fifo"):
        with pytest.raises(ValueError, match="64 MiB"):
            read_stored(name, dict)
