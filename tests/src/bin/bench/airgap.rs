//! Making and delivering a bundle, beside `docker save | gzip` and `docker load` over ssh.

use keelson_tests::{EVERY_ROLE, Host, Lab, Outcome, cluster_file};

use crate::report;

const MIB: f64 = (1 << 20) as f64;

pub fn run() {
    // Docker cannot save the layers that a lab's preloaded hosts share, so this one loads its own.
    let (mut lab, [first]) = Lab::start(["node1"]);
    first.load_appliance(None);
    first.write("cluster.yml", cluster_file(&[(&first, EVERY_ROLE)]));
    first.keelson("bundle load").exits(0);
    // A worker's images, under names that the appliance's bundle does not have.
    first.sh("docker images --format '{{.Repository}}:{{.Tag}}' | grep -E 'keelson/(node|kube-proxy):' | while read -r name; do
                docker tag $name bench/${name##*/}; echo bench/${name##*/}
              done >images.txt; sync");
    let peer = seconds(&first.try_sh("docker save $(<images.txt) | gzip >images.tar.gz; sync images.tar.gz"));
    let create = "bundle create --out images.tar --system-images none --from engine --image-list images.txt";
    report::ratio(
        "create, of the node and kube-proxy images",
        "s",
        seconds(&first.keelson(create)),
        peer,
        Some(0.5),
    );
    let size = |file: &str| first.sh(&format!("stat -c %s {file}")).parse::<f64>().expect("a size") / MIB;
    report::ratio("its size", "MiB", size("images.tar"), size("images.tar.gz"), Some(0.8));

    let names = ["node2", "node3", "node4"];
    let hosts = lab.add(names);
    let addresses = hosts.each_ref().map(|host| host.address.as_str()).join(" ");
    let peer = seconds(&first.try_sh(&format!(
        "printf '%s\\n' {addresses} | xargs -P 3 -I HOST \
         sh -c 'ssh -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null deploy@HOST docker load <images.tar.gz'"
    )));
    hosts.iter().for_each(Host::destroy);
    let hosts = lab.add(names);
    let [a, b, c] = &hosts;
    first.write(
        "cluster.yml",
        cluster_file(&[(&first, EVERY_ROLE), (a, "worker"), (b, "worker"), (c, "worker")]),
    );
    first.sh("sync");
    report::ratio(
        "their delivery to three workers (ours with pause and CoreDNS)",
        "s",
        seconds(&first.keelson("bundle load")),
        peer,
        Some(0.6),
    );
    let repeat = first.keelson("bundle load --output json").exits(0).json();
    let sent =
        repeat["hosts"].as_array().expect("hosts").iter().map(|host| host["bytes"].as_f64().expect("bytes"));
    report::figure("sent by a repeat", "MiB", sent.sum::<f64>() / MIB, Some(0.0));

    let [small, large] = [2, 20].map(|images| peaks(&first, images));
    for (index, command) in ["create", "load"].into_iter().enumerate() {
        report::ratio(
            &format!("peak memory of {command}, 320 MiB beside 32 MiB"),
            "MiB",
            large[index],
            small[index],
            None,
        );
    }
}

/// Of `bundle create` and `bundle load`, in MiB, for this many images of 16 MiB that do not compress.
fn peaks(first: &Host, images: usize) -> [f64; 2] {
    first.sh(&format!(
        "for n in $(seq {images}); do
           head -c 16M /dev/urandom >noise; tar -c noise | docker import - noise/{images}:$n >&2; echo noise/{images}:$n
         done >noise.txt"
    ));
    ["create --out noise.tar --system-images none --from engine --image-list noise.txt", "load noise.tar"]
        .map(|command| {
            let memory = first.spawn("/lab/guest/peak-memory measured");
            first.spawn_keelson("--name measured", &format!("bundle {command}")).finish().exits(0);
            memory.finish().ok().parse::<f64>().expect("a number") / 1024.0
        })
}

fn seconds(outcome: &Outcome) -> f64 {
    outcome.exits(0).took.as_secs_f64()
}
