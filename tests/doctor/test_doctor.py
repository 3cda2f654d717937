"""`linproof doctor` on files."""

import json
import random
import re
import subprocess
import time
import tomllib
from pathlib import Path

import msgspec
import pytest
from diagnosing import diagnose, ids
from machines import server
from support import REPOSITORY, TESTS, dat_text, document, finding, linproof, shared, write_dat

from linproof.cli.applications import linproof_application
from linproof.core import files
from linproof.core.logs import Block
from linproof.core.text import encode
from linproof.doctor import patterns
from linproof.doctor.examination import examine
from linproof.doctor.job_files import JobFiles
from linproof.doctor.shell import split_script
from linproof.hpl.options import EMIT_KINDS
from linproof.hpl.problem import Problem

CASES = {
    f"{path.stem}/{name}": case
    for path in sorted((TESTS / "doctor/cases").glob("*.toml"))
    for name, case in tomllib.loads(path.read_text("utf-8")).items()
}
NEEDS_EIGHT = ">>> Need at least 8 processes for these tests <<<\n"


def passed_report(n, nb, p, q, gflops):
    seconds = Problem(n, nb).flops / gflops / 1e9
    return (
        f"WR11C2R4 {n} {nb} {p} {q} {seconds:.2f} {gflops:.4e}\n"
        "||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)= 0.002 ...... PASSED\n"
    )


def texts_of(case):
    texts = {name: case[name] + "\n" for name in ("script", "second.sh", "log") if name in case}
    if "result" in case:
        texts["log"] += passed_report(*case["result"])
    if "dat" in case:
        n, nb, p, q = case["dat"]
        texts["dat"] = dat_text([n], [nb], [(p, q)])
    return texts


def written(texts):
    """Write the texts to files whose names do not show their kind."""
    paths = [Path(f"file{at}") for at in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(encode(text))
    return paths


@pytest.mark.parametrize("name", CASES)
def test_a_case_gets_exactly_its_causes(name):
    case = CASES[name]
    found = diagnose(*written(texts_of(case).values()))
    assert (ids(found), ids(found, "info")) == (sorted(case["causes"]), sorted(case.get("harmless", [])))
    assert set(ids(found, "warn")) >= set(case.get("advice", []))
    assert case.get("fix", "") in " ".join(each.fix for each in found)
    assert all(each.quotes and each.fix for each in found)


@pytest.mark.slow
def test_every_sample_gets_exactly_its_causes_from_files_or_from_one_paste():
    folders = sorted(path for path in shared("samples/troubles").iterdir() if path.is_dir())
    assert folders
    for folder in folders:
        paths = [folder / name for name in ("job.sh", "HPL.dat", "log.txt") if (folder / name).exists()]
        expected = json.loads((folder / "expect.json").read_text())
        for given in (paths, paths[::-1], written(["".join(path.read_text() for path in paths)])):
            found = diagnose(*given)
            wanted = sorted(expected["causes"]), sorted(expected["harmless"])
            assert (ids(found), ids(found, "info")) == wanted, folder.name


def test_no_passing_report_gets_a_failure():
    folder = shared("samples/hpl-out")
    faulty = {"cuda-port-interleaved.txt": ["mpi-library-mismatch"], "netlib-2.1-skipped.txt": ["host-out-of-memory"]}
    for name, results in json.loads((folder / "expected.json").read_text()).items():
        if all(each["passed"] is not False for each in results):
            assert ids(diagnose(folder / name)) == faulty.get(name, []), name


@pytest.mark.slow
@pytest.mark.parametrize("kind", EMIT_KINDS)
def test_nothing_that_plan_emits_gets_a_failure(kind, capfd):
    Path("node.json").write_text(files.document(machine=server(4)))
    dat = write_dat([2000], [128], [(2, 2)], name="it's a \u2013 $name.dat")
    for options in ([], [dat], ["--device=cpu"], ["--ranks=1"], ["--ranks-per-gpu=2"], ["--nodes=3"]):
        if (kind, options) != ("docker", ["--nodes=3"]):
            arguments = ["plan", "--machine=node.json", "--emit", kind, *options]
            status = linproof_application("plan")(arguments, standalone_mode=False)
            script, notes = capfd.readouterr()
            assert status == 0 and script, notes
            assert ids(diagnose(*written([script]))) == [], script


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: re.sub(r"(?m)^(?=.)", "[1,3]<stderr>: ", text),
        lambda text: re.sub(r"(?m)^(.+)$", "\x1b[1;31m\\1\x1b[0m  ", text),
    ],
    ids=["windows", "tagged", "coloured"],
)
def test_a_log_gives_the_same_causes_however_it_was_saved(saved):
    for name, case in CASES.items():
        texts = texts_of(case)
        shows_a_command = re.search(r"(?m)^(?:\S*[$>] |\[me@|`?mpi(?:run|exec) -| *#!|\+ )", texts.get("log", ""))
        if "log" in texts and not shows_a_command:
            texts["log"] = saved(texts["log"])
            assert ids(diagnose(*written(texts.values()))) == sorted(case["causes"]), name


