#!/bin/sh
# In slurm.conf: @ROLE@=/path/to/this/file
# It judges only the job's own GPUs. Slurm drains a node on any status but 0, so this goes by the reason that
# linproof prints for a hardware fault or a stuck driver: a warning, a typo or a broken installation prints none.
export PATH=@PATH@
reason=$(@LINPROOF@ check --prolog --drain@POLICY@)
[ -z "$reason" ] && exit 0
echo "$reason" >&2
exit 1
