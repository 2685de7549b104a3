# Prometheus alert rules. List this file under rule_files, or put its groups in a PrometheusRule.
groups:
  - name: voltray
    rules:
      - alert: VoltrayGone
        expr: max by (pipeline) (max_over_time(voltray_ready[1h])) unless max by (pipeline) (voltray_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} has stopped reporting. Silence this for a pipeline whose input ends."
      - alert: VoltrayNotReady
        expr: max by (pipeline) (voltray_ready) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} has not been ready for 15 minutes. Its /readyz says why."
      - alert: VoltrayStalled
        expr: max by (pipeline, stage) (voltray_stalled) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }} has stalled at {{ $labels.stage }}."
      - alert: VoltrayOutage
        expr: max by (pipeline, stage) (voltray_outage) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stage }} of {{ $labels.pipeline }} cannot reach its server. Its /readyz says why."
      - alert: VoltrayFallingBehind
        # The lag grows, and is more than a minute's reading.
        expr: >
          sum by (pipeline) (deriv(voltray_read_lag[5m])) > 0
          and sum by (pipeline) (voltray_read_lag)
          > 60 * sum by (pipeline) (rate(voltray_records_in_total{role="source"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The lag of {{ $labels.pipeline }} grows by {{ $value | humanize }} records a second."
      - alert: VoltrayBadRecords
        expr: sum by (pipeline, stage) (increase(voltray_errors_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stage }} of {{ $labels.pipeline }} refuses records. See `voltray dead-letters list`."
      - alert: VoltrayRestarting
        expr: sum by (pipeline) (increase(voltray_restarts_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "The actors of {{ $labels.pipeline }} keep being restarted."
      - alert: VoltrayWatermarkStuck
        # Records arrive and windows are open, but none closes. Allow for your longest window.
        expr: >
          sum by (pipeline, stage) (changes(voltray_watermark_seconds[1h])) == 0
          and sum by (pipeline, stage) (voltray_open_windows) > 0
          and sum by (pipeline, stage) (rate(voltray_records_in_total[10m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The watermark of {{ $labels.stage }} in {{ $labels.pipeline }} stands still. The live view says what holds it."
