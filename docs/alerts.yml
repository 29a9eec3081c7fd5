# Prometheus alert rules for django-zmsched. Fit the thresholds to what your users were promised.
groups:
  - name: zmsched
    rules:
      - alert: ZmschedAbsent
        expr: absent(zmsched_database_up)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica is being scraped, so perhaps none is running.
      - alert: ZmschedDatabaseDown
        expr: zmsched_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gets no answer from the database."
      - alert: ZmschedJobsWaiting
        expr: max(zmsched_oldest_due_seconds) > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A due job has waited {{ $value | humanizeDuration }} for a claim.
      - alert: ZmschedStaleClaims
        expr: max(zmsched_stale_claims) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The jobs of a dead replica are not being taken back.
      - alert: ZmschedOldSnapshot
        # Set the threshold above the time that your backup takes.
        expr: >
          max(zmsched_oldest_snapshot_seconds) > 900
          or max(zmsched_oldest_snapshot_info{precision="unknown"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An old snapshot holds vacuum back. `manage.py zmsched status` says whose it is.
      - alert: ZmschedJobsLate
        expr: histogram_quantile(0.95, sum by (name, le) (rate(zmsched_due_lag_seconds_bucket[10m]))) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} starts {{ $value | humanizeDuration }} late."
      # The next three fire for 15 minutes after a counter rises. increase() would miss the first
      # event, since the series begins with it. So a counter has risen if:
      # - it differs from what the last scrape before those minutes saw, however long ago that was;
      # - or a scrape in those minutes succeeded without it, as after a restart;
      # - or its replica has started in those minutes.
      - alert: ZmschedJobsDead
        expr: >
          sum by (name) (
            (last_over_time(zmsched_attempts_total{outcome="dead"}[15m])
              unless last_over_time(zmsched_attempts_total{outcome="dead"}[15m])
                == last_over_time(zmsched_attempts_total{outcome="dead"}[1d] offset 15m))
              and ignoring (name, outcome) last_over_time(zmsched_database_up[1d] offset 15m)
            or zmsched_attempts_total{outcome="dead"}
              and count_over_time(zmsched_attempts_total{outcome="dead"}[15m])
                < ignoring (name, outcome) group_left count_over_time(zmsched_database_up[15m])
            or zmsched_attempts_total{outcome="dead"}
              and ignoring (name, outcome) zmsched_uptime_seconds < 900
          )
        labels: {severity: warning}
        annotations:
          summary: Jobs of {{ $labels.name }} have died.
      - alert: ZmschedScheduleFailed
        expr: >
          sum by (name) (
            (last_over_time(zmsched_schedule_runs_total{outcome!="done"}[15m])
              unless last_over_time(zmsched_schedule_runs_total{outcome!="done"}[15m])
                == last_over_time(zmsched_schedule_runs_total{outcome!="done"}[1d] offset 15m))
              and ignoring (name, outcome) last_over_time(zmsched_database_up[1d] offset 15m)
            or zmsched_schedule_runs_total{outcome!="done"}
              and count_over_time(zmsched_schedule_runs_total{outcome!="done"}[15m])
                < ignoring (name, outcome) group_left count_over_time(zmsched_database_up[15m])
            or zmsched_schedule_runs_total{outcome!="done"}
              and ignoring (name, outcome) zmsched_uptime_seconds < 900
          )
        labels: {severity: warning}
        annotations:
          summary: A run of {{ $labels.name }} failed, timed out or was lost.
      - alert: ZmschedScheduleMissed
        expr: >
          sum by (name) (
            (last_over_time(zmsched_schedule_skips_total{reason="missed"}[15m])
              unless last_over_time(zmsched_schedule_skips_total{reason="missed"}[15m])
                == last_over_time(zmsched_schedule_skips_total{reason="missed"}[1d] offset 15m))
              and ignoring (name, reason) last_over_time(zmsched_database_up[1d] offset 15m)
            or zmsched_schedule_skips_total{reason="missed"}
              and count_over_time(zmsched_schedule_skips_total{reason="missed"}[15m])
                < ignoring (name, reason) group_left count_over_time(zmsched_database_up[15m])
            or zmsched_schedule_skips_total{reason="missed"}
              and ignoring (name, reason) zmsched_uptime_seconds < 900
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} missed an instant."
      - alert: ZmschedPublishesFailing
        expr: sum by (queue) (rate(zmsched_publishes_total{outcome="failed"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Queue {{ $labels.queue }} cannot publish to its broker.
      - alert: ZmschedFleetBehind
        # The relay stops at 1,000, and the count dips below that as workers take jobs.
        expr: avg_over_time(max(zmsched_published_jobs)[5m:]) > 800
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The workers are not keeping up with the jobs that are published.
