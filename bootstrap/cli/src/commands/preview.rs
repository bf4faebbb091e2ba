//! What a dry run prints.

use keelson_cluster::Preview;
use keelson_core::Failure;
use serde_json::{Value, json};

use crate::session::Session;

/// Fails if the command itself would not get all the way.
pub fn show(preview: Preview, session: &Session) -> Result<(), Failure> {
    show_after(json!({}), "", preview, session)
}

/// The same, after these fields or this text.
pub fn show_after(mut result: Value, text: &str, preview: Preview, session: &Session) -> Result<(), Failure> {
    let Preview { steps, later, consents, obstacles } = preview;
    let described = steps.iter().map(|step| {
        let mut fields = json!(step);
        fields["description"] = step.to_string().into();
        fields
    });
    (result["steps"], result["later"], result["needs_consent"]) =
        (described.collect(), json!(later), json!(consents));
    session.show(&result, || {
        let later = later.iter().map(|what| format!("then {what}"));
        let consents = consents.iter().map(|what| format!("Needs consent to {what}."));
        let lines: Vec<_> = steps.iter().map(ToString::to_string).chain(later).chain(consents).collect();
        text.to_owned()
            + &if lines.is_empty() { "Nothing would change.".to_owned() } else { lines.join("\n") }
    });
    if obstacles.is_empty() { Ok(()) } else { Err(obstacles.into()) }
}
