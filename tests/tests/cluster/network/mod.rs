//! The pod network and NetworkPolicy, on three hosts.

mod firewalls;
mod guards;
mod matrix;

use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file, eventually};
use serde_json::{Value, json};

use self::matrix::{Pod, Port, expect, expect_now};

const LAST_ADDRESS: &str = "/var/lib/keelson/agent/addresses/keelson/last_reserved_ip.0";

#[test]
fn policies_hold_and_the_network_mends_itself() {
    let (lab, hosts) = Lab::start(["node1:loaded", "node2:loaded", "node3:loaded"]);
    let [first, second, third] = &hosts;
    // As Docker leaves a host on which it switched forwarding on, and as RHEL's own rules end.
    second.sh("iptables -P FORWARD DROP");
    third.sh("iptables-legacy -A FORWARD -j REJECT");
    let file = on_private_network(&hosts);
    first.up(&file);
    assert_eq!(second.sh("cat /sys/class/net/keelson0/mtu"), "1400");
    hosts.iter().for_each(matrix::prepare);
    let namespaces = ["one", "two", "three"]
        .map(|name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {"team": name}}}));
    first.apply(&json!({"apiVersion": "v1", "kind": "List", "items": namespaces}).to_string());
    let mut pods = matrix::start(
        first,
        [
            Pod::new("one", "a", first),
            Pod::new("one", "b", second),
            Pod::new("two", "a", second),
            Pod::new("two", "b", third),
            Pod::new("three", "a", third),
            Pod::new("three", "b", first),
        ],
    );

    lab.step("with no policy, everything is open");
    expect(&pods, |_, _, _| true);
    selectors(&lab, first, &pods);
    ports_and_blocks(&lab, first, &pods);
    absences(&lab, first, &mut pods);
    repairs(&lab, &hosts);
    guards::hold(&lab, &hosts, &pods);

    lab.step("host-gw, with enforcement switched off in the file");
    first.up(&format!(
        "{file}network: {{network_policy: false, options: {{canal_flannel_backend_type: host-gw}}}}\n"
    ));
    expect(&pods, |_, _, _| true);
    assert!(!second.sh("ip link").contains("keelson-vxlan"));
    let tables = second.sh("nft list tables");
    assert!(!tables.contains("keelson-policy") && !tables.contains("keelson-links"), "{tables}");
    assert_eq!(second.sh("tc filter show dev keelson0 ingress"), "");

    lab.step("remove unmounts a user's volume and deletes nothing in it");
    second.sh("mkdir -p /var/lib/volume '/var/lib/kubelet/plugins/x/my volume'; echo precious >/var/lib/volume/file
        mount --bind /var/lib/volume '/var/lib/kubelet/plugins/x/my volume'; iptables -A FORWARD -s 192.0.2.1 -j DROP");
    first.keelson("remove --yes").exits(0);
    assert_eq!(second.sh("test ! -e /var/lib/kubelet; cat /var/lib/volume/file"), "precious");
    let rules = second.sh("iptables -S");
    assert!(
        rules.contains("192.0.2.1") && rules.contains("DOCKER-USER") && !rules.contains("KEELSON"),
        "{rules}"
    );
    assert_eq!(third.sh("iptables-legacy -S FORWARD | grep -c ^-A"), "1");
}

/// Gives the hosts a second link, with MTU 1450, and a cluster file that uses it. The lab's own network drops
/// packets with pods' addresses, which host-gw sends.
fn on_private_network(hosts: &[Host; 3]) -> String {
    let mut file = cluster_file(&[(&hosts[0], EVERY_ROLE), (&hosts[1], "worker"), (&hosts[2], "worker")]);
    for (host, number) in hosts.iter().zip(1..) {
        let mut script = format!(
            "ip link add lan up type vxlan id 7 dstport 4789 dev eth0; ip address add 192.168.77.{number}/24 dev lan"
        );
        for peer in hosts.iter().filter(|peer| peer.name != host.name) {
            script += &format!("; bridge fdb append 00:00:00:00:00:00 dev lan dst {}", peer.address);
        }
        host.sh(&script);
        file = file.replace(
            &format!("{},", host.name),
            &format!("{}, internal_address: 192.168.77.{number},", host.name),
        );
    }
    file
}

fn policy(admin: &Host, namespace: &str, name: &str, spec: Value) {
    let metadata = json!({"namespace": namespace, "name": name});
    let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec});
    admin.apply(&policy.to_string());
}

fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

fn selectors(lab: &Lab, admin: &Host, pods: &[Pod]) {
    lab.step("an isolated namespace still gets replies");
    policy(admin, "one", "deny", json!({"podSelector": {}}));
    expect(pods, |_, to, _| to.namespace != "one");

    lab.step("pod and namespace selectors, alone and combined; policies add up");
    let team = |operator, values| json!({"matchExpressions": [{"key": "team", "operator": operator, "values": values}]});
    let not_a = json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["a"]}]});
    let from = |to, peer| json!({"podSelector": app(to), "ingress": [{"from": [peer]}]});
    policy(admin, "one", "pod", from("a", json!({"podSelector": app("b")})));
    policy(admin, "one", "namespace", from("a", json!({"namespaceSelector": team("In", json!(["two"]))})));
    policy(
        admin,
        "one",
        "both",
        from("b", json!({"namespaceSelector": team("Exists", Value::Null), "podSelector": not_a})),
    );
    expect(pods, |from, to, _| match (to.namespace, to.name) {
        ("one", "a") => from.is("one/b") || from.namespace == "two",
        ("one", _) => from.name == "b",
        _ => true,
    });

    lab.step("labels change, and a policy is deleted");
    admin.kubectl("label --overwrite namespace three team=two");
    admin.kubectl("label --overwrite -n two pod/b app=a");
    admin.kubectl("delete -n one networkpolicy/pod");
    expect(pods, |from, to, _| match (to.namespace, to.name) {
        ("one", "a") => from.namespace != "one",
        ("one", _) => from.is("three/b"),
        _ => true,
    });
    admin.kubectl("label --overwrite -n two pod/b app=b");
    admin.kubectl("delete networkpolicies --all -A");
}

