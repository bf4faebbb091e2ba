use keelson_backup::open;
use keelson_core::{Failure, units};
use keelson_format::{Authenticity, Unpack, Verified};
use serde_json::{Value, json};

use super::printable;
use super::source::SnapshotArgs;
use crate::session::Session;

/// Every copy is read: a good one in one store says nothing of the others.
pub async fn run(args: &SnapshotArgs, session: &Session) -> Result<(), Failure> {
    let stores = args.open_stores(session).await?;
    let keyring = args.keyring(&stores, session)?;
    let (mut first, mut good, mut refusals) = (None, Vec::new(), Vec::new());
    for copy in args.locate(&stores, session).await? {
        session.events().status(format!("verifying {}", copy.location()));
        match open(&copy, &keyring, Unpack::Temporary).await {
            Ok(verified) => {
                first.get_or_insert_with(|| (facts(&verified), describe(&verified)));
                good.push(verified.location);
            }
            Err(finding) => refusals.push(finding),
        }
    }
    let (mut result, text) = first.unwrap_or_else(|| (json!({}), String::new()));
    result["valid"] = refusals.is_empty().into();
    result["locations"] = json!(good);
    session.show(&result, || {
        good.iter().map(|location| format!("verified {location}\n")).collect::<String>() + &text
    });
    if refusals.is_empty() { Ok(()) } else { Err(refusals.into()) }
}

/// The manifest's summary, if there is one, and what was found in the file itself.
pub(super) fn facts(snapshot: &Verified) -> Value {
    let mut facts = snapshot.manifest.as_ref().map_or_else(|| json!({}), |manifest| json!(manifest.summary));
    facts["revision"] = snapshot.contents.revision.into();
    facts["form"] = json!(snapshot.form);
    facts["encrypted"] = snapshot.encrypted.into();
    facts["authenticity"] = json!(snapshot.authenticity);
    facts["files"] = snapshot.files.iter().map(|file| file.path.as_str()).collect();
    facts
}

pub(super) fn describe(snapshot: &Verified) -> String {
    let mut lines = vec![
        ("Form", format!("{}{}", snapshot.form, if snapshot.encrypted { ", encrypted" } else { "" })),
        ("Revision", snapshot.contents.revision.to_string()),
        ("Database", units::bytes(snapshot.database.size())),
    ];
    if let Some(summary) = snapshot.manifest.as_ref().map(|manifest| &manifest.summary) {
        lines.push(("Made", format!("{:.0}, {}", summary.created, summary.origin)));
        let name = summary.cluster_name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        lines.push(("Cluster", format!("{}{name}", summary.cluster_id)));
        lines.push(("etcd", summary.etcd_version.clone()));
        lines.extend(summary.kubernetes_version.clone().map(|version| ("Kubernetes", version)));
    }
    let mac = match snapshot.authenticity {
        Authenticity::Authentic => "made with the cluster's recovery key",
        Authenticity::UnknownKey => "not checked: the recovery key that made it is not in hand",
        Authenticity::Unsigned => "none",
    };
    lines.extend([("MAC", mac.to_owned()), ("Other files", snapshot.files.len().to_string())]);
    lines
        .into_iter()
        .map(|(label, value)| format!("{:13}{}\n", format!("{label}:"), printable(&value)))
        .collect()
}
