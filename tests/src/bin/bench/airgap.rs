//! Making and delivering a bundle, beside `docker save | gzip` and `docker load` over ssh.

use keelson_tests::{EVERY_ROLE, Host, Lab, Outcome, cluster_file};

use crate::measure::seconds;
use crate::report;

const ROUNDS: usize = 5;
const SSH: &str = "ssh -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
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
    report::medians("create, of the node and kube-proxy images", "s", &rounds, Some(0.45));
    let size = |file: &str| first.sh(&format!("stat -c %s {file}")).parse::<f64>().expect("a size") / MIB;
    report::ratio("its size", "MiB", size("images.tar"), size("images.tar.gz"), Some(0.8));

    first.sh(
        "docker save $(docker images --format '{{.Repository}}:{{.Tag}}' | grep keelson/ | grep -v /seed:) \
              | gzip >all.tar.gz",
    );
    // When keelson's container ends, its engine flushes its disk. That must not be the receivers' disk too.
    let [sender] = lab.add(["node5:loaded:apart"]);
    for file in ["images.tar.gz", "all.tar.gz"] {
        first.sh(&format!("{SSH} deploy@{} 'cat >/tmp/{file}' <{file}", sender.address));
        sender.sh(&format!("mv /tmp/{file} /var/lib/"));
    }
    let title = "delivery of all system images to three hosts with every role";
    delivery(&mut lab, &sender, title, "all.tar.gz", EVERY_ROLE).iter().for_each(Host::destroy);
    delivery(&mut lab, &sender, "delivery of the two to three workers", "images.tar.gz", "worker");

    let repeat = sender.keelson("bundle load --output json").exits(0).json();
    let sent =
        repeat["hosts"].as_array().expect("hosts").iter().map(|host| host["bytes"].as_f64().expect("bytes"));
    report::figure("sent by a repeat", "MiB", sent.sum::<f64>() / MIB, Some(0.0));

    let [few, many] = [2, 20].map(|images| costs(&sender, images));
    for (command, (few, many)) in ["create", "load"].into_iter().zip(few.iter().zip(many)) {
        report::ratio(
            &format!("time of {command}, 20 images beside 2"),
            "s",
            many.seconds,
            few.seconds,
            Some(10.0),
        );
        report::ratio("its peak memory", "MiB", many.mebibytes, few.mebibytes, None);
    }
}

/// `file` is the peer's, and has the images that `roles` need. Returns the last round's receivers, which the
/// sender's cluster file lists.
fn delivery(lab: &mut Lab, sender: &Host, title: &str, file: &str, roles: &str) -> Vec<Host> {
    let mut receivers: Vec<Host> = Vec::new();
    let mut fresh_hosts = || {
        receivers.iter().for_each(Host::destroy);
        receivers = lab.add(["node2", "node3", "node4"]).to_vec();
        sender.sh("sync");
        receivers.clone()
    };
    let with_flush =
        |outcome: Outcome| [seconds(&outcome), seconds(&outcome) + seconds(&sender.try_sh("sync"))];
    let rounds = [(); ROUNDS].map(|()| {
        let addresses = Vec::from_iter(fresh_hosts().into_iter().map(|host| host.address)).join(" ");
        let peer = with_flush(sender.try_sh(&format!(
            "printf '%s\\n' {addresses} | xargs -P 3 -I HOST sh -c '{SSH} deploy@HOST docker load </var/lib/{file}'"
        )));
        let hosts = fresh_hosts();
        // A cluster file needs a control plane.
        let master = (roles != EVERY_ROLE).then_some((sender, EVERY_ROLE));
        let nodes = Vec::from_iter(master.into_iter().chain(hosts.iter().map(|host| (host, roles))));
        // The peer does not send CoreDNS.
        sender.write("cluster.yml", cluster_file(&nodes) + "dns: {provider: none}\n");
        [with_flush(sender.keelson("bundle load")), peer]
    });
    report::medians(title, "s", &rounds.map(|round| round.map(|times| times[0])), Some(0.6));
    report::medians(
        "the same, and a flush of the disk",
        "s",
        &rounds.map(|round| round.map(|times| times[1])),
        None,
    );
    receivers
}

struct Cost {
    seconds: f64,
    mebibytes: f64,
}

/// Of `bundle create` and `bundle load`, for this many images of 16 MiB that do not compress.
fn costs(first: &Host, images: usize) -> [Cost; 2] {
    first.sh(&format!(
        "for n in $(seq {images}); do
           head -c 16M /dev/urandom >noise; tar -c noise | docker import - noise/{images}:$n >&2; echo noise/{images}:$n
         done >noise.txt"
    ));
    ["create --out noise.tar --system-images none --from engine --image-list noise.txt", "load noise.tar"]
        .map(|command| {
            let memory = first.spawn("/lab/guest/peak-memory measured");
            let seconds =
                seconds(&first.spawn_keelson("--name measured", &format!("bundle {command}")).finish());
            Cost { seconds, mebibytes: memory.finish().ok().parse::<f64>().expect("a number") / 1024.0 }
        })
}

/// `spread`: workers get their images from a sender whose link is capped.
pub fn spread() {
    let load = |workers: usize| {
        let (mut lab, [sender]) = Lab::start(["node1:loaded:apart"]);
        let receivers =
            Vec::from_iter((2..workers + 2).flat_map(|number| lab.add([&format!("node{number}")])));
        let nodes = [(&sender, EVERY_ROLE)].into_iter().chain(receivers.iter().map(|host| (host, "worker")));
        sender.write("cluster.yml", cluster_file(&Vec::from_iter(nodes)));
        sender.sh("tc qdisc add dev eth0 root tbf rate 100mbit burst 256kb latency 50ms; sync");
        let took = seconds(&sender.keelson("bundle load"));
        let sent = sender.sh("cat /sys/class/net/eth0/statistics/tx_bytes").parse::<f64>().expect("a count");
        [took, sent / MIB]
    };
    let rounds = [(); ROUNDS].map(|()| [12, 3].map(load));
    let column = |index: usize| rounds.map(|round| round.map(|figures| figures[index]));
    report::medians("images to 12 hosts over 100 Mbit/s, beside 3", "s", &column(0), Some(2.0));
    report::medians("what left through that link", "MiB", &column(1), None);
}
