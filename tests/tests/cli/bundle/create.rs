use keelson_tests::images::{PASSWORD, Registry, sha256};
use keelson_tests::{Running, eventually};

use super::*;

#[test]
fn a_bundle_has_all_that_the_file_needs_once_and_others_can_read_it() {
    let (desk, registry, system, mut layout) =
        (Desk::new(), Registry::start(), system_bundle(), Layout::default());
    let ((own, other), shared) = (architectures(), layer(1, 400_000));
    let image = |platform, seed| layout.image(platform, &[&shared, &layer(seed, 1000)]);
    let (web, extra, ours, foreign) = (image(own, 2), image(own, 3), image(own, 4), image(other, 5));
    let index = layout.platforms(&[&foreign, &ours]);
    let web_name = registry.push(&mut layout, &web, "web:1");
    let extra_name = registry.push(&mut layout, &extra, "team/extra:2");
    let pinned =
        format!("{}@{}", registry.push(&mut layout, &index, "multi:3"), index["digest"].as_str().unwrap());
    let by_url = pod("pinned", &pinned);
    let url = web_page(by_url.clone());
    let addons = format!("addons: '{}'\naddons_include: ['{url}']\n", pod("web", &web_name));
    desk.write("cluster.yml", format!("{NODES}{addons}{}", registry.private_registries(false)));
    desk.write("more.txt", format!("# applications\n\n{extra_name}  # the extra one\n"));
    let base = format!("--bundle {}", system.path().display());

    let listed = desk.keelson(&format!("images list {base}")).exits(0).json();
    assert_eq!(names(&listed).len(), 6, "{listed:#}");
    assert_eq!(record(&listed, &pinned)["bundled"], false);
    assert_eq!(record(&listed, "localhost/keelson/etcd:1")["needed_by"], json!(["etcd"]));

    let create = |more: &str| desk.keelson(&format!("bundle create {base} --image-list more.txt {more}"));
    let outcome = create("--out a.tar");
    assert!(!outcome.exits(0).to_string().contains(PASSWORD));
    assert!(desk.read("a.tar").len() < 480_000, "the shared layer is stored once");
    desk.sh("sha256sum -c a.tar.sha256");
    assert_eq!(
        create("--out b.tar --cache other").exits(0).json()["sha256"],
        sha256(&desk.read("a.tar"))[7..]
    );
    assert_eq!(create("--out b.tar").exits(0).json()["bytes_fetched"], 0);

    let refused = create(&format!("--out c.tar --platform linux/{other}"));
    refused.exits(2).finding("wrong-architecture");
    let refused = create(&format!("--out c.tar --platform linux/{other} --system-images none"));
    assert!(refused.exits(1).finding("image-unusable")["evidence"].as_str().unwrap().contains(own));
    assert!(refused.mentions(&web_name).mentions(&extra_name).stdout.matches("multi").count() == 0);
    assert!(!desk.path("c.tar").exists());
    drop(registry);

    desk.keelson("bundle verify a.tar").exits(0);
    let inventory = desk.keelson("bundle inspect a.tar").exits(0).json();
    assert_eq!((names(&inventory).len(), &inventory["kubernetes"]), (7, &json!("1.34.3")));
    let both = record(&inventory, &pinned);
    assert_eq!((&both["digest"], &both["index_digest"]), (&ours["digest"], &index["digest"]));
    assert_eq!(record(&inventory, "localhost/keelson/node:1")["components"], json!({ "node": "1" }));
    assert_eq!(inventory["manifests"][&url], sha256(by_url.as_bytes()));
    for (name, image) in [(&web_name, &web), (&pinned, &ours)] {
        desk.sh(&format!(
            "rm -rf out; skopeo --insecure-policy copy --preserve-digests oci-archive:a.tar:{name} dir:out"
        ));
        assert_eq!(sha256(&desk.read("out/manifest.json")), image["digest"]);
    }
}

