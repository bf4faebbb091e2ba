//! Telling a host from another that answers in its place.

use crate::rig::Rig;

#[tokio::test]
async fn an_unknown_key_is_shown_once_and_a_changed_one_refused_until_known_hosts_has_it() {
    let mut rig = Rig::new();
    let node = rig.sshd("");
    let port = node.login.port;
    let dialer = rig.dialer();
    for _ in 0..2 {
        dialer.connect(&node).await.unwrap();
    }
    rig.recorded = dialer.host_keys();
    assert!(rig.read("host.pub").starts_with(&rig.recorded[&format!("127.0.0.1:{port}")]));
    rig.works(&node).await;
    let steps = rig.steps.lock().unwrap().clone();
    assert!(steps.len() == 1 && steps[0].contains("ssh-ed25519 SHA256:"), "{steps:?}");

    rig.key("former", "-t ed25519");
    rig.recorded.insert(format!("127.0.0.1:{port}"), rig.read("former.pub"));
    rig.fails(&node, "ssh-host-key-changed").await;
    assert_eq!(dialer.review_host_keys(&rig.recorded)[0].code.as_str(), "ssh-host-key-changed");

    rig.sh(&format!("ssh-keyscan -H -p {port} 127.0.0.1 >.ssh/known_hosts"));
    let dialer = rig.dialer();
    dialer.connect(&node).await.unwrap();
    assert_eq!(dialer.review_host_keys(&rig.recorded), []);
}

#[tokio::test]
async fn a_later_review_shows_only_keys_that_are_not_recorded() {
    let mut rig = Rig::new();
    let node = rig.sshd("");
    let dialer = rig.dialer().reviewing_host_keys_later();
    dialer.connect(&node).await.unwrap();
    for (recorded, shown) in [(dialer.host_keys(), 0), (Default::default(), 1)] {
        assert_eq!((dialer.review_host_keys(&recorded), rig.steps.lock().unwrap().len()), (vec![], shown));
    }
}

#[tokio::test]
async fn known_hosts_decides_whatever_the_algorithm() {
    let mut rig = Rig::new();
    rig.key("second", "-t ecdsa");
    let (with_both, with_one) = (rig.sshd("HostKey @/second"), rig.sshd(""));
    rig.sh("echo \"[127.0.0.*]:* $(cat second.pub)\" >.ssh/known_hosts");
    rig.works(&with_both).await;
    assert!(rig.steps.lock().unwrap().is_empty());
    assert!(rig.fails(&with_one, "ssh-host-key-changed").await.evidence.contains("known_hosts line 1"));
    rig.sh("echo \"@revoked * $(cat second.pub)\" >>.ssh/known_hosts");
    rig.fails(&with_both, "ssh-host-key-revoked").await;
    rig.sh("rm .ssh/known_hosts; mkdir .ssh/known_hosts");
    rig.fails(&with_both, "ssh-known-hosts").await;
}

#[tokio::test]
async fn a_host_certificate_counts_only_for_its_names() {
    let mut rig = Rig::new();
    rig.key("ca", "-t ed25519");
    rig.sh("echo \"@cert-authority * $(cat ca.pub)\" >.ssh/known_hosts");
    rig.sh("ssh-keygen -qs ca -h -I test -n other.example host.pub; mv host-cert.pub other-cert.pub");
    rig.sh("ssh-keygen -qs ca -h -I test -n 127.0.0.1 host.pub");
    let (right, wrong) =
        (rig.sshd("HostCertificate @/host-cert.pub"), rig.sshd("HostCertificate @/other-cert.pub"));
    rig.works(&right).await;
    assert!(rig.steps.lock().unwrap().is_empty());
    assert!(rig.fails(&wrong, "ssh-host-certificate").await.evidence.contains("other.example"));
}
