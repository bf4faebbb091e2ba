//! `snapshot history`, `snapshot diff` and `--before-deletion-of`.

use std::process::Command;

use keelson_etcd_fixture::Etcd;
use keelson_tests::{Outcome, Running, eventually, free_port, run, tool};
use serde_json::{Value, json};

use super::{Desk, files_under, revision, stop};

/// Each cipher that the API server has.
const ENCRYPTION: &str = "apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources:\n\
    - {resources: [secrets], providers: [{secretbox: {keys: [{name: a, secret: KEY}]}}]}\n\
    - {resources: [configmaps], providers: [{aescbc: {keys: [{name: a, secret: KEY}]}}]}\n\
    - {resources: [serviceaccounts], providers: [{aesgcm: {keys: [{name: a, secret: KEY}]}}]}\n";
const KEY: &str = "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=";
const STORE: &str = "--from backups -i key";
const KEYS: &str = "--encryption-provider-config encryption.yaml";
const WIDGET: &str = "/registry/example.io/widgets/shop/w";

struct Api<'a> {
    desk: &'a Desk,
    flags: String,
    server: Running,
    _certificates: Etcd,
}

impl<'a> Api<'a> {
    async fn start(desk: &'a Desk, etcd: &Etcd) -> Self {
        let (certificates, port) = (Etcd::builder().tls().start().await, free_port());
        let [cert, key, ca] = ["server.crt", "server.key", "ca.crt"]
            .map(|file| certificates.pki().join(file).display().to_string());
        std::fs::write(desk.path("encryption.yaml"), ENCRYPTION.replace("KEY", KEY)).unwrap();
        std::fs::write(desk.path("tokens.csv"), "token,admin,admin,system:masters\n").unwrap();
        let flags = format!(
            "--etcd-servers={} --secure-port={port} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
             --endpoint-reconciler-type=none --tls-cert-file={cert} --tls-private-key-file={key} \
             --token-auth-file=tokens.csv --service-account-issuer=https://test.invalid \
             --service-account-key-file={cert} --service-account-signing-key-file={key} {KEYS}",
            etcd.endpoint(0)
        );
        let server = Running::start(
            Command::new(tool("kube-apiserver")).current_dir(desk.path("")).args(flags.split_whitespace()),
        );
        let flags =
            format!("--server=https://127.0.0.1:{port} --certificate-authority={ca} --token=token -n shop");
        let api = Self { desk, flags, server, _certificates: certificates };
        eventually("the API", 90, || {
            api.kubectl("get --raw /readyz").result().map_err(|why| why + &api.server.output())
        });
        api
    }

    fn kubectl(&self, words: &str) -> Outcome {
        let words = self.flags.split_whitespace().chain(words.split_whitespace());
        run(Command::new(tool("kubectl")).env_clear().current_dir(self.desk.path("")).args(words))
    }

