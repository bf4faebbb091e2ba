//! `snapshot extract`, checked by a real API server and kubectl.

use std::process::Command;

use keelson_etcd_fixture::Etcd;
use keelson_tests::{Running, eventually, free_port, run, tool};
use serde_json::{Value, json};

use super::Desk;

const ENCRYPTION: &str = "apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources: \
    [{resources: [secrets], providers: [{aescbc: {keys: [{name: a, secret: MDEyMzQ1Njc4OWFiY2RlZg==}]}}]}]";

/// Values that YAML readers take for something else unless they are written with care.
fn awkward() -> Value {
    let values = [
        "yes",
        "n",
        "0644",
        "1e3",
        "0x1f",
        "1_000",
        "null",
        "~",
        "",
        " a",
        "a: b",
        "#",
        "x\n",
        "x\n\n",
        " x\ny",
        "\t",
        "12:30",
        "2026-01-02",
        "=",
        "<<",
        "é\u{85}",
        "a\r\nb",
    ];
    let mut data: serde_json::Map<_, _> =
        values.iter().enumerate().map(|(place, value)| (format!("k{place}"), json!(value))).collect();
    data.extend([("on".to_owned(), json!("1")), ("007".to_owned(), json!("2"))]);
    data.into()
}

fn objects() -> Value {
    let named = |name| json!({ "name": name, "namespace": "shop" });
    let pod = json!({ "metadata": { "labels": { "a": "b" } }, "spec": { "restartPolicy": "Never", "containers": [{ "name": "c", "image": "i" }] } });
    json!({ "apiVersion": "v1", "kind": "List", "items": [
        { "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "shop" } },
        { "apiVersion": "v1", "kind": "Secret", "metadata": named("login"), "stringData": { "word": "hunter2" } },
        { "apiVersion": "v1", "kind": "ConfigMap", "metadata": named("odd"), "data": awkward() },
        { "apiVersion": "v1", "kind": "Service", "metadata": named("web"), "spec": { "ports": [{ "port": 80 }] } },
        { "apiVersion": "batch/v1", "kind": "Job", "metadata": named("once"), "spec": { "template": pod } },
    ]})
}

#[tokio::test]
async fn a_deleted_namespace_comes_back_through_kubectl_apply() {
    let (desk, etcd, certificates) = (Desk::new(), Etcd::start().await, Etcd::builder().tls().start().await);
    let (port, pki) = (free_port(), |file| certificates.pki().join(file).display().to_string());
    let write = |name, text: &str| std::fs::write(desk.path(name), text).unwrap();
    write("encryption.yaml", ENCRYPTION);
    write("tokens.csv", "token,admin,admin,system:masters\n");
    write("objects.json", &objects().to_string());
    let (cert, key) = (pki("server.crt"), pki("server.key"));
    let flags = format!(
        "--etcd-servers={} --secure-port={port} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
         --endpoint-reconciler-type=none --tls-cert-file={cert} --tls-private-key-file={key} --token-auth-file=tokens.csv \
         --service-account-issuer=https://test.invalid --service-account-key-file={cert} \
         --service-account-signing-key-file={key} --encryption-provider-config=encryption.yaml",
        etcd.endpoint(0)
    );
    let api = Running::start(
        Command::new(tool("kube-apiserver")).current_dir(desk.path("")).args(flags.split_whitespace()),
    );
    let kubectl = |words: &str| {
        let words = format!(
            "--server=https://127.0.0.1:{port} --certificate-authority={} --token=token -n shop {words}",
            pki("ca.crt")
        );
        run(Command::new(tool("kubectl"))
            .env_clear()
            .current_dir(desk.path(""))
            .args(words.split_whitespace()))
    };
    eventually("the API", 90, || kubectl("get --raw /readyz").result().map_err(|why| why + &api.output()));
    kubectl("create --validate=false -f objects.json").ok();
    let widget =
        json!({ "apiVersion": "example.io/v1", "kind": "Widget", "metadata": { "name": "w", "uid": "u" } });
    etcd.put("/registry/example.io/widgets/other/w", widget.to_string()).await;
    desk.save(&etcd, "bare");
    desk.keelson(&format!("snapshot save --to backups --include encryption.yaml {}", etcd.flags()[0])).ok();
    kubectl("delete secret/login configmap/odd service/web job/once").ok();

    write(
        "back.yaml",
        &run(&mut desk.command("snapshot extract latest --from backups --namespace shop")).exits(0).stdout,
    );
    kubectl("apply --validate=false -f back.yaml").ok();
    assert_eq!(kubectl("get configmap/odd -o json").json()["data"], awkward());
    assert_eq!(kubectl("get secret/login -o jsonpath={.data.word}").ok(), "aHVudGVyMg==");
    kubectl("get service/web job/once").ok();

    let one = desk.keelson("snapshot extract bare widget/w -n other --from backups").exits(0).json();
    assert_eq!(one["items"][0]["metadata"], json!({ "name": "w" }));
    desk.keelson("snapshot extract bare secret login -n shop --from backups")
        .exits(1)
        .finding("object-encrypted");
    desk.keelson("snapshot extract bare cm/odd --from backups")
        .exits(1)
        .mentions("configmaps/odd in shop")
        .finding("object-not-found");
}

#[tokio::test]
async fn a_kind_comes_whole_and_a_namespace_names_what_it_leaves_out() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    for (name, owner) in [("parent", None), ("child", Some("parent")), ("orphan", Some("elsewhere"))] {
        let owners =
            Vec::from_iter(owner.map(|name| json!({ "controller": true, "kind": "Widget", "name": name })));
        let metadata = json!({ "name": name, "namespace": "shop", "ownerReferences": owners });
        let widget = json!({ "apiVersion": "example.io/v1", "kind": "Widget", "metadata": metadata });
        etcd.put(format!("/registry/example.io/widgets/shop/{name}"), widget.to_string()).await;
    }
    desk.save(&etcd, "all");
    let names = |list: Value| {
        Vec::from_iter(list["items"].as_array().unwrap().iter().map(|it| it["metadata"]["name"].clone()))
    };
    let kind = desk.keelson("snapshot extract all widgets -n shop --from backups");
    assert_eq!(names(kind.exits(0).json()), ["child", "orphan", "parent"]);
    let namespace = desk.keelson("snapshot extract all -n shop --from backups");
    assert_eq!(names(namespace.exits(0).json()), ["orphan", "parent"]);
    assert_eq!(namespace.finding("objects-left-out")["evidence"], "Widget/child, made by Widget/parent");
}
