# For `promtool test rules`.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a failure alerts at once and clears with the fault
    interval: 1m
    input_series:
      - series: linproof_finding{severity="fail", id="gpu-lost", hostname="n1", serial="165"}
        values: _ 1 1 stale
    alert_rule_test:
      - {eval_time: 0m, alertname: GpuFault}
      - eval_time: 1m
        alertname: GpuFault
        exp_alerts:
          - exp_labels: {severity: critical, id: gpu-lost, hostname: n1, serial: "165"}
            exp_annotations:
              summary: gpu-lost on n1, serial 165
              action: Run linproof check on the node for the evidence and the fix.
      - {eval_time: 4m, alertname: GpuFault}
  - name: a warning must last, and a note never alerts
    interval: 1m
    input_series:
      - series: linproof_finding{severity="warn", id="pcie-acs", hostname="n1"}
        values: 1+0x20
      - series: linproof_finding{severity="info", id="xid-application", hostname="n1"}
        values: 1+0x20
    alert_rule_test:
      - {eval_time: 10m, alertname: GpuWarning}
      - {eval_time: 20m, alertname: GpuFault}
      - eval_time: 20m
        alertname: GpuWarning
        exp_alerts:
          - exp_labels: {severity: warning, id: pcie-acs, hostname: n1}
            exp_annotations:
              summary: pcie-acs on n1
              action: Run linproof check on the node for the evidence and the fix.
  - name: samples that stop
    interval: 1m
    input_series:
      - series: linproof_sample_timestamp_seconds{hostname="n1"}
        values: 0+60x5 300+0x10
      - series: linproof_sample_interval_seconds{hostname="n1"}
        values: 30+0x16
    alert_rule_test:
      - {eval_time: 8m, alertname: GpuSamplesStale}
      - eval_time: 9m
        alertname: GpuSamplesStale
        exp_alerts:
          - exp_labels: {severity: warning, hostname: n1}
            exp_annotations:
              summary: n1 has no fresh GPU readings
              action: Read the monitor's log, and run linproof check.
  - name: a monitor that is down, and no other target
    interval: 1m
    input_series:
      - series: up{job="gpu", instance="n1:9400"}
        values: 1 0+0x10
      - series: up{job="web", instance="n1:80"}
        values: 1 0+0x10
      - series: linproof_sample_interval_seconds{job="gpu", instance="n1:9400"}
        values: 30 stale
    alert_rule_test:
      - {eval_time: 3m, alertname: GpuMonitorDown}
      - eval_time: 8m
        alertname: GpuMonitorDown
        exp_alerts:
          - exp_labels: {severity: warning, job: gpu, instance: "n1:9400"}
            exp_annotations:
              summary: The GPU monitor at n1:9400 does not answer
              action: See whether the node is up, and then the monitor's unit.
