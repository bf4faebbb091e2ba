//! The support archive. Only what is named here goes in, and all of it is scrubbed on the way.

use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use keelson_core::{Code, Finding};
use keelson_plan::{Component, State};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::scrub::{self, Scrubber};
use super::{Examination, PATIENCE};
use crate::api::items;
use crate::{Machine, Site, each, files, verify};

const LOG_LINES: usize = 2000;
const DIRECTORY: &str = "keelson-report";

/// A path in the archive, and its text.
type Entry = (String, String);

/// Writes a `.tar.gz`. What cannot be had is left out, or stands there as the reason why.
pub async fn write_report(site: &Site, examination: &Examination, path: &Path) -> Result<(), Finding> {
    site.events.status("collecting the report");
    let (settings, mut secrets) = scrub::settings(&site.cluster);
    secrets.extend(
        site.state()
            .iter()
            .flat_map(|state| &state.encryption_keys)
            .map(|key| key.secret.expose().to_owned()),
    );
    let about = json!({
        "format": 1,
        "keelson": env!("CARGO_PKG_VERSION"),
        "made": jiff::Timestamp::now().to_string(),
        "cluster": site.state().map(summary),
    });
    let mut entries = vec![
        entry("about.json", &about),
        entry("doctor.json", &json!(examination)),
        ("settings.txt".to_owned(), format!("{settings:#?}\n")),
    ];
    let hosts =
        each(site.machines.values().map(|machine| timeout(PATIENCE, of_host(machine))).collect::<Vec<_>>());
    let (hosts, etcd, api) =
        tokio::join!(hosts, timeout(PATIENCE, of_etcd(site)), timeout(PATIENCE, of_api(site)));
    entries.extend(hosts.into_iter().chain([etcd, api]).flatten().flatten());
    let archive = pack(&entries, &Scrubber::new(secrets)).map_err(|error| {
        Finding::error(Code::Internal, "cannot pack the report")
            .caused_by(&error)
            .remedy("Run `keelson doctor` without --report.")
    })?;
    files::write_private_bytes(path, &archive)
}

/// Whether [`write_report`] wrote this file.
pub fn is_report(path: &Path) -> bool {
    let first_is_ours = || {
        let file = std::fs::File::open(path).ok()?;
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(file));
        let first = archive.entries().ok()?.next()?.ok()?;
        Some(first.path().ok()?.starts_with(DIRECTORY))
    };
    path.is_file() && first_is_ours() == Some(true)
}

fn entry(name: &str, value: &Value) -> Entry {
    (name.to_owned(), format!("{value:#}\n"))
}

fn summary(state: &State) -> Value {
    let certificates = state
        .certificates()
        .map(|(name, it)| json!({"name": name, "serial": it.serial, "not_after": it.not_after}));
    json!({
        "id": state.cluster_id,
        "generation": state.generation,
        "images": state.images,
        "upgrading_from": state.upgrading_from,
        "tuning": state.tuning,
        "nodes": state.nodes,
        "certificates": certificates.collect::<Vec<_>>(),
    })
}

async fn of_host(machine: &Machine) -> Vec<Entry> {
    let place = |file: &str| format!("hosts/{}/{file}", machine.name());
    let mut entries =
        vec![entry(&place("host.json"), &json!({"engine": machine.host.engine(), "facts": machine.facts}))];
    let mut described = Vec::new();
    for component in Component::ALL {
        let name = component.container_name();
        let Ok(Some(life)) = machine.life(&name).await else { continue };
        described.push(json!({
            "name": name, "hash": life.hash, "arguments": life.command, "running": life.running,
            "restarts": life.restarts, "exit_code": life.exit_code, "error": life.error,
        }));
        entries.push((place(&format!("{component}.log")), machine.log_tail(&name, LOG_LINES).await));
    }
    entries.push(entry(&place("containers.json"), &json!(described)));
    if let Ok(report) = timeout(PATIENCE / 2, verify::report(machine, true)).await {
        entries.push(entry(&place("network.json"), &json!(report)));
    }
    entries
}

async fn of_etcd(site: &Site) -> Vec<Entry> {
    vec![("etcd.txt".to_owned(), format!("{:#?}\n", keelson_etcd::survey(&site.etcd_connection()).await))]
}

async fn of_api(site: &Site) -> Vec<Entry> {
    let api = match site.ready_api().await {
        Ok(api) => api,
        Err(reason) => return vec![("api/unavailable.txt".to_owned(), reason)],
    };
    type Pick = fn(&Value) -> Value;
    // Specs and annotations are left out: they hold environments, and whole manifests.
    let lists: [(&str, &str, Pick); 3] = [
        (
            "nodes",
            "/api/v1/nodes",
            |node| json!({"name": node["metadata"]["name"], "labels": node["metadata"]["labels"], "spec": node["spec"], "status": node["status"]}),
        ),
        ("pods", "/api/v1/namespaces/kube-system/pods", |pod| {
            let container = |it: &Value| json!({"name": it["name"], "image": it["image"], "restarts": it["restartCount"], "waiting": it["state"]["waiting"]});
            json!({
                "name": pod["metadata"]["name"], "node": pod["spec"]["nodeName"], "phase": pod["status"]["phase"],
                "conditions": pod["status"]["conditions"],
                "containers": items(&pod["status"]["containerStatuses"]).map(container).collect::<Vec<_>>(),
            })
        }),
        (
            "warnings",
            "/api/v1/events?fieldSelector=type%3DWarning&limit=500",
            |event| json!({"last": event["lastTimestamp"], "object": event["involvedObject"], "reason": event["reason"], "message": event["message"]}),
        ),
    ];
    let mut entries = Vec::new();
    for (name, path, pick) in lists {
        let listed =
            api.list(path).await.map_or_else(|error| error.text.into(), |all| all.iter().map(pick).collect());
        entries.push(entry(&format!("api/{name}.json"), &listed));
    }
    entries
}

fn pack(entries: &[Entry], scrubber: &Scrubber) -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, text) in entries {
        let text = scrubber.scrub(text);
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(crate::now().unsigned_abs());
        archive.append_data(&mut header, format!("{DIRECTORY}/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()
}
