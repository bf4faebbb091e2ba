//! Forged addresses, strangers at the VXLAN port, and a flush of nftables.

use std::time::Duration;

use keelson_tests::{Host, Lab, eventually, remedy};

use super::matrix::{Pod, Port, expect};

const SCRIPT: &str = "/var/lib/forge.pl";
const PROXY: &str = "$(docker inspect -f '{{.State.Pid}}' keelson-kube-proxy)";

/// The namespace `three` admits only pods labelled `app=a`.
pub fn hold(lab: &Lab, hosts: &[Host; 3], pods: &[Pod]) {
    let [first, _, third] = hosts;
    hosts.iter().for_each(|host| host.write(SCRIPT, include_str!("forge.pl")));
    let pod = |id: &str| pods.iter().find(|pod| pod.is(id)).unwrap();
    // The first two are on the second host, and the others on the third.
    let (admitted, refused, neighbour, isolated) = (pod("two/a"), pod("one/b"), pod("two/b"), pod("three/a"));
    let allowed = |from: &Pod, to: &Pod, _: Port| to.namespace != "three" || from.name == "a";
    let send = |from: &Pod, source: &Pod| {
        from.sh(&format!("perl {SCRIPT} plain {} {}", source.address, isolated.address));
    };

    lab.step("a pod cannot use the address of another that a policy admits");
    assert_eq!(arrivals(isolated, || send(admitted, admitted)), 1);
    assert_eq!(arrivals(isolated, || send(refused, admitted)), 0);

    lab.step("VXLAN is taken from a node's address, and from no other");
    let tunnel_from = |sender: &str| {
        let (from, to) = (&admitted.address, &isolated.address);
        first.sh(&format!("perl {SCRIPT} vxlan {from} {to} {sender} 192.168.77.3"));
    };
    first.sh("ip address add 192.168.77.99/24 dev lan");
    assert_eq!(arrivals(isolated, || tunnel_from("192.168.77.1")), 1);
    assert_eq!(arrivals(isolated, || tunnel_from("192.168.77.99")), 0);
    first.sh("ip address del 192.168.77.99/24 dev lan");

    lab.step("an isolated pod stays shut when rules are removed, even with no agent to put them back");
    third.sh(&format!("docker stop keelson-agent; kill -STOP {PROXY}"));
    for removal in ["delete table inet keelson-policy", "flush ruleset"] {
        third.sh(&format!("nft {removal}"));
        let both = || [refused, neighbour].into_iter().for_each(|pod| send(pod, pod));
        assert_eq!(arrivals(isolated, both), 0, "after nft {removal}");
    }

    lab.step("status knows that a node has no Services");
    third.sh("docker start keelson-agent");
    eventually("the agent answers", 20, || third.try_sh("curl -sf 127.0.0.1:10247/healthz").result());
    let status = first.keelson("status --output json");
    let missing = status.exits(1).finding("service-rules-missing");
    assert_eq!(missing["host"], third.name.as_str());
    third.sh(&remedy::command(&missing, "docker restart"));
    expect(pods, allowed);

    lab.step("after a flush, Services are back within seconds");
    third.sh("nft flush ruleset");
    eventually("a Service answers", 15, || third.try_sh("curl -sk -m 1 https://10.43.0.1/livez").result());
    expect(pods, allowed);
    first.keelson("status").exits(0);
}

/// How many datagrams reach a closed port of `pod` because of `send`. An answer would go astray, so the pod's
/// kernel is asked.
fn arrivals(pod: &Pod, send: impl FnOnce()) -> u64 {
    let count = || pod.sh("awk '/^Udp: [0-9]/ { print $3 }' /proc/net/snmp").parse::<u64>().unwrap();
    let before = count();
    send();
    std::thread::sleep(Duration::from_millis(300));
    count() - before
}
