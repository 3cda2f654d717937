# For Prometheus's rule_files. The limits are in linproof's policy, but for that of RdmaLinkErrors.
# No rule reads a series that has the label hpc_job, so a job's start or end restarts no alert.
groups:
  - name: linproof
    rules:
      - alert: GpuFault
        expr: linproof_finding{severity="fail", port=""} == 1
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.id }} on {{ $labels.hostname }}{{ with $labels.serial }}, serial {{ . }}{{ end }}'
          action: Run linproof check on the node for the evidence and the fix.
      - alert: GpuWarning
        expr: linproof_finding{severity="warn", port=""} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.id }} on {{ $labels.hostname }}{{ with $labels.serial }}, serial {{ . }}{{ end }}'
          action: Run linproof check on the node for the evidence and the fix.
      - alert: GpuSamplesStale
        # This uses the sample's own time, so it also catches a textfile that is no longer updated.
        expr: time() - linproof_sample_timestamp_seconds > 3 * linproof_sample_interval_seconds + 120
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.hostname }} has no fresh GPU readings'
          action: Read the monitor's log, and run linproof check.
      - alert: GpuMonitorDown
        expr: up == 0 and on (job, instance) max_over_time(linproof_sample_interval_seconds[1d])
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'The GPU monitor at {{ $labels.instance }} does not answer'
          action: See whether the node is up, and then the monitor's unit.
  - name: linproof-rdma
    rules:
      - alert: RdmaPortDown
        # A reboot makes the monitor forget that a port was up. The last clause remembers it, if similar ports are up.
        expr: >
          linproof_rdma_port_up == 0 and (
            linproof_rdma_port_expected == 1
            or (max_over_time(linproof_rdma_port_up[1d]) == 1 and ignoring (id, severity) linproof_finding{id="nic-down"})
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'Port {{ $labels.device }}:{{ $labels.port }} of {{ $labels.hostname }} is not active'
          action: Check its cable, the switch and the subnet manager. If that is intended, run linproof check --acknowledge.
      - alert: RdmaPortSlow
        expr: >
          linproof_rdma_rate_bytes_per_second < linproof_rdma_expected_rate_bytes_per_second
          or max without (id, severity) (linproof_finding{id="nic-slow"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'Port {{ $labels.device }}:{{ $labels.port }} of {{ $labels.hostname }} is below its rate'
          action: Reseat or replace its cable, and check the port at the switch.
      - alert: RdmaPortFlapped
        # The counter also shows a fall between two samples. A reboot, in which scrapes fail, does not count.
        expr: >
          increase(linproof_rdma_link_downed_total[15m]) > 0
          and linproof_rdma_port_up == 1 and linproof_rdma_port_expected offset 15m == 1
          unless on (job, instance) min_over_time(up[15m]) == 0
        labels:
          severity: warning
        annotations:
          summary: 'Port {{ $labels.device }}:{{ $labels.port }} of {{ $labels.hostname }} went down and came back'
          action: Reseat or replace its cable, and check the port at the switch.
      - alert: RdmaLinkErrors
        expr: >
          (
            increase(linproof_rdma_symbol_error_total[1h]) >= 10
            or increase(linproof_rdma_port_errors_received_total[1h]) >= 10
            or increase(linproof_rdma_link_error_recovery_total[1h]) >= 10
            or increase(linproof_rdma_local_link_integrity_errors_total[1h]) >= 10
            or increase(linproof_rdma_rx_icrc_encapsulated_errors_total[1h]) >= 10
          ) and linproof_rdma_port_up == 1
        labels:
          severity: warning
        annotations:
          summary: 'Port {{ $labels.device }}:{{ $labels.port }} of {{ $labels.hostname }} has errors on its link'
          action: Clean, reseat or replace its cable.
      - alert: RdmaPortWarning
        # The other findings about a port, unless it pages already.
        expr: >
          linproof_finding{severity=~"fail|warn", port!=""}
          unless on (job, instance, device, port) ALERTS{alertname=~"RdmaPortDown|RdmaPortSlow"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.id }} on port {{ $labels.device }}:{{ $labels.port }} of {{ $labels.hostname }}'
          action: Run linproof check on the node for the evidence and the fix.
      - alert: RdmaPortsUnreadable
        expr: linproof_rdma_readable == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'An RDMA adapter of {{ $labels.hostname }} does not answer'
          action: Look for its driver's messages in the kernel's log.
