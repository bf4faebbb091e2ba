//! Which point is restored, when the newest is damaged, empty, corrupt or unknown.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use etcd_client::{AlarmAction, AlarmType};
use keelson_etcd_fixture::Etcd;
use tokio::time::sleep;

use super::{BUMP, Desk, revision, stop};

impl Desk {
    /// Oldest first.
    fn names(&self) -> Vec<String> {
        let list = self.list();
        list["snapshots"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["name"].as_str().unwrap().to_owned())
            .collect()
    }

    fn truncate(&self, archive: &str) {
        let path = self.path(&format!("backups/{archive}"));
        let bytes = fs::read(&path).unwrap();
        fs::write(path, &bytes[..bytes.len() - 100]).unwrap();
    }

    /// The arguments that a refusal offers, in its order.
    #[track_caller]
    fn offers(&self, words: &str, code: &str) -> Vec<String> {
        let (outcome, target) = self.try_restore(words);
        let finding = outcome.exits(1).finding(code);
        assert!(!target.exists());
        keelson_tests::remedy::commands(&finding)
    }

    /// Restores into the place of `etcd`'s own data, so that it keeps its cluster ID.
    async fn restore_over(&self, etcd: &mut Etcd, words: &str) {
        let (outcome, target) =
            self.try_restore(&format!("{words} --name m0 --initial-cluster m0={}", etcd.peer_url(0)));
        outcome.ok();
        restart_on(etcd, Some(target)).await;
    }
}

/// With `None`, it comes back empty.
async fn restart_on(etcd: &mut Etcd, data: Option<PathBuf>) {
    etcd.kill(0);
    fs::remove_dir_all(etcd.data_dir(0)).unwrap();
    if let Some(data) = data {
        fs::rename(data, etcd.data_dir(0)).unwrap();
    }
    etcd.spawn(0);
    etcd.ready().await;
}

async fn fill(etcd: &Etcd, prefix: &str, count: usize) -> i64 {
    for number in 0..count {
        etcd.put(format!("{prefix}{number}"), "x").await;
    }
    revision(etcd).await
}

#[tokio::test]
async fn the_end_is_reached_past_snapshots_that_are_damaged_or_have_lost_their_record() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    let sidecar = desk.sidecar(&etcd, "--every 2s --keep last=100");
    let chains = || fs::read_dir(desk.path("backups/changes")).map_or(0, Iterator::count);
    let mut round = 0;
    while chains() < 2 {
        desk.await_stored(etcd.put(format!("early{round}"), "x").await);
        round += 1;
        assert!(round < 30, "no second chain: {}", sidecar.output());
    }
    desk.await_stored(fill(&etcd, "later", 5).await);
    stop(sidecar);
    let (names, wanted) = (desk.names(), etcd.dump(0).await);
    let (oldest, newer) = names.split_first().unwrap();

    newer.iter().for_each(|name| desk.truncate(&format!("{name}.tar.zst.age")));
    assert_eq!(desk.restore(&format!("{oldest} --at end")).await.dump(0).await, wanted);
    assert_eq!(desk.restore("latest --at end").await.dump(0).await, wanted);
    assert_eq!(desk.offers("latest", "latest-unusable").last(), Some(oldest));

    for name in newer {
        fs::remove_file(desk.path(&format!("backups/{name}.json"))).unwrap();
        // One that was saved just before the stop has no changes that vouch for its revision.
        if !desk.path(&format!("backups/changes/{name}")).exists() {
            fs::remove_file(desk.path(&format!("backups/{name}.tar.zst.age"))).unwrap();
        }
    }
    assert_eq!(desk.restore("latest --at end").await.dump(0).await, wanted);
    desk.refuses("latest", "latest-unusable");
}

