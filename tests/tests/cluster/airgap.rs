//! A site with no network: a bundle made beside a registry, and a cluster that outlives both.

mod operator;
mod relay;
mod tampering;

use std::process::Command;

use keelson_tests::images::{Layout, Registry, architectures, noise, tar_of};
use keelson_tests::{EVERY_ROLE, Host, Lab, Running, cluster_file, eventually, run, tool};
use serde_json::{Value, json};

use self::operator::Operator;

const CTR: &str = "ctr -a /run/keelson/containerd.sock -n k8s.io";
const PORT: u16 = 5000;

#[test]
fn a_cluster_comes_up_from_a_bundle_and_keeps_its_images() {
    let (mut lab, [first, second]) = Lab::start(["node1:loaded", "node2:bookworm"]);
    let registry = Registry::prepare(&second.address, PORT);
    let files = Command::new("tar").arg("-cC").arg(registry.directory.path()).arg(".").output().unwrap();
    second.feed("mkdir registry && tar -xC registry", files.stdout).ok();
    let serving = serve(&second, &registry);

    let (mut layout, (own, other)) = (Layout::default(), architectures());
    let busybox = tar_of(&[("busybox", &std::fs::read(tool("busybox")).unwrap())]);
    let [web, ours, foreign, late] = [(own, 1), (own, 2), (other, 3), (own, 4)]
        .map(|(platform, seed)| layout.image(platform, &[&busybox, &tar_of(&[("own", &noise(seed, 10))])]));
    let index = layout.platforms(&[&foreign, &ours]);
    let web = registry.push(&mut layout, &web, "web:1");
    let pinned =
        format!("{}@{}", registry.push(&mut layout, &index, "multi:1"), index["digest"].as_str().unwrap());
    registry.push(&mut layout, &late, "team/late:1");

    lab.step("a signed bundle is made beside the registry, and Docker 20.10 loads its appliance");
    let operator = Operator::publish(&registry, &mut layout, &busybox);
    first.write("operator.yml", operator.manifest(&web));
    let addons = format!(
        "addons: '{}'\naddons_include: ['http://127.0.0.1:8080/pinned.yml', operator.yml]\n",
        pod("web", &web, &first)
    );
    let (alone, both) =
        (cluster_file(&[(&first, EVERY_ROLE)]), cluster_file(&[(&first, EVERY_ROLE), (&second, "worker")]));
    first.write("www/pinned.yml", pod("pinned", &pinned, &first));
    let _web_server =
        first.spawn("echo $$ >www.pid; exec /lab/tools/busybox httpd -f -p 127.0.0.1:8080 -h www");
    first.write("cluster.yml", format!("{alone}{addons}{}", registry.private_registries(false)));
    make_keys(&first);
    first.sh("tar -cC /lab/tools busybox | docker import - stand-in:1");
    first
        .keelson(
            "bundle create --out site.tar --system-images none --appliance stand-in:1 --sign-key ours.key",
        )
        .exits(0);
    first.sh(&format!(
        "ssh -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null deploy@{} docker load <site.tar",
        second.address
    ));
    assert_eq!(second.sh("docker run --rm --network none stand-in:1 /busybox echo loaded"), "loaded");
    first.sh("kill $(<www.pid)");
    second.sh("kill $(<registry/pid)");
    serving.finish();
    [&first, &second].into_iter().for_each(count_attempts_to_leave);

    lab.step("a bad bundle, or one that lacks images, is refused before any host changes");
    let up = |more: &str| first.keelson(&format!("up --output json {more}"));
    first.write("cluster.yml", format!("{alone}{addons}"));
    up("--bundle site.tar --public-key theirs.pub").exits(1).finding("bundle-signature");
    first
        .keelson("bundle load site.tar --public-key theirs.pub --output json")
        .exits(1)
        .finding("bundle-signature");
    assert_spoilt_copies_are_refused(&first);
    first.write(
        "cluster.yml",
        format!("{alone}{addons}system_images: {{etcd: site.invalid/etcd:3.5.21}}\n")
            .replace("web:1", "web:2"),
    );
    let absent = up("--bundle site.tar").exits(1).finding("image-absent");
    assert_eq!(absent["evidence"], format!("{}/web:2\nsite.invalid/etcd:3.5.21", registry.address));
    first.write("cluster.yml", format!("{alone}{addons}"));
    first.write("operator.yml", operator.manifest(&web).replace("worker:1", "worker:2"));
    up("--bundle site.tar").exits(1).mentions("worker:2").finding("image-absent");
    first.write("operator.yml", operator.manifest(&web));
    write_bundle(&first, "foreign.tar", other, 10);
    up("--bundle site.tar --bundle foreign.tar").exits(1).finding("wrong-architecture");
    assert!(first.containers().is_empty());
    first.sh("test ! -e /var/lib/keelson/state && ! grep -s web:1 /var/lib/keelson/images/index.json");

    lab.step("up, with the registry and the addon's web server gone");
    up("--bundle site.tar --public-key ours.pub").exits(0);
    first.kubectl("wait --for=condition=Ready --timeout=60s pod/web pod/pinned");

    lab.step("the same bundle goes to a registry that is hard to please");
    operator::assert_a_hosted_registry_takes(&first, "site.tar");

    lab.step("removed images come back, pinned");
    first.sh(&format!("{CTR} images rm --sync $({CTR} images ls -q)"));
    eventually("they are back", 30, || pinned_images(&first).and_then(|names| expect_count(&names, 6)));
    start_pod(&first, "after-removal", &web, &first);

    lab.step("a store with no room says so, though the sender is in the middle of a layer");
    second.sh("mkdir -p /var/lib/keelson/images; mount -t tmpfs -o size=4m small /var/lib/keelson/images");
    first.write("cluster.yml", &both);
    let refusal = |code: &str, evidence: &str| {
        let finding = first.keelson("bundle load --output json").exits(1).finding(code);
        assert!(
            finding["host"] == *second.name && finding["evidence"].to_string().contains(evidence),
            "{finding:#}"
        );
    };
    refusal("image-delivery-failed", "No space left");

    lab.step("so it does behind an sshd that forwards nothing, and so does a firewall on the loopback");
    second.sh("echo DisableForwarding yes >/etc/ssh/sshd_config.d/strict.conf; kill -HUP $(</run/sshd.pid)");
    eventually("sshd is back", 30, || second.try_sh("ss -Hltn sport = 22 | grep .").result());
    refusal("image-delivery-failed", "No space left");
    second.sh("nft 'add table inet lo; add chain inet lo in { type filter hook input priority 0; }; \
               add rule inet lo in ip daddr 127.0.0.1 tcp flags syn reject with tcp reset'");
    refusal("tunnel-failed", "Connection refused");
    second.sh("nft delete table inet lo; rm /etc/ssh/sshd_config.d/strict.conf; kill -HUP $(</run/sshd.pid)");
    eventually("the probe lets go of it", 30, || second.try_sh("umount /var/lib/keelson/images").result());

    lab.step("a node joins when the bundle is gone");
    first.sh("rm site.tar");
    first.up(&format!("{both}{addons}"));
    start_pod(&first, "joined", &pinned, &second);
    assert_eq!([&first, &second].map(attempts_to_leave), [0, 0]);
    first.try_sh(&format!("/lab/tools/busybox nc -w 1 {} {PORT}", second.address));
    assert!(attempts_to_leave(&first) > 0, "the counter counts");

    lab.step("what the operator starts runs, also under Always, and only root reads the node's mirror");
    operator.assert_its_pods_run(&first, &second);

    lab.step("a killed load goes on, and a repeat sends nothing");
    write_bundle(&first, "more.tar", own, 12_000_000);
    second.drop_packets("input", "tcp dport 22 quota over 5 mbytes");
    let killed = first.spawn_keelson("--name killed", "bundle load more.tar");
    eventually("a part has arrived", 60, || {
        second.try_sh("find /var/lib/keelson/images/partial -size +3M | grep .").result()
    });
    first.sh("docker kill killed");
    second.pass_packets();
    killed.finish();
    let load =
        |more: &str| first.keelson(&format!("bundle load more.tar --output json {more}")).exits(0).json();
    let sent = |loaded: &Value, host: usize| loaded["hosts"][host]["bytes"].as_u64().unwrap();
    let resumed = load("");
    assert!((1..9_000_000).contains(&sent(&resumed, 1)), "{resumed:#}");
    expect_count(&pinned_images(&second).unwrap(), 7).unwrap();
    let repeated = load("");
    assert_eq!([sent(&repeated, 0), sent(&repeated, 1)], [0, 0]);

    lab.step("a site's registry serves Docker, the pause image and pods");
    for host in [&first, &second] {
        host.sh("ip route delete default; nft delete table inet leaving");
    }
    let _serving = serve(&second, &registry);
    let inventory = first.keelson("bundle inspect --output json").json();
    let images = inventory["images"].as_array().unwrap();
    let of_role = |role: &str| images.iter().find(|image| image["roles"][0] == role).unwrap();
    let [seed, node] = ["seed", "node"].map(|role| of_role(role)["bytes"].as_u64().unwrap());
    assert!(seed * 8 < node, "the seed goes to every host on top of its images, and has {seed} bytes");
    let [scheduler, pause] = ["kube-scheduler", "pause"].map(|role| of_role(role)["name"].as_str().unwrap());
    first.write("cluster.yml", format!("{alone}{}", registry.private_registries(true)));
    first
        .keelson(&format!(
            "bundle create --out system.tar --system-images none --image {scheduler} --image {pause}"
        ))
        .exits(0);
    first.keelson("bundle push system.tar").exits(0);
    let [scheduler, pause] = [scheduler, pause].map(|name| name.replace("localhost/", "vendor.invalid/"));
    let overrides =
        format!("system_images: {{kube_scheduler: '{scheduler}', pod_infra_container: '{pause}'}}\n");
    first.up(&format!("{both}{addons}{overrides}{}", registry.private_registries(true)));
    assert_eq!(first.sh("docker inspect -f '{{.Config.Image}}' keelson-kube-scheduler"), scheduler);
    assert!(pinned_images(&first).unwrap().contains(&pause));
    start_pod(&first, "late", "vendor.invalid/team/late:1", &first);
    assert_eq!(first.keelson("up --dry-run --output json").exits(0).json()["steps"], json!([]));

    let [third] = lab.add(["node3:loaded"]);
    let all = cluster_file(&[(&first, EVERY_ROLE), (&second, "worker"), (&third, "worker")]);
    let file = format!("{all}{addons}{overrides}{}", registry.private_registries(true));
    tampering::assert_a_worker_decides_no_image(&lab, [&first, &second, &third], &file, &scheduler);

    lab.step("a prune leaves the system images and the one bundle's, in the stores and in the record");
    load("--prune --yes");
    eventually("what was pruned is let go", 30, || {
        pinned_images(&second).and_then(|names| expect_count(&names, 3))
    });
    let state = first.try_sh("cat /var/lib/keelson/state/state.json").json();
    assert_eq!(state["application_images"], json!(["site.invalid/more:1"]));
    assert!(state["image_digests"][&web].is_null());
}

