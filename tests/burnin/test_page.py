"""The report's page, in a real browser."""

import html
import json
import os
import re
from pathlib import Path

import pytest
from fleets import Fleet
from support import command, linproof

from linproof.burnin.report.page import report_page

pytestmark = pytest.mark.slow

# It looks at the page from outside, since the page's own policy lets no script run.
OBSERVER = """<body><iframe src="page.html" width="1200" height="900" onload="
const page = this.contentDocument, top = each => each.getBoundingClientRect().top;
document.body.textContent = JSON.stringify({
  headings: [...page.querySelectorAll('h1, h2, h3')].map(each => [each.textContent, top(each)]),
  charts: [...page.querySelectorAll('figure > svg:not(.map)')]
    .map(each => [each.getBoundingClientRect().height, each.textContent]),
  nodes: [...page.querySelectorAll('.node h3')].map(each => [each.textContent, each.checkVisibility()]),
  size: [page.documentElement.scrollWidth, page.documentElement.scrollHeight],
  tags: [...new Set([...page.querySelectorAll('*')].map(each => each.localName))],
  text: page.body.innerText,
})"></iframe>"""
OFFLINE = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --allow-file-access-from-files --user-data-dir=profile"""


@pytest.fixture
def look(program):
    def seen():
        Path("observer.html").write_text(OBSERVER)
        flags = [*OFFLINE.split(), "--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
        done = command(program("chromium"), *flags, "--dump-dom", Path("observer.html").resolve().as_uri())
        return json.loads(html.unescape(re.search(r"<body>(.*)</body>", done.stdout, re.S)[1]))

    return seen


def test_a_thousand_nodes_stay_readable(look):
    fleet = Fleet(2000, per_node=2)
    for _, key in fleet.units[100::50]:
        fleet.speeds[key] = 0.8
    Path("page.html").write_text(report_page(fleet.report(3)))
    page = look()
    [(verdict, _), (first, top), (second, _), *rest] = page["headings"]
    assert verdict.startswith("Failed: 2,000 GPUs on 1,000 nodes")
    assert (first, top < 200, second) == ("Requirements", True, "Boards to pull")
    assert re.search(r"requirement\s+required\s+measured\s+status\s+evidence\s+gpu-speed", page["text"], re.IGNORECASE)
    tops = dict(rest)
    assert {"Sign-off", "The fleet by workload", "Each unit against the fleet", "Over time", "Configuration"} < {*tops}
    assert (page["size"][0] <= 1200, tops["Sign-off"] < 3000, tops["Nodes"] < 8000) == (True, True, True)
    # Every node has a table, and those of the odd ones are open.
    opened = [title.split()[:2] for title, is_visible in page["nodes"] if is_visible]
    assert (len(page["nodes"]), opened) == (1000, [[host, "failed"] for host, _ in fleet.units[100::50]])
    assert Path("page.html").stat().st_size < 3e6
    assert all(height > 200 and "node0051 GPU 0" in text for height, text in page["charts"])
    assert all(title in page["charts"][-1][1] for title in ("Rate", "Temperature", "Power", "Clock"))


def test_one_gpu_and_its_hosts_name_and_log_text_stay_text(look):
    name, words = "<b>$x^$</b>'\"&<img src=a>节", "</p><script>alert(1)</script>{{7*7}}"
    fleet = Fleet(1, hosts=(name,))
    fleet.fault(lambda run: True, lambda run, number: {"error": words, "rate": None} if number == 4 else {})
    fleet.burn()
    done = linproof("report", fleet.save("out"), "--html=page.html")
    assert (done.returncode, "Warning" in done.stderr) == (1, False)
    page = look()
    assert (name in page["text"], words in page["text"], {"script", "img"} & set(page["tags"])) == (True, True, set())
    assert [name in text for _, text in page["charts"]] == [True, True]
    assert not re.search(r"""\b(src|href)=["'](?!#)|url\((?!#)|@import""", Path("page.html").read_text())