#[tokio::test]
async fn an_end_that_the_stores_know_of_and_cannot_give_is_refused() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    let sidecar = desk.sidecar(&etcd, "");
    let reached = etcd.put("first", "1").await;
    desk.await_stored(reached);
    stop(sidecar);
    etcd.member(0).await.compact(fill(&etcd, "unseen", 3).await).await.unwrap();
    let sidecar = desk.sidecar(&etcd, "--keep last=100");
    desk.await_stored(etcd.put("last", "1").await);
    stop(sidecar);
    let names = desk.names();
    let from_oldest = format!("{} --at end", names[0]);
    let offered = desk.offers(&from_oldest, "changes-out-of-reach");
    assert_eq!(desk.restore(&offered[0]).await.dump(0).await, etcd.dump(0).await);

    names[1..].iter().for_each(|name| desk.truncate(&format!("{name}.tar.zst.age")));
    desk.refuses(&from_oldest, "changes-out-of-reach");
    desk.refuses("latest --at end", "changes-out-of-reach");
    assert_eq!(desk.restore(&format!("latest --revision {reached}")).await.dump(0).await.len(), 1);
}

#[tokio::test]
async fn latest_needs_every_store_and_the_newest_snapshot() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    let saved_at = etcd.put("k", "1").await;
    desk.save(&etcd, "older");
    // A file in the place of the folder of changes cannot be listed, even by root.
    fs::create_dir(desk.path("broken")).unwrap();
    fs::write(desk.path("broken/changes"), "").unwrap();
    for words in ["latest", "latest --at end", "older --at end"] {
        desk.refuses(&format!("{words} --from broken"), "latest-unknown");
    }
    desk.refuses("older --from broken", "bump-unknown");
    let (outcome, _) = desk.try_restore(&format!("older --from broken --bump-revision {BUMP}"));
    assert_eq!(outcome.exits(0).json()["new_revision"], saved_at + BUMP);

    etcd.put("k", "2").await;
    desk.save(&etcd, "newer");
    desk.truncate("newer.tar.zst");
    desk.refuses("latest --at end", "latest-unusable");
    desk.keelson("snapshot verify latest --from backups").exits(1).finding("latest-unusable");
    let offered = desk.offers("latest", "latest-unusable");
    assert_eq!(desk.restore(offered.last().unwrap()).await.dump(0).await, etcd.dump(saved_at).await);
}

#[tokio::test]
async fn latest_never_means_an_etcd_that_came_back_empty_and_works_again_after_a_restore() {
    let (desk, mut etcd) = (Desk::new(), Etcd::start().await);
    let sidecar = desk.sidecar(&etcd, "");
    desk.await_stored(fill(&etcd, "old", 30).await);
    let (old, before) = (etcd.dump(0).await, jiff::Timestamp::now());
    stop(sidecar);

    restart_on(&mut etcd, None).await;
    let sidecar = desk.sidecar(&etcd, "--keep last=100");
    desk.await_stored(fill(&etcd, "new", 40).await);
    stop(sidecar);
    etcd.put("newest", "x").await;
    desk.save(&etcd, "passed");

    desk.refuses("latest", "latest-after-wipe");
    desk.refuses("latest --revision 20", "latest-after-wipe");
    for words in ["verify latest", "inspect latest", "rehearse latest --at end", "extract latest -n shop"] {
        desk.keelson(&format!("snapshot {words} --from backups -i key"))
            .exits(1)
            .finding("latest-after-wipe");
    }
    assert_eq!(desk.restore(&format!("latest --at {before}")).await.dump(0).await, old);
    let offered = desk.offers("latest --at end", "latest-after-wipe");
    assert_eq!(desk.restore(&offered[1]).await.dump(0).await, etcd.dump(0).await);

    desk.restore_over(&mut etcd, &offered[0]).await;
    assert_eq!(etcd.dump(0).await, old);
    etcd.put("after", "the restore").await;
    desk.save(&etcd, "restored");
    for words in ["latest", "latest --at end"] {
        assert_eq!(desk.restore(words).await.dump(0).await, etcd.dump(0).await);
    }
}

#[tokio::test]
async fn a_snapshot_can_say_that_etcd_was_started_anew_on_purpose() {
    let (desk, mut etcd) = (Desk::new(), Etcd::start().await);
    fill(&etcd, "old", 30).await;
    desk.save(&etcd, "old");
    restart_on(&mut etcd, None).await;
    etcd.put("new", "1").await;
    desk.save(&etcd, "new");
    let offered = desk.offers("latest", "latest-after-wipe");
    assert_eq!(offered[..2], ["old", "new"]);

    let save = offered[2].strip_prefix("keelson ").unwrap();
    desk.keelson(&format!("{save} --to backups {}", etcd.flags().join(" "))).ok();
    etcd.put("new", "2").await;
    desk.save(&etcd, "next");
    assert_eq!(desk.restore("latest").await.dump(0).await, etcd.dump(0).await);
}