/// Of `site.tar`. The damage is in the layer of `stand-in:1`.
fn assert_spoilt_copies_are_refused(host: &Host) {
    let layer = host.try_sh("tar -xOf site.tar manifest.json").json()[0]["Layers"][0].to_string();
    let flip = format!(
        r#"at=$(($(tar -Rtf bad.tar {layer} | grep -oP '^block \K\d+(?=: blobs)') * 512 + 9000))
           printf "\\$(printf %o $(($(od -An -tu1 -j $at -N 1 bad.tar) ^ 1)))" | dd of=bad.tar bs=1 seek=$at conv=notrunc"#
    );
    for (spoil, code, named) in [
        (flip.as_str(), "bundle-damaged", "stand-in:1"),
        ("truncate -s -2000 bad.tar", "bundle-damaged", "stand-in:1"),
        (&format!("tar --delete -f bad.tar {layer}"), "bundle-damaged", "stand-in:1"),
        ("tar -rf bad.tar -P --transform 's|^|../|' ours.pub", "bundle-unsafe", "../ours.pub"),
        ("ln -s ../outside escaping; tar -rf bad.tar escaping", "bundle-unsafe", "outside"),
    ] {
        host.sh(&format!("cp site.tar bad.tar; {spoil}"));
        for command in ["bundle load", "up --bundle"] {
            host.keelson(&format!("{command} bad.tar --output json")).exits(1).mentions(named).finding(code);
        }
    }
}

