# An emulated lab host is two images: the files of its disk, and the container that runs the emulator.
ARG BASE

# The machine can fetch nothing later, so both firewalls and both security modules are installed, and left off.
FROM ${BASE} AS machine
RUN mkdir -p /etc/initramfs-tools/conf.d /usr/share/initramfs-tools/modules.d \
 && echo MODULES=list >/etc/initramfs-tools/conf.d/lab \
 && printf '%s\n' virtio_pci virtio_blk ext4 >/usr/share/initramfs-tools/modules.d/lab \
 && apt-get update -q \
 && DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends \
      systemd-sysv systemd-resolved libpam-systemd udev dbus kmod initramfs-tools linux-image-cloud-amd64 \
      docker.io docker-cli openssh-server apparmor selinux-basics selinux-policy-default firewalld ufw \
      curl iproute2 ipvsadm nftables procps \
 && apt-get clean && rm -rf /var/lib/apt/lists/* /etc/builder-ca.crt \
 && useradd --create-home --groups docker --password '*' --shell /bin/sh deploy \
 && echo '{"selinux-enabled": true}' | install -D -m 644 /dev/stdin /etc/docker/daemon.json \
 && systemctl enable systemd-networkd systemd-resolved \
 && systemctl disable firewalld \
 && systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service selinux-autorelabel-mark.service
# Under Debian's policy as it comes, firewalld can answer neither root nor the check that its unit starts it with.
RUN echo '(typepermissive firewalld_t) (allow initrc_t firewalld_t (dbus (send_msg)))' >/tmp/lab.cil \
 && semodule -n -i /tmp/lab.cil && rm /tmp/lab.cil

FROM ${BASE} AS emulator
RUN apt-get update -q \
 && DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends \
      qemu-system-x86 e2fsprogs iproute2 openssh-client policycoreutils tini \
 && apt-get clean && rm -rf /var/lib/apt/lists/* /etc/builder-ca.crt