@pytest.mark.slow
def test_latin_1_bytes_change_no_diagnosis():
    def found(texts, word):
        marked = [re.sub(r"(?m)^(mpirun .*\w)$", rf"\1 {word}", text) + f"# {word}\n" for text in texts.values()]
        return [(each.id, each.severity, [quote.line for quote in each.quotes]) for each in diagnose(*written(marked))]

    for name, case in CASES.items():
        assert found(texts_of(case), "caf\udce9") == found(texts_of(case), "cafe"), name


def test_latin_1_bytes_in_quoted_lines_give_valid_text_and_json():
    Path("job").write_bytes(b"#!/bin/bash\n# Jos\xe9\nmpirun -np 4 '/home/jos\xe9/xhpl'\n")
    Path("log").write_bytes(b"n\xe9ud: Need at least 8 processes \xff\n")
    done = linproof("doctor", "job", "log", "--json", "out.json")
    assert (done.returncode, r"mpirun -np 8 '/home/jos\udce9/xhpl'" in done.stdout) == (1, True)
    # Unlike Python's own reader, this one refuses bytes and escapes that are not Unicode.
    cause = finding(msgspec.json.decode(Path("out.json").read_bytes()), "grid-rank-mismatch")
    assert cause["lines"][0] == {"file": "log", "line": 1, "text": r"n\udce9ud: Need at least 8 processes \udcff"}


def test_windows_line_ends_are_a_fault_only_where_the_script_ran_with_them():
    script, log = "#!/bin/bash\r\nmpirun -np 4 ./app\r\n", "starting\nit broke\n"

    def found(*texts):
        return [(each.id, each.is_guess) for each in diagnose(*written(texts)) if each.severity == "fail"]

    assert found(script) == [("dos-line-ends", False)]
    assert found(script.replace(" ./", " \\\r\n ./")) == [("shell-line-continuation", False)]
    assert found(script, log) == [("dos-line-ends", True)]
    assert found(script, log.replace("\n", "\r\n")) == found(script, passed_report(9000, 256, 2, 2, 40)) == []


def test_the_report_has_cause_proof_and_fix_and_then_what_to_ignore():
    Path("log").write_text("[n1:7] Read -1, expected 4096, errno = 1\n" + NEEDS_EIGHT)
    Path("job").write_text("mpirun -np 4 ./xhpl\n")
    done = linproof("doctor", "log", "job")
    assert done.returncode == 1
    order = ("Cause (grid-rank-mismatch)", "log:2: >>> Need", "job:1: mpirun", "P = 2 and Q = 2", "Can be ignored (cma")
    assert sorted(order, key=done.stdout.index) == list(order)
    report = document("doctor", "log", "job", status=1)
    assert finding(report, "grid-rank-mismatch")["lines"][0] == {"file": "log", "line": 2, "text": NEEDS_EIGHT.strip()}
    assert report["files"] == [{"file": "log", "holds": ["log"]}, {"file": "job", "holds": ["script"]}]


def test_a_usual_cause_is_called_likely():
    log = "rank 3 exited on signal 7 (Bus error)\n"
    assert linproof("doctor", input=log).stdout.startswith("Likely cause (shm-too-small)")
    assert finding(document("doctor", input=log, status=1), "shm-too-small")["proved"] is False