fn serve(host: &Host, registry: &Registry) -> Running {
    let running = host.spawn("cd registry; echo $$ >pid; exec /lab/tools/docker-registry serve config.yml");
    registry.await_port();
    running
}

fn make_keys(host: &Host) {
    let directory = tempfile::tempdir().unwrap();
    let script = "minisign -G -W -p ours.pub -s ours.key; minisign -G -W -p theirs.pub -s theirs.key";
    run(Command::new("sh").args(["-ec", script]).current_dir(directory.path())).ok();
    for name in ["ours.pub", "ours.key", "theirs.pub"] {
        host.write(name, std::fs::read(directory.path().join(name)).unwrap());
    }
}

/// A bundle of one image with this many bytes.
fn write_bundle(host: &Host, name: &str, platform: &str, size: usize) {
    let mut layout = Layout::default();
    let image = layout.image(platform, &[&tar_of(&[("noise", &noise(9, size))])]);
    layout.index["annotations"] = json!({ "io.keelson.bundle.format": "1" });
    layout.name(&image, "site.invalid/more:1", None);
    host.write(name, Command::new("tar").arg("-cC").arg(layout.path()).arg(".").output().unwrap().stdout);
}

fn pod(name: &str, image: &str, node: &Host) -> String {
    let container = json!({ "name": "main", "image": image, "command": ["/busybox", "sleep", "1000000"] });
    let spec =
        json!({ "nodeName": node.name, "terminationGracePeriodSeconds": 0, "containers": [container] });
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name, "namespace": "default" }, "spec": spec }).to_string()
}

