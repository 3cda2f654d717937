# For Prometheus's rule_files. The limits are in linproof's policy, so these rules have no thresholds.
groups:
  - name: linproof
    rules:
      - alert: GpuFault
        expr: linproof_finding{severity="fail"} == 1
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.id }} on {{ $labels.hostname }}{{ with $labels.serial }}, serial {{ . }}{{ end }}'
          action: Run linproof check on the node for the evidence and the fix.
      - alert: GpuWarning
        expr: linproof_finding{severity="warn"} == 1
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