#[test]
fn a_killed_create_goes_on_and_a_damaged_cache_is_fetched_again() {
    let (desk, registry, mut layout) = (Desk::new(), Registry::start(), Layout::default());
    let image = layout.image(architectures().0, &[&layer(1, 3_000_000)]);
    registry.push(&mut layout, &image, "big:1");
    let through = |link: &str, cache: &str| {
        desk.write(
            "config.json",
            json!({ "auths": { link: { "username": "operator", "password": PASSWORD } } }).to_string(),
        );
        let trust = registry.authority();
        desk.command(&format!(
            "bundle create --out a.tar --image site.invalid/big:1 --mirror site.invalid={link} --cache {cache} --registry-ca {}",
            trust.display()
        ))
    };
    let create = |link: &str, cache: &str| run(&mut through(link, cache)).exits(0).json();
    let fetched = |result: &Value| result["bytes_fetched"].as_u64().unwrap();

    let killed = Running::start(&mut through(&bad_link(&registry.address, 2_000_000, Then::Hang), "cache"));
    eventually("most of the layer has arrived", 30, || {
        desk.try_sh("find cache/partial -size +1800k | grep .").result()
    });
    drop(killed);
    assert!(!desk.path("a.tar").exists());
    let resumed = create(&registry.address, "cache");
    assert!((1..1_300_000).contains(&fetched(&resumed)), "{resumed:#}");

    for damage in ["truncate -s 1000", "truncate -s 0", "shred -n 1 -x"] {
        desk.sh(&format!("{damage} cache/blobs/sha256/*"));
        let again = create(&registry.address, "cache");
        assert!(fetched(&again) > 3_000_000 && again["sha256"] == resumed["sha256"], "{damage}: {again:#}");
    }
    let retried = create(&bad_link(&registry.address, 1_200_000, Then::Break), "fresh");
    assert_eq!(retried["sha256"], resumed["sha256"]);
}

#[test]
fn a_registry_that_refuses_is_told_from_one_that_is_distrusted_or_away() {
    let (desk, registry) = (Desk::new(), Registry::start());
    let create = |more: &str| {
        desk.keelson(&format!("bundle create --out a.tar --image {}/absent:1 {more}", registry.address))
    };
    let trust = format!("--registry-ca {}", registry.authority().display());
    create("").exits(1).finding("registry-untrusted");
    create(&trust).exits(1).finding("registry-denied");
    desk.write("config.json", json!({ "credHelpers": { &registry.address: "lab" } }).to_string());
    create(&trust).exits(1).finding("registry-login-unreadable");

    desk.write(
        "docker-credential-lab",
        format!(
            "#!/bin/sh\nread -r server\necho '{}'",
            json!({ "Username": "operator", "Secret": PASSWORD })
        ),
    );
    desk.sh("chmod +x docker-credential-lab");
    let mut command =
        desk.command(&format!("bundle create --out a.tar --image {}/absent:1 {trust}", registry.address));
    run(command.env("PATH", desk.path(""))).exits(1).mentions("absent:1").finding("image-not-found");

    let away = format!("bundle create --out a.tar --image 127.0.0.1:{}/a:1", keelson_tests::free_port());
    desk.keelson(&away).exits(1).finding("registry-failed");
    desk.keelson("bundle create --out a.tar --image Not/A:name").exits(2);
    desk.keelson("bundle create --out a.tar").exits(2).finding("bundle-empty");
}

#[test]
fn a_bundle_with_an_addon_of_over_16_mib_is_read_back() {
    let desk = Desk::new();
    let config_map = |number: u32| {
        let text = "x".repeat(500_000);
        format!(
            "---\napiVersion: v1\nkind: ConfigMap\nmetadata: {{name: c{number}}}\ndata: {{text: {text}}}\n"
        )
    };
    let addon: String = (0..34).map(config_map).collect();
    let (digest, url) = (sha256(addon.as_bytes()), web_page(addon));
    desk.write("cluster.yml", format!("{NODES}addons_include: ['{url}']\n"));
    desk.keelson("bundle create --out a.tar --system-images none").exits(0);
    desk.keelson("bundle verify a.tar").exits(0);
    assert_eq!(desk.keelson("bundle inspect a.tar").exits(0).json()["manifests"][&url], digest);
}
