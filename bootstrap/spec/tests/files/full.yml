# A valid file that sets nearly everything. Every secret in it holds the word "hush".
cluster_name: full
kubernetes_version: v1.34.3-rancher1-1
api_address: api.example.test:8443
prefix_path: /opt/k8s/
waived_checks: [swap-on]
ssh_key_path: ~/.ssh/cluster
ssh_cert_path: ~/.ssh/cluster-cert.pub
bastion_host:
  address: gate.example.test
  user: jump
  port: 2200
  ssh_key: hush-bastion
nodes:
  - address: one.example.test
    internal_address: 192.0.2.1
    hostname_override: one
    user: admin
    port: 2222
    role: [controlplane, etcd, worker]
    docker_socket: /run/user/docker.sock
    labels:
      example.test/rack: 7
      bare: ""
    taints:
      - key: dedicated
        value: db
        effect: NoSchedule
  - address: 192.0.2.2
    user: admin
    role: [worker]
    ssh_key: |-
      -----BEGIN OPENSSH PRIVATE KEY-----
      hush-node
      -----END OPENSSH PRIVATE KEY-----
services:
  etcd:
    extra_args:
      quota-backend-bytes: 4294967296
    backup_config:
      interval_hours: 4
      retention: 12
      directory: /srv/snapshots
      record_changes: false
      recipients:
        - age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p
      s3backupconfig:
        bucket_name: backups
        folder: /prod/etcd/
        endpoint: s3.example.test:9000
        region: here
        access_key: hush-access
        secret_key: hush-secret
        kms_key_id: key-1
        keep:
          daily: 14
  kube-api:
    service_cluster_ip_range: 10.96.0.0/20
    service_node_port_range: 20000-22767
    always_pull_images: true
    pod_security_configuration: restricted
    extra_args_array:
      api-audiences: [first, second]
    extra_binds:
      - /etc/oidc:/etc/oidc:ro
    extra_env:
      - TOKEN=hush-env
    event_rate_limit:
      enabled: true
    audit_log:
      configuration:
        path: /var/log/audit/api.log
        max_age: 6
        policy:
          rules:
            - level: RequestResponse
              resources:
                - group: ""
                  resources: [pods]
    secrets_encryption_config:
      enabled: true
      custom_config:
        resources:
          - resources: [secrets]
            providers:
              - aescbc:
                  keys:
                    - name: first
                      secret: hush-aes
              - identity: {}
  kube-controller:
    cluster_cidr: 10.128.0.0/14
    extra_args:
      node-cidr-mask-size: 23
  kubelet:
    cluster_domain: full.test
    fail_swap_on: true
network:
  plugin: flannel
  mtu: 1300
  options:
    flannel_iface: eth1
    flannel_backend_port: 4789
dns:
  upstreamnameservers: [192.0.2.53]
  stubdomains:
    corp.test: ["192.0.2.54:5353"]
  tolerations:
    - key: dedicated
      operator: Exists
      tolerationseconds: 30
authentication:
  strategy: x509|webhook
  sans: [API.example.test, 192.0.2.100]
  webhook:
    config_file: |
      kind: Config
      users: [{name: api, user: {token: hush-webhook}}]
    cache_timeout: 30s
private_registries:
  - url: https://registry.example.test:5000/mirror/
    user: puller
    password: hush-registry
    is_default: true
system_images:
  etcd: registry.example.test/etcd:v3.5.21
upgrade_strategy:
  max_unavailable_worker: 25%
  drain: true
  node_drain_input:
    grace_period: 20
cloud_provider:
  name: external
addon_job_timeout: 90
addons: |-
  ---
  apiVersion: v1
  kind: Secret
  metadata: {name: sample, namespace: default}

  stringData: {word: hush-addon}
addons_include:
  - https://reader:hush-url@addons.example.test/app.yaml
