# Prometheus rules. docs/runbook.md has a section for each alert.
groups:
  - name: turngate
    rules:
      - alert: TurngateNoWorkers
        expr: absent(turngate_open_holds)
        for: 2m
        labels: { severity: page }
        annotations: { summary: No worker is reporting. }
      - alert: TurngateTurnStalled
        expr: max(turngate_oldest_stalled_turn_seconds) > 900
        for: 5m
        labels: { severity: page }
        annotations: { summary: A turn that should be moving has made no progress for 15 minutes. }
      - alert: TurngateApiErrors
        expr: >-
          sum(rate(turngate_rpc_seconds_count{status=~"INTERNAL|UNAVAILABLE|5.."}[5m]))
          / sum(rate(turngate_rpc_seconds_count[5m])) > 0.02
        for: 5m
        labels: { severity: page }
        annotations: { summary: Over 2% of API calls fail on our side. }
      - alert: TurngateTurnsFailing
        expr: >-
          sum(rate(turngate_endings_total{state="failed"}[10m]))
          / sum(rate(turngate_endings_total[10m])) > 0.05
        for: 10m
        labels: { severity: page }
        annotations: { summary: Over 5% of turns fail. }
      - alert: TurngateAttemptsQueueing
        expr: >-
          histogram_quantile(0.95,
          sum by (le) (rate(turngate_startup_seconds_bucket{phase="schedule"}[5m]))) > 5
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: Attempts wait for a worker. }
      - alert: TurngateWorkersDying
        expr: sum(increase(turngate_recoveries_total[15m])) > 10
        labels: { severity: ticket }
        annotations: { summary: Turns keep being recovered from lost attempts. }
      - alert: TurngateProviderFailing
        expr: >-
          sum by (provider) (rate(turngate_model_calls_total{result!="completed"}[10m]))
          / sum by (provider) (rate(turngate_model_calls_total[10m])) > 0.2
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Over 20% of calls to {{ $labels.provider }} fail." }
      - alert: TurngateDeltasLagging
        expr: histogram_quantile(0.99, sum by (le) (rate(turngate_delta_lag_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: Streamed text takes over half a second to be stored. }
      - alert: TurngateSinkLagging
        expr: max by (sink) (turngate_sink_lag_seconds) > 600
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "Sink {{ $labels.sink }} is over ten minutes behind." }
      - alert: TurngateSinkParkedEvents
        expr: max by (sink) (turngate_sink_parked) > 0
        labels: { severity: ticket }
        annotations: { summary: "Sink {{ $labels.sink }} has refused events." }
      - alert: TurngateWorkOverdue
        expr: max by (kind) (turngate_overdue_work_seconds{kind!="erasure"}) > 600
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "Background work of the kind {{ $labels.kind }} is over ten minutes late." }
      - alert: TurngateErasureStuck
        expr: max(turngate_overdue_work_seconds{kind="erasure"}) > 7200
        labels: { severity: ticket }
        annotations: { summary: A user's erasure has not ended in two hours. }
      - alert: TurngateToolOutcomesUnknown
        expr: >-
          sum(rate(turngate_tool_calls_total{result="unknown"}[10m]))
          / sum(rate(turngate_tool_calls_total[10m])) > 0.05
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: Over 5% of tool calls time out or lose their answer. }
      - alert: TurngateJobCancelsFailing
        expr: sum(increase(turngate_job_cancels_total{result="failed"}[1h])) > 5
        labels: { severity: ticket }
        annotations: { summary: Jobs that nobody waits for cannot be cancelled. }
      - alert: TurngateTokenRefreshFailing
        expr: >-
          sum(rate(turngate_token_refreshes_total{result!="completed"}[15m]))
          / sum(rate(turngate_token_refreshes_total[15m])) > 0.5
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: Most refreshes of OAuth tokens fail. }