#[tokio::test]
async fn a_time_at_which_nothing_watched_is_refused_with_the_revisions_on_either_side() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    let sidecar = desk.sidecar(&etcd, "");
    let before = etcd.put("k", "watched").await;
    desk.await_stored(before);
    stop(sidecar);
    etcd.put("k", "wanted").await;
    sleep(Duration::from_millis(10)).await;
    let time = jiff::Timestamp::now();
    let after = etcd.put("k", "too late").await;
    let sidecar = desk.sidecar(&etcd, "");
    desk.await_stored(after);
    stop(sidecar);

    let (outcome, target) = desk.try_restore(&format!("latest --at {time}"));
    outcome.exits(1).mentions(&format!("--revision {before}, --revision {after}")).finding("changes-untimed");
    assert!(!target.exists());
}

#[tokio::test]
async fn a_second_restore_starts_above_the_first_on_every_member_or_is_refused() {
    let (desk, mut etcd) = (Desk::new(), Etcd::start().await);
    let saved_at = etcd.put("k", "1").await;
    desk.save(&etcd, "good");
    desk.restore_over(&mut etcd, "good").await;
    etcd.put("k", "2").await;
    desk.save(&etcd, "after");

    let starts_at = |words: &str| desk.try_restore(words).0.exits(0).json()["new_revision"].clone();
    assert_eq!(starts_at("good"), saved_at + 2 * BUMP);
    assert_eq!(starts_at("backups/good.tar.zst"), saved_at + 2 * BUMP);
    desk.refuses(&format!("good --bump-revision {BUMP}"), "bump-too-low");

    let of_two = "good --name a --initial-cluster a=http://127.0.0.1:1,b=http://127.0.0.1:2";
    let enough = format!("--bump-revision {}", 2 * BUMP);
    desk.try_restore(of_two).0.exits(1).mentions(&enough).finding("bump-too-low");
    desk.refuses(&format!("{of_two} --dry-run"), "bump-too-low");
    assert_eq!(starts_at(&format!("{of_two} {enough}")), saved_at + 2 * BUMP);
}

#[tokio::test]
async fn the_alarm_corrupt_is_gone_round_by_latest_and_needs_consent_by_name() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    let sidecar = desk.sidecar(&etcd, "");
    desk.await_stored(etcd.put("k", "1").await);
    stop(sidecar);
    let wanted = etcd.dump(0).await;
    etcd.client().await.alarm(AlarmAction::Activate, AlarmType::Corrupt, None).await.unwrap();
    let (flags, recipient) = (etcd.flags().join(" "), &desk.recipient);
    desk.keelson(&format!("snapshot save --to backups --name alarmed --recipient {recipient} {flags}"))
        .exits(1);

    desk.refuses("latest", "snapshot-had-corrupt");
    let (outcome, target) = desk.try_restore("latest --at end");
    assert!(!outcome.exits(0).json()["snapshot"].as_str().unwrap().contains("alarmed"), "{outcome}");
    assert_eq!(Etcd::builder().data_dir(target).start().await.dump(0).await, wanted);

    let (outcome, target) = desk.try_restore("alarmed");
    let question = outcome.exits(2).finding("consent-needed");
    assert!(question["message"].as_str().unwrap().contains("CORRUPT") && !target.exists(), "{outcome}");
    desk.restore("alarmed --yes").await.put("takes", "writes").await;
}

#[test]
fn the_alarm_corrupt_stops_latest_where_the_record_does_not_tell_it() {
    let desk = Desk::new();
    fs::write(desk.path("backups/alarmed.json"), include_bytes!("format-1/alarmed.json")).unwrap();
    fs::write(desk.path("backups/alarmed.tar.zst"), include_bytes!("format-1/alarmed.tar.zst")).unwrap();
    for words in ["latest --yes", "latest --at end --yes"] {
        desk.refuses(words, "snapshot-had-corrupt");
    }
    desk.keelson("snapshot verify latest --from backups").exits(1).finding("snapshot-had-corrupt");
    desk.try_restore("alarmed").0.exits(2).finding("consent-needed");
}
