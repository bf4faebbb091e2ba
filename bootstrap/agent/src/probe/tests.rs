//! The probe's client against its server, in one process and a temporary directory.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::net::{SocketAddrV4, TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use keelson_host::protocol::{Outcome, Port, Target};
use keelson_host::{Lock, Probe};
use tempfile::TempDir;

use super::*;

const LOCAL: Ipv4Addr = Ipv4Addr::LOCALHOST;

async fn probe_with(directory: &TempDir, silence: Duration) -> Probe {
    let (near, far) = UnixStream::pair().unwrap();
    let lock_file = directory.path().join("lock");
    thread::spawn(move || {
        serve_on(far.try_clone()?, far.try_clone()?, &lock_file, silence)?;
        far.shutdown(Shutdown::Both)
    });
    near.set_nonblocking(true).unwrap();
    let (replies, requests) = tokio::net::UnixStream::from_std(near).unwrap().into_split();
    Probe::over("one", replies, requests).await.unwrap()
}

async fn start() -> (Probe, TempDir, String) {
    let directory = TempDir::new().unwrap();
    let root = directory.path().to_str().unwrap().to_owned();
    (probe_with(&directory, protocol::SILENCE).await, directory, root)
}

fn mode(path: String) -> u32 {
    std::fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[tokio::test]
async fn files_are_private_and_come_back_as_written() {
    let (probe, _directory, root) = start().await;
    let (file, moved) = (format!("{root}/a/b/file"), format!("{root}/c/moved"));
    assert_eq!((probe.read(&file).await, probe.list(&file).await), (Ok(None), Ok(vec![])));
    let large: Vec<u8> = (0..3_000_000u32).map(|number| number as u8).collect();
    probe.write(&file, b"first").await.unwrap();
    probe.write(&file, &large).await.unwrap();
    assert_eq!((mode(file.clone()), mode(format!("{root}/a"))), (0o600, 0o700));
    assert!(probe.read(&file).await.unwrap().unwrap() == large);
    probe.append(&file, b"end").await.unwrap();
    probe.rename(&file, &moved).await.unwrap();
    assert_eq!(probe.read_range(&moved, 3_000_001, 100).await.unwrap(), b"nd");
    assert_eq!(probe.list(&format!("{root}/c")).await.unwrap()[0].size, 3_000_003);
    for _ in 0..2 {
        probe.remove(&format!("{root}/c")).await.unwrap();
    }
    assert_eq!(probe.exists(&moved).await, Ok(false));
    let finding = probe.read("relative").await.unwrap_err();
    assert_eq!((finding.code.as_str(), finding.host.as_deref()), ("host-operation-failed", Some("one")));
}

#[tokio::test]
async fn a_directory_appears_whole_or_not_at_all_and_is_never_rewritten() {
    let (probe, _directory, root) = start().await;
    let path = format!("{root}/hash");
    let files =
        |name: &str| BTreeMap::from([("a".to_owned(), b"1".to_vec()), (name.to_owned(), b"22".to_vec())]);
    probe.write_dir(&path, &files("b/../../outside")).await.unwrap_err();
    assert_eq!(std::fs::read_dir(&root).unwrap().count(), 0);
    let wanted = files("deep/b");
    let racing = futures::future::try_join_all((0..4).map(|_| probe.write_dir(&path, &wanted)));
    racing.await.unwrap();
    probe.write_dir(&path, &files("other")).await.unwrap();
    let names: Vec<_> = probe.list(&path).await.unwrap().into_iter().map(|entry| entry.name).collect();
    assert_eq!(names, ["a", "deep"]);
    assert_eq!(probe.read(&format!("{path}/deep/b")).await.unwrap().unwrap(), b"22");
    assert_eq!(std::fs::read_dir(&root).unwrap().count(), 1);
}

#[tokio::test]
async fn the_lock_names_its_holder_and_ends_with_it() {
    let (first, directory, _) = start().await;
    let second = probe_with(&directory, protocol::SILENCE).await;
    assert_eq!(first.lock("first").await, Ok(Lock::Held));
    assert_eq!(second.lock("second").await, Ok(Lock::Busy { holder: "first".into() }));
    drop(first);
    assert_eq!(second.lock("second").await, Ok(Lock::Held));
    second.close().await;
    assert!(!directory.path().join("lock").exists());
    assert_eq!(second.facts().await.unwrap_err().code.as_str(), "probe-ended");

    // Its patience is shorter than the heartbeat's period, so to it the client has been cut off.
    let cut_off = probe_with(&directory, Duration::from_millis(700)).await;
    assert_eq!(cut_off.lock("cut off").await, Ok(Lock::Held));
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(probe_with(&directory, protocol::SILENCE).await.lock("next").await, Ok(Lock::Held));
}

#[tokio::test]
async fn measuring_a_disk_leaves_nothing_on_it() {
    let (probe, _directory, root) = start().await;
    let latency = probe.fsync_latency(&format!("{root}/not/yet")).await.unwrap();
    assert!(latency.samples > 0 && latency.worst > Duration::ZERO);
    assert!(probe.disk(&format!("{root}/not/yet")).await.unwrap().free > 0);
    assert_eq!(std::fs::read_dir(&root).unwrap().count(), 0);
}

#[tokio::test]
async fn stand_ins_answer_and_then_free_their_ports() {
    let (probe, _directory, _) = start().await;
    let tcp = TcpListener::bind((LOCAL, 0)).unwrap().local_addr().unwrap().port();
    let udp = UdpSocket::bind((LOCAL, 0)).unwrap().local_addr().unwrap().port();
    let silent = UdpSocket::bind((LOCAL, 0)).unwrap();
    let datagram = |port| Target::Udp { to: SocketAddrV4::new(LOCAL, port), tag: 7, mtu: 1500 };
    let targets = vec![Target::Tcp(SocketAddrV4::new(LOCAL, tcp)), datagram(udp)];
    assert_eq!(probe.listen(LOCAL, vec![Port::Tcp(tcp), Port::Udp(udp)]).await.unwrap().len(), 2);
    assert!(probe.facts().await.unwrap().listening.contains(&Port::Udp(udp)));
    let owner = probe.port_owner(Port::Tcp(tcp)).await.unwrap().unwrap();
    assert!(owner.contains(&std::process::id().to_string()), "{owner}");
    let limit = Duration::from_secs(5);
    assert_eq!(probe.reach(targets.clone(), limit).await.unwrap(), [Outcome::Open, Outcome::Open]);
    assert_eq!(probe.stop_listening().await.unwrap(), [7].into());
    assert_eq!(probe.reach(targets, limit).await.unwrap(), [Outcome::Refused, Outcome::Refused]);
    let unanswered = vec![datagram(silent.local_addr().unwrap().port())];
    assert_eq!(probe.reach(unanswered, Duration::from_millis(200)).await.unwrap(), [Outcome::Dropped]);
}

#[tokio::test]
async fn a_path_that_loses_large_packets_is_measured_to_the_byte() {
    let (probe, _directory, _) = start().await;
    let narrow = UdpSocket::bind((LOCAL, 0)).unwrap();
    let to = SocketAddrV4::new(LOCAL, narrow.local_addr().unwrap().port());
    thread::spawn(move || {
        let mut buffer = [0; 2000];
        while let Ok((length, sender)) = narrow.recv_from(&mut buffer) {
            if length + 28 <= 1400 {
                narrow.send_to(&buffer[..16], sender).unwrap();
            }
        }
    });
    let outcomes = probe.reach(vec![Target::Udp { to, tag: 1, mtu: 1500 }], Duration::from_secs(5)).await;
    assert_eq!(outcomes.unwrap(), [Outcome::Narrow { mtu: 1400, signalled: false }]);
}

#[tokio::test]
async fn a_slow_request_holds_up_no_other() {
    let (probe, _directory, _) = start().await;
    let server = TcpListener::bind((LOCAL, 0)).unwrap();
    let port = server.local_addr().unwrap().port();
    let (go, told) = mpsc::channel();
    let serving = thread::spawn(move || {
        let (mut stream, _) = server.accept().unwrap();
        told.recv().unwrap();
        assert!(stream.read(&mut [0; 500]).unwrap() > 0);
        stream.write_all(b"HTTP/1.0 503 Busy\r\n\r\nnot yet").unwrap();
    });
    let meanwhile = async {
        assert_eq!(probe.resolve("localhost").await.unwrap(), [LOCAL]);
        assert!(probe.facts().await.unwrap().interface_with(LOCAL).is_some());
        go.send(()).unwrap();
    };
    assert_eq!(tokio::join!(probe.http_get(port, "/healthz"), meanwhile).0, Ok(Ok((503, "not yet".into()))));
    serving.join().unwrap();
    assert!(probe.http_get(port, "/").await.unwrap().unwrap_err().contains("refused"));
}
