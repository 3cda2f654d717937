"""All that is specific to NVIDIA: NVML, the driver's files and log lines, nvidia-smi's formats, and data sheets."""
