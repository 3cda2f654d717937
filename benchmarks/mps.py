"""An MPS daemon of a benchmark's own. It changes no setting of the GPU."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock


@contextmanager
def mps_daemon():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, CUDA_MPS_PIPE_DIRECTORY=folder, CUDA_MPS_LOG_DIRECTORY=folder),
    ):
        subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True)
        try:
            yield
        finally:
            subprocess.run(["nvidia-cuda-mps-control"], input=b"quit\n", check=True)
