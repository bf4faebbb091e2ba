//! `etcd recover`, beside an etcd that is not keelson's.

use keelson_etcd_fixture::Etcd;

use super::{BUMP, Desk};

#[tokio::test]
async fn a_full_etcd_is_copied_and_then_cleared_and_the_copy_restores_without_its_alarm() {
    let (desk, builder) = (Desk::new(), Etcd::builder().flag("--quota-backend-bytes=4194304"));
    let etcd = builder.clone().start().await;
    while etcd.client().await.put("same", vec![7; 200_000], None).await.is_ok() {}
    let flags = etcd.flags().join(" ");
    desk.keelson(&format!("etcd status {flags}")).exits(1).finding("etcd-no-space");
    desk.keelson(&format!("etcd recover {flags}")).exits(2).finding("consent-needed");
    let done = desk
        .follow("etcd recover $ETCD --copy-to", &[("$ETCD", &flags), ("/backups", "backups")])
        .exits(0)
        .json();
    etcd.put("room", "again").await;

    let (outcome, target) = desk.try_restore(done["copy"].as_str().unwrap());
    outcome.exits(0).finding("snapshot-had-nospace");
    builder.data_dir(target).start().await.put("room", "here too").await;
    assert!(desk.keelson(&format!("etcd recover {flags}")).exits(0).json()["recovered"].is_null());
}

#[tokio::test]
async fn a_lost_quorum_is_rebuilt_from_the_most_advanced_survivor() {
    let (desk, mut etcd) = (Desk::new(), Etcd::builder().members(3).start().await);
    let last = etcd.put("acknowledged", "yes").await;
    let wanted = etcd.dump(0).await;
    (1..3).for_each(|index| etcd.kill(index));
    let flags = etcd.flags().join(" ");
    desk.keelson(&format!("etcd recover {flags} --yes"))
        .exits(1)
        .mentions(&etcd.endpoint(0))
        .finding("etcd-no-quorum");

    let variables =
        [("$ETCD", flags.as_str()), ("$NAME", "m0"), ("$PEER_URL", "http://127.0.0.1:1"), ("/var/lib/", "")];
    assert_eq!(
        desk.follow("etcd recover $ETCD --data-dir", &variables).exits(0).json()["new_revision"],
        last + BUMP
    );
    let offline = format!("etcd recover --from-data-dir {} --data-dir offline", etcd.data_dir(0).display());
    desk.keelson(&offline).exits(1).finding("member-data-unusable");
    etcd.kill(0);
    desk.keelson(&offline).ok();
    for directory in ["etcd-new", "offline"] {
        let rebuilt = Etcd::builder().data_dir(desk.path(directory)).start().await;
        assert_eq!(rebuilt.dump(0).await, wanted);
        rebuilt.put("writes", "again").await;
    }
}
