#!/bin/sh
# In slurm.conf: HealthCheckProgram=/path/to/this/file and HealthCheckInterval=300
# The check is passive, so it is safe beside running jobs. It never resumes a node.
export PATH=@PATH@
exec @LINPROOF@ check --drain@POLICY@
