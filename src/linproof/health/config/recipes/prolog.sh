#!/bin/sh
# In slurm.conf: @ROLE@=/path/to/this/file
# It checks only the job's GPUs. Slurm drains a node on any status but 0, so this script fails only if linproof prints
# a reason. It does so for a hardware fault or a stuck driver, and not for a warning, a typo or a broken installation.
export PATH=@PATH@
reason=$(@LINPROOF@ check --prolog --drain@POLICY@)
[ -z "$reason" ] && exit 0
echo "$reason" >&2
exit 1