fn ports_and_blocks(lab: &Lab, admin: &Host, pods: &[Pod]) {
    for (direction, kind, peers) in [("ingress", "Ingress", "from"), ("egress", "Egress", "to")] {
        lab.step(&format!("{direction}: protocols, endPort, named ports, ipBlock with except"));
        let namespace =
            |name| json!([{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}]);
        let except = [format!("{}/32", pods[0].address), format!("{}/32", pods[4].address)];
        let rules = json!([
            {peers: namespace("one"), "ports": [{"port": "web"}, {"protocol": "UDP", "port": 80}]},
            {peers: namespace("three"), "ports": [{"port": 81, "endPort": 82}]},
            {peers: [{"ipBlock": {"cidr": "10.42.0.0/16", "except": except}}], "ports": [{"protocol": "SCTP"}]},
        ]);
        policy(admin, "two", "ports", json!({"podSelector": {}, "policyTypes": [kind], direction: rules}));
        expect(pods, |from, to, port| {
            let (own, other) = if direction == "ingress" { (to, from) } else { (from, to) };
            own.namespace != "two"
                || other.namespace == "one" && (port == to.web() || port == ("UDP", 80))
                || other.namespace == "three" && [("TCP", 81), ("TCP", 82)].contains(&port)
                || port.0 == "SCTP" && !other.is("one/a") && !other.is("three/a")
        });
    }
    admin.kubectl("delete networkpolicies --all -A");
}

/// `first` has an API server of its own, so its kubelet goes on starting pods without the agent.
fn absences(lab: &Lab, first: &Host, pods: &mut [Pod; 6]) {
    let spec = json!({"podSelector": {}, "ingress": [{"from": [{"namespaceSelector": {}, "podSelector": app("a")}]}]});
    policy(first, "three", "from-a", spec);
    let allowed = |from: &Pod, to: &Pod, _: Port| to.namespace != "three" || from.name == "a";
    expect(pods, allowed);

    lab.step(
        "while the agent is away, rules stay, a new pod is shut, and an open pod's address is not reused",
    );
    first.sh("docker stop keelson-agent");
    let old = pods[0].address.clone();
    let (network, last) = old.rsplit_once('.').unwrap();
    let offer_old_address = format!("printf {network}.{} >{LAST_ADDRESS}", last.parse::<u8>().unwrap() - 1);
    first.kubectl("delete -n one pod/a");
    first.sh(&offer_old_address);
    [pods[0]] = matrix::start(first, [Pod::new("three", "c", first)]);
    assert_ne!(pods[0].address, old);
    expect_now(&pods[1..], allowed);
    matrix::expect_shut(&pods[0], &pods[1..]);

    lab.step("the agent is back");
    first.sh("docker start keelson-agent");
    expect(pods, allowed);

    lab.step("the address is reused, by a pod with none of its rights");
    first.sh(&offer_old_address);
    [pods[0]] = matrix::start(first, [Pod::new("three", "d", first)]);
    assert_eq!(pods[0].address, old);
    expect_now(pods, allowed);

    lab.step("an agent restarts while the API server is away");
    first.sh("docker kill keelson-kube-apiserver");
    pods[3].host.sh("docker restart keelson-agent");
    eventually("the network is known from the disk", 20, || reach(&pods[3].host, "works", "works"));
    expect_now(pods, allowed);
    first.sh("docker start keelson-kube-apiserver");
}

/// What `host`'s canary finds of its two peers.
fn reach(host: &Host, one: &str, other: &str) -> Result<(), String> {
    let report = host.try_sh("curl -sf '127.0.0.1:10247/network?dns=0'").result()?;
    let peers = &serde_json::from_str::<Value>(&report).unwrap()["peers"];
    let is = |peer: &Value, kind: &str| peer["reach"] == kind || peer["reach"].get(kind).is_some();
    if is(&peers[0], one) && is(&peers[1], other) { Ok(()) } else { Err(report) }
}

fn repairs(lab: &Lab, [first, second, third]: &[Host; 3]) {
    lab.step("a closed port and a path that loses large packets are told apart");
    second.drop_packets("input", "udp dport 8472");
    third.drop_packets("input", "udp dport 8472 meta length > 1400");
    eventually("both faults show", 20, || reach(first, "fails", "small-packets-only"));
    second.pass_packets();
    third.pass_packets();

    lab.step("links, routes and rules come back after something else removes them");
    let tables = "nft -s list table ip keelson; nft -s list table inet keelson-policy";
    let before = second.sh(tables);
    second.sh("ip link del keelson-vxlan; ip link del keelson-canary; ip route flush proto 107
        iptables -D FORWARD -j KEELSON-FORWARD; nft delete table ip keelson; nft flush table inet keelson-policy");
    eventually("the network is whole", 30, || {
        reach(second, "works", "works")?;
        second.try_sh(tables).printed(&before)?;
        second.try_sh("curl -sk -m 2 https://10.43.0.1/livez").result()
    });
}
