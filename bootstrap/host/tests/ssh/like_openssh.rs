//! Where the `known_hosts` files speak of a host, keelson decides as `ssh` does with strict checking.

use std::process::{Command, Stdio};

use keelson_spec::{Bastion, Node};

use crate::rig::{Rig, user};

const CHANGED: Option<&str> = Some("ssh-host-key-changed");
const REVOKED: Option<&str> = Some("ssh-host-key-revoked");
const CERTIFICATE: Option<&str> = Some("ssh-host-certificate");
const UNREADABLE: Option<&str> = Some("ssh-known-hosts");
const ACCEPTED: Option<&str> = None;

fn rig() -> Rig {
    let rig = Rig::new();
    rig.key("other", "-t ed25519");
    rig.key("ca", "-t ed25519");
    rig.key("ecdsa", "-t ecdsa");
    rig
}

/// What `script` prints becomes `known_hosts`. `$N` is the host's name there, and `k FILE` prints a key.
fn write_files(rig: &Rig, node: &Node, script: &str) {
    rig.sh(&format!(
        "rm -f .ssh/known_hosts* ssh_known_hosts*; N='[127.0.0.1]:{}'; k() {{ cut -d' ' -f1,2 $1.pub; }}\n\
         {{ {script}; }} >.ssh/known_hosts",
        node.login.port
    ));
}

fn ssh_accepts(rig: &Rig, node: &Node) -> bool {
    let files = |name: &str| format!("{0} {0}2", rig.path(name).display());
    let mut ssh = Command::new("ssh");
    ssh.args(["-F/dev/null", "-oBatchMode=yes", "-oStrictHostKeyChecking=yes", "-oUpdateHostKeys=no"])
        .arg("-oIdentityAgent=none")
        .arg(format!("-oUserKnownHostsFile={}", files(".ssh/known_hosts")))
        .arg(format!("-oGlobalKnownHostsFile={}", files("ssh_known_hosts")))
        .arg("-i")
        .arg(rig.path(".ssh/key"))
        .arg(format!("-p{}", node.login.port))
        .arg(format!("{}@127.0.0.1", user()))
        .arg("true");
    ssh.stdin(Stdio::null()).output().unwrap().status.success()
}

/// The cluster's record has the host's true key throughout, and never outranks a refusal.
async fn compare(rig: &mut Rig, node: &Node, cases: &[(&str, Option<&str>)]) {
    let key = rig.read("host.pub");
    rig.recorded.insert(format!("127.0.0.1:{}", node.login.port), key);
    for &(script, refusal) in cases {
        write_files(rig, node, script);
        assert_eq!(ssh_accepts(rig, node), refusal.is_none(), "ssh: {script}");
        let finding = rig.dialer().connect(node).await.err();
        assert_eq!(finding.as_ref().map(|finding| finding.code.as_str()), refusal, "{script}: {finding:?}");
    }
}

