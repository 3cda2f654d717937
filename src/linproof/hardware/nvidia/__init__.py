"""NVIDIA's GPUs: NVML, nvidia-smi's formats, Xids and data sheets."""
