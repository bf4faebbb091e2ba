# The appliance: keelson, the programs it calls, and the bundle of system images.
# Only the last three stages depend on the keelson binary, so a change to it rebuilds quickly.
# Nothing here needs BuildKit.

ARG DEBIAN_IMAGE=debian:trixie-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.3.2
ARG RUST_IMAGE=rust:1.95-trixie

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${DEBIAN_IMAGE} AS tools
COPY images/versions.env images/assemble/fetch-debian /assemble/
RUN /assemble/fetch-debian
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY images/releases.txt images/assemble/common.sh images/assemble/fetch images/assemble/fetch-packages \
  images/assemble/fetch-upstream images/assemble/unpack-debian /assemble/

FROM tools AS system
# See docs/reference/releases.md. An empty version means the one in images/releases.txt.
ARG SOURCE=upstream
ARG KUBERNETES_URL=https://dl.k8s.io
ARG GITHUB_URL=https://github.com
ARG HELM_URL=https://get.helm.sh
ARG KUBERNETES_VERSION=
ARG ETCD_VERSION=
ARG CONTAINERD_VERSION=
ARG RUNC_VERSION=
ARG CNI_PLUGINS_VERSION=
ARG COREDNS_VERSION=
RUN /assemble/fetch
COPY images/assemble/runtime images/assemble/layers /assemble/
RUN /assemble/layers

FROM ${RUST_IMAGE} AS binary
COPY . /src
RUN /src/images/assemble/compile

FROM system AS bundle
COPY images/assemble/bundle /assemble/
COPY --from=binary /src/prebuilt /prebuilt
RUN /assemble/bundle /prebuilt

FROM scratch
COPY --from=system /out/appliance /
ENV PATH=/usr/local/bin:/usr/bin HOME=/root
WORKDIR /cluster
ENTRYPOINT ["keelson"]
COPY --from=binary /src/LICENSE /src/NOTICE /src/prebuilt/crates.txt.gz /usr/share/doc/keelson/
COPY --from=bundle /out/bundle /usr/share/keelson/bundle
COPY --from=binary /src/prebuilt/keelson /usr/local/bin/
