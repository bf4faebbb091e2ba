# shellcheck shell=bash
# What the assembly scripts share. The same inputs give the same bytes: no clock, owner or order leaks in.
set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C
umask 022
# shellcheck source=images/versions.env
. /assemble/versions.env

# One NAME.json per layer: its descriptor, the digest of its plain tar, and the components in it.
layer_records=/out/layers

# The upstream part of a Debian package's version: 1:3.5.16+ds1-4 gives 3.5.16.
debian_version() {
  dpkg-query -W -f '${Version}' "$1" | sed -E 's/^[0-9]+://; s/[-+~].*//'
}

# libraries_of FILE...: every shared library that they load, the loader excepted.
libraries_of() {
  local listing
  # ldd fails for a static program, which has none.
  listing=$(ldd "$@" 2>/dev/null || true)
  if grep 'not found' <<<"$listing" >&2; then return 1; fi
  awk '$2 == "=>" { print $3 }' <<<"$listing" | sort -u
}

loader() { patchelf --print-interpreter /usr/bin/true; }

xtables_dir() { echo /usr/lib/*/xtables; }

# link_iptables DIR: the usual names of the two multi-call programs in DIR. Plain names use nftables.
link_iptables() {
  local name
  for name in ip{,6}tables{,-nft}{,-save,-restore}; do ln -s xtables-nft-multi "$1/$name"; done
  for name in ip{,6}tables-legacy{,-save,-restore}; do ln -s xtables-legacy-multi "$1/$name"; done
}

sha256() { sha256sum "$@" | cut -d ' ' -f 1; }

# store_blob BLOBS FILE MEDIA_TYPE: moves FILE into the blob directory, and prints its descriptor.
store_blob() {
  local digest size
  digest=$(sha256 "$2")
  size=$(stat -c %s "$2")
  mkdir -p "$1/sha256"
  chmod 644 "$2"
  mv "$2" "$1/sha256/$digest"
  jq -cn --arg type "$3" --arg digest "sha256:$digest" --argjson size "$size" '{mediaType: $type, $digest, $size}'
}

# pack_layer BLOBS ROOT ZSTD_LEVEL COMPONENT=VERSION...: makes a layer, named as ROOT is, of the tree ROOT.
pack_layer() {
  local blobs=$1 root=$2 level=$3 diff_id descriptor
  shift 3
  archive "$root" >"$root.tar"
  diff_id=$(sha256 "$root.tar")
  # For the decoder of Docker and containerd, which moves its whole window after each megabyte and is slow on
  # short matches. This costs a twentieth in size. The digest is the checksum.
  zstd -q -T0 "-$level" --zstd=wlog=20,mml=7 --no-check --rm "$root.tar" -o "$root.zst"
  descriptor=$(store_blob "$blobs" "$root.zst" application/vnd.oci.image.layer.v1.tar+zstd)
  mkdir -p $layer_records
  jq -n --argjson descriptor "$descriptor" --arg diff_id "sha256:$diff_id" \
    '{$descriptor, $diff_id, components: $ARGS.positional}' --args "$@" >"$layer_records/${root##*/}.json"
}

archive() {
  find "$1" -mindepth 1 -printf '%P\0' | sort -z |
    tar -C "$1" -c --format=gnu --mtime=@0 --owner=0 --group=0 --numeric-owner --no-recursion --null -T -
}
