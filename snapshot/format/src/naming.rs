//! Names of snapshots and of their objects.
//!
//! A generated name is `<time>-<origin>-<cluster tag>-<random>`, such as `20260102T030405Z-scheduled-1a2b3c4d-9f3e`.

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use keelson_core::{Code, Finding};

use crate::Origin;

const PLAIN: &str = ".tar.zst";
const ENCRYPTED: &str = ".tar.zst.age";
const RECORD: &str = ".json";
const TIME: &str = "%Y%m%dT%H%M%SZ";

pub fn generate(created: Timestamp, origin: Origin, cluster_id: &str) -> String {
    format!("{}-{origin}-{}-{:04x}", created.strftime(TIME), tag(cluster_id), fastrand::u16(..))
}

fn tag(cluster_id: &str) -> String {
    hex::encode(&digest(&SHA256, cluster_id.as_bytes()).as_ref()[..4])
}

/// The time, origin and cluster tag of a generated name.
fn parts(name: &str) -> Option<(Timestamp, &str, &str)> {
    let [time, origin, tag, _] = <[&str; 4]>::try_from(name.split('-').collect::<Vec<_>>()).ok()?;
    let time = Timestamp::strptime("%Y%m%dT%H%M%S%z", format!("{}+0000", time.strip_suffix('Z')?)).ok()?;
    Some((time, origin, tag))
}

pub fn is_another_clusters(object: &str, cluster_id: &str) -> bool {
    parts(object).is_some_and(|(_, _, other)| other != tag(cluster_id))
}

/// A generated name is given to one snapshot only, while an operator may choose the same name twice.
pub fn is_generated(name: &str) -> bool {
    parts(name).is_some()
}

/// When a snapshot was made, if its name is a generated one.
pub fn generated_at(name: &str) -> Option<Timestamp> {
    parts(name).map(|(time, ..)| time)
}

/// When a snapshot was made, if its name is that of one of this cluster's scheduled ones.
pub fn scheduled_at(name: &str, cluster_id: &str) -> Option<Timestamp> {
    let (time, origin, found) = parts(name)?;
    (origin == Origin::Scheduled.to_string() && found == tag(cluster_id)).then_some(time)
}

/// Checks a name chosen by the operator.
pub fn check_snapshot_name(name: &str) -> Result<(), Finding> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-+:@".contains(c);
    let why = if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(allowed) {
        "a name starts with a letter or digit, and goes on with those and . _ - + : @"
    } else if name.len() > 200 {
        "a name has at most 200 characters"
    } else if name == "latest" {
        "`latest` stands for the newest snapshot"
    } else if of_archive(name).or(of_record(name)).is_some() {
        "the file's ending is added to the name"
    } else if is_generated(name) {
        "names of this form are generated"
    } else {
        return Ok(());
    };
    Err(Finding::error(Code::SnapshotNameInvalid, format!("{name:?} cannot name a snapshot"))
        .evidence(why)
        .remedy("Choose another, such as before-upgrade, or leave --name out."))
}

pub fn archive(name: &str, encrypted: bool) -> String {
    format!("{name}{}", if encrypted { ENCRYPTED } else { PLAIN })
}

pub fn record(name: &str) -> String {
    format!("{name}{RECORD}")
}

pub fn of_archive(object: &str) -> Option<&str> {
    object.strip_suffix(ENCRYPTED).or_else(|| object.strip_suffix(PLAIN))
}

pub fn of_record(object: &str) -> Option<&str> {
    object.strip_suffix(RECORD)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generated_name_tells_its_time_origin_and_cluster() {
        let time: Timestamp = "2026-01-02T03:04:05Z".parse().unwrap();
        let name = generate(time, Origin::Scheduled, "ours");
        let object = archive(&name, true);
        assert!(object.starts_with("20260102T030405Z-scheduled-"), "{object}");
        assert_eq!(scheduled_at(&name, "ours"), Some(time));
        assert_eq!(scheduled_at(&name, "theirs"), None);
        assert_eq!(scheduled_at(&generate(time, Origin::Manual, "ours"), "ours"), None);
        assert!(is_another_clusters(&object, "theirs") && !is_another_clusters(&object, "ours"));
        assert!(!is_another_clusters("my-own-short-name.tar.zst", "ours"));
    }

    #[test]
    fn a_chosen_name_cannot_leave_the_store_or_pass_for_another() {
        let generated = generate("2026-01-02T03:04:05Z".parse().unwrap(), Origin::Scheduled, "ours");
        for name in ["", "../x", "a/b", ".x", "-x", "latest", "a.json", "a.tar.zst", "a b", &generated] {
            assert!(check_snapshot_name(name).is_err(), "{name}");
        }
        assert_eq!(check_snapshot_name("rke_etcd_snapshot_2024-05-01T12:00:00+02:00"), Ok(()));
    }
}