    /// Gives the revision of its last write.
    fn apply(&self, manager: &str, word: &str, colour: &str) -> i64 {
        let named = |name: &str| json!({ "name": name, "namespace": "shop", "labels": { "colour": colour } });
        let objects = json!({ "apiVersion": "v1", "kind": "List", "items": [
            { "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "shop" } },
            { "apiVersion": "v1", "kind": "ServiceAccount", "metadata": named("robot") },
            { "apiVersion": "v1", "kind": "Secret", "metadata": named("login"), "stringData": { "word": word } },
            { "apiVersion": "v1", "kind": "ConfigMap", "metadata": named("paint"), "data": { "colour": colour } },
        ]});
        std::fs::write(self.desk.path("objects.json"), objects.to_string()).unwrap();
        self.kubectl(&format!("apply --validate=false --field-manager={manager} -f objects.json")).ok();
        self.version_of("configmap/paint")
    }

    fn version_of(&self, object: &str) -> i64 {
        self.kubectl(&format!("get {object} -o jsonpath={{.metadata.resourceVersion}}")).ok().parse().unwrap()
    }
}

/// One field of each item, as a JSON array.
fn column(items: &Value, field: &str) -> Value {
    items.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

async fn put_widget(etcd: &Etcd, size: u32) -> i64 {
    let metadata = json!({ "name": "w", "managedFields": [{ "manager": format!("m{size}") }] });
    let widget =
        json!({ "apiVersion": "example.io/v1", "kind": "Widget", "metadata": metadata, "size": size });
    etcd.put(WIDGET, widget.to_string()).await
}

async fn delete_widget(etcd: &Etcd) -> i64 {
    etcd.client().await.delete(WIDGET, None).await.unwrap().header().unwrap().revision()
}

#[tokio::test]
async fn a_deleted_namespace_is_traced_compared_and_brought_back_whole() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    let api = Api::start(&desk, &etcd).await;
    let sidecar = desk.sidecar(&etcd, "");
    let red = api.apply("alice", "hunter2", "red");
    let blue = api.apply("bob", "hunter3", "blue");
    // No controller runs here, so the test empties the namespace as one would.
    api.kubectl("delete namespace/shop --wait=false").ok();
    let began = api.version_of("namespace/shop");
    api.kubectl("delete serviceaccount/robot secret/login configmap/paint").ok();
    stop(sidecar);
    drop(api);

    let history = |words: &str| desk.keelson(&format!("snapshot history {words} {STORE}"));
    for object in ["sa/robot", "secret/login", "cm/paint"] {
        let found = history(&format!("{object} -n shop {KEYS}")).exits(0).json();
        assert_eq!(column(&found["changes"], "action"), json!(["created", "changed", "deleted"]), "{found}");
        assert_eq!(column(&found["changes"], "manager"), json!(["alice", "bob", null]), "{found}");
        assert!(found["changes"][1]["time"].is_string() && found["gaps"] == json!([]), "{found}");
    }
    let sealed = history("cm/paint -n shop");
    sealed.exits(0).finding("object-encrypted");
    assert_eq!(
        [0, 1].map(|place| sealed.json()["changes"][place]["revision"].as_i64()),
        [Some(red), Some(blue)]
    );
    let last =
        history("namespace/shop").exits(0).json()["changes"].as_array().unwrap().last().cloned().unwrap();
    assert_eq!((&last["action"], &last["revision"]), (&json!("deletion-began"), &json!(began)));
    history("cm/paint").exits(1).mentions("configmaps/paint in shop").finding("object-not-found");

    let diff = |words: &str| format!("snapshot diff {words} -n shop {STORE}");
    let emptied = desk.keelson(&diff(&format!("{blue} end"))).exits(0).json();
    assert_eq!(column(&emptied["objects"], "name"), json!(["paint", "shop", "login", "robot"]));
    assert_eq!(column(&emptied["kinds"], "removed"), json!([1, 0, 1, 1]));
    let secret = diff(&format!("{red} {blue} secret/login {KEYS}"));
    let (as_json, as_text) = (desk.keelson(&secret), run(&mut desk.command(&secret)));
    as_text.exits(0).mentions("+ data.word: (hidden)").mentions("+ metadata.labels.colour: \"blue\"");
    as_json.exits(0).mentions("last-applied-configuration");
    for outcome in [as_json, as_text] {
        assert!(
            !outcome.to_string().contains("hunter") && !outcome.to_string().contains("aHVudGVy"),
            "{outcome}"
        );
    }
    desk.keelson(&diff(&format!("{red} {blue} secret/login"))).exits(1).finding("object-encrypted");

    let back = desk
        .keelson(&format!("snapshot extract --before-deletion-of ns/shop {STORE} {KEYS}"))
        .exits(0)
        .json();
    assert_eq!(column(&back["items"], "kind"), json!(["Namespace", "ServiceAccount", "Secret", "ConfigMap"]));
    assert_eq!(back["items"][3]["data"]["colour"], "blue");
    let restored = desk.restore("latest --before-deletion-of namespace/shop --bump-revision 0").await;
    assert_eq!(restored.dump(0).await, etcd.dump(began - 1).await);
    desk.refuses("latest --before-deletion-of secret/login -n shop", "object-encrypted");
}

#[tokio::test]
async fn the_last_deletion_is_found_across_chains_and_only_if_there_is_one() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    let mut revisions = vec![put_widget(&etcd, 1).await];
    let sidecar = desk.sidecar(&etcd, "--every 2s --keep last=100");
    revisions.push(put_widget(&etcd, 2).await);
    desk.await_stored(revision(&etcd).await);
    desk.refuses("latest --before-deletion-of widget/w -n shop", "deletion-not-recorded");
    revisions.extend([delete_widget(&etcd).await, put_widget(&etcd, 3).await]);
    let made_again = revision(&etcd).await;
    eventually("a later snapshot", 30, || {
        let list = desk.list();
        let has_it = list["snapshots"].as_array().unwrap().iter().any(|it| it["revision"] == made_again);
        if has_it { Ok(()) } else { Err(list) }
    });
    revisions.extend([put_widget(&etcd, 4).await, delete_widget(&etcd).await, put_widget(&etcd, 5).await]);
    stop(sidecar);

