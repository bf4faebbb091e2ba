//! What a dry run prints.

use keelson_cluster::Preview;
use keelson_core::Failure;
use serde_json::json;

use crate::session::Session;

/// Fails if the command itself would not get all the way.
pub fn show(preview: Preview, session: &Session) -> Result<(), Failure> {
    let Preview { steps, later, consents, obstacles } = preview;
    let described = steps.iter().map(|step| {
        let mut fields = json!(step);
        fields["description"] = step.to_string().into();
        fields
    });
    let result = json!({"steps": described.collect::<Vec<_>>(), "later": later, "needs_consent": consents});
    session.show(&result, || {
        let later = later.iter().map(|what| format!("then {what}"));
        let consents = consents.iter().map(|what| format!("Needs consent to {what}."));
        let lines: Vec<_> = steps.iter().map(ToString::to_string).chain(later).chain(consents).collect();
        if lines.is_empty() { "Nothing would change.".to_owned() } else { lines.join("\n") }
    });
    if obstacles.is_empty() { Ok(()) } else { Err(obstacles.into()) }
}
