//! Keys, agents and certificates.

use keelson_core::Secret;
use keelson_spec::{Credential, Node};

use crate::rig::{Rig, user};

fn with_key(node: &Node, path: Option<&str>) -> Node {
    let mut node = node.clone();
    node.login.key = path.map(|path| Credential::Path(format!("~/{path}")));
    node
}

#[tokio::test]
async fn every_kind_of_key_file_logs_in() {
    let mut rig = Rig::new();
    // SHA-1 is off by default in any current sshd; this makes sure of it.
    let node = rig.sshd("PubkeyAcceptedAlgorithms -ssh-rsa");
    for (name, options) in [
        ("rsa", "-t rsa -b 2048"),
        ("rsa-pem", "-t rsa -b 2048 -m PEM"),
        ("ecdsa", "-t ecdsa"),
        ("ecdsa-pem", "-t ecdsa -b 384 -m PEM"),
        ("ecdsa-pkcs8", "-t ecdsa -m PKCS8"),
    ] {
        rig.authorised_key(name, options);
        assert!(!rig.works(&with_key(&node, Some(name))).await.is_local());
    }
    let mut inline = node.clone();
    inline.login.key = Some(Credential::Inline(Secret::new(rig.read(".ssh/key").replace('\n', "\r\n"))));
    rig.works(&inline).await;
}

#[tokio::test]
async fn with_no_key_named_the_usual_files_are_tried() {
    let mut rig = Rig::new();
    let node = with_key(&rig.sshd(""), None);
    rig.fails(&node, "ssh-no-key").await;
    rig.key(".ssh/id_ed25519", "-t ed25519");
    rig.authorised_key(".ssh/id_ecdsa", "-t ecdsa");
    rig.works(&node).await;
}

#[tokio::test]
async fn a_wrong_key_user_or_file_is_named() {
    let mut rig = Rig::new();
    let mut node = rig.sshd("");
    rig.key("other", "-t ed25519");
    let refused = rig.fails(&with_key(&node, Some("other")), "ssh-login-refused").await;
    assert!(
        refused.evidence.contains("~/other (ssh-ed25519 SHA256:") && refused.message.contains(&user()),
        "{refused}"
    );
    rig.fails(&with_key(&node, Some("absent")), "ssh-key-unreadable").await;
    rig.fails(&with_key(&node, Some(".ssh/key.pub")), "ssh-key-invalid").await;
    node.login.user = None;
    rig.fails(&node, "ssh-no-user").await;
}

#[tokio::test]
async fn an_encrypted_key_opens_by_its_passphrase_or_the_agent() {
    let mut rig = Rig::new();
    let node = rig.sshd("");
    rig.authorised_key("pem", "-t rsa -b 2048 -m PEM");
    rig.sh("cp .ssh/key plain; cp pem plain-pem; rm pem.pub");
    rig.sh("ssh-keygen -qp -a 1 -N hunter2 -f .ssh/key; ssh-keygen -qp -m PEM -N hunter2 -f pem");
    let both = [node.clone(), with_key(&node, Some("pem"))];
    for node in &both {
        rig.environment.passphrase = None;
        rig.fails(node, "ssh-key-encrypted").await;
        rig.environment.passphrase = Some(Secret::new("hunter3"));
        assert!(!rig.fails(node, "ssh-key-encrypted").await.to_string().contains("hunter"));
        rig.environment.passphrase = Some(Secret::new("hunter2"));
        rig.works(node).await;
    }
    rig.environment.passphrase = None;
    rig.start_agent();
    rig.sh("ssh-add plain plain-pem");
    for node in &both {
        rig.works(node).await;
    }
}

#[tokio::test]
async fn an_agent_with_more_keys_than_sshd_allows_tries_logs_in() {
    let mut rig = Rig::new();
    // As in RKE's files, where the path is left beside `ssh_agent_auth`.
    let mut node = with_key(&rig.sshd("MaxAuthTries 2"), Some(".ssh/id_rsa"));
    node.login.agent = true;
    rig.fails(&node, "ssh-agent").await;
    rig.start_agent();
    rig.sh("for n in 1 2 3; do ssh-keygen -q -N '' -t ed25519 -f k$n; ssh-add k$n; done");
    rig.fails(&node, "ssh-login-refused").await;
    rig.authorised_key("rsa", "-t rsa -b 2048");
    rig.sh("ssh-add rsa");
    rig.works(&node).await;
}

#[tokio::test]
async fn certificates_log_in_from_files_and_from_the_agent() {
    let mut rig = Rig::new();
    rig.key("ca", "-t ed25519");
    let node = rig.sshd("TrustedUserCAKeys @/ca.pub");
    for (name, options) in [("ed", "-t ed25519"), ("rsa", "-t rsa -b 2048")] {
        rig.key(name, options);
        rig.sh(&format!("ssh-keygen -qs ca -I test -n {} {name}.pub", user()));
        rig.works(&with_key(&node, Some(name))).await;
    }
    rig.sh(&format!("mv ed-cert.pub good; ssh-keygen -qs ca -I test -n {} -V -2d:-1d ed.pub", user()));
    let mut named = with_key(&node, Some("ed"));
    assert!(rig.fails(&named, "ssh-login-refused").await.evidence.contains("an expired certificate"));
    named.login.certificate = Some(Credential::Path("~/good".into()));
    rig.works(&named).await;
    rig.start_agent();
    rig.sh("ssh-add rsa");
    rig.works(&with_key(&node, None)).await;
}
