//! Making and delivering a bundle, beside `docker save | gzip` and `docker load` over ssh.

use keelson_tests::{EVERY_ROLE, Host, Lab, Outcome, cluster_file};

use crate::measure::median;
use crate::report;

const ROUNDS: usize = 3;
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
    let create = "bundle create --out images.tar --system-images none --from engine --image-list images.txt";
    compare("create, of the node and kube-proxy images", 0.5, || {
        first.sh("rm -rf images.tar* .keelson-cache; sync");
        let peer = first.try_sh("docker save $(<images.txt) | gzip >images.tar.gz; sync images.tar.gz");
        [first.keelson(create), peer]
    });
    let size = |file: &str| first.sh(&format!("stat -c %s {file}")).parse::<f64>().expect("a size") / MIB;
    report::ratio("its size", "MiB", size("images.tar"), size("images.tar.gz"), Some(0.8));

    let mut workers: Vec<Host> = Vec::new();
    let mut fresh_workers = || {
        workers.iter().for_each(Host::destroy);
        let hosts = lab.add(["node2", "node3", "node4"]);
        workers = hosts.to_vec();
        first.sh("sync");
        hosts
    };
    compare("their delivery to three workers", 0.6, || {
        let addresses = fresh_workers().map(|host| host.address).join(" ");
        let peer = first.try_sh(&format!(
            "printf '%s\\n' {addresses} | xargs -P 3 -I HOST \
             sh -c 'ssh -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null deploy@HOST docker load <images.tar.gz'"
        ));
        let [a, b, c] = &fresh_workers();
        let file = cluster_file(&[(&first, EVERY_ROLE), (a, "worker"), (b, "worker"), (c, "worker")]);
        // The peer does not send CoreDNS.
        first.write("cluster.yml", file + "dns: {provider: none}\n");
        [first.keelson("bundle load"), peer]
    });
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

/// A round gives our outcome and the peer's.
fn compare(title: &str, target: f64, mut round: impl FnMut() -> [Outcome; 2]) {
    let rounds = [(); ROUNDS].map(|()| round().map(|outcome| outcome.exits(0).took.as_secs_f64()));
    eprintln!("ours and the peer in each round: {rounds:.1?}");
    let [ours, peer] = [0, 1].map(|column| median(rounds.map(|round| round[column]).into()));
    report::ratio(title, "s", ours, peer, Some(target));
}