#[track_caller]
fn start_pod(first: &Host, name: &str, image: &str, node: &Host) {
    first.apply(&pod(name, image, node));
    first.kubectl(&format!("wait --for=condition=Ready --timeout=60s pod/{name}"));
}

fn pinned_images(host: &Host) -> Result<Vec<String>, String> {
    let listing = host.try_sh(&format!("{CTR} images ls")).result()?;
    let pinned =
        listing.lines().filter(|line| line.contains("pinned=pinned") && !line.starts_with("sha256:"));
    Ok(pinned.filter_map(|line| line.split(' ').next()).map(str::to_owned).collect())
}

fn expect_count(names: &[String], count: usize) -> Result<(), String> {
    if names.len() == count { Ok(()) } else { Err(format!("expected {count} pinned images: {names:#?}")) }
}

/// Counts and drops packets for the registry, or for anywhere but the lab, its pods and its Services.
fn count_attempts_to_leave(host: &Host) {
    let lab = host.address.rsplit_once('.').unwrap().0;
    let rules = format!(
        "table inet leaving {{
           counter attempts {{}}
           chain out {{
             type filter hook postrouting priority 0
             ip daddr != {{ 127.0.0.0/8, {lab}.0/24, 10.42.0.0/15, 224.0.0.0/4 }} counter name attempts drop
             tcp dport {PORT} counter name attempts drop
           }}
         }}\n"
    );
    host.feed("nft -f -", rules).ok();
    // With no route, an attempt would fail before it could be counted.
    host.sh(&format!("ip route replace default via {lab}.1"));
}

fn attempts_to_leave(host: &Host) -> u64 {
    let listed = host.try_sh("nft -j list counter inet leaving attempts").json();
    listed["nftables"][1]["counter"]["packets"].as_u64().unwrap()
}
