use std::path::Path;

use keelson_addons::Sources;
use keelson_core::{Failure, Finding};
use keelson_images::KubernetesVersion;
use keelson_spec::{Cluster, Reading};
use serde_json::json;

use crate::commands::fleet::with_ssh_users;
use crate::session::Session;
use crate::table::table;

pub async fn run(versions: &[KubernetesVersion], session: &Session) -> Result<(), Failure> {
    let (Reading { cluster, nodes, mut findings, .. }, unreadable) = match session.read_config() {
        Ok(bytes) => (with_ssh_users(keelson_spec::read(&bytes, versions), session), Vec::new()),
        Err(failure) => (Reading::default(), failure.findings),
    };
    findings.extend(unreadable);
    let valid = cluster.is_some();
    if let Some(cluster) = cluster {
        findings.extend(inline_addon_faults(cluster).await);
        let events = session.events();
        findings.iter().for_each(|warning| events.warn(warning.clone()));
    }
    session.show(&json!({ "valid": valid, "nodes": nodes, "findings": findings }), || {
        let rows = nodes.iter().map(|node| [node.name.clone(), node.address.clone(), node.roles.join(",")]);
        let listing =
            if nodes.is_empty() { String::new() } else { table(["NAME", "ADDRESS", "ROLES"], rows) + "\n\n" };
        let errors = findings.iter().filter(|finding| finding.is_error()).count();
        format!(
            "{listing}{} is {}. Errors: {errors}. Warnings: {}.",
            session.config_path().display(),
            if valid { "valid" } else { "not valid" },
            findings.len() - errors,
        )
    });
    if valid { Ok(()) } else { Err(Failure::bad_input(findings)) }
}

/// What `up` would refuse in `addons`. They are warnings here, as the file itself is understood.
pub async fn inline_addon_faults(mut cluster: Cluster) -> Vec<Finding> {
    // Without these, nothing is read or fetched.
    cluster.addons.include.clear();
    cluster.addons.charts.clear();
    let faults = keelson_addons::load(&Sources::new(&cluster, Path::new("."))).await.err();
    let warn =
        |fault: Finding| Finding { message: format!("{}; `up` will refuse it", fault.message), ..fault };
    faults.into_iter().flatten().map(warn).map(Finding::into_warning).collect()
}