#[tokio::test]
async fn plain_keys() {
    let mut rig = rig();
    let node = rig.sshd("");
    let cases = [
        (r#"echo "$N $(k host)""#, ACCEPTED),
        (r#"echo "$N $(k ecdsa)""#, CHANGED),
        (r#"echo "*,!other $(k other)""#, CHANGED),
        (r#"echo "$N $(k other)" >list; ssh-keygen -Hf list >&2; rm list.old; cat list"#, CHANGED),
        (r#"echo "127.0.0.1 $(k host)"; echo "$N $(k other)""#, CHANGED),
        (r#"echo "$N $(k other)" >.ssh/known_hosts2"#, CHANGED),
        (r#"echo "$N $(k other)" >ssh_known_hosts"#, CHANGED),
        (r#"echo "$N $(k other)" >ssh_known_hosts2"#, CHANGED),
        (r#"echo "$N $(k other)" >ssh_known_hosts; echo "$N $(k host)""#, ACCEPTED),
        (r#"echo "@revoked * $(k host)" >ssh_known_hosts; echo "$N $(k host)""#, REVOKED),
        (r#"echo "@cert-authority $N $(k ca)""#, CERTIFICATE),
        (r#"echo "@cert-authority $N $(k ca)"; echo "$N $(k host)""#, ACCEPTED),
        (r#"echo "@cert-authority * $(k ca)"; echo "127.0.0.1 $(k host)""#, ACCEPTED),
    ];
    compare(&mut rig, &node, &cases).await;
}

#[tokio::test]
async fn damaged_files() {
    let mut rig = rig();
    let node = rig.sshd("");
    let cases = [
        (r#"printf '\357\273\277%s\n' "$N $(k other)""#, CHANGED),
        (r#"echo "$N $(k other)" | iconv -t UTF-16"#, CHANGED),
        (r#"echo "$N $(k other)" | fold -w 72"#, UNREADABLE),
        (r#"echo "$N $(k other)" | fold -w 8"#, UNREADABLE),
        (r#"echo "@cert-authority $N $(k ca)" | fold -sw 72"#, UNREADABLE),
        (r#"echo "@revoke $N $(k host)""#, UNREADABLE),
        (r#"echo "$N $(k host)" | sed s/ssh-ed25519/ssh-rsa/"#, UNREADABLE),
        (r#"echo "$N ssh-ed25519 AAAA"; echo "$N $(k host)""#, ACCEPTED),
        ("ln -s absent ssh_known_hosts", UNREADABLE),
    ];
    compare(&mut rig, &node, &cases).await;
}

#[tokio::test]
async fn certificates() {
    const TRUSTED: &str = r#"echo "@cert-authority $N $(k ca)""#;
    let mut rig = rig();
    for options in ["-h -n 127.0.0.1 -V -2d:-1d", "-h -n '127.0.0.*'", "-n 127.0.0.1"] {
        rig.sh(&format!("ssh-keygen -qs ca -I test {options} host.pub"));
        let node = rig.sshd("HostCertificate @/host-cert.pub");
        compare(&mut rig, &node, &[(TRUSTED, CERTIFICATE)]).await;
    }
    rig.sh("ssh-keygen -qs ca -I test -h -n 127.0.0.1 host.pub");
    let node = rig.sshd("HostCertificate @/host-cert.pub");
    let cases = [
        (TRUSTED, ACCEPTED),
        (r#"echo "@cert-authority 127.0.0.1 $(k ca)""#, ACCEPTED),
        (r#"echo "@cert-authority $N $(k other)""#, CERTIFICATE),
        (r#"echo "@revoked * $(k ca)"; echo "$N $(k host)""#, REVOKED),
        (r#"echo "@revoked * $(k other)"; echo "$N $(k host)""#, ACCEPTED),
        (r#"echo "@revoked * $(k host-cert)"; echo "@cert-authority $N $(k ca)""#, REVOKED),
    ];
    compare(&mut rig, &node, &cases).await;
}

#[tokio::test]
async fn a_signature_with_sha1_proves_nothing() {
    let mut rig = rig();
    rig.key("rsa", "-t rsa -b 2048");
    let node = rig.sshd("HostKey @/rsa\nHostKeyAlgorithms ssh-rsa");
    compare(&mut rig, &node, &[(r#"echo "$N $(k rsa)""#, Some("ssh-handshake"))]).await;
}

#[tokio::test]
async fn lines_about_other_hosts_leave_a_host_new() {
    let mut rig = rig();
    let node = rig.sshd("");
    let script = r#"echo "127.0.0.1 $(k other)"; echo "*,!$N $(k other)"; echo "other $(k other)" | fold -w 72
        echo "@cert-authority *.example $(k ca)"; echo "@revoked * $(k other)""#;
    write_files(&rig, &node, script);
    rig.works(&node).await;
    assert_eq!(rig.steps.lock().unwrap().len(), 1);
    rig.recorded.insert(format!("127.0.0.1:{}", node.login.port), "damaged".into());
    rig.fails(&node, "ssh-host-key-changed").await;
}

#[tokio::test]
async fn the_bastion_is_checked_like_a_node() {
    let mut rig = rig();
    let (node, gate) = (rig.sshd(""), rig.sshd(""));
    write_files(&rig, &gate, r#"echo "@cert-authority $N $(k ca)" >ssh_known_hosts"#);
    rig.bastion = Some(Bastion { address: gate.address, login: gate.login });
    assert!(rig.fails(&node, "ssh-host-certificate").await.message.starts_with("the bastion"));
}
