use keelson_tests::images::{Registry, sha256};

use super::*;

#[test]
fn upstreams_images_go_in_under_their_own_names() {
    let (desk, registry, system, mut layout) =
        (Desk::new(), Registry::start(), system_bundle(), Layout::default());
    desk.write(
        "cluster.yml",
        format!("{NODES}kubernetes_version: v1.34.5\n{}", registry.private_registries(false)),
    );
    let base = format!("--bundle {}", system.path().display());
    desk.keelson(&format!("images list {base}")).exits(2).finding("system-images-absent");

    let listed = desk.keelson(&format!("images list {base} --system-images upstream")).exits(0).json();
    let upstream: Vec<_> =
        names(&listed).into_iter().filter_map(|name| name.strip_prefix("registry.k8s.io/")).collect();
    assert_eq!(upstream.len(), 7, "{listed:#}");
    for (seed, path) in (0..).zip(upstream) {
        let image = layout.image(architectures().0, &[&layer(seed, 100)]);
        registry.push(&mut layout, &image, &format!("k8s/{path}"));
    }
    let mirror = format!("--mirror registry.k8s.io={}/k8s", registry.address);
    desk.keelson(&format!("bundle create --out a.tar {base} --system-images upstream {mirror}")).exits(0);
    let inventory = desk.keelson("bundle inspect a.tar").exits(0).json();
    assert_eq!((names(&inventory), &inventory["kubernetes"]), (names(&listed), &json!("1.34.5")));
    assert_eq!(
        record(&inventory, "registry.k8s.io/kube-apiserver:v1.34.5")["roles"],
        json!(["kube-apiserver"])
    );
    assert_eq!(record(&inventory, "localhost/keelson/node:1")["roles"], json!(["node"]));
}

#[test]
fn archives_of_either_kind_go_in_and_keep_their_images_identity() {
    let (desk, mut layout) = (Desk::new(), Layout::default());
    let image = layout.image(architectures().0, &[&tar_of(&[("text", &[b'a'; 500_000])])]);
    layout.name(&image, "site.invalid/oci:1", None);
    let oci = layout.path().display();
    desk.sh(&format!("skopeo --insecure-policy copy oci:{oci} docker-archive:saved.tar:site.invalid/saved:1; gzip -k saved.tar"));
    let id = |archive: &str| desk.sh(&format!("skopeo inspect --raw {archive} | jq -r .config.digest"));

    let created = desk
        .keelson(&format!("bundle create --out a.tar --archive saved.tar --archive {oci}"))
        .exits(0)
        .json();
    assert_eq!(record(&created, "site.invalid/oci:1")["digest"], image["digest"]);
    assert!(desk.read("a.tar").len() < 50_000, "the saved layer is compressed");
    assert_eq!(id("oci-archive:a.tar:site.invalid/saved:1"), id("docker-archive:saved.tar"));
    desk.sh("skopeo --insecure-policy copy oci-archive:a.tar:site.invalid/saved:1 dir:out");
    desk.keelson(&format!("bundle create --out b.tar --archive {oci} --archive saved.tar.gz --cache other"))
        .exits(0);
    assert_eq!(sha256(&desk.read("a.tar")), sha256(&desk.read("b.tar")));

    let mut flipped = desk.read("saved.tar");
    flipped[250_000] ^= 1;
    desk.write("flipped.tar", flipped);
    let outcome = desk.keelson("bundle create --out c.tar --archive flipped.tar --cache third");
    outcome.exits(1).mentions("site.invalid/saved:1").finding("archive-unusable");
}

#[test]
fn a_bundle_at_hand_does_not_override_from_or_all_platforms() {
    let (desk, registry, system) = (Desk::new(), Registry::start(), system_bundle());
    let (mut earlier, mut layout, (own, other)) = (Layout::default(), Layout::default(), architectures());
    let old = earlier.image(own, &[&layer(1, 10)]);
    let (new, foreign) = (layout.image(own, &[&layer(2, 10)]), layout.image(other, &[&layer(3, 10)]));
    let index = layout.platforms(&[&new, &foreign]);
    let tagged = registry.push(&mut earlier, &old, "app:1");
    let pinned =
        format!("{}@{}", registry.push(&mut layout, &index, "multi:1"), index["digest"].as_str().unwrap());
    desk.write("cluster.yml", format!("{NODES}{}", registry.private_registries(false)));
    let create =
        |more: &str| desk.keelson(&format!("bundle create --image {tagged} --image {pinned} {more}"));
    create(&format!("--out old.tar --bundle {}", system.path().display())).exits(0);
    registry.push(&mut layout, &new, "app:1");

    let again = |more: &str| create(&format!("--out new.tar --bundle old.tar {more}"));
    assert_eq!(record(&again("").exits(0).json(), &tagged)["digest"], old["digest"]);
    assert_eq!(record(&again("--from registry").exits(0).json(), &tagged)["digest"], new["digest"]);
    again("--from engine").exits(1).finding("image-not-found");

    again("--all-platforms").exits(0);
    desk.sh(&format!("tar -tf new.tar blobs/{}", foreign["digest"].as_str().unwrap().replace(':', "/")));
    let refused = create("--out new.tar --archive old.tar --all-platforms");
    refused.exits(1).mentions("multi").finding("archive-unusable");
}
