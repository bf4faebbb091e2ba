# shellcheck shell=bash disable=SC2317
# The benchmarks' peer. Its hosts need the appliance, whose system images it runs: both sides start the same programs.

kubeadm_step() { docker exec "$(container "$1")" /lab/guest/kubeadm "${@:2}"; }

kubeadm_prepare() {
  local host addresses=()
  for host in "$@"; do addresses+=("$(address "$host")"); done
  prepare_one() { kubeadm_step "$1" prepare "${addresses[@]}"; }
  each prepare_one "$@"
}

# Ends when every node is Ready and DNS is available.
kubeadm() {
  local control_planes=$1 hosts=("${@:2}") host endpoint
  endpoint=$(address "$2")
  kubeadm_step "$2" init "$endpoint"
  # etcd takes one new member at a time.
  for host in "${hosts[@]:1:control_planes-1}"; do kubeadm_step "$host" join-control-plane "$endpoint"; done
  join_one() { kubeadm_step "$1" join "$endpoint"; }
  each join_one "${hosts[@]:control_planes}"
  kubeadm_step "$2" await "${hosts[@]}"
}

# kubeadm_join FIRST HOST
kubeadm_join() {
  kubeadm_step "$2" join "$(address "$1")"
  kubeadm_step "$1" await "$2"
}

# kubeadm_older VERSION HOST...: these prepared hosts will make a cluster of that version.
kubeadm_older() {
  local tools host
  tools=$(rke_tools "$1")
  for host in "${@:2}"; do
    (appliance "$host" "$1")
    kubeadm_step "$host" older "$tools"
  done
}

# The first host is the control plane. The workers follow one at a time, undrained, as keelson's do.
kubeadm_upgrade() {
  local host
  kubeadm_step "$1" upgrade-cluster
  for host in "${@:2}"; do kubeadm_step "$host" upgrade-node; done
  kubeadm_step "$1" await-upgrade
  kubeadm_step "$1" await "$@"
}
