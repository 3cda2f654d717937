"""What reading a large or hostile log costs, beside grep: python benchmarks/doctor.py [MEGABYTES]"""

import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from linproof.doctor.patterns import all_patterns

LINPROOF = [sys.executable, "-m", "linproof"]
MEGABYTES = int(sys.argv[1]) if sys.argv[1:] else 1000
LAST_LINE = "n3:77:91 [2] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9637892 bytes\n"
# What fills large logs: debug output, progress and warnings that repeat. Each {} is a random number.
LOG_LINES = (
    "node{}:{}:{} [3] NCCL INFO AllReduce: opCount {:x} sendbuff 0x7f{:x}00 count {} datatype 7 op 0 root 0",
    "node{}:{}:{} [1] NCCL INFO Channel 07/0 : {}[1] -> {}[2] [send] via NET/IB/1/GDRDMA",
    "node{}:{}:{} [0] NCCL INFO comm 0x55{:x} rank {} nranks 64 cudaDev 0 busId 7000 - Init START",
    "[17{}.{}] [node{}:{}:0]  ucp_worker.c:1783 UCX  DEBUG ep 0x14{:x}: created on device mlx5_0:1, memory type cuda",
    " Prog= 3.{}%\tN_left= {}\tTime= {}.12\tTime_left= {}.50\tiGF= {}.25\tGF= {}.75",
    "[node{}:{}] Read -1, expected {}, errno = 1",
    "[rank {}] step {}: the GPU has {} MiB of free memory, loss 0.{}, error 0.{}, on {} MPI processes",
)
SCRIPT_RUNS = ("docker run ", "sh -c ", "a=$a$a\n", "mpirun -np 4 ./x\n", "-a ", "$((")


def measure(name, command):
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"LC_ALL": "C"})
        _, status, usage = os.wait4(process.pid, 0)
        seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
        output.seek(0)
        first_line = output.readline().strip()[:70]
    print(f"{name}: {seconds:.1f} s ({cpu:.1f} of CPU), {usage.ru_maxrss * 1024 / 1e6:.0f} MB, ", end="")
    print(f"exit status {os.waitstatus_to_exitcode(status)}: {first_line}", flush=True)


def write(path, piece, megabytes, last=b""):
    """In pieces, since a child's peak memory counts that of this process."""
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(piece)
        file.write(last)


def near_misses(chance):
    """Long lines that hold the words of every pattern, in runs that invite backtracking."""
    for pattern in all_patterns():
        texts = re.findall(r"[a-z][a-z_ ]*", re.sub(r"\\.|\(\?P<\w+>|\[.*?\]", "|", pattern.regex)) or ["0"]
        for filler in (texts[0], " ", "0", "a", "0 ", "a."):
            run = filler * (400 // len(filler))
            yield run + run.join(chance.sample(texts, len(texts))) + run + "\n"


with tempfile.TemporaryDirectory() as folder:
    log, chance = Path(folder, "log"), random.Random(0)
    lines = (chance.choice(LOG_LINES).format(*(chance.randrange(10**6) for _ in range(6))) for _ in range(40_000))
    write(log, "".join(f"{line}\n" for line in lines).encode(), MEGABYTES, LAST_LINE.encode())
    print(f"A log of {log.stat().st_size / 1e6:,.0f} MB, whose last line holds the fault")
    measure("doctor", [*LINPROOF, "doctor", log])
    measure("results", [*LINPROOF, "results", log])
    measure("grep for seven words", ["grep", "-icE", "error|fail|warn|cannot|unable|denied|killed", log])

    sources = b"".join(path.read_bytes() for path in sorted(Path(os.__file__).parent.glob("*.py")))
    write(log, sources, MEGABYTES / 50)
    measure(f"doctor, {log.stat().st_size / 1e6:.0f} MB of text whose lines all differ", [*LINPROOF, "doctor", log])
    write(log, b"x" * 10**6, 100)
    measure("doctor, a line of 100 MB", [*LINPROOF, "doctor", log])
    write(log, chance.randbytes(10**6), 100)
    measure("doctor, 100 MB of random bytes", [*LINPROOF, "doctor", log])
    log.write_text("".join(near_misses(chance)))
    measure(f"doctor, {log.stat().st_size / 1e6:.1f} MB of near misses", [*LINPROOF, "doctor", log])
    log.write_text("#!/bin/bash\n" + "".join(text * (20_000 // len(text)) + "\n" for text in SCRIPT_RUNS))
    measure(f"doctor, a script of {log.stat().st_size / 1e3:.0f} kB of runs", [*LINPROOF, "doctor", log])
    log.write_text(LAST_LINE)
    measure("doctor, one line", [*LINPROOF, "doctor", log])
