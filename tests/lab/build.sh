# shellcheck shell=bash disable=SC2154
# What the lab fetches and builds. Each thing is made once, and again only when its recipe changes.

minio_version=2025.01.20.14.49.07
# Its Docker, etcd and libraries are older than the system images'.
old_suite=bookworm
workload_image=localhost/lab/busybox:1
# Clusters that this commit made must be carried over.
released_commit=9dc8d26

image_id() { docker image inspect -f '{{.Id}}' "$1" | cut -c 8-19; }
digest() { cat "$@" | sha256sum | cut -c 1-12; }

# packages [MORE...]
packages() {
  local wanted=(age curl iproute2 jq minisign nftables openssh-client openssl skopeo zip zstd "$@")
  if command -v apt-get >/dev/null; then
    install_packages "${wanted[@]}"
  else
    say "no apt-get here, so see to it that you have the likes of: ${wanted[*]}"
  fi
}

# unpack_debian SUITE ARCHITECTURE DIR PACKAGE...: their files in DIR/root, without installing them here.
unpack_debian() {
  mkdir -p "$3"
  docker run --rm --network host -v "$repository/images/assemble:/assemble:ro" "keelson-base/debian:$DEBIAN_SUITE" \
    sh -ec '/assemble/unpack-debian "$@" >&2 && tar -C /out -c .' sh "$1" "$2" /out "${@:4}" | tar -C "$3" -x
}

tools() {
  local bin=$cache/bin new=$cache/unpacked recipe architecture
  recipe=$(digest "$repository/images/versions.env" <(declare -f tools) <(echo $minio_version))
  if [[ ! -e $bin/.$recipe ]]; then
    lock_builds
    base_image "$DEBIAN_SUITE"
    micromamba_image
    rm -rf "$new"
    quietly "fetching Kubernetes, MinIO and the checkers" "$cache/micromamba/bin/micromamba" create -qy -p "$new/conda" \
      -c conda-forge --override-channels --no-deps --always-copy kubernetes-{server,node,client}=="$CONDA_KUBERNETES" \
      kubernetes-helm=="$HELM" cni-plugins==1.3.0 minio-server==$minio_version actionlint==1.7.12 cargo-deny==0.19.0 syft==1.44.0 \
      prometheus==2.34.0
    architecture=$(docker version -f '{{.Server.Arch}}')
    quietly "fetching etcd" unpack_debian "$NEWER_SUITE" "$architecture" "$new/new" etcd-server etcd-client
    # Debian's Prometheus cannot discover a cluster's nodes, and conda-forge's comes without promtool.
    quietly "fetching the older etcd, a registry and promtool" unpack_debian $old_suite "$architecture" "$new/old" \
      etcd-server etcd-client docker-registry prometheus
    quietly "fetching busybox" unpack_debian "$DEBIAN_SUITE" "$architecture" "$new/new" busybox-static
    mkdir -p "$bin/cni"
    mv -f "$new"/conda/lib/cni/{bridge,host-local,loopback} "$bin/cni/"
    mv -f "$new"/conda/bin/{helm,kubectl,kubeadm,kubelet,kube-apiserver,kube-controller-manager,minio,actionlint,cargo-deny,syft,prometheus} "$new"/new/root/usr/bin/{etcd,etcdctl,etcdutl,busybox} \
      "$new"/old/root/usr/bin/{docker-registry,promtool} "$bin/"
    for name in etcd etcdctl; do mv -f "$new/old/root/usr/bin/$name" "$bin/$name-3.4"; done
    rm -rf "$new" "$bin"/.[0-9a-f]*
    touch "$bin/.$recipe"
  fi
  echo "$bin"
}

