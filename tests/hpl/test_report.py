"""xhpl as a drop-in replacement: it reads netlib's files and writes netlib's layout."""

import math
import re
import shutil
from pathlib import Path

import pytest
from support import ON_CPU, XHPL, command, dat_text, hydra, shared, write_dat

from linproof.core.files import document
from linproof.hpl import report
from linproof.hpl.dat.reader import parse_dat
from linproof.hpl.problem import SolverOptions
from linproof.hpl.result import Norms, Result


def layout(text):
    """Return the lines after the banner, with the digits of times, rates and residuals masked."""
    text = re.sub(r"(time +)\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}", r"\1DATE", text)
    text = re.sub(r"\d\.\d{4}e[+-]\d\d\n|\d\.\d{8}e[+-]\d\d ", lambda found: "#" * len(found[0]), text)
    lines = re.sub(r"\d\.\d\d(?= {4,}#)", "#.##", text).splitlines()
    return [lines[0], *lines[5:]]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status"), [("passing", 0), ("failing", 1), ("unchecked", 0)])
def test_the_layout_is_netlibs(name, status):
    reference = shared(f"reference/xhpl-runs/{name}")
    shutil.copyfile(reference / "HPL.dat", "HPL.dat")
    done = command(*hydra(4), XHPL, *ON_CPU)
    assert layout(done.stdout) == layout((reference / "stdout.txt").read_text())
    assert done.stdout.splitlines()[1].startswith("linproof ")
    assert done.returncode == status


DEFAULT_GRIDS = [(2, 2), (1, 4), (4, 1)]


@pytest.mark.slow
def test_the_48_problems_of_netlibs_default_file_pass_on_4_ranks():
    write_dat([29, 30, 34, 35], [1, 2, 3, 4], DEFAULT_GRIDS, lines={23: "0", 25: "0"})
    done = command(*hydra(4), XHPL, *ON_CPU, timeout=500)
    assert (done.returncode, done.stdout.count("PASSED")) == (0, 48)


@pytest.mark.slow
def test_the_variants_of_netlibs_default_file_give_864_tests_in_one_run():
    # The 18 variants of a problem all run the same code, so these problems have only one block.
    knobs = {14: "3", 15: "0 1 2", 16: "2", 17: "2 4", 20: "3", 21: "0 1 2", 23: "0", 25: "0"}
    write_dat([1, 2, 3, 4], [4, 5, 6, 7], DEFAULT_GRIDS, lines=knobs)
    done = command(*hydra(4), XHPL, *ON_CPU, timeout=500)
    assert (done.returncode, done.stdout.count("PASSED")) == (0, 864)
    assert "            864 tests completed and passed residual checks,\n" in done.stdout
    assert done.stderr.count("have no effect") == 1


def test_a_result_block_has_netlibs_exact_columns():
    norms = Norms(a_inf=2.5, a_1=3.5, x_inf=4.5, x_1=19.5, b_inf=0.25, r_inf=1e-9)
    result = Result(1000, 128, 2, 3, 12.345, 4567.8, 17.0, False, "WR11C2R4", 0.0, norms=norms)
    lines = report.result_block(result, first=False).splitlines()
    assert lines[3] == "WR11C2R4        1000   128     2     3              12.35             4.5678e+03"
    assert lines[9] == "||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)=   1.70000000e+01 ...... FAILED"
    assert lines[14] == "||x||_1  . . . . . . . . . . . . . . . . . . . =          19.500000"


def test_a_nan_fails_in_the_report_and_is_a_string_in_json():
    result = Result(5, 1, 1, 1, 1.0, 1.0, math.nan, False, "W", 0.0, norms=Norms(*[math.inf] * 6))
    assert report.result_block(result, first=True).endswith("nan ...... FAILED\n")
    assert '"residual": "nan"' in document(results=[result])
    assert '"x_1": "inf"' in document(results=[result])


def test_long_lists_wrap_after_eight_values():
    text = report.preamble(parse_dat(dat_text(range(1, 10))), "1", "a CPU", SolverOptions())
    assert "       7        8 \n               9 \nNB     :" in text


@pytest.mark.slow
@pytest.mark.parametrize("device", [7, 8])
def test_the_report_goes_to_the_chosen_device(device):
    write_dat(grids=[(1, 2)], lines={4: str(device)})
    Path("HPL.out").write_text("an earlier run")
    done = command(XHPL, *ON_CPU)
    assert (done.returncode, done.stdout) == (0, "")
    assert ("PASSED" in done.stderr, "PASSED" in Path("HPL.out").read_text()) == (device == 7, device == 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"), [("no/such/file", "cannot open file no/such/file."), ("HPL.dat", "overwritten")]
)
def test_an_unusable_output_file_is_refused_by_all_ranks(name, words):
    write_dat(lines={3: name, 4: "8"})
    done = command(*hydra(2), XHPL, *ON_CPU)
    assert (done.returncode, done.stderr.count(words)) == (2, 1)
    assert Path("HPL.dat").read_text().startswith("A title")


@pytest.mark.slow
def test_a_missing_or_malformed_file_is_reported_once():
    done = command(*hydra(3), XHPL, *ON_CPU)
    assert (done.returncode, done.stderr.count("cannot open file HPL.dat")) == (2, 1)
    write_dat(lines={6: "\x1b[2J491,520"})
    done = command(*hydra(3), XHPL, *ON_CPU)
    assert (done.returncode, done.stdout, done.stderr.count("line 6:")) == (2, "", 1)
    assert "\x1b" not in done.stderr
