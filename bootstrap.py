#!/usr/bin/env python3
"""Set linproof up in .venv beside this file, and use it. Only Python 3.11 or later is needed.

    python3 bootstrap.py run [OPTION...]     run Linpack; also `plan`, or any other linproof command
    python3 bootstrap.py test [OPTION...]    run the tests; the options are pytest's
    python3 bootstrap.py                     only set up

The CUDA packages are chosen from this node's driver and GPUs. On a login node, which has neither, name
them: python3 bootstrap.py --cuda 13 (or 12, or none).
"""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent
VENV = CHECKOUT / ".venv"
PYTHON, PIP = VENV / "bin" / "python", VENV / "bin" / "pip"
CHOOSE_CUDA = (
    "from linproof.hardware.live import read_machine; "
    "from linproof.hardware.nvidia.data_sheets import usable_cuda; "
    "print(usable_cuda(read_machine()) or 'none')"
)


def run_or_exit(what, *command):
    # Stdout is kept for the command that the user asked for.
    if subprocess.run([str(word) for word in command], stdout=sys.stderr, check=False).returncode:
        sys.exit(f"bootstrap.py: could not {what}; the reason is above.")


def install(extra):
    """Install linproof with this extra, once for each version of pyproject.toml."""
    mark = VENV / f"installed-{extra or 'linproof'}"
    wanted = hashlib.sha256((CHECKOUT / "pyproject.toml").read_bytes()).hexdigest()
    if mark.exists() and mark.read_text() == wanted:
        return
    what = f"linproof[{extra}]" if extra else "linproof"
    print(f"Installing {what} in {VENV}", file=sys.stderr)
    pip = [PYTHON, "-m", "pip", "--disable-pip-version-check", "--quiet"]
    run_or_exit(f"install {what}", *pip, "install", "--editable", f"{CHECKOUT}[{extra}]" if extra else CHECKOUT)
    mark.write_text(wanted)


def make_environment(*options):
    base = Path(sys.executable).resolve()
    run_or_exit("make a virtual environment (on Debian, install python3-venv)", base, "-m", "venv", *options, VENV)


def set_up(cuda):
    present = [mark.name[-2:] for mark in VENV.glob("installed-cuda*")]
    if not PIP.exists():
        make_environment()
    elif not any(bytes(path) in PIP.read_bytes() for path in (VENV, VENV.resolve())):
        # The checkout was moved or copied, and the environment would still run the code in the old place.
        make_environment("--clear")
    elif not PYTHON.exists():
        # It is not rebuilt automatically, since nodes that have this Python may be using it.
        sys.exit(f"bootstrap.py: {VENV} was made with {PYTHON.resolve()}, which is not here. Load it, or delete .venv.")
    install(None)
    if cuda is None:
        # A choice that was made on the login node also holds on the compute nodes.
        cuda = present[0] if present else subprocess.check_output([PYTHON, "-c", CHOOSE_CUDA], text=True).strip()
    if cuda == "none":
        return
    if present not in ([], [cuda]) or (VENV / "installed-nvrtc").exists():
        # Two CUDAs in one environment load each other's libraries.
        make_environment("--clear")
        install(None)
    install(f"cuda{cuda}")


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("bootstrap.py: linproof needs Python 3.11 or later; try python3.11 or python3.12.")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cuda", choices=("12", "13", "none"), help="the CUDA packages to install")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="`test`, or a linproof command")
    arguments = parser.parse_args()
    set_up(arguments.cuda)

    if not arguments.command:
        print(f"Ready: {VENV}/bin holds linproof, xhpl and mpiexec.")
    elif arguments.command[0] == "test":
        install("test")
        if not any(VENV.glob("installed-cuda*")):
            install("nvrtc")
        os.chdir(CHECKOUT)
        os.execv(PYTHON, [PYTHON, "-m", "pytest", *arguments.command[1:]])
    else:
        os.execv(PYTHON, [PYTHON, "-P", "-m", "linproof", *arguments.command])


if __name__ == "__main__":
    main()
