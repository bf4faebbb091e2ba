use keelson_core::Failure;
use keelson_spec::Reading;
use serde_json::json;

use crate::session::Session;
use crate::table::table;

pub fn run(versions: &[String], session: &Session) -> Result<(), Failure> {
    let Reading { cluster, nodes, findings } = match session.read_config() {
        Ok(bytes) => keelson_spec::read(&bytes, versions),
        Err(failure) => Reading { cluster: None, nodes: Vec::new(), findings: failure.findings },
    };
    let valid = cluster.is_some();
    if valid {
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
