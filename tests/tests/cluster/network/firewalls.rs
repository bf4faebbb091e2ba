//! Hosts with firewalls and files of their own: Debian 13 with ufw, and Debian 12 with firewalld and its older nft.

use keelson_tests::remedy::follow;
use keelson_tests::{EVERY_ROLE, Lab, cluster_file, eventually};

use crate::bootstrap::footprint::Footprint;

const OWN_TABLE: &str = "table inet own {
  chain input { type filter hook input priority 20; tcp dport { 23, 10250 } drop; }
  chain forward { type filter hook forward priority 20; policy drop; ct state established,related accept; }
}
";

/// iptables cannot list this.
const NATIVE_FILTER: &str = "table ip filter {
  chain INPUT {
    type filter hook input priority filter; policy drop;
    iif lo accept; ct state established,related accept; tcp dport { 22, 80 } accept;
  }
}
";

const OWN_DIRECTORIES: &str = "/etc/cni/net.d /opt/cni/bin /var/lib/cni /var/log/pods";
const OWN_MOUNT: &str = "/var/lib/kubelet/profiles";
const OWN_FILES: [&str; 2] = ["/var/lib/kubelet/seccomp/audit.json", "/var/log/containers/shop/access.log"];

#[test]
fn the_printed_commands_open_real_firewalls_and_the_hosts_stay_unharmed() {
    let (lab, hosts) = Lab::start(["node1:loaded", "node2:loaded:bookworm"]);
    let [ufw, firewalld] = &hosts;
    firewalld.sh("mkdir -p /run/dbus; { dbus-daemon --system; firewalld; } >/dev/null 2>&1 </dev/null");
    ufw.sh("ufw allow 22/tcp; ufw deny 6443/tcp; ufw deny out to 10.0.0.0/8
        ufw default reject routed; ufw --force enable");
    ufw.feed("nft -f -", OWN_TABLE).ok();
    eventually("firewalld runs", 30, || firewalld.try_sh("firewall-cmd --state").result());
    firewalld.sh("iptables -A FORWARD -s 10.0.0.0/8 -j DROP");
    firewalld.feed("nft -f -", NATIVE_FILTER).ok();
    ufw.sh(&format!("mkdir -p {OWN_DIRECTORIES}"));
    ufw.sh(&format!("mkdir -p {OWN_MOUNT} /var/lib/profiles; mount --bind /var/lib/profiles {OWN_MOUNT}"));
    OWN_FILES.iter().for_each(|file| ufw.write(file, "the host's own"));

    lab.step("up refuses, and prints the commands");
    let file = cluster_file(&[(ufw, EVERY_ROLE), (firewalld, "worker")]);
    ufw.write("cluster.yml", &file);
    let refusal = ufw.keelson("up --output json");
    refusal.exits(1).finding("firewall-blocks-pods");
    for command in [
        "ufw prepend allow out to 10.42.0.0/16",
        "ufw prepend allow from 10.42.0.0/16 to any port 6443 proto tcp",
        "ufw route prepend allow from 10.42.0.0/16",
        "firewall-cmd --permanent --zone=trusted --add-source=10.42.0.0/16",
        "firewall-cmd --permanent --zone=public --add-port=10250/tcp --add-port=8472/udp",
        "iptables -I INPUT",
        "iptables -I FORWARD",
        "nft insert rule inet own input",
        "nft insert rule inet own forward",
    ] {
        refusal.mentions(command);
    }
    refusal.json()["findings"].as_array().unwrap().iter().for_each(|finding| follow(finding, &hosts));

    lab.step("after one round of them, up passes");
    let before = [ufw, firewalld].map(Footprint::of);
    let own_rules = || {
        let filter = "nft -s list chain ip filter INPUT; nft -s list table inet firewalld";
        [ufw.sh("nft -s list table inet own"), firewalld.sh(filter)]
    };
    let rules = own_rules();
    ufw.up(&file);

    lab.step("the older nft and firewalld work beside the sets of kube-proxy and the agent");
    firewalld.try_sh("nft list ruleset").exits(0).mentions("map service-ips").mentions("inet keelson-policy");
    firewalld.sh("nft add table inet other; nft add set inet other banned '{ type ipv4_addr; }'; nft delete table inet other
        firewall-cmd --zone=public --add-port=8080/tcp; firewall-cmd --zone=public --remove-port=8080/tcp");

    lab.step("doctor tries the kubernetes Service, and names the firewall");
    ufw.write("cluster.yml", format!("{file}waived_checks: [firewall-blocks-pods]\n"));
    ufw.sh("ufw delete allow from 10.42.0.0/16 to any port 6443 proto tcp");
    let unreachable = ufw.keelson("doctor --output json").exits(1).finding("api-service-unreachable");
    assert_eq!(unreachable["host"], ufw.name.as_str());
    follow(&unreachable, &hosts);
    ufw.write("cluster.yml", &file);
    ufw.keelson("doctor").exits(0);

    lab.step("sets that an unpatched nft wrote, as the first release's did, are written again");
    assert!(!ufw.sh("docker logs keelson-agent 2>&1").contains("is written again"));
    ufw.sh("listing=$(nft list table ip kube-proxy); printf 'delete table ip kube-proxy\\n%s\\n' \"$listing\" | nft -f -");
    eventually("the agent has done so, and Services work", 20, || {
        ufw.try_sh("docker logs keelson-agent 2>&1 | grep 'ip kube-proxy is written again'").result()?;
        ufw.try_sh("curl -sk -m 2 https://10.43.0.1/livez").result()
    });

    lab.step("remove leaves both as they were");
    ufw.keelson("remove --yes").exits(0);
    before.iter().for_each(Footprint::assert_unchanged);
    assert_eq!(own_rules(), rules);
    let left = firewalld.sh("nft list ruleset");
    assert!(!left.contains("KUBE-") && !left.contains("KEELSON-"), "{left}");
    ufw.sh(&format!("ls -d {OWN_DIRECTORIES} {}", OWN_FILES.join(" ")));
    firewalld
        .sh("firewall-cmd --state; test -d /etc/cni/net.d; test ! -e /var/lib/kubelet; test ! -e /opt/cni");

    lab.step("a zone that claims the pod range, and plain rules beside a ufw that is off");
    // firewalld's reload empties the table `filter`, whose policy would then drop everything.
    firewalld.sh("nft chain ip filter INPUT '{ policy accept; }'");
    firewalld.sh("firewall-cmd --permanent --zone=trusted --remove-source=10.42.0.0/16
        firewall-cmd --permanent --zone=internal --add-source=10.0.0.0/8; firewall-cmd --reload");
    ufw.sh("ufw --force reset; iptables -A INPUT -p tcp --dport 10250 -j DROP");
    let refusal = ufw.keelson("check --output json");
    refusal.exits(1).mentions("--new-zone").mentions("iptables stops TCP 10250");
    refusal.json()["findings"].as_array().unwrap().iter().for_each(|finding| follow(finding, &hosts));
    ufw.keelson("check").exits(0);
}