def test_with_no_fault_found_the_report_lists_what_to_collect():
    Path("blank").touch()
    done = linproof("doctor", "-", "blank", input="starting\nERROR: it broke\nError: and again\n")
    assert (done.returncode, "and again" in done.stdout) == (0, False)
    for text in ("No known fault", "stdin:2: ERROR: it broke", "blank again: it is empty", "The job script"):
        assert text in done.stdout


def test_nothing_is_run_and_no_terminal_escape_is_printed():
    Path("job").write_text("#!/bin/bash\ntouch ran\nmpirun -np $(touch ran) `touch ran` ./xhpl \x1b]0;title\x07\n")
    Path("log").write_text(f"{'a quiet line ' * 20}\n\x1b[2J\x1bc\x9b1m\x08{NEEDS_EIGHT}")
    done = linproof("doctor", "job", "log")
    assert "Need at least 8" in done.stdout
    assert not re.search("[\x1b\x07\x08\x9b]", done.stdout + done.stderr)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(random.Random(1).randbytes(50_000), "binary"), (b"x" * (3 << 20), "limit for a line")],
    ids=["binary", "long-line"],
)
def test_a_file_that_is_not_a_log_is_refused(content, cause):
    Path("log").write_bytes(content)
    done = linproof("doctor", "log")
    assert (done.returncode, cause in done.stderr, done.stdout) == (2, True, "")


def test_every_message_is_used_and_every_pattern_is_in_lower_case():
    source = "".join(path.read_text() for path in Path(patterns.__file__).parent.rglob("*.py"))
    assert [name for name in patterns.message_names() if f'"{name}"' not in source] == []
    for each in patterns.all_patterns():
        text = re.sub(r"\\.|\(\?P", "", each.regex)
        assert re.compile(each.regex) and text == text.lower(), each


def test_the_manual_lists_every_id():
    source = "".join(path.read_text() for path in Path(patterns.__file__).parent.rglob("*.py"))
    found = set(re.findall(r'\b(?:cause|guess|advice|conclude|note)\)?\(\s*"([a-z-]+)"', source))
    manual = (REPOSITORY / "docs/doctor.md").read_text()
    assert found and [each for each in found if f"`{each}`" not in manual] == []


def test_the_prefilter_loses_nothing_that_a_pattern_matches():
    lines = [line for case in CASES.values() for line in case.get("log", "").splitlines()]
    scanner = patterns.Scanner("log")
    scanner.feed(Block(0, "\n".join(lines)))
    found = {(message, each.quote.line) for message, seen in scanner.matches().items() for each in seen}
    searches = [(each.message, re.compile(each.regex, re.IGNORECASE).search) for each in patterns.all_patterns()]
    assert found == {(message, at) for message, search in searches for at, line in enumerate(lines) if search(line)}


def test_a_message_is_found_deep_in_a_long_line_and_after_many_others():
    Path("log").write_text("[n1:7] Read -1, expected 4096, errno = 1\n" * 40_000 + "x " * 9000 + NEEDS_EIGHT)
    [cause, _] = diagnose("log")
    assert (cause.id, cause.quotes[0].line, "Need at" in cause.quotes[0].text) == ("grid-rank-mismatch", 40_001, True)


def test_the_edge_of_a_window_neither_hides_nor_cuts_a_message():
    for padding in range(1150, 1210):
        scanner = patterns.Scanner("log")
        scanner.feed(Block(1, f"{'.' * padding} rank 0 of 16 {'.' * 2000}"))
        assert ("world-of-several" in scanner.matches(), "world-of-one" in scanner.matches()) == (True, False)


def test_faults_are_looked_for_past_the_opening(monkeypatch):
    monkeypatch.setattr(patterns, "_OPENING", 10)
    scanner = patterns.Scanner("log")
    for line in (1, 3):
        scanner.feed(Block(line, f"rank 0 of 1\n{NEEDS_EIGHT}"))
    lines = {message: [each.quote.line for each in seen] for message, seen in scanner.matches().items()}
    assert (lines["world-of-one"], lines["needs-processes"]) == ([1], [2, 4])


