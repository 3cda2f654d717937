"""CUDA kernels compiled as C++, and run on the stand-in for CUDA's threads."""

import ctypes
import fcntl
import re
import subprocess
from functools import cache
from importlib.resources import files
from pathlib import Path

KERNELS, STAND_IN = files("linproof.backends.cuda") / "kernels", Path(__file__).parents[1] / "stand_ins" / "cuda"
RUNNER = """
extern "C" void run_{name}(unsigned grid_x, unsigned grid_y, unsigned threads, bool cooperative, {parameters}) {{
    run_grid({{grid_x, grid_y}}, threads, cooperative, [&] {{ {name}({names}); }});
}}
"""
FLAGS = (
    "-std=c++17",
    "-O1",
    "-shared",
    "-fPIC",
    "-pthread",
    "-fsanitize=undefined",
    "-fsanitize-undefined-trap-on-error",
)


def loader(compiler, folder):
    @cache
    def built(source, options):
        code = (KERNELS / f"{source}.cu").read_text()
        declared = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\)\s*)?(\w+)\((.*?)\)", code, re.S)
        kernels = {name: listed.split(",") for name, listed in declared}
        for name, each in kernels.items():
            code += RUNNER.format(name=name, parameters=",".join(each), names=",".join(p.split()[-1] for p in each))
        library = Path(folder, f"{source}{''.join(options)}.so")
        headers = "-include", STAND_IN / "runtime.h", "-I", STAND_IN, "-I", KERNELS
        # Ranks share the folder, and the first to need a library builds it.
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                build = [compiler, *FLAGS, *options, *headers, "-xc++", "-", "-o", library]
                subprocess.run(build, input=code.encode(), check=True)
        return kernels, ctypes.CDLL(str(library))

    def load(source, name, *options, shared_bytes=0, cooperative=False):
        kernels, library = built(source, options)

        def launch(grid, block, *arguments):
            """Check the types of the arguments. CuPy passes an int as 64 bits and a float as a double in any case."""
            values = []
            for parameter, value in zip(kernels[name], arguments, strict=True):
                is_array = hasattr(value, "ctypes")
                declared = "*" if is_array else {int: "Index ", float: "double "}[type(value)]
                assert declared in parameter or ("*" in parameter and value == 0), parameter
                kind = ctypes.c_void_p if is_array else ctypes.c_int64 if isinstance(value, int) else ctypes.c_double
                values.append(kind(value.ctypes.data if is_array else value))
            if all(grid):
                getattr(library, f"run_{name}")(*(*grid, 1)[:2], *block, cooperative, *values)

        return launch

    return load
