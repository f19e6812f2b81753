# Prometheus alert rules for a server that runs with GRAPHLIFE=1. docs/monitor.md lists the series.
groups:
  - name: graphlife
    rules:
      - alert: GraphStalled
        expr: graphlife_oldest_unfinished_replay_seconds > 60
        labels:
          severity: critical
        annotations:
          summary: Rank {{ $labels.rank }} has waited a minute for a replay. See the server's log for stall.found.
      - alert: GraphRankLost
        expr: increase(graphlife_stalls_total[5m]) + increase(graphlife_device_faults_total[5m]) > 0
        labels:
          severity: critical
        annotations:
          summary: Rank {{ $labels.rank }} has logged a stall, a lost peer or a device fault.
      - alert: GraphRetired
        expr: graphlife_retirements_total > 0
        labels:
          severity: warning
        annotations:
          summary: A graph gave wrong results, and now runs eagerly. See the server's log for graph.diverged.
      - alert: GraphsMissing
        expr: rate(graphlife_eager_steps_total{reason=~"skipped|dropped"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Steps of {{ $labels.owner }} run eagerly, since their graphs were {{ $labels.reason }}.
      - alert: GraphPaddingHigh
        expr: rate(graphlife_padding_rows_total[30m]) > rate(graphlife_batch_rows_total[30m]) / 2
        for: 30m
        labels:
          severity: info
        annotations:
          summary: Over a third of the rows of {{ $labels.owner }} are padding. graphlife report has better sizes.
