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
  - name: a port that falls pages once, until it is back
    interval: 1m
    input_series:
      - series: linproof_rdma_port_up{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 1 0+0x19 1+0x3
      - series: linproof_rdma_port_expected{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 1+0x24
      - series: linproof_finding{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1", id="port-down", severity="warn"}
        values: _ 1+0x19 stale
    alert_rule_test:
      - {eval_time: 2m, alertname: RdmaPortDown}
      - eval_time: 3m
        alertname: RdmaPortDown
        exp_alerts:
          - exp_labels: {severity: critical, job: gpu, instance: n1, hostname: n1, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: Port mlx5_0:1 of n1 is not active
              action: Check its cable, the switch and the subnet manager. If that is intended, run linproof check --acknowledge.
      - {eval_time: 19m, alertname: GpuWarning}
      - {eval_time: 19m, alertname: RdmaPortWarning}
      - {eval_time: 22m, alertname: RdmaPortDown}
  - name: a port that was never up pages nobody, and warns only if similar ports are up
    interval: 1m
    input_series:
      - series: linproof_rdma_port_up{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 0+0x20
      - series: linproof_rdma_port_expected{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 0+0x20
      - series: linproof_rdma_symbol_error_total{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 0+50x20
      - series: linproof_rdma_port_up{job="gpu", instance="n1", hostname="n1", device="mlx5_1", port="1"}
        values: 0+0x20
      - series: linproof_rdma_port_expected{job="gpu", instance="n1", hostname="n1", device="mlx5_1", port="1"}
        values: 0+0x20
      - series: linproof_finding{job="gpu", instance="n1", hostname="n1", device="mlx5_1", port="1", id="nic-down", severity="fail"}
        values: 1+0x20
    alert_rule_test:
      - {eval_time: 20m, alertname: RdmaPortDown}
      - {eval_time: 20m, alertname: RdmaLinkErrors}
      - {eval_time: 20m, alertname: GpuFault}
      - eval_time: 20m
        alertname: RdmaPortWarning
        exp_alerts:
          - exp_labels: {severity: warning, id: nic-down, job: gpu, instance: n1, hostname: n1, device: mlx5_1, port: "1"}
            exp_annotations:
              summary: nic-down on port mlx5_1:1 of n1
              action: Run linproof check on the node for the evidence and the fix.
  - name: a port that does not come back from a reboot pages, and one that was acknowledged does not
    interval: 1m
    input_series:
      - series: linproof_rdma_port_up{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 1 1 stale _ 0+0x5
      - series: linproof_rdma_port_expected{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 1 1 stale _ 0+0x5
      - series: linproof_finding{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1", id="nic-down", severity="fail"}
        values: _ _ _ _ 1+0x5
      - series: linproof_rdma_port_up{job="gpu", instance="n1", hostname="n1", device="mlx5_1", port="1"}
        values: 1 0+0x8
      - series: linproof_rdma_port_expected{job="gpu", instance="n1", hostname="n1", device="mlx5_1", port="1"}
        values: 1 1 1 1 0+0x5
    alert_rule_test:
      - eval_time: 8m
        alertname: RdmaPortDown
        exp_alerts:
          - exp_labels: {severity: critical, job: gpu, instance: n1, hostname: n1, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: Port mlx5_0:1 of n1 is not active
              action: Check its cable, the switch and the subnet manager. If that is intended, run linproof check --acknowledge.
  - name: a port below its earlier rate, or that of similar ports
    interval: 1m
    input_series:
      - series: linproof_rdma_rate_bytes_per_second{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 50 25+0x5
      - series: linproof_rdma_expected_rate_bytes_per_second{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 50+0x6
      - series: linproof_finding{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1", id="nic-slow", severity="fail"}
        values: _ 1+0x5
      - series: linproof_rdma_rate_bytes_per_second{job="gpu", instance="n1", hostname="n1", device="mlx5_1", port="1"}
        values: 25+0x6
      - series: linproof_rdma_expected_rate_bytes_per_second{job="gpu", instance="n1", hostname="n1", device="mlx5_1", port="1"}
        values: 25+0x6
      - series: linproof_finding{job="gpu", instance="n1", hostname="n1", device="mlx5_1", port="1", id="nic-slow", severity="fail"}
        values: 1+0x6
      - series: linproof_rdma_rate_bytes_per_second{job="gpu", instance="n1", hostname="n1", device="mlx5_2", port="1"}
        values: 12+0x6
      - series: linproof_rdma_expected_rate_bytes_per_second{job="gpu", instance="n1", hostname="n1", device="mlx5_2", port="1"}
        values: 12+0x6
      - series: linproof_rdma_rate_bytes_per_second{job="gpu", instance="n1", hostname="n1", device="mlx5_3", port="1"}
        values: 50 25+0x5
      - series: linproof_rdma_expected_rate_bytes_per_second{job="gpu", instance="n1", hostname="n1", device="mlx5_3", port="1"}
        values: 50+0x6
    alert_rule_test:
      - {eval_time: 1m, alertname: RdmaPortSlow}
      - eval_time: 4m
        alertname: RdmaPortSlow
        exp_alerts:
          - exp_labels: {severity: critical, job: gpu, instance: n1, hostname: n1, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: Port mlx5_0:1 of n1 is below its rate
              action: Reseat or replace its cable, and check the port at the switch.
          - exp_labels: {severity: critical, job: gpu, instance: n1, hostname: n1, device: mlx5_1, port: "1"}
            exp_annotations:
              summary: Port mlx5_1:1 of n1 is below its rate
              action: Reseat or replace its cable, and check the port at the switch.
          - exp_labels: {severity: critical, job: gpu, instance: n1, hostname: n1, device: mlx5_3, port: "1"}
            exp_annotations:
              summary: Port mlx5_3:1 of n1 is below its rate
              action: Reseat or replace its cable, and check the port at the switch.
  - name: a fall between two samples, but not in a reboot
    interval: 1m
    input_series:
      - series: linproof_rdma_port_up{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 1+0x60
      - series: linproof_rdma_port_expected{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 1+0x60
      - series: linproof_rdma_link_downed_total{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 4+0x19 5+0x29 6+0x10
      - series: up{job="gpu", instance="n1"}
        values: 1+0x47 0 0 1+0x10
    alert_rule_test:
      - {eval_time: 19m, alertname: RdmaPortFlapped}
      - eval_time: 21m
        alertname: RdmaPortFlapped
        exp_alerts:
          - exp_labels: {severity: warning, job: gpu, instance: n1, hostname: n1, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: Port mlx5_0:1 of n1 went down and came back
              action: Reseat or replace its cable, and check the port at the switch.
      - {eval_time: 40m, alertname: RdmaPortFlapped}
      - {eval_time: 52m, alertname: RdmaPortFlapped}
  - name: errors that rise, and not old ones
    interval: 1m
    input_series:
      - series: linproof_rdma_port_up{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 1+0x20
      - series: linproof_rdma_symbol_error_total{job="gpu", instance="n1", hostname="n1", device="mlx5_0", port="1"}
        values: 900+0x20
      - series: linproof_rdma_port_up{job="gpu", instance="n1", hostname="n1", device="mlx5_1", port="1"}
        values: 1+0x20
      - series: linproof_rdma_port_errors_received_total{job="gpu", instance="n1", hostname="n1", device="mlx5_1", port="1"}
        values: 0+1x20
      - series: linproof_rdma_rx_icrc_encapsulated_errors_total{job="gpu", instance="n1", hostname="n1", device="mlx5_1", port="1"}
        values: 0+1x20
    alert_rule_test:
      - {eval_time: 5m, alertname: RdmaLinkErrors}
      - eval_time: 20m
        alertname: RdmaLinkErrors
        exp_alerts:
          - exp_labels: {severity: warning, job: gpu, instance: n1, hostname: n1, device: mlx5_1, port: "1"}
            exp_annotations:
              summary: Port mlx5_1:1 of n1 has errors on its link
              action: Clean, reseat or replace its cable.
  - name: an adapter that does not answer
    interval: 1m
    input_series:
      - series: linproof_rdma_readable{hostname="n1"}
        values: 1 0+0x8
    alert_rule_test:
      - {eval_time: 3m, alertname: RdmaPortsUnreadable}
      - eval_time: 7m
        alertname: RdmaPortsUnreadable
        exp_alerts:
          - exp_labels: {severity: warning, hostname: n1}
            exp_annotations:
              summary: An RDMA adapter of n1 does not answer
              action: Look for its driver's messages in the kernel's log.
