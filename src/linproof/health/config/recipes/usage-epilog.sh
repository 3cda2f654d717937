#!/bin/sh
# Run it from Slurm's Epilog. It saves what the job's processes did on its GPUs, and never drains the node.
export PATH=@PATH@
folder=${LINPROOF_USAGE_FOLDER:-/var/log/linproof}
[ -n "$SLURM_JOB_GPUS" ] && mkdir -p "$folder" || exit 0
@LINPROOF@ usage --gpus "$SLURM_JOB_GPUS" --since "${SLURM_JOB_START_TIME:-0}" --csv \
    > "$folder/job-$SLURM_JOB_ID-$SLURMD_NODENAME.csv" || exit 0
# An older Slurm does not give the job's start time. Clear the records then, so that they do not count for the next job.
[ -n "$SLURM_JOB_START_TIME" ] || nvidia-smi -i "$SLURM_JOB_GPUS" --clear-accounted-apps
exit 0
