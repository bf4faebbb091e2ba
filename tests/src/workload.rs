//! Seeded data in the shape of a Kubernetes cluster's.

use etcd_client::{Client, Txn, TxnOp};
use fastrand::Rng;

const WORDS: [&str; 12] = [
    "api", "web", "cache", "queue", "billing", "search", "auth", "ledger", "report", "gateway", "worker",
    "index",
];
const BASE64: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

/// Writes so many MiB of values: two thirds repetitive JSON, and a third Secrets of random base64, as Helm
/// stores its releases. The database comes out about a fifth larger. Gives the number of keys.
pub async fn fill_etcd(client: &Client, mebibytes: usize) -> usize {
    let (mut client, mut random) = (client.clone(), Rng::with_seed(mebibytes as u64));
    let (mut keys, mut bytes) = (0, 0);
    while bytes < mebibytes << 20 {
        let puts = (keys..keys + 64).map(|number| {
            let (key, value) = object(&mut random, &format!("{mebibytes}-{number}"));
            bytes += value.len();
            TxnOp::put(key, value, None)
        });
        client.txn(Txn::new().and_then(puts.collect::<Vec<_>>())).await.expect("room in etcd");
        keys += 64;
    }
    keys
}

fn object(random: &mut Rng, suffix: &str) -> (String, String) {
    let word = |random: &mut Rng| WORDS[random.usize(..WORDS.len())];
    let (namespace, name) = (format!("team-{}", random.u8(..40)), format!("{}-{suffix}", word(random)));
    let kind = match random.u8(..20) {
        0..10 => "pods",
        10..13 => "configmaps",
        13..18 => "example.io/widgets",
        _ => "secrets",
    };
    let body = if kind == "secrets" {
        let mut release = vec![0; random.usize(2_700..29_300)];
        random.fill(&mut release);
        release.iter_mut().for_each(|byte| *byte = BASE64[usize::from(*byte & 63)]);
        format!(r#""data": {{"release": "{}"}}"#, String::from_utf8_lossy(&release))
    } else {
        let settings = (0..random.u8(5..50)).map(|_| {
            let variable = format!("{}_{}", word(random), word(random)).to_ascii_uppercase();
            let url = format!("http://{}.{namespace}.svc:{}", word(random), random.u16(1024..9999));
            let policy = r#"{"path": "/dev/termination-log", "pull": "IfNotPresent"}"#;
            format!(r#"{{"name": "{variable}", "value": "{url}", "policy": {policy}}}"#)
        });
        format!(r#""spec": [{}]"#, settings.collect::<Vec<_>>().join(", "))
    };
    let metadata =
        format!(r#"{{"name": "{name}", "namespace": "{namespace}", "uid": "{:032x}"}}"#, random.u128(..));
    (format!("/registry/{kind}/{namespace}/{name}"), format!(r#"{{"metadata": {metadata}, {body}}}"#))
}
