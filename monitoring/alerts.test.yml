rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy cluster raises nothing, even while a host reboots
    interval: 1m
    input_series:
      - {series: 'keelson_snapshot_overdue{store="s3://b"}', values: '0x1500'}
      - {series: 'keelson_snapshot_uploads_pending{store="s3://b"}', values: '0x1500'}
      - {series: 'keelson_snapshot_writer{store="s3://b",instance="a"}', values: '1x1500'}
      - {series: 'keelson_snapshot_writer{store="s3://b",instance="b"}', values: '0x1500'}
      - {series: 'keelson_snapshot_failures_total{store="s3://b"}', values: '7x1500'}
      - {series: 'keelson_changes_recording{store="s3://b"}', values: '1x1500'}
      - {series: 'keelson_changes_lag_seconds{store="s3://b"}', values: '2x1500'}
      - {series: 'keelson_rehearsal_success', values: '1x1500'}
      - {series: 'keelson_certificate_days_left{name="ca"}', values: '400x1500'}
      - {series: 'keelson_recovery_key_confirmed', values: '1x1500'}
      - {series: 'up{job="etcd",instance="a"}', values: '1x20 0x5 1x1474'}
      - {series: 'etcd_server_has_leader{instance="a"}', values: '1x1500'}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{instance="a"}', values: '10x1500'}
      - {series: 'etcd_server_quota_backend_bytes{instance="a"}', values: '100x1500'}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[25h])', eval_time: 25h, exp_samples: []}
  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'keelson_snapshot_overdue{store="s3://b"}', values: '1x1500'}
      - {series: 'keelson_snapshot_uploads_pending{store="s3://b"}', values: '2x1500'}
      - {series: 'keelson_snapshot_writer{store="s3://b"}', values: '0x1500'}
      - {series: 'keelson_snapshot_failures_total{store="s3://b"}', values: '0+1x1500'}
      - {series: 'keelson_changes_recording{store="s3://b"}', values: '0x1500'}
      - {series: 'keelson_changes_lag_seconds{store="s3://b"}', values: '60x1500'}
      - {series: 'keelson_rehearsal_success', values: '0x1500'}
      - {series: 'keelson_certificate_days_left{name="ca"}', values: '9x1500'}
      - {series: 'keelson_recovery_key_confirmed', values: '0x1500'}
      - {series: 'up{job="etcd",instance="a"}', values: '0x1500'}
      - {series: 'etcd_server_has_leader{instance="a"}', values: '0x1500'}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{instance="a"}', values: '90x1500'}
      - {series: 'etcd_server_quota_backend_bytes{instance="a"}', values: '100x1500'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25h
        exp_samples:
          - {labels: '{alertname="EtcdSnapshotOverdue"}', value: 1}
          - {labels: '{alertname="EtcdSnapshotUploadsPending"}', value: 1}
          - {labels: '{alertname="EtcdSnapshotSidecarMissing"}', value: 1}
          - {labels: '{alertname="EtcdSnapshotFailing"}', value: 1}
          - {labels: '{alertname="EtcdChangesNotRecorded"}', value: 1}
          - {labels: '{alertname="EtcdChangesBehind"}', value: 1}
          - {labels: '{alertname="EtcdRehearsalFailed"}', value: 1}
          - {labels: '{alertname="ClusterCertificateExpiring"}', value: 1}
          - {labels: '{alertname="RecoveryKeyUnconfirmed"}', value: 1}
          - {labels: '{alertname="ClusterComponentDown"}', value: 1}
          - {labels: '{alertname="EtcdHasNoLeader"}', value: 1}
          - {labels: '{alertname="EtcdNearItsQuota"}', value: 1}
