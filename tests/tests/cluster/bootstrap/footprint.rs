//! All that a cluster could leave on a host, but for images and snapshots.

use std::collections::BTreeSet;

use keelson_tests::{Host, eventually};

const SURVEY: &str = r#"
docker ps -a --format 'container {{.Names}}'
docker volume ls --format 'volume {{.Name}}'
ps -eo comm | grep -E 'kube|etcd|shim|pause|coredns|httpd|keelson' | sed 's/^/process /' || true
findmnt -rno TARGET | grep -vE '^/run/(docker|user|credentials)/' | sed 's/^/mount /'
ip -br link | awk '{ print "link", $1 }'
ip route | sed 's/^/route /'
ip netns
if [[ -d /run/systemd/system ]]; then
  systemctl list-units --plain --no-legend --type service,slice,scope --state running,active,failed |
    awk '$1 !~ /^(session-|user[-@])/ && $4 != "exited" { print "unit", $1, $3 }'
  ! test -e /proc/net/ip_vs || sed '1,3d; s/^/virtual server /' /proc/net/ip_vs
fi
# Docker makes its DOCKER-USER chain when it likes, and an empty built-in table filters nothing.
for backend in ip{,6}tables-{nft,legacy}; do $backend-save 2>/dev/null || true; done | grep -E '^-A|^:[^ ]+ -' |
  grep -vE '^(:DOCKER-USER .*|-A FORWARD -j DOCKER-USER|-A DOCKER-USER -j RETURN)$' | sed 's/ \[.*\]$//' || true
nft list tables | grep -vE ' ip6? (filter|nat|mangle|raw)$' || true
find /sys/fs/cgroup -maxdepth 2 \( -name 'kube*' -o -name 'keelson*' \)
find /etc /opt /run /var/lib /var/log -regextype egrep \
  -regex '/(run|var/lib)/(docker|containerd|sshd)|/var/lib/(dpkg|keelson/snapshots)' -prune -o \
  -regex '/(run|var/lib)/systemd|/run/(udev|user|log)|/var/log/journal' -prune -o \
  ! -type d ! -regex '/run/((xtables|ufw).lock|utmp|motd.*)|/var/log/(lastlog|wtmp.*)|/var/lib/wtmpdb/.*' -print
"#;

pub struct Footprint<'a> {
    host: &'a Host,
    lines: BTreeSet<String>,
}

impl<'a> Footprint<'a> {
    pub fn of(host: &'a Host) -> Self {
        // A host that starts with the system images has keelson's store, which `remove` takes too.
        let is_hosts_own = |line: &&str| !line.starts_with("/var/lib/keelson/images/");
        Self { host, lines: host.sh(SURVEY).lines().filter(is_hosts_own).map(str::to_owned).collect() }
    }

    #[track_caller]
    pub fn assert_unchanged(&self) {
        // Docker removes a probe's container a moment after the run has ended.
        eventually(&format!("{} is as it was", self.host.name), 10, || {
            let now = self.host.try_sh(SURVEY).result()?.lines().map(str::to_owned).collect::<BTreeSet<_>>();
            let added = now.difference(&self.lines).map(|line| format!("+ {line}\n"));
            let gone = self.lines.difference(&now).map(|line| format!("- {line}\n"));
            let changes: String = added.chain(gone).take(40).collect();
            if changes.is_empty() { Ok(()) } else { Err(changes) }
        });
    }
}
