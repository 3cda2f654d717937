"""Measure the cost of a check and of the exporter, and of nvidia-smi: python benchmarks/health.py [LEVEL...]

`python benchmarks/health.py saved [FILE...]` measures a check of 1,000 saved nodes, beside the time to only parse their
files. The nodes are copies of a modelled server of 8 GPUs, and of each FILE, such as the output of `nvidia-smi -q -x`.
"""

import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

LINPROOF = [sys.executable, "-m", "linproof"]
REPEATS = {"passive": 11, "quick": 3, "extended": 1}
TESTS = Path(__file__).resolve().parents[1] / "tests"
SAVED_NODES = 1000
PARSE = """
import json, pathlib, sys, xml.etree.ElementTree as xml
for file in pathlib.Path(sys.argv[1]).iterdir():
    text = file.read_text()
    json.loads(text) if text[0] == "{" else xml.fromstring(text) if text[0] == "<" else text.splitlines()
"""
SCRAPES, SAMPLES, INTERVAL = 10_000, 20, 30


def timed(name, command, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        status = subprocess.run(command, stdout=subprocess.DEVNULL).returncode
        times.append(time.perf_counter() - start)
    print(f"{name}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s, exit status {status}")


def cpu_seconds(pid):
    """Return the CPU time of a process and its finished children."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def megabytes(pid):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def exporter():
    command = [*LINPROOF, "monitor", "--listen=0", "--interval=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as monitor:
        try:
            url, opener = re.search(r"http://\S+", monitor.stderr.readline())[0], build_opener(ProxyHandler({}))
            times = set()

            def scrape():
                with opener.open(url) as answer:
                    times.add(re.search(rb"timestamp_seconds\{.*", answer.read())[0])

            def await_samples(count):
                while len(times) < count:
                    scrape()
                    time.sleep(0.5)

            await_samples(3)
            before = cpu_seconds(monitor.pid)
            await_samples(3 + SAMPLES)
            each = (cpu_seconds(monitor.pid) - before) / SAMPLES
            print(f"exporter: {each:.3f} CPU s a sample, which every {INTERVAL} s is {each / INTERVAL:.2%} of a core")
            for number in range(SCRAPES + 1):
                scrape()
                if number % (SCRAPES // 4) == 0:
                    print(f"exporter: {megabytes(monitor.pid):.1f} MB after {number:,} scrapes")
        finally:
            monitor.terminate()


def modelled_server():
    """Return the JSON of an inventory of 8 stand-in GPUs, with the cores, NICs and PCI devices of a real server."""
    sys.path.insert(0, str(TESTS / "helpers"))
    from machines import server
    from nodes import Node

    from linproof.core.files import to_json

    document, layout = Node(*[{}] * 8).document("inventory"), json.loads(to_json(server()))
    machine = document["machine"]
    machine |= {"host": "node0000", "nics": layout["nics"]}
    machine["cores"] = [{"cpus": [core, core + 112], "numa": core // 56, "socket": core // 56} for core in range(112)]
    for gpu, placed in zip(machine["gpus"], layout["gpus"], strict=True):
        gpu |= {"cpus": list(range(112)), "nic_distances": placed["nic_distances"]}
    bridge = machine["system"]["pci"][0] | {"kind": "bridge"}
    machine["system"]["pci"] += [bridge | {"address": f"0000:{bus:02x}:01.0"} for bus in range(100)]
    machine["system"] |= {"boot_id": "boot of node0000", "modules": [f"module_{each}" for each in range(150)]}
    return json.dumps(document, indent=2)


def saved_nodes(files):
    texts = {Path(file).name: Path(file).read_text() for file in files}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for number, (name, text) in enumerate({"modelled.json": modelled_server(), **texts}.items()):
            Path(nodes := f"nodes{number}").mkdir()
            for node in range(SAVED_NODES):
                own = re.sub(r"GPU-([0-9a-f]{4})[0-9a-f]{4}", rf"GPU-\g<1>{node:04}", text)
                Path(nodes, f"node{node:04}").write_text(own.replace("node0000", f"node{node:04}"))
            title = f"{SAVED_NODES:,} x {name} ({len(text) / 1000:.0f} KB)"
            timed(f"{title}, only parsed", [sys.executable, "-c", PARSE, nodes], 3)
            timed(f"{title}, check", [*LINPROOF, "check", "--machine", nodes], 3)
            timed(f"{title}, check --json", [*LINPROOF, "check", "--machine", nodes, "--json=all.json"], 1)
            size = f"{os.path.getsize('all.json') / 1e6:.0f} MB"
            timed(f"{title}, check of that JSON ({size})", [*LINPROOF, "check", "--machine=all.json"], 1)
            shutil.rmtree(nodes)


def this_node(levels):
    if shutil.which("nvidia-smi"):
        timed("nvidia-smi -q", ["nvidia-smi", "-q"], REPEATS["passive"])
    timed("Python's start", [sys.executable, "-c", ""], REPEATS["passive"])
    for level in levels or REPEATS:
        timed(level, [*LINPROOF, "check", f"--level={level}"], REPEATS[level])
    exporter()


if __name__ == "__main__":
    saved_nodes(sys.argv[2:]) if sys.argv[1:2] == ["saved"] else this_node(sys.argv[1:])
