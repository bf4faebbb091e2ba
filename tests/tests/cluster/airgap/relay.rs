//! Hosts pass images on to each other.

use keelson_tests::{EVERY_ROLE, Lab, cluster_file};

const STORE: &str = "/var/lib/keelson/images";

#[test]
fn the_fourth_host_gets_its_images_from_another_or_despite_a_firewall_from_keelson() {
    let (lab, [sender, workers @ ..]) = Lab::start(["node1:loaded", "node2", "node3", "node4", "node5"]);
    let nodes = [(&sender, EVERY_ROLE)].into_iter().chain(workers.iter().map(|host| (host, "worker")));
    sender.write("cluster.yml", cluster_file(&Vec::from_iter(nodes)));
    let assert_stores_are_whole_and_alike = || {
        let sums = format!("cd {STORE}/blobs/sha256 && sha256sum * | awk '$1 == $2' && cat ../../index.json");
        let stores = workers.each_ref().map(|host| host.sh(&sums));
        assert!(
            stores[0].lines().count() > 5 && stores.iter().all(|store| *store == stores[0]),
            "{stores:#?}"
        );
    };

    let load = sender.keelson("bundle load");
    assert_eq!(load.exits(0).stderr.matches("of images from node").count(), 1, "{load}");
    assert_eq!(load.stderr.matches("(0 B sent)").count(), 2, "the sender's own host and the fourth: {load}");
    assert_stores_are_whole_and_alike();
    workers.iter().for_each(|host| assert_ne!(host.sh("docker images -q localhost/keelson/kube-proxy"), ""));

    lab.step("the hosts let in nobody but the sender");
    for host in &workers {
        host.sh(&format!("rm -r {STORE}"));
        host.drop_packets("input", &format!("iifname eth0 ip saddr != {}", sender.address));
    }
    sender.keelson("bundle load").exits(0).mentions("could not fetch images from");
    assert_stores_are_whole_and_alike();
}
