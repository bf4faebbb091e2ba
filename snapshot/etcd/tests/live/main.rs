//! The client against real etcd.
#![cfg(test)]

use std::time::Duration;

use keelson_core::{Events, Secret};
use keelson_etcd::{Cause, Connection, Member, Meter, Threshold, Tls, User, clear_quota, defragment, survey};
use keelson_etcd_fixture::{Etcd, free_port};

async fn cause(connection: &Connection) -> Option<Cause> {
    connection.member_with_quorum().await.err().map(|error| error.cause)
}

/// etcd refuses changes of membership for a few seconds after each one.
async fn once_ready<T>(call: impl AsyncFn() -> Result<T, keelson_etcd::Error>) -> T {
    for _ in 0..300 {
        match call().await {
            Ok(value) => return value,
            Err(error) => assert!(error.is_transient(), "{error}"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    panic!("never ready: {:?}", call().await.err());
}

#[tokio::test]
async fn refused_tls_and_auth_are_told_apart() {
    let (etcd, other) = tokio::join!(Etcd::builder().tls().start(), Etcd::builder().tls().start());
    let (good, foreign) = (etcd.connection().tls.unwrap(), other.connection().tls.unwrap());
    let with = |tls: Tls| Connection { tls: Some(tls), ..etcd.connection() };
    assert_eq!(cause(&with(Tls { ca: foreign.ca.clone(), ..good.clone() })).await, Some(Cause::Tls));
    assert_eq!(cause(&with(Tls { ca: good.ca.clone(), ..foreign.clone() })).await, Some(Cause::Tls));
    assert_eq!(cause(&with(Tls { ca: good.ca.clone(), ..Tls::default() })).await, Some(Cause::Tls));
    assert_eq!(cause(&with(Tls { key: foreign.key, ..good })).await, Some(Cause::Settings));
    let closed =
        Connection { endpoints: vec![format!("127.0.0.1:{}", free_port())], ..Connection::default() };
    assert_eq!(cause(&closed).await, Some(Cause::Refused));

    let as_root = |password: &str| Connection {
        user: Some(User { name: "root".into(), password: Secret::new(password) }),
        ..etcd.connection()
    };
    assert_eq!(cause(&as_root("before auth is on")).await, None);
    let mut client = etcd.client().await;
    client.user_add("root", "right", None).await.unwrap();
    client.role_add("root").await.unwrap();
    client.user_grant_role("root", "root").await.unwrap();
    client.auth_enable().await.unwrap();
    assert_eq!(cause(&etcd.connection()).await, Some(Cause::Auth));
    assert_eq!(cause(&as_root("wrong")).await, Some(Cause::Auth));
    assert_eq!(cause(&as_root("right")).await, None);
}

#[tokio::test]
async fn a_member_joins_leads_and_is_missed_and_each_change_can_run_twice() {
    let mut etcd =
        Etcd::builder().flag("--heartbeat-interval=100").flag("--election-timeout=1000").start().await;
    let first = etcd.member(0).await;
    let index = etcd.reserve();
    let id = first.add_learner(&etcd.peer_url(index)).await.unwrap();
    assert_eq!(first.add_learner(&etcd.peer_url(index)).await, Ok(id));
    let peer = first.members().await.unwrap().into_iter().find(|peer| peer.id == id).unwrap();
    assert!(peer.learner && !peer.started);
    assert_eq!(first.promote(id).await.unwrap_err().cause, Cause::NotReady);
    etcd.spawn(index);
    once_ready(async || first.promote(id).await).await;
    first.promote(id).await.unwrap();
    etcd.ready().await;
    first.move_leader(id).await.unwrap();
    let order = defragment(&etcd.connection(), Threshold::default(), &Events::discard()).await.unwrap();
    assert_eq!(order.iter().map(|member| member.name.as_str()).collect::<Vec<_>>(), ["m0", "m1"]);

    etcd.kill(index);
    assert_eq!(cause(&etcd.connection()).await, Some(Cause::NoQuorum));
    assert!(defragment(&etcd.connection(), Threshold::default(), &Events::discard()).await.is_err());
    etcd.spawn(index);
    etcd.ready().await;
    once_ready(async || first.remove(id).await).await;
    once_ready(async || first.remove(id).await).await;
    assert_eq!(first.members().await.unwrap().len(), 1);
}

#[tokio::test]
async fn the_meter_sees_the_disk_and_leaves_no_revision() {
    for builder in [Etcd::builder().tls(), Etcd::builder().version_3_4()] {
        let etcd = builder.start().await;
        let member: Member = etcd.member(0).await;
        let before = member.revision().await.unwrap();
        let mut meter = Meter::new([member.clone()]);
        for _ in 0..4 {
            assert!(meter.sample().await.unwrap().commit > Duration::ZERO);
        }
        let reading = meter.readings().remove(0);
        assert_eq!(reading.commit.unwrap().samples, 4);
        assert!(reading.wal_fsync.unwrap().samples >= 3, "{reading:?}");
        assert_eq!(member.revision().await, Ok(before));
    }
}

#[tokio::test]
async fn a_full_quota_is_cleared_only_if_the_data_then_fits() {
    let etcd = Etcd::builder().flag("--quota-backend-bytes=4194304").start().await;
    let (connection, events, mut client) = (etcd.connection(), Events::discard(), etcd.client().await);
    while client.put("same", vec![7; 200_000], None).await.is_ok() {}
    assert_eq!(survey(&connection).await.findings()[0].code.as_str(), "etcd-no-space");
    clear_quota(&connection, &events).await.unwrap();
    assert_eq!(survey(&connection).await.findings(), []);

    // etcd checks its quota against the last commit, so a burst of large values overshoots it.
    let burst = (0..12).map(|key| {
        let mut client = client.clone();
        async move { client.put([key], vec![7; 1_000_000], None).await }
    });
    futures::future::join_all(burst).await;
    while client.put(format!("{:?}", std::time::Instant::now()), vec![7; 200_000], None).await.is_ok() {}
    assert_eq!(
        clear_quota(&connection, &events).await.unwrap_err().findings[0].code.as_str(),
        "etcd-still-full"
    );
}
