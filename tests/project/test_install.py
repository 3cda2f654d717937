"""The built wheel, away from the checkout, and bootstrap.py."""

import os
import runpy
import shutil
import site
import sys
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder
from support import ON_CPU, REPOSITORY, assert_netlib_norms, command, strict_json


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    [path] = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    return path


def test_the_wheel_holds_every_file_of_the_package(wheel):
    source = REPOSITORY / "src"
    files = {str(path.relative_to(source)) for path in (source / "linproof").rglob("*.*") if path.suffix != ".pyc"}
    assert {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name} == files


@pytest.mark.slow
def test_the_wheel_runs_two_ranks_from_a_path_with_a_space_with_no_home_and_no_path(wheel):
    folder = Path("my tools").resolve()
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    install = ["--python", python, "install", "--no-index", "--no-deps", "--no-compile", wheel]
    assert (done := command(sys.executable, "-m", "pip", *install)).returncode == 0, done.stderr
    # The dependencies are this environment's. Its own .pth files, and so the checkout, stay out.
    # The embedded MPI then lies under another prefix, as with --system-site-packages.
    next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text("\n".join(site.getsitepackages()))
    env = {"HOME": "/proc/none", "PATH": "/proc/none", "PYTHONPATH": ""}
    assert command(python, "-c", "import linproof; print(linproof.__file__)", env=env).stdout.startswith(str(folder))

    done = command(folder / "bin/linproof", "run", "--size=257", "--ranks=2", *ON_CPU, "--json=-", env=env)
    assert done.returncode == 0, done.stderr
    run = strict_json(done.stdout)
    assert_netlib_norms(run["results"][0])
    assert len(run["ranks"]) == 2
    assert {"xhpl", "xhpl_mxp", "nvidia-healthmon"} < set(os.listdir(folder / "bin"))


@pytest.fixture
def bootstrap():
    """Return the globals of a copy of the script, which runs no command, beside an environment for CUDA 12."""
    names = runpy.run_path(os.path.abspath(shutil.copy(REPOSITORY / "bootstrap.py", ".")))["set_up"].__globals__
    names["steps"] = steps = []
    names["make_environment"] = lambda *options: steps.append(" ".join(("venv", *options)))
    names["install"] = lambda extra: steps.append(extra or "linproof")
    Path(".venv/bin").mkdir(parents=True)
    names["PYTHON"].symlink_to(sys.executable)
    names["PIP"].write_text(f"#!{names['PYTHON']}\n")
    Path(".venv/installed-cuda12").touch()
    return names


@pytest.mark.parametrize(
    ("cuda", "steps"), [(None, ["linproof", "cuda12"]), ("13", ["linproof", "venv --clear", "linproof", "cuda13"])]
)
def test_a_choice_of_cuda_is_kept_until_another_is_named(bootstrap, cuda, steps):
    bootstrap["set_up"](cuda)
    assert bootstrap["steps"] == steps


def test_a_moved_checkout_gets_a_new_environment_with_the_same_cuda(bootstrap):
    bootstrap["PIP"].write_text("#!/old/place/.venv/bin/python\n")
    bootstrap["set_up"](None)
    assert bootstrap["steps"] == ["venv --clear", "linproof", "cuda12"]


def test_an_environment_whose_python_is_not_on_this_node_is_left_alone(bootstrap):
    bootstrap["PYTHON"].unlink()
    bootstrap["PYTHON"].symlink_to("/modules/python3.12")
    with pytest.raises(SystemExit, match=r"/modules/python3\.12, which is not here"):
        bootstrap["set_up"](None)
    assert bootstrap["steps"] == []
