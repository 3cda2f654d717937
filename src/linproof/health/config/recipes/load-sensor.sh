#!/bin/sh
# In `qconf -mconf HOST`: load_sensor /path/to/this/file
# In `qconf -mc`:
#   gpu_healthy  gpu_healthy  INT  <=  YES  NO  0  0
#   gpu_free     gpu_free     INT  <=  YES  NO  0  0
#   gpu_fault    gpu_fault    INT  >=  YES  NO  0  0
# To close a queue on a fault, in `qconf -mq QUEUE`: load_thresholds gpu_fault=1
exec @LINPROOF@ check --load-sensor@POLICY@
