# For a Prometheus that runs in the cluster, as the account of access.yaml. The cluster file needs `expose_metrics: true`.
global: {scrape_interval: 15s}
rule_files: [alerts.yml]
scrape_configs:
  - job_name: kube-proxy
    metrics_path: /metrics/kube-proxy
    scheme: https
    tls_config: &tls {ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt}
    authorization: &token {credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token}
    kubernetes_sd_configs: [role: node]
    relabel_configs:
      - &port {source_labels: [__meta_kubernetes_node_address_InternalIP], target_label: __address__, replacement: "$1:10246"}
  - job_name: etcd
    metrics_path: /metrics/etcd
    scheme: https
    tls_config: *tls
    authorization: *token
    kubernetes_sd_configs: [role: node]
    relabel_configs:
      - *port
      - {action: keep, source_labels: [__meta_kubernetes_node_labelpresent_node_role_kubernetes_io_etcd], regex: "true"}
  - job_name: snapshots
    metrics_path: /metrics/snapshots
    scheme: https
    tls_config: *tls
    authorization: *token
    kubernetes_sd_configs: [role: node]
    relabel_configs:
      - *port
      - {action: keep, source_labels: [__meta_kubernetes_node_labelpresent_node_role_kubernetes_io_etcd], regex: "true"}
  - job_name: kube-controller-manager
    metrics_path: /metrics/kube-controller-manager
    scheme: https
    tls_config: *tls
    authorization: *token
    kubernetes_sd_configs: [role: node]
    relabel_configs:
      - *port
      - {action: keep, source_labels: [__meta_kubernetes_node_labelpresent_node_role_kubernetes_io_controlplane], regex: "true"}
  - job_name: kube-scheduler
    metrics_path: /metrics/kube-scheduler
    scheme: https
    tls_config: *tls
    authorization: *token
    kubernetes_sd_configs: [role: node]
    relabel_configs:
      - *port
      - {action: keep, source_labels: [__meta_kubernetes_node_labelpresent_node_role_kubernetes_io_controlplane], regex: "true"}