    let found = desk.keelson(&format!("snapshot history widget w -n shop {STORE}")).exits(0).json();
    assert_eq!((column(&found["changes"], "revision"), &found["gaps"]), (json!(revisions), &json!([])));
    assert_eq!(column(&found["changes"], "manager"), json!(["m1", "m2", null, "m3", "m4", null, "m5"]));
    let words = format!("snapshot extract latest --before-deletion-of widget/w -n shop {STORE}");
    assert_eq!(desk.keelson(&words).exits(0).json()["items"][0]["size"], 4);
    assert_eq!(
        desk.try_restore("--before-deletion-of widget/w -n shop").0.exits(0).json()["revision"],
        revisions[4]
    );
    let changed =
        desk.keelson(&format!("snapshot diff {} end widgets {STORE}", revisions[0])).exits(0).json();
    assert_eq!(
        changed["objects"][0]["fields"],
        json!([{ "path": "size", "from": 1, "to": 5, "hidden": false }])
    );
    desk.keelson(&format!("snapshot diff latest end wigdets {STORE}")).exits(1).finding("object-not-found");
    desk.try_restore("latest --before-deletion-of widget/w --at end").0.exits(2).finding("usage");
}

#[tokio::test]
async fn a_deletion_in_a_gap_is_refused_and_the_point_before_the_gap_is_named() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    put_widget(&etcd, 1).await;
    let sidecar = desk.sidecar(&etcd, "");
    delete_widget(&etcd).await;
    let last_seen = put_widget(&etcd, 2).await;
    stop(sidecar);
    delete_widget(&etcd).await;
    desk.save(&etcd, "after");

    let found = desk.keelson(&format!("snapshot history widget/w -n shop {STORE}")).exits(0).json();
    assert_eq!(column(&found["changes"], "action"), json!(["found", "deleted", "created", "gone"]));
    assert_eq!(found["gaps"][0]["from"]["revision"], last_seen);
    run(&mut desk.command(&format!("snapshot history widget/w -n shop {STORE}"))).exits(0).mentions("gap: ");
    let (refused, target) = desk.try_restore("latest --before-deletion-of widget/w -n shop");
    let remedy = refused.exits(1).finding("deletion-in-gap")["remedy"].as_str().unwrap().to_owned();
    assert!(!target.exists());
    assert_eq!(desk.try_restore(remedy.split('`').nth(1).unwrap()).0.exits(0).json()["revision"], last_seen);

    // A damaged segment is a gap too, and hides nothing that lies beyond it.
    files_under(&desk.path("backups/changes")).iter().for_each(|file| std::fs::write(file, "rot").unwrap());
    let damaged = desk.keelson(&format!("snapshot history widget/w -n shop {STORE}"));
    damaged.exits(0).finding("changes-damaged");
    assert_eq!(column(&damaged.json()["changes"], "action"), json!(["found", "gone"]));
}
