use keelson_core::Failure;
use keelson_images::KubernetesVersion;
use keelson_spec::{Change, Migration};
use serde_json::json;

use super::validate::inline_addon_faults;
use crate::session::{Session, print_line};

pub async fn run(versions: &[KubernetesVersion], session: &Session) -> Result<(), Failure> {
    let Migration { text, changes, mut findings } =
        keelson_spec::migrate(&session.read_config()?, versions).map_err(Failure::bad_input)?;
    if let Some(cluster) = keelson_spec::read(text.expose().as_bytes(), versions).cluster {
        // Their lines would be the new file's, among lines of the old one.
        findings.extend(inline_addon_faults(cluster).await.into_iter().map(|fault| fault.line(None)));
    }
    print_line(std::io::stderr(), &describe(&changes));
    let events = session.events();
    findings.into_iter().for_each(|warning| events.warn(warning));
    session.show(&json!({ "file": text.expose(), "changes": changes }), || text.expose().to_owned());
    Ok(())
}

/// A run of keys with one reason, such as the wizard's forty images, is told once.
fn describe(changes: &[Change]) -> String {
    let describe = |run: &[Change]| match run {
        [Change { line: Some(line), key: Some(key), message }] => format!("line {line}: {key}: {message}"),
        [Change { line: Some(first), key: Some(key), message }, .., Change { line: Some(last), .. }] => {
            format!("lines {first}-{last}: {key} and {} more: {message}", run.len() - 1)
        }
        _ => run.iter().map(|change| change.message.as_str()).collect(),
    };
    if changes.is_empty() {
        return "No key was changed.".into();
    }
    changes.chunk_by(|a, b| a.message == b.message).map(describe).collect::<Vec<_>>().join("\n")
}
