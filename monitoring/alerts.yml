# Alert rules for Prometheus. `promtool test rules alerts.test.yml` tests them.
groups:
  - name: keelson
    rules:
      - alert: EtcdSnapshotOverdue
        expr: keelson_snapshot_overdue == 1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Two snapshots in a row did not reach {{ $labels.store }}"}
      - alert: EtcdSnapshotUploadsPending
        expr: keelson_snapshot_uploads_pending > 0
        for: 30m
        labels: {severity: critical}
        annotations: {summary: "Snapshots wait to be uploaded to {{ $labels.store }}"}
      - alert: EtcdSnapshotSidecarMissing
        expr: absent(keelson_snapshot_writer) or max by (store) (keelson_snapshot_writer) == 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "No sidecar is taking snapshots"}
      - alert: EtcdSnapshotFailing
        expr: increase(keelson_snapshot_failures_total[1h]) > 2
        labels: {severity: warning}
        annotations: {summary: "See the sidecar's log for {{ $labels.store }}"}
      - alert: EtcdChangesNotRecorded
        expr: max by (store) (keelson_changes_recording) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Changes between snapshots do not reach {{ $labels.store }}"}
      - alert: EtcdChangesBehind
        expr: max by (store) (keelson_changes_lag_seconds) > 15
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.store }} is {{ $value }} s behind etcd"}
      - alert: EtcdRehearsalFailed
        expr: keelson_rehearsal_success == 0
        labels: {severity: warning}
        annotations: {summary: "The daily trial restore failed: see the sidecar's log"}
      - alert: ClusterCertificateExpiring
        expr: min by (name) (keelson_certificate_days_left) < 30
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.name }} expires soon: run keelson cert rotate"}
      - alert: RecoveryKeyUnconfirmed
        expr: min(keelson_recovery_key_confirmed) == 0
        for: 1d
        labels: {severity: warning}
        annotations: {summary: "Keep a copy of recovery.key, and run keelson recovery-key confirm"}
  - name: keelson-components
    rules:
      - alert: ClusterComponentDown
        expr: up{job=~"etcd|kube-controller-manager|kube-scheduler|kube-proxy|snapshots"} == 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.job }} on {{ $labels.instance }} does not answer: run keelson doctor"}
      - alert: EtcdHasNoLeader
        expr: etcd_server_has_leader == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "etcd on {{ $labels.instance }} has no leader: run keelson etcd status"}
      - alert: EtcdNearItsQuota
        expr: etcd_mvcc_db_total_size_in_bytes / etcd_server_quota_backend_bytes > 0.8
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "etcd on {{ $labels.instance }} is nearly full: run keelson etcd defrag"}
