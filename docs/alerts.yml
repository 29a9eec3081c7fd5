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
      # A series begins with its first event, which increase() misses. The second half finds it.
      - alert: ZmschedJobsDead
        expr: >
          sum by (name) (
            increase(zmsched_attempts_total{outcome="dead"}[15m]) > 0
            or (zmsched_attempts_total{outcome="dead"} unless zmsched_attempts_total offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: Jobs of {{ $labels.name }} have died.
      - alert: ZmschedScheduleFailed
        expr: >
          sum by (name) (
            increase(zmsched_schedule_runs_total{outcome!="done"}[15m]) > 0
            or (zmsched_schedule_runs_total{outcome!="done"} unless zmsched_schedule_runs_total offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: A run of {{ $labels.name }} failed, timed out or was lost.
      - alert: ZmschedScheduleMissed
        expr: >
          sum by (name) (
            increase(zmsched_schedule_skips_total{reason="missed"}[15m]) > 0
            or (zmsched_schedule_skips_total{reason="missed"} unless zmsched_schedule_skips_total offset 15m)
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
