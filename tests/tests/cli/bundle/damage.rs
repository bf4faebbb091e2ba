use super::*;

/// `a.tar`, with `site.invalid/first:1` and `site.invalid/second:1`. Returns their layers.
fn two_images(desk: &Desk, more: &str) -> [Vec<u8>; 2] {
    let mut layout = Layout::default();
    let layers = [("first", 1), ("second", 2)].map(|(name, seed)| {
        let image = layout.image(architectures().0, &[&layer(seed, 50_000)]);
        layout.name(&image, &format!("site.invalid/{name}:1"), None);
        let blob = |digest: &Value| {
            fs::read(layout.path().join("blobs").join(digest.as_str().unwrap().replace(':', "/"))).unwrap()
        };
        blob(&serde_json::from_slice::<Value>(&blob(&image["digest"])).unwrap()["layers"][0]["digest"])
    });
    desk.keelson(&format!("bundle create --out a.tar --archive {} {more}", layout.path().display())).exits(0);
    layers
}

fn position(bytes: &[u8], part: &[u8]) -> usize {
    bytes.windows(part.len()).position(|window| window == part).unwrap()
}

#[test]
fn damage_is_refused_naming_the_image() {
    let desk = Desk::new();
    let [_, second] = two_images(&desk, "");
    let whole = desk.read("a.tar");
    let verify = |bytes: &[u8]| {
        desk.write("b.tar", bytes);
        desk.keelson("bundle verify b.tar")
    };
    let flipped = |at: usize| {
        let mut bytes = whole.clone();
        bytes[at] ^= 1;
        bytes
    };
    let inside = position(&whole, &second) + 1000;
    let hex = &keelson_tests::images::sha256(&second)[7..];
    desk.sh(&format!("mkdir less; tar -xf a.tar -C less --exclude {hex}; tar -cf less.tar -C less ."));
    for bytes in [&flipped(inside), &whole[..inside], &desk.read("less.tar")] {
        let outcome = verify(bytes);
        outcome.exits(1).mentions("site.invalid/second:1").finding("bundle-damaged");
        assert!(!outcome.stdout.contains("first") && outcome.json()["valid"] == false, "{outcome}");
    }
    // A name, the inventory, a header, padding and the end: no digest covers these.
    let header = position(&whole, &second) - 512;
    for at in [
        position(&whole, b"first:1"),
        position(&whole, b"\"roles\""),
        header + 9,
        header - 1,
        whole.len() - 1,
    ] {
        verify(&flipped(at)).exits(1);
    }
    for bytes in [&whole[..whole.len() - 1], &whole[..700], b"", b"not a tar"] {
        verify(bytes).exits(1);
    }
    verify(&whole).exits(0);
    desk.keelson("bundle verify absent.tar").exits(2).finding("bundle-unreadable");
}

#[test]
fn a_path_or_link_that_leaves_the_archive_is_refused() {
    let desk = Desk::new();
    two_images(&desk, "");
    desk.sh("echo x >file; ln -s ../../outside link; ln -s /outside absolute");
    for addition in ["-P --transform 's|^|../|' file", "-P --transform 's|^|/|' file", "link", "absolute"] {
        desk.sh(&format!("cp a.tar b.tar; tar -rf b.tar {addition}"));
        desk.keelson("bundle verify b.tar").exits(1).finding("bundle-unsafe");
        desk.keelson("bundle create --out c.tar --archive b.tar").exits(1).finding("bundle-unsafe");
    }
    desk.sh("mkdir layout; tar -xf a.tar -C layout");
    desk.keelson("bundle verify layout").exits(0);
    desk.sh("blob=$(ls -S layout/blobs/sha256/* | sed -n 1p); mv $blob moved; ln -s $PWD/moved $blob");
    desk.keelson("bundle verify layout").exits(1).finding("bundle-unsafe");
}

#[test]
fn keelson_and_stock_minisign_check_each_others_signatures() {
    let desk = Desk::new();
    desk.sh("minisign -G -W -p ours.pub -s ours.key; minisign -G -W -p theirs.pub -s theirs.key");
    two_images(&desk, "");
    desk.keelson("bundle verify a.tar --public-key ours.pub").exits(1).finding("bundle-unsigned");
    let unsigned = desk.read("a.tar");

    two_images(&desk, "--sign-key ours.key");
    assert!(unsigned == desk.read("a.tar"), "signing leaves the file as it is");
    desk.sh("minisign -Vm a.tar -p ours.pub");
    desk.keelson(&format!("bundle verify a.tar --public-key {}", desk.sh("tail -1 ours.pub"))).exits(0);
    desk.keelson("bundle verify a.tar --public-key theirs.pub").exits(1).finding("bundle-signature");
    desk.keelson("bundle verify a.tar --public-key ours.key").exits(2).finding("public-key-unreadable");

    desk.sh("minisign -Sm a.tar -s theirs.key");
    desk.keelson("bundle verify a.tar --public-key theirs.pub").exits(0);
    // Still a sound bundle, but not the one that was signed.
    desk.sh("echo x >file; tar -rf a.tar file");
    desk.keelson("bundle verify a.tar").exits(0);
    for command in ["verify", "inspect", "push --to 127.0.0.1:1"] {
        desk.keelson(&format!("bundle {command} a.tar --public-key theirs.pub"))
            .exits(1)
            .finding("bundle-signature");
    }
}

#[test]
fn a_bundle_made_again_without_a_key_is_unsigned_rather_than_forged() {
    let desk = Desk::new();
    desk.sh("minisign -G -W -p ours.pub -s ours.key");
    two_images(&desk, "--sign-key ours.key");
    let system = system_bundle();
    two_images(&desk, &format!("--bundle {}", system.path().display()));
    desk.keelson("bundle verify a.tar --public-key ours.pub").exits(1).finding("bundle-unsigned");
    desk.sh("sha256sum -c a.tar.sha256");
}
