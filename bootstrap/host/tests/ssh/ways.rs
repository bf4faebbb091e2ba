//! The way to the engine, and each place where it can end.

use std::io::Write;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use futures::StreamExt;
use futures::future::join_all;
use keelson_etcd_fixture::free_port;
use keelson_spec::{Bastion, Node};

use crate::rig::Rig;

#[tokio::test]
async fn this_host_needs_no_ssh() {
    let rig = Rig::new();
    let mut node = rig.node(22);
    (node.login.user, node.login.key) = (None, None);
    assert!(rig.works(&node).await.is_local());
    node.docker_socket.push_str(".absent");
    assert!(rig.fails(&node, "docker-socket-missing").await.remedy.contains("-v "));
}

#[tokio::test]
async fn a_closed_port_and_another_service_are_told_apart() {
    let rig = Rig::new();
    rig.fails(&rig.node(free_port()), "ssh-refused").await;
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let node = rig.node(other.local_addr().unwrap().port());
    std::thread::spawn(move || other.incoming().try_for_each(|stream| stream?.write_all(b"220 mail\r\n")));
    rig.fails(&node, "ssh-handshake").await;
}

#[tokio::test]
async fn a_bastion_carries_the_connection_and_is_named_when_it_fails() {
    let mut rig = Rig::new();
    let (node, open, strict) = (rig.sshd(""), rig.sshd(""), rig.sshd("AllowTcpForwarding no"));
    let through = |hop: Node| Some(Bastion { address: hop.address, login: hop.login });
    rig.bastion = through(open);
    let dialer = rig.dialer();
    dialer.connect(&node).await.unwrap().docker_for_first_upload().await.unwrap().ping().await.unwrap();
    assert_eq!(dialer.host_keys().len(), 2);
    let beyond = rig.fails(&rig.node(free_port()), "ssh-unreachable").await;
    assert!(
        beyond.message.starts_with("the bastion") && beyond.message.contains("cannot connect to"),
        "{beyond}"
    );
    rig.bastion = through(strict);
    rig.fails(&node, "ssh-bastion-forbids").await;
    rig.bastion = through(rig.node(free_port()));
    assert!(rig.fails(&node, "ssh-refused").await.message.starts_with("the bastion"));
}

#[tokio::test]
async fn where_forwarding_is_forbidden_dial_stdio_carries_more_streams_than_max_sessions() {
    let mut rig = Rig::new();
    let node = rig.sshd("DisableForwarding yes\nMaxSessions 2");
    let host = rig.works(&node).await;
    let mut streams: Vec<_> = (0..5).map(|_| Box::pin(host.docker().events(None))).collect();
    for first in join_all(streams.iter_mut().map(|stream| stream.next())).await {
        first.unwrap().unwrap();
    }
    let node = rig.sshd("DisableForwarding yes\nForceCommand echo no shell here");
    assert!(rig.fails(&node, "ssh-docker-forbidden").await.evidence.contains("no shell here"));
}

#[tokio::test]
async fn a_stopped_or_old_engine_is_named() {
    let mut rig = Rig::new();
    let node = rig.sshd("");
    let on = |docker_socket: String| Node { docker_socket, ..node.clone() };
    let left_behind = rig.path("stale.sock").to_str().unwrap().to_owned();
    rig.fails(&on(left_behind.clone()), "docker-stopped").await;
    drop(UnixListener::bind(&left_behind).unwrap());
    rig.fails(&on(left_behind), "docker-stopped").await;
    let old = rig.fails(&on(rig.engine("old.sock", "19.03.15", "1.40")), "docker-too-old").await;
    assert!(old.message.contains("19.03.15"));
    rig.dialer().connect(&on(rig.engine("new.sock", "40.0.0", "1.99"))).await.unwrap();
}
