#!/usr/bin/env bash
# What RKE's script of this name does, and the few flags without which nothing runs in a lab host.
set -euo pipefail

runtime() {
  local socket=/var/run/cri-dockerd.sock
  cat >/run/rke-containerd.toml <<END
version = 2
root = "/var/lib/rke-containerd"
state = "/run/rke-containerd"
grpc.address = "$socket"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "rancher/mirrored-pause:3.7"
restrict_oom_score_adj = true
cni.bin_dir = "/opt/cni/bin"
END
  containerd --config /run/rke-containerd.toml >>/var/log/rke-containerd.log 2>&1 &
  until ctr -a $socket version >/dev/null 2>&1; do sleep 0.1; done
  if [[ -z $(ctr -a $socket -n k8s.io images list -q) ]]; then
    docker save site.invalid/shop:1 rancher/mirrored-{pause:3.7,coredns-coredns:1} | ctr -a $socket -n k8s.io images import -
  fi
}

case $1 in
  kubelet)
    exec nsenter -t 1 -m /lab/guest/rke/entrypoint.sh on-host "${@:2}"
    ;;
  on-host)
    runtime
    shift
    exec "$PROGRAMS/kubelet" "${@/\/etc\/kubernetes/$PREFIX/etc/kubernetes}" --cgroup-driver=cgroupfs --oom-score-adj=0
    ;;
  kube-proxy)
    exec "$PROGRAMS/$1" "${@:2}" --conntrack-max-per-core=0 --oom-score-adj=0
    ;;
  nginx-proxy)
    cat >/nginx.conf <<END
load_module $PROGRAMS/ngx_stream_module.so; user root root; daemon off; pid /nginx.pid; events {}
stream { upstream api { server ${CP_HOSTS//,/:6443; server }:6443; }
  server { listen 6443; proxy_pass api; proxy_timeout 10m; proxy_connect_timeout 2s; } }
END
    echo root:x:0:0::/:/bin/sh >/etc/passwd
    echo root:x:0: >/etc/group
    exec "$PROGRAMS/nginx" -e stderr -c /nginx.conf
    ;;
  *)
    exec "$PROGRAMS/$1" "${@:2}"
    ;;
esac
