//! A worker whose store lies, or is damaged.

use keelson_tests::{Host, Lab};
use serde_json::{Value, json};

const STORE: &str = "/var/lib/keelson/images";
const NAME: &str = "io.containerd.image.name";
const REF_NAME: &str = "org.opencontainers.image.ref.name";
const APPLICATION: &str = "site.invalid/more:1";
const PLANTED: &str = "site.invalid/planted:1";

/// `file` is the first to list `joiner`. `scheduler` is in no bundle and no store: the master's Docker pulled it.
pub fn assert_a_worker_decides_no_image(
    lab: &Lab,
    [master, liar, joiner]: [&Host; 3],
    file: &str,
    scheduler: &str,
) {
    let genuine = entry(master, APPLICATION).unwrap();
    let digest_on = |host: &Host| entry(host, APPLICATION).unwrap()["digest"].clone();
    let running = || master.sh("docker inspect -f '{{.Image}}' keelson-kube-scheduler");
    let (before, other) = (running(), entry(liar, "localhost/keelson/kube-proxy:").unwrap());

    lab.step(
        "what a worker's store lists reaches neither a control plane that lost an image nor a new worker",
    );
    list(liar, scheduler, Some(&other));
    list(liar, PLANTED, Some(&genuine));
    master.sh(&format!("docker rm -f keelson-kube-scheduler; docker rmi {scheduler}"));
    master.up(file);
    assert_eq!(running(), before);
    assert_eq!([master, joiner].map(|host| entry(host, PLANTED)), [None, None]);
    assert_eq!(digest_on(joiner), genuine["digest"]);

    lab.step("a control plane takes a lost image from the worker that has the recorded digest");
    let layer = blob(&master.try_sh(&format!("cat {}", blob(&genuine))).json()["layers"][0]);
    let whole = master.sh(&format!("sha256sum {layer}"));
    let lose_and_regain = || {
        list(master, APPLICATION, None);
        master.sh(&format!("rm {layer}"));
        master.up(file);
        assert_eq!([master, liar, joiner].map(digest_on), [(); 3].map(|()| genuine["digest"].clone()));
        assert_eq!(master.sh(&format!("sha256sum {layer}")), whole);
    };
    let mut forged = genuine.clone();
    for field in ["mediaType", "digest", "size"] {
        forged[field] = other[field].clone();
    }
    list(liar, APPLICATION, Some(&forged));
    lose_and_regain();

    lab.step("and from the next worker, when the first lists that digest over other bytes");
    liar.sh(&format!("dd if=/dev/zero of={layer} bs=4096 count=1 conv=notrunc"));
    lose_and_regain();
    assert_eq!(master.keelson("up --dry-run --output json").exits(0).json()["steps"], json!([]));
}

fn index(host: &Host) -> Value {
    host.try_sh(&format!("cat {STORE}/index.json")).json()
}

fn entry(host: &Host, prefix: &str) -> Option<Value> {
    let is_it = |entry: &&Value| {
        [NAME, REF_NAME]
            .iter()
            .any(|key| entry["annotations"][*key].as_str().is_some_and(|it| it.starts_with(prefix)))
    };
    let index = index(host);
    index["manifests"].as_array().unwrap().iter().find(is_it).cloned()
}

/// Makes the host's store list `image` under `name`, or nothing.
fn list(host: &Host, name: &str, image: Option<&Value>) {
    let mut index = index(host);
    let entries = index["manifests"].as_array_mut().unwrap();
    entries.retain(|entry| entry["annotations"][NAME] != name && entry["annotations"][REF_NAME] != name);
    if let Some(mut image) = image.cloned() {
        image["annotations"][NAME] = name.into();
        image["annotations"][REF_NAME] = name.into();
        entries.push(image);
    }
    host.feed(&format!("cd {STORE}; cat >edited; mv edited index.json"), index.to_string()).ok();
}

fn blob(descriptor: &Value) -> String {
    format!("{STORE}/blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"))
}
