//! One suite for every kind of store.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use keelson_core::Secret;
use keelson_format::{Origin, Record, Summary, naming};
use keelson_tests::{Fault, Minio, Relay};

use super::*;
use crate::owed::Sparing;
use crate::{catalog, prune};

type Open<'a> = &'a dyn Fn(&str) -> Arc<dyn Store>;

fn bucket(endpoint: String, prefix: &str) -> Arc<dyn Store> {
    let keys = Some((Secret::new(Minio::ACCESS_KEY), Secret::new(Minio::SECRET_KEY)));
    let settings =
        S3Settings { endpoint: Some(endpoint), region: Some("us-east-1".into()), keys, ..Default::default() };
    Address::parse(&format!("s3://{}/{prefix}", Minio::BUCKET)).unwrap().open(&settings).unwrap()
}

/// More than two parts of a multipart upload, and different all along.
fn large() -> Bytes {
    let mut bytes = vec![0; (13 << 20) + 5];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes.into()
}

async fn names(store: &dyn Store, folder: &str) -> Vec<String> {
    store.list(folder).await.unwrap().into_iter().map(|object| object.name).collect()
}

async fn objects_are_whole_or_absent(store: &dyn Store) {
    assert_eq!(names(store, "").await, [""; 0]);
    assert_eq!(store.get_bytes("a", 9).await, Ok(None));
    assert_eq!(store.delete("a").await, Ok(()));
    let odd = "2024-05-01T12:00:00+02:00 %41&é";
    for (name, bytes) in [("a", Bytes::new()), (odd, "odd".into()), ("f/g/h", "deep".into()), ("a", large())]
    {
        store.put_bytes(name, bytes.clone()).await.unwrap();
        assert!(store.get_bytes(name, 1 << 30).await.unwrap().unwrap() == bytes, "{name}");
    }
    for (name, bytes) in [("a", Bytes::from("short")), ("a", large().slice(1..)), ("b", large())] {
        let broken = stream::iter([Ok(bytes), Err(io::Error::other("cut"))]).boxed();
        assert!(store.put(name, broken).await.is_err());
    }
    assert!(store.get_bytes("a", 1 << 30).await.unwrap().unwrap() == large());
    assert_eq!(names(store, "").await, [odd, "a"]);
    assert_eq!(names(store, "f").await, ["f/g/h"]);
    assert_eq!(store.get_bytes("a", 9).await.unwrap_err().code.as_str(), "object-too-large");
    assert_eq!(store.put_bytes("../a", "").await.unwrap_err().code.as_str(), "store-invalid");
    for name in [odd, "a", "f/g/h"] {
        store.delete(name).await.unwrap();
    }
    assert_eq!([names(store, "").await, names(store, "f").await].concat(), [""; 0]);
}

async fn of_several_writers_of_a_name_one_succeeds(store: &dyn Store) {
    for (name, bytes) in [("small", Bytes::from("0123456789")), ("large", large())] {
        let (one, other) = (bytes.slice(1..), bytes.slice(..bytes.len() - 1));
        let outcomes = tokio::join!(
            store.create(name, body_of(one.clone())),
            store.create(name, body_of(other.clone()))
        );
        let winner = match outcomes {
            (Ok(Creation::Done), Ok(Creation::NameTaken)) => one,
            (Ok(Creation::NameTaken), Ok(Creation::Done)) => other,
            outcomes => panic!("{name}: {outcomes:?}"),
        };
        assert_eq!(store.create(name, body_of(bytes)).await, Ok(Creation::NameTaken));
        assert!(store.get_bytes(name, 1 << 30).await.unwrap().unwrap() == winner, "{name}");
        store.delete(name).await.unwrap();
    }
}

async fn add(store: &dyn Store, second: i64, origin: Origin, cluster_id: &str) {
    let created = Timestamp::from_second(second).unwrap();
    let name = naming::generate(created, origin, cluster_id);
    let summary = Summary { name, created, origin, cluster_id: cluster_id.into(), ..Summary::default() };
    let record = Record { format: 1, summary, size: 1, encrypted: false, owed_to: Vec::new() };
    store.put_bytes(&record.archive(), "x").await.unwrap();
    catalog::write_record(store, &record).await.unwrap();
}

async fn seconds(store: Arc<dyn Store>) -> Vec<i64> {
    let records = catalog::list(store.as_ref()).await.unwrap().records;
    records.iter().map(|record| record.summary.created.as_second()).collect()
}

async fn each_cluster_lists_and_prunes_exactly_its_own(open: Open<'_>) {
    let a = open("a");
    // These sort first, so every snapshot lies beyond the first page of a listing.
    let filler = stream::iter(0..1001).map(|number| {
        let a = a.clone();
        async move { a.put_bytes(&format!("0-{number}"), "").await }
    });
    filler.buffer_unordered(16).try_collect::<()>().await.unwrap();
    for (prefix, first) in [("a/", 10), ("a/b", 20), ("ab", 30)] {
        for second in first..first + 3 {
            add(open(prefix).as_ref(), second, Origin::Scheduled, "ours").await;
        }
    }
    add(a.as_ref(), 1, Origin::Manual, "ours").await;
    add(a.as_ref(), 2, Origin::Scheduled, "theirs").await;
    add(a.as_ref(), 3, Origin::Scheduled, "theirs").await;

    let listing = catalog::list(a.as_ref()).await.unwrap();
    assert_eq!((listing.records.len(), listing.unlisted.len()), (6, 1001));
    let (rules, now) = ("last=1".parse().unwrap(), Timestamp::from_second(1_000_000).unwrap());
    let pruning = prune::plan(a.as_ref(), &listing, "ours", &rules, Sparing::EveryDebt, now).await.unwrap();
    prune::apply(&pruning, a.as_ref()).await.unwrap();
    assert_eq!(seconds(open("a/")).await, [1, 2, 3, 12]);
    assert_eq!(seconds(open("a/b")).await, [20, 21, 22]);
    assert_eq!(seconds(open("ab")).await, [30, 31, 32]);
    assert_eq!(names(a.as_ref(), "").await.len(), 1001 + 2 * 4);

    let newest = listing.records.last().unwrap().archive();
    a.put_bytes(&newest, "longer").await.unwrap();
    let listing = catalog::list(a.as_ref()).await.unwrap();
    assert_eq!((listing.records.len(), listing.warnings[0].code.as_str()), (3, "record-unusable"));
}

async fn suite(open: Open<'_>) {
    objects_are_whole_or_absent(open("objects").as_ref()).await;
    of_several_writers_of_a_name_one_succeeds(open("objects").as_ref()).await;
    each_cluster_lists_and_prunes_exactly_its_own(open).await;
}

#[tokio::test]
async fn a_directory_is_a_store() {
    let top = tempfile::tempdir().unwrap();
    suite(&|prefix| Arc::new(Directory::new(top.path().join(prefix)))).await;
    let left = std::fs::read_dir(top.path().join("objects")).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(left.filter(|path| path.is_file()).count(), 0);
}

#[tokio::test]
async fn a_bucket_is_a_store() {
    let minio = Minio::start();
    suite(&|prefix| bucket(minio.endpoint(), prefix)).await;
    assert_eq!(minio.open_uploads(), 0);
    assert!(!minio.keys().iter().any(|key| key.starts_with("objects")));

    bucket(minio.endpoint(), "").put_bytes("large", large()).await.unwrap();
    let breaking = Relay::to(&minio.address(), Fault::Cut(5 << 20));
    let resumed = bucket(breaking.url(), "").get_bytes("large", 1 << 30).await.unwrap().unwrap();
    assert!(resumed == large(), "a download goes on where it broke off");
}