# rke_tools [VERSION]: what the stand-in for RKE runs. Prints where hosts find it.
rke_tools() {
  local name=rke-${1:-$kubernetes} new=$cache/unpacked
  if [[ ! -e $cache/bin/$name ]]; then
    tools >/dev/null
    lock_builds
    rm -rf "$new"
    quietly "fetching RKE's stand-in" "$cache/micromamba/bin/micromamba" create -qy -p "$new/conda" -c conda-forge \
      --override-channels --no-deps --always-copy kubernetes-{server,node}=="${1:-$kubernetes}" coredns=="$CONDA_COREDNS"
    quietly "fetching nginx" unpack_debian "$DEBIAN_SUITE" "$(docker version -f '{{.Server.Arch}}')" "$new" nginx libnginx-mod-stream
    mv "$new"/root/usr/{sbin/nginx,lib/nginx/modules/ngx_stream_module.so} "$new/conda/bin/"
    mv "$new/conda/bin" "$cache/bin/$name"
    rm -rf "$new"
  fi
  echo "/lab/tools/$name"
}

# The appliance, from the packages, built again only when its binary or its recipe has changed.
image() {
  local binary=${KEELSON_BINARY:?must name a compiled keelson} stamp recipe previous
  stamp=$cache/images/${appliance//[\/:]/_}
  recipe=$(digest "$binary"{,-seed} "$repository"/{Dockerfile,images/{releases.txt,versions.env,assemble/*}} <(echo "$kubernetes"))
  previous=$(image_id "$appliance" 2>/dev/null) || true
  [[ $(cat "$stamp" 2>/dev/null) != "$recipe $previous" ]] || return 0

  SOURCE=packages KUBERNETES_VERSION=$kubernetes build_image "$appliance" "$binary"
  mkdir -p "${stamp%/*}"
  echo "$recipe $(image_id "$appliance")" >"$stamp"

  # Each build would otherwise leave several copies of the binary behind.
  if [[ -n $previous && $(docker image inspect -f '{{len .RepoTags}}' "$previous") == 0 ]]; then
    docker volume rm "keelson-lab-appliance-$previous"{,-loaded} >/dev/null 2>&1 || true
    docker rmi "$previous" >/dev/null 2>&1 || true
  fi
  docker image prune -f --filter label=io.keelson.build=base >/dev/null 2>&1 || true
}

# The released commit's source and binaries.
release() {
  local release=$cache/releases/$released_commit
  if [[ ! -x $release/keelson ]]; then
    lock_builds
    rm -rf "$release"
    mkdir -p "$release/source"
    install_packages protobuf-compiler libprotobuf-dev
    git -C "$repository" archive $released_commit | tar -C "$release/source" -x
    quietly "building $released_commit" env -C "$release/source" CARGO_TARGET_DIR="$release/target" \
      cargo build --locked --package keelson
    mv "$release"/target/debug/keelson{-seed,} "$release/"
    rm -rf "$release/target"
  fi
  echo "$release"
}

# keelson as `cargo install` gives it from the last commit, on a machine without protoc.
installed() {
  local commit root
  commit=$(git -C "$repository" rev-parse HEAD)
  root=$cache/releases/installed-$commit
  if [[ ! -x $root/bin/keelson ]]; then
    lock_builds
    rm -rf "$cache"/releases/installed-*
    quietly "installing $commit" env -C / PROTOC=/nonexistent cargo install --locked --git "file://$repository" \
      --rev "$commit" --root "$root" --target-dir "$cache/releases/target" keelson
  fi
  echo "$root/bin/keelson"
}

host_version() { echo "$1-$(digest "$here/host.Dockerfile")"; }

# A host's image, and a volume with its /usr. Hosts share that volume, and so the page cache, and do not pay
# for a slow storage driver each time they start a program.
host_image() {
  local version
  version=$(host_version "$1")
  ! have_image "keelson-lab/host:$version" || return 0
  lock_builds
  base_image "$1"
  quietly "building the $1 host" docker build --force-rm --network host -t "keelson-lab/host:$version" \
    --build-arg "BASE=keelson-base/debian:$1" - <"$here/host.Dockerfile"
  docker run --rm --network none -v "keelson-lab-usr-$version:/usr" "keelson-lab/host:$version" true
}

# What hosts find under /lab/share: the SSH key and the workload image.
share() {
  local share=$cache/share root=$cache/workload name
  [[ ! -e $share/busybox.tar ]] || return 0
  lock_builds
  rm -rf "$root" "${share:?}"/*
  mkdir -p "$share" "$root"/{bin,etc,tmp}
  ssh-keygen -q -t ed25519 -N '' -C lab -f "$share/id_ed25519"
  chmod 1777 "$root/tmp"
  cp "$cache/bin/busybox" "$root/bin/"
  for name in $("$root/bin/busybox" --list | grep -vx busybox); do ln -s busybox "$root/bin/$name"; done
  tar -C "$root" -c --owner=0 --group=0 . | docker import -c 'ENV PATH=/bin' -c 'CMD ["sh"]' - $workload_image >/dev/null
  docker save -o "$share/busybox.tar" $workload_image
  chmod 644 "$share/busybox.tar"
  rm -rf "$root"
}

appliance_volume() { echo "keelson-lab-appliance-$(image_id "$appliance")"; }

# A volume with the /var/lib/docker of an engine that has loaded the appliance. Hosts link to its layers.
load_appliance() {
  have_image "$appliance" || die "there is no image $appliance; run: KEELSON_BINARY=... $0 image"
  fill_volume "$(appliance_volume)" docker_load
}

docker_load() {
  docker save "$appliance" | docker exec -i "$1" docker load -q >/dev/null
  docker exec "$1" docker tag "$appliance" keelson
  [[ ${appliance%:latest} == keelson ]] || docker exec "$1" docker rmi "$appliance" >/dev/null
}

# The same after `keelson bundle load`, which saves a scenario the half minute that unpacking takes.
load_system_images() {
  load_appliance
  fill_volume "$(appliance_volume)-loaded" bundle_load -v "$(appliance_volume):/lab/appliance:ro"
}

bundle_load() {
  # The loader has no network, so its Docker bridge stands in for a cluster address.
  echo 'nodes: [{address: 127.0.0.1, internal_address: 172.17.0.1, role: [controlplane, etcd, worker]}]' |
    docker exec -i "$1" tee cluster.yml >/dev/null
  quietly "loading the system images" docker exec "$1" docker run --rm --net=host \
    -v /var/run/docker.sock:/var/run/docker.sock -v /root/cluster:/cluster keelson bundle load
  # Docker may still be removing the probe, whose records would stay in the volume.
  while [[ -n $(docker exec "$1" docker ps -aq) ]]; do sleep 0.1; done
  docker exec "$1" mv /var/lib/keelson/images /var/lib/docker/keelson-images
}

# fill_volume VOLUME FUNCTION DOCKER_RUN_OPTION...: once, calls it with a host whose Docker keeps its data there.
fill_volume() {
  local stamp=$cache/images/$1 loader=keelson-lab-loader
  [[ ! -e $stamp ]] || ! docker volume inspect "$1" >/dev/null 2>&1 || return 0
  lock_builds
  say "loading $appliance for the hosts"
  docker rm -fv $loader >/dev/null 2>&1 || true
  docker volume rm "$1" >/dev/null 2>&1 || true
  rm -f "$stamp"
  run_host "$DEBIAN_SUITE" --name $loader --label io.keelson.lab.name=$loader --network none -v "$1:/var/lib/docker" "${@:3}"
  docker exec $loader /lab/guest/await-engine
  "$2" $loader
  docker rm -fv $loader >/dev/null
  mkdir -p "${stamp%/*}"
  touch "$stamp"
}

prepare() {
  tools >/dev/null
  share
  host_image "$DEBIAN_SUITE"
  host_image $old_suite
  image
  load_system_images
}

clean() {
  docker ps -aq --filter label=io.keelson.lab.name | xargs -r docker rm -fv >/dev/null
  docker network ls -q --filter label=io.keelson.lab.name | xargs -r docker network rm >/dev/null
  docker volume ls -q --filter name=^keelson-lab- | xargs -r docker volume rm >/dev/null
  docker images --format '{{.Repository}}:{{.Tag}}' --filter 'reference=keelson-lab/*' --filter 'reference=keelson-base/*' \
    --filter reference=$workload_image | xargs -r docker rmi >/dev/null
  rm -rf "${cache:?}"/{bin,build.log,context,images,lock,micromamba,mirror,releases,share,unpacked,workload}
}
