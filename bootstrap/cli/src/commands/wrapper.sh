#!/bin/sh
# Runs keelson's image like a local command, on the current directory.
set -eu
image=keelson

newline='
'
mounts=$newline

# Has the container see a path where the host does. A file brings its directory, since others are read and
# written beside it. The image's own directories are never hidden.
share() {
  if [ -d "$1" ]; then shared=${1%/}; else shared=${1%/*}; fi
  case $shared/ in
    / | /etc/ | /etc/ssh/ | /etc/ssl/* | /var/ | /var/run/* | /run/ | /root/ | /root/.ssh/* | /root/.aws/* | /cluster/* | \
      /usr/* | /bin/* | /sbin/* | /lib/* | /lib64/* | /proc/* | /sys/* | /dev/*)
      case $1 in /etc/ssh/* | /root/.*/* | /cluster/* | /usr/* | /*bin/* | /lib* | /proc/* | /sys/* | /dev/*) return ;; esac
      [ -f "$1" ] || return 0
      shared=$1
      ;;
  esac
  case $shared in *:* | *"$newline"*) return ;; esac
  case $mounts in *"$newline$shared$newline"*) return ;; esac
  if [ -e "$shared" ]; then mounts=$mounts$shared$newline; fi
}

# What follows `--` is for a pod.
is_ours=true
for argument; do
  shift
  case $argument in --) is_ours=false ;; --*=*) flag=${argument%%=*}= ;; *) flag= ;; esac
  if $is_ours; then
    path=${argument#"$flag"}
    case $path in .. | ../*) path=$(realpath -ms "$path") ;; esac
    case $path in /*) share "$path" ;; esac
    argument=$flag$path
  fi
  set -- "$@" "$argument"
done
case ${RKE_CONFIG:-} in ../* | /*) RKE_CONFIG=$(realpath -ms "$RKE_CONFIG") && share "$RKE_CONFIG" ;; esac
# For the paths that only the cluster file names, separated by colons.
set -f
IFS=:
for path in ${KEELSON_MOUNTS:-}; do share "$(realpath -ms "$path")"; done

set -- "${KEELSON_IMAGE:-$image}" "$@"
IFS=$newline
for path in $mounts; do set -- -v "$path:$path" "$@"; done
unset IFS
if [ -t 0 ] && [ -t 1 ]; then set -- -t "$@"; fi
if [ -d "${HOME:-}/.ssh" ]; then set -- -v "$HOME/.ssh:/root/.ssh:ro" "$@"; fi
for file in /etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2; do
  if [ -f "$file" ]; then set -- -v "$(readlink -f "$file"):$file:ro" "$@"; fi
done
if [ -d "${HOME:-}/.aws" ]; then set -- -v "$HOME/.aws:/root/.aws:ro" "$@"; fi
if [ -f "${HOME:-}/.docker/config.json" ]; then
  set -- -v "$HOME/.docker/config.json:/root/.docker/config.json:ro" "$@"
fi
if [ -S "${SSH_AUTH_SOCK:-}" ]; then
  set -- -v "$SSH_AUTH_SOCK:/run/ssh-agent" -e SSH_AUTH_SOCK=/run/ssh-agent "$@"
fi
if [ -f "${AWS_CA_BUNDLE:-}" ]; then
  set -- -v "$(readlink -f "$AWS_CA_BUNDLE"):/run/aws-ca.pem:ro" "$@"
  AWS_CA_BUNDLE=/run/aws-ca.pem
fi
# By name alone, so that no value shows in the process list.
passed='(AWS|ETCDCTL|KEELSON)_[A-Z0-9_]+|RKE_CONFIG|MINISIGN_PASSWORD|(HTTPS?|NO)_PROXY|(https?|no)_proxy'
for name in $(env | sed -nE "s/^($passed)=.*/\\1/p"); do
  set -- -e "$name" "$@"
done
exec docker run --rm -i --net=host --userns=host --security-opt label=disable \
  -v /var/run/docker.sock:/var/run/docker.sock -v "$PWD:/cluster" "$@"
