# The appliance: keelson, the programs it calls, and the bundle of system images.
# Only the last three stages depend on the keelson binary, so a change to it rebuilds quickly.
# Nothing here needs BuildKit.

ARG DEBIAN_IMAGE=debian:trixie-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.3.2
ARG RUST_IMAGE=rust:1.95-trixie

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${DEBIAN_IMAGE} AS system
COPY images/versions.env images/assemble/fetch-debian /assemble/
RUN /assemble/fetch-debian
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY images/assemble/fetch-conda /assemble/
# Empty means the version in images/versions.env.
ARG KUBERNETES_VERSION=
RUN /assemble/fetch-conda
COPY images/assemble/common.sh images/assemble/runtime images/assemble/layers /assemble/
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
COPY --from=bundle /out/bundle /usr/share/keelson/bundle
COPY --from=binary /src/prebuilt/keelson /usr/local/bin/
