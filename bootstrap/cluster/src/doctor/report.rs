//! The support archive. Only what is named here goes in, and all of it is scrubbed on the way.

use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Event, Node, Pod};
use keelson_core::{Code, Finding};
use keelson_plan::{Component, State};
use kube::api::ListParams;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::scrub::{self, Scrubber};
use super::{Examination, PATIENCE};
use crate::health::network;
use crate::hosts::{Api, ApiError, Host};
use crate::{Fleet, Machine, each, files};

const LOG_LINES: usize = 2000;
const DIRECTORY: &str = "keelson-report";

/// A path in the archive, and its text.
type Entry = (String, String);

/// Writes a `.tar.gz`. What cannot be had is left out, or stands there as the reason why.
pub async fn write_report(fleet: &Fleet, examination: &Examination, path: &Path) -> Result<(), Finding> {
    fleet.events.status("collecting the report");
    let (settings, mut secrets) = scrub::settings(&fleet.cluster);
    secrets.extend(
        fleet
            .state()
            .iter()
            .flat_map(|state| &state.encryption_keys)
            .map(|key| key.secret.expose().to_owned()),
    );
    let about = json!({
        "format": 1,
        "keelson": env!("CARGO_PKG_VERSION"),
        "made": Timestamp::now().to_string(),
        "cluster": fleet.state().map(summary),
    });
    let mut entries = vec![
        entry("about.json", &about),
        entry("doctor.json", &json!(examination)),
        ("settings.txt".to_owned(), format!("{settings:#?}\n")),
    ];
    let hosts =
        each(fleet.machines.values().map(|machine| timeout(PATIENCE, of_host(machine))).collect::<Vec<_>>());
    let (hosts, etcd, api) =
        tokio::join!(hosts, timeout(PATIENCE, of_etcd(fleet)), timeout(PATIENCE, of_api(fleet)));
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
    first_is_ours() == Some(true)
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
    let mut entries = vec![entry(
        &place("host.json"),
        &json!({"engine": machine.host.connection.engine(), "facts": machine.facts}),
    )];
    let mut described = Vec::new();
    for component in Component::ALL {
        let name = component.container_name();
        let Ok(Some(status)) = machine.host.inspect(&name).await else { continue };
        described.push(json!({
            "name": name, "hash": status.hash(), "arguments": status.arguments, "running": status.running,
            "restarts": status.restarts, "exit_code": status.exit_code, "error": status.error,
        }));
        entries.push((place(&format!("{component}.log")), machine.host.log_tail(&name, LOG_LINES).await));
    }
    entries.push(entry(&place("containers.json"), &json!(described)));
    if let Ok(report) = timeout(PATIENCE / 2, network::report(machine, true)).await {
        entries.push(entry(&place("network.json"), &json!(report)));
    }
    entries
}

async fn of_etcd(fleet: &Fleet) -> Vec<Entry> {
    vec![("etcd.txt".to_owned(), format!("{:#?}\n", keelson_etcd::survey(&fleet.etcd_connection()).await))]
}

async fn of_api(fleet: &Fleet) -> Vec<Entry> {
    let api = match fleet.ready_api().await {
        Ok(api) => api,
        Err(why) => return vec![("api/unavailable.txt".to_owned(), why.reason)],
    };
    let system = ListParams::default().fields("metadata.namespace=kube-system");
    let warnings = ListParams::default().fields("type=Warning").limit(500);
    vec![
        picked("nodes", api.nodes().await, of_node),
        picked("pods", api.list(&system).await, of_pod),
        picked("warnings", api.list(&warnings).await, of_event),
    ]
}

/// Specs and annotations are left out: they hold environments, and whole manifests.
fn picked<K>(name: &str, listed: Result<Vec<K>, ApiError>, pick: fn(&K) -> Value) -> Entry {
    entry(
        &format!("api/{name}.json"),
        &listed.map_or_else(|error| error.text.into(), |all| all.iter().map(pick).collect()),
    )
}

fn of_node(node: &Node) -> Value {
    json!({"name": node.metadata.name, "labels": node.metadata.labels, "spec": node.spec, "status": node.status})
}

fn of_pod(pod: &Pod) -> Value {
    let status = pod.status.clone().unwrap_or_default();
    let container = |it: &ContainerStatus| {
        let waiting = it.state.as_ref().map(|state| &state.waiting);
        json!({"name": it.name, "image": it.image, "restarts": it.restart_count, "waiting": waiting})
    };
    json!({
        "name": pod.metadata.name, "node": pod.spec.as_ref().map(|spec| &spec.node_name), "phase": status.phase,
        "conditions": status.conditions,
        "containers": status.container_statuses.iter().flatten().map(container).collect::<Vec<_>>(),
    })
}

fn of_event(event: &Event) -> Value {
    json!({"last": event.last_timestamp, "object": event.involved_object, "reason": event.reason, "message": event.message})
}

fn pack(entries: &[Entry], scrubber: &Scrubber) -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, text) in entries {
        let text = scrubber.scrub(text);
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, format!("{DIRECTORY}/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()
}
