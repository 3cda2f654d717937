"""Measure the cost of a check and of the exporter, and of nvidia-smi: python benchmarks/health.py [LEVEL...]"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

LINPROOF = [sys.executable, "-m", "linproof"]
REPEATS = {"passive": 11, "quick": 3, "extended": 1}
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


if shutil.which("nvidia-smi"):
    timed("nvidia-smi -q", ["nvidia-smi", "-q"], REPEATS["passive"])
timed("Python's start", [sys.executable, "-c", ""], REPEATS["passive"])
for level in sys.argv[1:] or REPEATS:
    timed(level, [*LINPROOF, "check", f"--level={level}"], REPEATS[level])
exporter()