@pytest.mark.slow
def test_mangled_files_never_crash_the_doctor():
    chance = random.Random(6)
    cases = [texts_of(case) for case in CASES.values()]
    odd = ["0", "9" * 5000, "'", '"', "\\", "\n", "$(", "<<E\n", "{", " ", "-", "=", ":", "\u0663", "\u00b2", ""]
    for _ in range(400):
        job, texts = JobFiles(), [*chance.choice(cases).values(), *chance.choice(cases).values()]
        for at, text in enumerate(texts):
            pieces = re.findall(r"\d+|\w+|\W", text)
            for _ in range(chance.randrange(4)):
                pieces[chance.randrange(len(pieces))] = chance.choice(odd)
            job.add(str(at), [Block(1, "".join(pieces) + "\n")])
        found = examine(job).diagnoses
        assert len({each.id for each in found}) == len(found)


def test_words_are_split_as_bash_splits_them(program):
    chance = random.Random(7)
    pieces = ["a", "-x", " ", " ", "'b c'", '"d \\" e"', "\\ ", "\\\n", "'\"'", '"#"', "f#", "''", '"\\$g"', "';'"]
    lines = ["printf '<%s>' z " + "".join(chance.choices(pieces, k=8)) + " z" for _ in range(300)]
    script = "".join(f"{line}; echo\n" for line in lines)
    printed = subprocess.run([program("bash")], input=script, capture_output=True, text=True, check=True).stdout
    commands = split_script(script)[0][::2]
    assert ["".join(f"<{word.text}>" for word in each.words[2:]) for each in commands] == printed.splitlines()


@pytest.mark.parametrize(
    ("script", "commands"),
    [
        ("a | b | c\nd -l >e f 2>&1", [["a"], ["b"], ["c"], ["d", "-l", "f"]]),
        ("a `b | c` `d` $(e (f) ')')", [["a", "`b | c`", "`d`", "$(e (f) ')')"]]),
        ('a "$(b "c d")" ${e:-"${f} g"} # it\'s', [["a", '"$(b "c d")"', '${e:-"${f} g"}']]),
        ("a \\ \n b\\\nc", [["a", "\\ "], ["b\\\nc"]]),
        ('a \'b\nc "d e" # f\ng', [["a", "'b"], ["c", '"d e"'], ["g"]]),
        ("foreach a (b)\n c 'd e'\nend", [["foreach", "a"], ["b"], ["c", "'d e'"], ["end"]]),
        ("\u00e9 \udce9 '\u201c a'", [["\u00e9", "\udce9", "'\u201c a'"]]),
    ],
)
def test_commands_are_found_in_odd_and_damaged_scripts(script, commands):
    assert [[word.raw for word in each.words] for each in split_script(script)[0]] == commands


def test_a_long_script_is_split_to_its_end():
    commands = split_script('for a in b; do\n  c "$(d "e f")" \\\n    -g # it\'s\ndone\n' * 2000)[0]
    assert [(each.line, each.raw) for each in commands[1::3]] == [
        (4 * at + 2, 'c "$(d "e f")" -g') for at in range(2000)
    ]


def test_a_here_document_expands_variables_unless_its_marker_is_quoted():
    commands, documents = split_script("cat <<A\n$x\n  $y $((z))\nA\ncat <<'B'\n$x\nB\nls")
    assert [(each.line, each.expands) for each in documents] == [(2, ("x", "y", "z")), (6, ())]
    assert [each.line for each in commands] == [1, 5, 8]


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["$(", "${", '"$(', "*(;'", ")", "a|", "a=(", "<<E\n", "$(cat <<E\n", "\udcff'"])
def test_a_hostile_script_takes_little_cpu_time(piece):
    path = written(["#!/bin/bash\nmpirun -np 4 ./app \u2013v\n" + piece * (500_000 // len(piece))])[0]
    start = time.process_time()
    assert "typographic-characters" in ids(diagnose(path))
    assert time.process_time() - start < 20


def test_a_corrected_command_gets_no_failure():
    for name in ("hosts-without-slots", "one-long-dash", "expanded-in-double-quotes"):
        script = CASES[f"written/{name}"]["script"]
        [cause] = diagnose(*written([script]))
        corrected = re.findall("`([^`]+)`", cause.fix)[0]
        assert corrected.split()[0] in ("mpirun", "srun")
        assert ids(diagnose(*written(["\n".join([*script.strip().split("\n")[:-1], corrected])]))) == []
