# Prometheus alert rules for rdmaregd. docs/monitoring.md says what to do about each.
groups:
  - name: rdmareg
    rules:
      - alert: RdmaregDown
        expr: up{job="rdmareg"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: rdmaregd on {{ $labels.instance }} does not answer.

      - alert: RdmaregRestarted
        expr: changes(rdmareg_start_time_seconds[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: rdmaregd on {{ $labels.instance }} has restarted, which ended every key.

      - alert: RdmaregNoDevice
        expr: rdmareg_devices == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: rdmaregd on {{ $labels.instance }} has no usable NIC.

      - alert: RdmaregDeviceUnhealthy
        expr: >-
          rdmareg_device_health{state!="healthy"} == 1
          unless ignoring (state) rdmareg_device_draining == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.device }} on {{ $labels.instance }} is {{ $labels.state }}.

      - alert: RdmaregStuckRegions
        expr: rdmareg_stuck_regions > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.device }} on {{ $labels.instance }} can still reach memory that {{
            $labels.tenant }} has given up.

      - alert: RdmaregQuotaNearlyFull
        expr: rdmareg_quota_used / rdmareg_quota_limit > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.tenant }} on {{ $labels.instance }} uses {{ $value | humanizePercentage }} of
            its {{ $labels.resource }} quota.

      - alert: RdmaregHostBudgetNearlyFull
        expr: rdmareg_host_used / rdmareg_host_limit > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} uses {{ $value | humanizePercentage }} of its {{ $labels.resource
            }} budget.

      - alert: RdmaregRefusals
        expr: rate(rdmareg_refusals_total{reason=~"quota|exhausted|device"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Requests of {{ $labels.tenant }} on {{ $labels.instance }} keep failing with the reason
            {{ $labels.reason }}.

      - alert: RdmaregSlowRegistrations
        expr: >-
          sum by (job, instance) (rate(rdmareg_registration_seconds_bucket{le=~"1|1.0"}[10m]))
          / sum by (job, instance) (rate(rdmareg_registration_seconds_count[10m])) < 0.99
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More than 1% of registrations on {{ $labels.instance }} take over a second.

      - alert: RdmaregLinkErrors
        expr: rate(rdmareg_port_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The link of {{ $labels.device }} on {{ $labels.instance }} keeps having errors.

      - alert: RdmaregRetransmissions
        expr: >-
          rate(rdmareg_port_retransmissions_total[5m]) / rate(rdmareg_port_packets_total[5m]) > 0.001
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Packets of {{ $labels.device }} on {{ $labels.instance }} keep getting lost.

      - alert: RdmaregCongestion
        expr: rate(rdmareg_port_congestion_total[5m]) / rate(rdmareg_port_packets_total[5m]) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The fabric keeps slowing {{ $labels.device }} on {{ $labels.instance }} down.

      - alert: RdmaregTenantThrottled
        expr: sum without (cause) (rate(rdmareg_throttled_seconds_total[5m])) > 0.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.tenant }} on {{ $labels.instance }} mostly waits for its limit or for other
            tenants.

      - alert: RdmaregBadConfig
        expr: rdmareg_config_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The configuration on {{ $labels.instance }} was refused, and would keep rdmaregd from
            starting.

      - alert: RdmaregLogDropped
        expr: increase(rdmareg_log_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: rdmaregd on {{ $labels.instance }} is losing log and audit entries.
