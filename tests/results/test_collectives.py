"""`linproof results` on the output of nccl-tests."""

import csv
import json
import os
import random
import re
from pathlib import Path

import pytest
from manual import schema_errors
from support import in_process

from linproof import UsageError
from linproof.cli.results import RESULTS_COLUMNS
from linproof.core.logs import Block
from linproof.results import nccl_reader
from linproof.results.answer import read_files

HPL = "WR11C2R4 1000 64 2 2 0.33 2.0247e+00\n||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)= 0.002 ...... PASSED\n"
HEADING = """\
#                                        out-of-place                  in-place
#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong
#  (B)  (elements)                 (us)  (GB/s)  (GB/s)        (us)  (GB/s)  (GB/s)
"""
SMALL = "     1000        250  float  sum  -1   10.00    0.10    0.15  0   20.00    0.05    0.07  0\n"
LARGE = "4000000000  1000000000  float  sum  -1   20000  200.00  300.00  0   25000  160.00  240.00  0\n"
FOOTER = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 135.055 \n"
MESSAGE = "7f3a:41:41 [0] NCCL INFO Launch mode Parallel\n"


def ranks(count, per_node=2, groups=1):
    line = "#  Rank {:2} Group {:2} Pid  123 on node{} device  0 [0000:18:00] Some GPU\n"
    return "".join(line.format(rank, rank % groups, rank // per_node) for rank in range(count))


RUN = f"# Collective test starting: all_reduce_perf\n{ranks(4)}# A remark\n{HEADING}{SMALL}{LARGE}{FOOTER}"


def read(text):
    Path("log").write_bytes(text.encode())
    return read_files(["log"]).collectives


def summary(text):
    return [(run.collective, run.ranks, run.nodes, len(run.rows), run.busbw, run.verdict) for run in read(text)]


def prefixed(prefix, text):
    return re.sub(r"(?m)^(?=.)", prefix, text)


SAVED = {
    "open-mpi-tags": prefixed("[1,0]<stdout>:", RUN),
    "tags-within-rows": prefixed("[1,0]<stdout>:", RUN).replace("-1", "-1[1,2]<stdout>:hello[1,0]<stdout>:"),
    "srun-labels": prefixed(" 0: ", RUN),
    "pdsh": prefixed("node0: ", RUN),
    "time-stamps": prefixed("2026-01-05T10:11:12.5Z ", RUN),
    "windows": "\ufeff" + RUN.replace("\n", "\r\n"),
    "forum": re.sub(" +", " ", RUN.replace("# ", "")),
    "no-break-spaces": RUN.replace("  ", "\xa0 "),
    "messages-between-lines": RUN.replace("\n", f"\n{MESSAGE}"),
    "messages-after-the-root": RUN.replace("-1", f"-1{MESSAGE}{MESSAGE}"),
    "messages-after-each-half": re.sub(r"(\.[0-9]{2}  0)(?=\s)", rf"\g<1>{MESSAGE}", RUN),
    "split-and-labelled": prefixed("0: ", RUN.replace("-1", f"-1{MESSAGE}")),
    "time-stamp-column": RUN.replace("  0\n", "  0  2026-01-05 10:11:12\n").replace("#wrong\n", "#wrong  timestamp\n"),
    "per-iteration-columns": re.sub(r"(\.[0-9]{2}  0)(?=\s)", r"\1  1.00  2.00  2.00  3.50", RUN).replace(
        "#wrong", "#wrong  i_min  i_max  i_p99  i_cv%"
    ),
    "a-column-before-the-check": re.sub(r"(\.[0-9]{2})(  0\s)", r"\1  9.99\2", RUN).replace("#wrong", "copybw #wrong"),
}


def test_a_run_has_its_place_its_rows_and_the_bandwidth_of_the_largest_size():
    [run] = read("Starting\n" + RUN)
    assert summary(RUN) == [("all-reduce", 4, 2, 2, 300.0, "passed")]
    assert (run.file, run.line, run.largest_bytes, run.average_busbw) == ("log", 2, 4_000_000_000, 135.055)
    row = run.rows[1]
    assert (row.count, row.type, row.redop, row.root) == (10**9, "float", "sum", None)
    assert (row.in_place.microseconds, row.in_place.algbw, row.in_place.busbw) == (25000, 160, 240)


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_run_reads_alike_however_it_was_printed_or_saved(text):
    assert read(text) == read(RUN)


OLD = "4000000000 1000000000 float sum 20000 200.00 300.00 2e-07 25000 160.00 240.00 2e-07\n"
VERDICTS = {
    "a-wrong-value-and-a-good-footer": (RUN.replace("240.00  0", "240.00  3"), "failed"),
    "millions-of-wrong-values": (LARGE.replace("300.00  0", "300.00  1e+06"), "failed"),
    "a-bad-footer": (RUN.replace("0 OK", "2 FAILED"), "failed"),
    "only-a-bad-footer": (FOOTER.replace("0 OK", "2 FAILED"), "failed"),
    "below-the-users-floor": (RUN.replace("135.055 ", "135.055 FAILED"), "failed"),
    "rounding-errors": (OLD + FOOTER, "passed"),
    "an-error-that-is-no-number": (OLD.replace("2e-07", "nan") + FOOTER, "failed"),
    "rccl's-star": (OLD.replace("2e-07", "3e-01*"), "failed"),
    "no-checks": (RUN.replace("  0   2", "  N/A   2").replace("  0\n", "  N/A\n"), "unchecked"),
    "validation-off": ("# nThread 1 nGpus 4 minBytes 8 validation: 0\n" + LARGE + FOOTER, "unchecked"),
    "no-check-in-place": (RUN.replace("  0\n", "  N/A\n"), "passed"),
    "no-footer": (RUN.replace(FOOTER, ""), "incomplete"),
    "no-rows": (RUN.replace(SMALL + LARGE, ""), "incomplete"),
    "no-data": ("0 0 float sum -1 5.70 0.00 0.00 0 5.54 0.00 0.00 0\n" + FOOTER, "incomplete"),
    "half-a-row": (RUN.replace("   25000  160.00  240.00  0", ""), "incomplete"),
    "a-garbled-row": (RUN.replace("200.00", "2OO.OO"), "incomplete"),
}


@pytest.mark.parametrize(("text", "verdict"), VERDICTS.values(), ids=VERDICTS)
def test_only_a_whole_checked_run_passes(text, verdict):
    assert [run.verdict for run in read(text)] == [verdict]


@pytest.mark.parametrize(
    ("row", "collective"),
    [
        ("4000 1000 float sum -1 1.00 4.00 6.00 N/A 1.00 4.00 6.00 N/A", "all-reduce"),
        ("4000 1000 float sum -1 1.00 4.00 4.00 0 1.00 4.00 4.00 0", "all-reduce"),
        ("4000 1000 float sum -1 1.00 4.00 4.00 0 1.00 4.00 4.00 N/A", "send-receive"),
        ("4000 1000 float sum -1 1.00 4.00 4.00 N/A 1.00 4.00 4.00 N/A", None),
        ("4000 1000 float sum -1 1.00 4.00 0.00 0 1.00 4.00 0.00 0", None),
        ("4000 500 half max -1 1.00 4.00 3.00 0 1.00 4.00 3.00 0", "reduce-scatter"),
        ("4000 250 float none -1 1.00 4.00 3.00 0 1.00 4.00 3.00 0", "all-gather"),
        ("4000 250 float 12345 4.00 3.00 0e+00 1.00 4.00 3.00 0e+00", "all-gather"),
        ("4000 250 float none -1 1.00 4.00 3.00 0 1.00 4.00 3.00 N/A", "all-to-all"),
        ("4000 250 float none -1 1.00 4.00 3.00 N/A 1.00 4.00 3.00 N/A", None),
        ("4000 250 float none -1 1.00 3.00 3.00 0 1.00 3.00 3.00 0", None),
        ("4000 250 float none 0 1.00 4.00 3.00 0 1.00 4.00 3.00 0", None),
        ("4000 1000 float 0 12345 4.00 4.00 0e+00 1.00 4.00 4.00 0e+00", "broadcast"),
        ("4000 1000 float sum 3 1.00 4.00 4.00 0 1.00 4.00 4.00 0", "reduce"),
    ],
)
def test_a_collective_without_a_name_is_deduced_only_if_no_other_prints_such_rows(row, collective):
    assert [run.collective for run in read(row)] == [collective]


def test_the_oldest_version_gives_milliseconds_and_may_have_one_half():
    heading = "#  bytes  N  type  root  time  algbw  busbw  res\n"
    [run] = read(f"{heading}4000000 1000000 float 0 0.400 10.00 10.00 0e+00\n{FOOTER.replace('#', '')}")
    assert (run.rows[0].out_of_place.microseconds, run.rows[0].in_place, run.verdict) == (400, None, "passed")


def test_rccl_tests_may_run_only_in_place():
    heading = "#    in-place\n#  size  count  type  redop  root  time  algbw  busbw  #wrong\n"
    [run] = read(f"{heading}4000 1000 float sum -1 1.00 4.00 6.00 0\n{FOOTER}")
    assert (run.rows[0].out_of_place, run.busbw, run.verdict) == (None, 6, "passed")


def test_the_slowest_row_of_the_largest_size_counts():
    assert read(LARGE + LARGE.replace("300.00", "290.00") + LARGE + SMALL)[0].busbw == 290


@pytest.mark.parametrize(
    ("listed", "counts"),
    [
        (ranks(8, groups=2), (8, 4, 2)),
        (ranks(2), (None, None, None)),
        (ranks(4).replace("Rank  2", "..."), (None, None, None)),
        (ranks(4).replace(" Group  0", ""), (4, 2, 1)),
    ],
)
def test_ranks_are_counted_only_from_a_whole_list(listed, counts):
    [run] = read(RUN.replace(ranks(4), listed))
    assert (run.ranks, run.nodes, run.groups) == counts


def test_a_run_that_is_cut_short_does_not_take_the_next_ones_footer():
    assert [run.verdict for run in read(RUN.replace(FOOTER, "") + HEADING + LARGE + FOOTER)] == ["incomplete", "passed"]


def random_run(rng):
    """Return a run's text, which may be cut short or have a wrong value, and its summary."""
    count = rng.choice([2, 4, 6, 16])
    program, name, redop, factor = rng.choice(
        [
            ("all_reduce_perf", "all-reduce", "sum", 2 - 2 / count),
            ("all_gather_perf", "all-gather", "none", 1 - 1 / count),
            ("reduce_scatter_perf", "reduce-scatter", "sum", 1 - 1 / count),
            ("alltoall_perf", "all-to-all", "none", 1 - 1 / count),
        ]
    )
    text = f"# Collective test starting: {program}\n{ranks(count)}{HEADING}"
    wrong = [rng.choice([0] * 9 + [17]) for _ in range(rng.randint(1, 5))]
    for at, bad in enumerate(wrong):
        size, algbw = 96 << 5 * at, rng.uniform(0, 900)
        half = f"  {rng.uniform(1, 2e4):7.{rng.choice([1, 2])}f}  {algbw:6.2f}  {algbw * factor:6.2f}  "
        pieces = [f"{size:12}  {size // 4:12}  float  {redop}  -1", f"{half}{bad:6}", f"{half}N/A"]
        text += "".join(piece + rng.choice(["", "", MESSAGE]) for piece in pieces) + "\n"
    is_whole = rng.random() < 0.7
    verdict = "failed" if any(wrong) else "passed" if is_whole else "incomplete"
    return text + FOOTER * is_whole, (name, count, count // 2, len(wrong), float(f"{algbw * factor:.2f}"), verdict)


@pytest.mark.parametrize("seed", range(20))
def test_runs_are_read_back_however_their_lines_overlap_and_fall_into_blocks(seed):
    rng = random.Random(seed)
    runs = [[random_run(rng) for _ in range(3)] for _ in range(3)]
    tasks = [prefixed(f"{task}: ", "".join(text for text, _ in own)).splitlines(True) for task, own in enumerate(runs)]
    lines = []
    while tasks := [task for task in tasks if task]:
        lines.append(rng.choice(tasks).pop(0))
    reader, step = nccl_reader.NcclReader("log"), rng.randint(1, 40)
    for at in range(0, len(lines), step):
        reader.feed(Block(at + 1, "".join(lines[at : at + step])))
    found = sorted(reader.runs(), key=lambda run: lines[run.line - 1][0])
    summaries = [(run.collective, run.ranks, run.nodes, len(run.rows), run.busbw, run.verdict) for run in found]
    assert summaries == [expected for own in runs for _, expected in own]


def test_a_run_cut_anywhere_before_its_verdict_never_passes():
    for end in range(RUN.index("OK") + 2):
        reader = nccl_reader.NcclReader("log")
        reader.feed(Block(1, RUN[:end] + "\n"))
        assert {run.verdict for run in reader.runs()} <= {"incomplete"}


def test_a_log_without_nccl_tests_is_not_read_line_by_line(monkeypatch):
    monkeypatch.delattr(nccl_reader.NcclReader, "_read")
    assert read(f"{HPL}{MESSAGE}# Rank 0 has 8 2 float values: 1.00 2.00 3.00 4.00 5.00 6.00 7.00 8.00\n") == ()


def test_a_lone_row_is_found_in_a_log_full_of_numbers():
    assert [run.line for run in read("1.00 2.00 3.00\n" * 1000 + LARGE)] == [1001]


@pytest.mark.parametrize("line", [LARGE, "# Collective test starting: reduce_perf\n"])
def test_too_many_rows_or_runs_are_refused(monkeypatch, line):
    monkeypatch.setattr(nccl_reader, "MOST_ROWS", 3)
    assert read(line * 3)
    with pytest.raises(UsageError, match="over 3 rows or runs"):
        read(line * 4)


def test_one_pass_over_a_pipe_finds_both_kinds(capfd):
    reading, writing = os.pipe()
    os.write(writing, (HPL + RUN).encode())
    os.close(writing)
    assert in_process("results", f"/dev/fd/{reading}", "--json=-") == (0, "")
    os.close(reading)
    found = json.loads(capfd.readouterr().out)
    assert (len(found["results"]), len(found["collectives"]), schema_errors("results", found)) == (1, 1, [])


def test_a_file_with_only_nccl_tests_gets_a_table_and_no_warning(capfd):
    Path("a\x1b[2J").write_text(RUN)
    assert in_process("results", "a\x1b[2J") == (0, "")
    out, err = capfd.readouterr()
    assert re.search(r"(?m)^a\\x1b\[2J:1 +all-reduce +4 +2 +2 +4\.0 GB +300\.00 +passed$", out)
    assert ("valid run" in out, err) == (False, "")


def test_the_csv_has_more_columns_only_with_nccl_tests_and_may_be_replaced():
    def records(*files):
        assert in_process("results", *files, "--csv=table.csv") == (0, "")
        return list(csv.DictReader(Path("table.csv").read_text().splitlines()))

    Path("hpl").write_text(HPL)
    Path("=nccl").write_text(RUN + HEADING)
    assert tuple(records("hpl")[0]) == RESULTS_COLUMNS
    keys = ("file", "gflops", "collective", "bytes", "in_place_busbw", "verdict")
    assert [tuple(each[key] for key in keys) for each in records("hpl", "=nccl")] == [
        ("hpl", "2.0247", "", "", "", "passed"),
        ("'=nccl", "", "all-reduce", "1000", "0.07", "passed"),
        ("'=nccl", "", "all-reduce", "4000000000", "240.0", "passed"),
        ("'=nccl", "", "", "", "", "incomplete"),
    ]
    assert len(records("hpl")) == 1
