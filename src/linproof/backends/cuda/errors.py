"""Fixes for the errors of CUDA and NCCL. This module loads neither library."""

HIDDEN_GPUS_FIX = (
    "Let each rank reach all GPUs of its node: with Slurm, use --gpus-per-node in place of --gpus-per-task, "
    "or add --gres-flags=allow-task-sharing to srun."
)


def is_out_of_memory(error_text: str) -> bool:
    return "cudaErrorMemoryAllocation" in error_text


def fix_for(error_text: str) -> str | None:
    """Return the fix for an exception's type and message, if it is a known one."""
    if "SYSTEM_NOT_READY" in error_text:
        return "Start NVIDIA's Fabric Manager: systemctl start nvidia-fabricmanager"
    return "NCCL_DEBUG=INFO shows NCCL's reason, and --transport mpi avoids NCCL." if "Nccl" in error_text else None
