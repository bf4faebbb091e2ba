# In the manner of `rke config`, which writes every key, most of them empty, and RKE's own images.
nodes:
- address: MASTER
  port: "22"
  internal_address: ""
  role: [controlplane, etcd]
  hostname_override: Node1
  user: deploy
  docker_socket: /var/run/docker.sock
  ssh_key: ""
  ssh_key_path: ~/.ssh/id_rsa
  ssh_cert: ""
  ssh_cert_path: ""
  labels: {}
  taints: []
- {address: WORKER, port: "22", internal_address: "", role: [worker], hostname_override: node2, user: deploy}
- {address: OLD, port: "22", internal_address: "", role: [worker], hostname_override: node3, user: deploy}
services:
  etcd: {image: "", extra_args: {}, external_urls: [], uid: 0, gid: 0, snapshot: null, retention: "", backup_config: null}
  kube-api: {image: "", service_cluster_ip_range: 10.100.0.0/16, service_node_port_range: "", pod_security_policy: false}
  kube-controller: {image: "", cluster_cidr: 10.200.0.0/16, service_cluster_ip_range: 10.100.0.0/16}
  kubelet: {image: "", cluster_domain: lab.test, cluster_dns_server: 10.100.0.10, fail_swap_on: false}
network: {plugin: canal, options: {}, mtu: 0}
authentication: {strategy: x509, sans: [], webhook: null}
authorization: {mode: rbac, options: {}}
addons: ""
addons_include: []
system_images:
  etcd: rancher/coreos-etcd:v3.4.3-rancher1
  kubernetes: rancher/hyperkube:v1.18.3-rancher2
ssh_key_path: ~/.ssh/id_rsa
ssh_agent_auth: false
kubernetes_version: ""
cluster_name: ""
prefix_path: ""
addon_job_timeout: 0
bastion_host: {address: "", port: "", user: ""}
ingress: {provider: ""}
restore: {restore: false, snapshot_name: ""}
dns: null
