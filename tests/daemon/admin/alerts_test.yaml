# For `promtool test rules`. Each alert fires for the host "bad", and none for the host "good".
rule_files: [../../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="rdmareg", instance="bad"}', values: 0x40}
      - {series: 'up{job="rdmareg", instance="good"}', values: 1x40}
      - {series: 'rdmareg_start_time_seconds{instance="bad"}', values: 1x30 2x10}
      - {series: 'rdmareg_start_time_seconds{instance="good"}', values: 1x40}
      - {series: 'rdmareg_devices{instance="bad"}', values: 0x40}
      - {series: 'rdmareg_devices{instance="good"}', values: 1x40}
      - {series: 'rdmareg_device_health{instance="bad", device="a", state="down"}', values: 1x40}
      - {series: 'rdmareg_device_draining{instance="bad", device="a"}', values: 0x40}
      - {series: 'rdmareg_device_health{instance="good", device="a", state="down"}', values: 1x40}
      - {series: 'rdmareg_device_draining{instance="good", device="a"}', values: 1x40}
      - {series: 'rdmareg_device_health{instance="good", state="healthy"}', values: 1x40}
      - {series: 'rdmareg_stuck_regions{instance="bad"}', values: 1x40}
      - {series: 'rdmareg_stuck_regions{instance="good"}', values: 0x40}
      - {series: 'rdmareg_quota_used{instance="bad"}', values: 95x40}
      - {series: 'rdmareg_quota_limit{instance="bad"}', values: 100x40}
      - {series: 'rdmareg_quota_used{instance="good"}', values: 0x40}
      - {series: 'rdmareg_quota_limit{instance="good"}', values: 0x40}
      - {series: 'rdmareg_host_used{instance="bad"}', values: 95x40}
      - {series: 'rdmareg_host_limit{instance="bad"}', values: 100x40}
      - {series: 'rdmareg_host_used{instance="good"}', values: 85x40}
      - {series: 'rdmareg_host_limit{instance="good"}', values: 100x40}
      - {series: 'rdmareg_refusals_total{instance="bad", reason="quota"}', values: 0+1x40}
      - {series: 'rdmareg_refusals_total{instance="good", reason="not_found"}', values: 0+1x40}
      - {series: 'rdmareg_registration_seconds_bucket{instance="bad", le="1"}', values: 0+90x40}
      - {series: 'rdmareg_registration_seconds_count{instance="bad"}', values: 0+100x40}
      - {series: 'rdmareg_registration_seconds_bucket{instance="good", le="1"}', values: 0+100x40}
      - {series: 'rdmareg_registration_seconds_count{instance="good"}', values: 0+100x40}
      - {series: 'rdmareg_config_ok{instance="bad"}', values: 0x40}
      - {series: 'rdmareg_config_ok{instance="good"}', values: 1x40}
      - {series: 'rdmareg_log_dropped_total{instance="bad"}', values: 0+1x40}
      - {series: 'rdmareg_log_dropped_total{instance="good"}', values: 5x40}
      - {series: 'rdmareg_port_packets_total{instance="bad"}', values: 0+10000x40}
      - {series: 'rdmareg_port_packets_total{instance="good"}', values: 0+10000x40}
      - {series: 'rdmareg_port_errors_total{instance="bad"}', values: 0+1x40}
      - {series: 'rdmareg_port_errors_total{instance="good"}', values: 5x40}
      - {series: 'rdmareg_port_retransmissions_total{instance="bad"}', values: 0+20x40}
      - {series: 'rdmareg_port_retransmissions_total{instance="good"}', values: 0+5x40}
      - {series: 'rdmareg_port_congestion_total{instance="bad"}', values: 0+200x40}
      - {series: 'rdmareg_port_congestion_total{instance="good"}', values: 0+50x40}
      - {series: 'rdmareg_throttled_seconds_total{instance="bad"}', values: 0+50x40}
      - {series: 'rdmareg_throttled_seconds_total{instance="good"}', values: 0+10x40}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{instance="bad"}', value: 15}
