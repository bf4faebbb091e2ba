//! Making and delivering a bundle, beside `docker save | gzip` and `docker load` over ssh.

use keelson_tests::{EVERY_ROLE, Host, Lab, Outcome, cluster_file};

use crate::measure::median;
use crate::report;

const ROUNDS: usize = 5;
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
    let rounds = [(); ROUNDS].map(|()| {
        first.sh("rm -rf images.tar* .keelson-cache; sync");
        let peer = first.try_sh("docker save $(<images.txt) | gzip >images.tar.gz; sync images.tar.gz");
        [&first.keelson(create), &peer].map(seconds)
    });
    compare("create, of the node and kube-proxy images", Some(0.5), rounds);
    let size = |file: &str| first.sh(&format!("stat -c %s {file}")).parse::<f64>().expect("a size") / MIB;
    report::ratio("its size", "MiB", size("images.tar"), size("images.tar.gz"), Some(0.8));

    let sender = delivery(&mut lab, &first);

    let [small, large] = [2, 20].map(|images| peaks(&sender, images));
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

/// `maker` has the peer's file. Returns the host that sent, whose cluster file lists the workers.
fn delivery(lab: &mut Lab, maker: &Host) -> Host {
    // When keelson's container ends, its engine flushes its disk. That must not be the workers' disk too.
    let [sender] = lab.add(["node5:loaded:apart"]);
    let ssh = "ssh -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
    maker.sh(&format!("{ssh} deploy@{} 'cat >/tmp/images.tar.gz' <images.tar.gz", sender.address));
    sender.sh("mv /tmp/images.tar.gz /var/lib/");
    let mut workers: Vec<Host> = Vec::new();
    let mut fresh_workers = || {
        workers.iter().for_each(Host::destroy);
        let hosts = lab.add(["node2", "node3", "node4"]);
        workers = hosts.to_vec();
        sender.sh("sync");
        hosts
    };
    let with_flush =
        |outcome: Outcome| [seconds(&outcome), seconds(&outcome) + seconds(&sender.try_sh("sync"))];
    let rounds = [(); ROUNDS].map(|()| {
        let addresses = fresh_workers().map(|host| host.address).join(" ");
        let peer = with_flush(sender.try_sh(&format!(
            "printf '%s\\n' {addresses} | xargs -P 3 -I HOST sh -c '{ssh} deploy@HOST docker load </var/lib/images.tar.gz'"
        )));
        let [a, b, c] = &fresh_workers();
        let file = cluster_file(&[(&sender, EVERY_ROLE), (a, "worker"), (b, "worker"), (c, "worker")]);
        // The peer does not send CoreDNS.
        sender.write("cluster.yml", file + "dns: {provider: none}\n");
        [with_flush(sender.keelson("bundle load")), peer]
    });
    compare("their delivery to three workers", Some(0.6), rounds.map(|round| round.map(|times| times[0])));
    compare("the same, and a flush of the disk", None, rounds.map(|round| round.map(|times| times[1])));

    let repeat = sender.keelson("bundle load --output json").exits(0).json();
    let sent =
        repeat["hosts"].as_array().expect("hosts").iter().map(|host| host["bytes"].as_f64().expect("bytes"));
    report::figure("sent by a repeat", "MiB", sent.sum::<f64>() / MIB, Some(0.0));
    sender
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

/// A round has our time and the peer's.
fn compare(title: &str, target: Option<f64>, rounds: [[f64; 2]; ROUNDS]) {
    eprintln!("ours and the peer in each round: {rounds:.1?}");
    let [ours, peer] = [0, 1].map(|column| median(rounds.map(|round| round[column]).into()));
    report::ratio(title, "s", ours, peer, target);
}
