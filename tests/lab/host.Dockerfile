# A lab host: Docker, sshd, two firewalls that are off, and the tools that tests look and break things with.
ARG BASE
FROM ${BASE}
# From trixie on, Docker's client is a package of its own. firewalld is installed without polkit, which root does
# not need and which would bring systemd.
RUN apt-get update -q \
 && DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends \
      docker.io $(apt-cache pkgnames docker-cli | grep -x docker-cli) openssh-server \
      curl iproute2 iptables iputils-ping nftables procps zstd \
      ufw dbus-daemon dbus-system-bus-common python3-firewall python3-nftables \
 && (cd /tmp && apt-get download -q firewalld && dpkg -i --force-depends firewalld_*.deb && rm firewalld_*.deb) \
 && apt-get clean && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* /etc/machine-id /etc/builder-ca.crt \
 && useradd --create-home --groups docker --password '*' --shell /bin/sh deploy
# kube-proxy mounts this, and /usr will be read-only.
RUN mkdir -p /usr/lib/modules
WORKDIR /root/cluster
