# Edit this file, and `keelson up` makes the hosts match it.
# `keelson config validate` checks it, and `keelson config schema` describes every key.

# Each host needs Docker, and an SSH user who may use its socket.
# With three etcd members and three control planes, the cluster survives the loss of a host.
nodes:

# Without this, keelson tries ~/.ssh/config, the agent and the usual files.
# ssh_key_path: ~/.ssh/id_ed25519

# A free address on the control planes' network. It follows a working API server.
# virtual_address: 192.0.2.100

# An ingress controller on ports 80 and 443 of the workers.
# ingress:
#   provider: traefik

# Manifests that `keelson up` applies.
# addons_include:
#   - app.yaml

# Each etcd host keeps hourly snapshots. A bucket keeps them when the hosts are lost.
# services:
#   etcd:
#     backup_config:
#       s3backupconfig:
#         bucket_name: backups
#         folder: production
#         region: eu-west-1
