#!/bin/sh
# Runs keelson's image like a local command, on the current directory.
set -eu
image=keelson

set -- "${KEELSON_IMAGE:-$image}" "$@"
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
