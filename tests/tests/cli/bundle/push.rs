use keelson_tests::images::{Registry, sha256};

use super::*;

#[test]
fn a_pushed_image_keeps_its_digest_and_a_repeat_sends_nothing() {
    let (desk, registry, mut layout) = (Desk::new(), Registry::start(), Layout::default());
    // More than one chunk of an upload.
    let ((own, other), shared) = (architectures(), layer(1, 9_000_000));
    let (first, second) = (layout.image(own, &[&shared]), layout.image(own, &[&shared, &layer(2, 10)]));
    let index = layout.platforms(&[&second, &layout.image(other, &[&layer(3, 10)])]);
    let pinned = format!("site.invalid/pinned@{}", index["digest"].as_str().unwrap());
    layout.name(&first, "docker.io/library/first:1", None);
    layout.name(&index, &pinned, None);
    desk.keelson(&format!("bundle create --out a.tar --archive {}", layout.path().display())).exits(0);
    desk.keelson("bundle push a.tar").exits(2).finding("registry-name");
    desk.write("cluster.yml", format!("{NODES}{}", registry.private_registries(true)));
    let sent = |result: &Value| -> u64 {
        result["images"].as_array().unwrap().iter().map(|image| image["bytes_sent"].as_u64().unwrap()).sum()
    };

    let outcome = desk.keelson("bundle push a.tar");
    let pushed = outcome.exits(0).json();
    assert!((9_000_000..10_000_000).contains(&sent(&pushed)), "the shared layer goes once: {pushed:#}");
    outcome.finding("push-index-refused");
    assert_eq!(
        record(&pushed, "docker.io/library/first:1")["pushed_as"],
        format!("{}/library/first:1", registry.address)
    );
    for (name, image) in [("docker.io/library/first:1", &first), (&pinned, &second)] {
        let from = format!("docker://{}", record(&pushed, name)["pushed_as"].as_str().unwrap());
        registry.skopeo(&["copy", &from, &format!("dir:{}", desk.path("out").display())], "src-").ok();
        assert_eq!(sha256(&desk.read("out/manifest.json")), image["digest"]);
    }
    assert_eq!(sent(&desk.keelson("bundle push a.tar").exits(0).json()), 0);

    // With every platform, the pinned digest itself survives: from an archive, and from a registry.
    let create = |source: &str| desk.keelson(&format!("bundle create --out b.tar --all-platforms {source}"));
    let mut source = format!("--archive {}", layout.path().display());
    for path in ["one", "two"] {
        create(&source).exits(0);
        desk.keelson(&format!("bundle push b.tar --to {}/{path}", registry.address)).exits(0);
        let repository = if path == "one" { "one/pinned" } else { "two/one/pinned" };
        let name = format!("{}/{repository}@{}", registry.address, index["digest"].as_str().unwrap());
        let raw = registry.skopeo(&["inspect", "--raw", &format!("docker://{name}")], "").ok();
        assert_eq!(sha256(raw.as_bytes()), index["digest"]);
        source = format!("--image {name}");
    }
}

#[test]
fn a_push_leaves_the_tag_that_lists_a_pinned_images_signatures() {
    let (desk, registry) = (Desk::new(), Registry::start());
    let (mut layout, mut signatures) = (Layout::default(), Layout::default());
    let image = layout.image(architectures().0, &[&layer(1, 10)]);
    let digest = image["digest"].as_str().unwrap();
    layout.name(&image, &format!("site.invalid/app@{digest}"), None);
    let list = signatures.platforms(&[&signatures.image(architectures().0, &[&layer(2, 10)])]);
    let referrers = registry.push(&mut signatures, &list, &format!("app:{}", digest.replace(':', "-")));

    desk.keelson(&format!("bundle create --out a.tar --archive {}", layout.path().display())).exits(0);
    desk.write("cluster.yml", format!("{NODES}{}", registry.private_registries(true)));
    desk.keelson("bundle push a.tar").exits(0);
    let digest_of = |name: &str| {
        sha256(registry.skopeo(&["inspect", "--raw", &format!("docker://{name}")], "").ok().as_bytes())
    };
    assert_eq!(digest_of(&referrers), list["digest"]);
    assert_eq!(digest_of(&format!("{}/app:pinned-{}", registry.address, &digest[7..])), digest);
}
