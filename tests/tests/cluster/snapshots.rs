//! The sidecar from the image: beside someone else's etcd, and then as `up` runs it.

use keelson_etcd_fixture::Etcd;
use keelson_tests::{EVERY_ROLE, Host, Lab, cluster_file, eventually, run};
use serde_json::{Value, json};

const SECRET_KEY: &str = "not-a-real-secret";
const ETCD: &str = "--endpoints https://127.0.0.1:2379 \
    --cacert /pki/etcd/ca.crt --cert /pki/etcd/client.crt --key /pki/etcd/client.key";

#[tokio::test]
async fn snapshots_beside_another_etcd_and_of_our_own_cluster() {
    let (lab, [host]) = Lab::start(["node1:loaded"]);
    host.sh(&format!(
        "mkdir -p /var/lib/minio/bucket
        MINIO_ROOT_USER=tester MINIO_ROOT_PASSWORD={SECRET_KEY} MINIO_UPDATE=off MINIO_BROWSER=off \
          /lab/tools/minio server --address 127.0.0.1:9000 /var/lib/minio >/var/log/minio.log 2>&1 </dev/null &"
    ));
    lab.step("the documented command, beside an etcd with TLS");
    start_foreign_etcd(&host, &Etcd::builder().tls().start().await);
    eventually("MinIO", 60, || host.try_sh("curl -sf 127.0.0.1:9000/minio/health/cluster").result());
    beside_another_etcd(&host);
    lab.step("a full disk");
    a_full_disk_costs_no_snapshot(&host);
    host.sh("kill -9 $(cat /run/etcd.pid) && docker rm -f sidecar && rm -r /etc/kubernetes");
    lab.step("our own cluster");
    own_cluster(&host);
}

fn start_foreign_etcd(host: &Host, lender_of_certificates: &Etcd) {
    for file in ["ca.crt", "server.crt", "server.key", "client.crt", "client.key"] {
        let pem = std::fs::read(lender_of_certificates.pki().join(file)).unwrap();
        host.write(&format!("/etc/kubernetes/pki/etcd/{file}"), pem);
    }
    host.sh("cd /etc/kubernetes/pki/etcd
        /lab/tools/etcd --data-dir /var/lib/foreign --client-cert-auth --trusted-ca-file ca.crt \
          --cert-file server.crt --key-file server.key --listen-client-urls https://127.0.0.1:2379 \
          --advertise-client-urls https://127.0.0.1:2379 >/var/log/etcd.log 2>&1 </dev/null &
        echo $! >/run/etcd.pid");
}

fn beside_another_etcd(host: &Host) {
    let key = run(&mut std::process::Command::new("age-keygen")).ok();
    let recipient = key.lines().find_map(|line| line.strip_prefix("# public key: ")).unwrap();
    host.write("my.key", &key);
    let variables =
        "AWS_ENDPOINT_URL=http://127.0.0.1:9000\nAWS_REGION=us-east-1\nAWS_EC2_METADATA_DISABLED=true";
    host.write(
        "s3.env",
        format!("{variables}\nAWS_ACCESS_KEY_ID=tester\nAWS_SECRET_ACCESS_KEY={SECRET_KEY}\n"),
    );
    host.sh(&format!(
        "docker run --name sidecar -d --restart=always --net=host --env-file s3.env -v /backups:/backups \
           -v /etc/kubernetes/pki:/pki:ro keelson snapshot schedule {ETCD} \
           --include /pki --recipient {recipient} --to /backups --to s3://bucket/prod"
    ));
    eventually("a first snapshot", 30, || {
        host.try_sh("ls /backups/*.json /var/lib/minio/bucket/prod/*.json").result()
    });
    let verify =
        "snapshot verify latest --from /backups --from s3://bucket/prod --identity my.key --output json";
    let verified =
        host.spawn_keelson("--env-file s3.env -v /backups:/backups", verify).finish().exits(0).json();
    assert_eq!((length(&verified["locations"]), length(&verified["files"])), (2, 5));
    assert_eq!(
        host.sh("docker stop sidecar >/dev/null && docker inspect -f '{{.State.ExitCode}}' sidecar"),
        "0"
    );
}

fn a_full_disk_costs_no_snapshot(host: &Host) {
    host.sh("mkdir /small && mount -t tmpfs -o size=256k tmpfs /small && cp /backups/*.json /backups/*.age /small");
    let before = host.sh("cd /small && ls -A | xargs sha256sum");
    host.sh("head -c 1M /dev/urandom >/etc/kubernetes/pki/large");
    let save = format!("snapshot save {ETCD} --include /pki --to /small --output json");
    let saving =
        |mounts| host.spawn_keelson(&format!("-v /etc/kubernetes/pki:/pki:ro {mounts}"), &save).finish();
    saving("-v /small:/small").exits(1).finding("store-full");
    assert_eq!(host.sh("cd /small && ls -A | xargs sha256sum"), before);
    saving("").exits(2).finding("output-not-mounted");
}

fn own_cluster(host: &Host) {
    let bucket = format!(
        "{{endpoint: 'http://127.0.0.1:9000', region: us-east-1, bucket_name: bucket, folder: own, \
          access_key: tester, secret_key: {SECRET_KEY}, keep: {{last: 1}}}}"
    );
    let backup = format!("services: {{etcd: {{backup_config: {{s3backupconfig: {bucket}}}}}}}\n");
    host.up(&(cluster_file(&[(host, EVERY_ROLE)]) + &backup));
    let snapshot = |words: &str| host.keelson(&format!("snapshot {words} --output json")).exits(0).json();
    let metric = |line: &str| {
        let look = format!("curl -s {}:2382/metrics | grep '^{line}'", host.address);
        eventually(line, 30, || host.try_sh(&look).result());
    };
    metric("keelson_snapshot_size_bytes{store=\"s3://bucket/own\"}");
    metric("keelson_recovery_key_confirmed 0");
    metric("keelson_certificate_days_left");
    let shown = host.sh("docker inspect keelson-snapshots && docker logs keelson-snapshots 2>&1");
    assert!(!shown.contains(SECRET_KEY) && !shown.contains("PRIVATE KEY"));

    let saved = snapshot("save --name by-hand");
    let on_host = "node1:/var/lib/keelson/snapshots/by-hand.tar.zst";
    assert_eq!(saved["locations"], json!([on_host, "s3://bucket/own/by-hand.tar.zst.age"]));
    let verified = snapshot("verify by-hand");
    assert_eq!(
        (&verified["locations"], &verified["authenticity"]),
        (&saved["locations"], &json!("authentic"))
    );

    host.keelson("recovery-key confirm recovery.key").exits(0);
    metric("keelson_recovery_key_confirmed 1");
    let holds_the_state = "cd /var/lib/keelson && newest=$(ls snapshots/*-scheduled-*.tar.zst | tail -n 1)
        tar --zstd -xOf $newest state.json | cmp - state/state.json
        ls /var/lib/minio/bucket/own/$(basename $newest .tar.zst).json";
    eventually("a snapshot of the changed state", 30, || host.try_sh(holds_the_state).result());
    let kinds = snapshot("inspect s3://bucket/own/latest")["kinds"].to_string();
    assert!(kinds.contains("\"nodes\"") && kinds.contains("\"clusterroles\""), "{kinds}");

    snapshot("prune --keep last=1 --yes");
    let listed = snapshot("list")["snapshots"].clone();
    assert_eq!((length(&listed), &listed[0]["name"]), (2, &json!("by-hand")), "{listed}");
    assert_eq!(length(&listed[1]["locations"]), 2);
}

fn length(list: &Value) -> usize {
    list.as_array().unwrap().len()
}
