//! Which Kubernetes version runs, and which changes of it are allowed.

use keelson_core::{Code, Finding};
use keelson_images::SystemImages;

use crate::State;

fn numbers(version: &str) -> Vec<u32> {
    version.split('.').map_while(|part| part.parse().ok()).collect()
}

pub fn is_older(version: &str, than: &str) -> bool {
    numbers(version) < numbers(than)
}

/// Whether `version` is what the file's `1.34` or `1.34.3` asks for.
fn satisfies(version: &str, asked: &str) -> bool {
    numbers(version).starts_with(&numbers(asked))
}

/// The images to run. `at_hand` are the bundles', the preferred first.
pub fn choose(
    asked: Option<&str>,
    state: Option<&State>,
    at_hand: &[SystemImages],
) -> Result<SystemImages, Finding> {
    let recorded =
        || state.into_iter().flat_map(|state| [Some(&state.images), state.upgrading_from.as_ref()]).flatten();
    // A running version that satisfies the file stays, though a bundle has a later patch.
    let version = (recorded().chain(at_hand))
        .map(|images| images.kubernetes.as_str())
        .find(|version| asked.is_none_or(|asked| satisfies(version, asked)));
    let chosen = at_hand.iter().chain(recorded()).find(|images| Some(images.kubernetes.as_str()) == version);
    let Some(chosen) = chosen else {
        return Err(not_at_hand(asked, recorded().chain(at_hand)));
    };
    if let Some(state) = state {
        check_skew(state, &chosen.kubernetes)?;
    }
    Ok(chosen.clone())
}

fn not_at_hand<'a>(asked: Option<&str>, known: impl Iterator<Item = &'a SystemImages>) -> Finding {
    let known: std::collections::BTreeSet<_> = known.map(|images| images.kubernetes.as_str()).collect();
    let finding = Finding::error(
        Code::VersionNotAtHand,
        match asked {
            Some(asked) => format!("no bundle at hand carries Kubernetes {asked}"),
            None => "there are no system images to install".to_owned(),
        },
    );
    match Vec::from_iter(known).join(", ") {
        known if known.is_empty() => finding
            .evidence("this binary has no bundle")
            .remedy("Run the keelson image, or give --bundle FILE."),
        known => finding
            .evidence(format!("at hand: {known}"))
            .remedy(format!("Set kubernetes_version to one of {known}, or give --bundle FILE.")),
    }
}

fn check_skew(state: &State, to: &str) -> Result<(), Finding> {
    let refuse = |from: &str, why: &str, remedy: &str| {
        Err(Finding::error(Code::VersionSkew, format!("cannot go from Kubernetes {from} to {to}"))
            .evidence(why)
            .remedy(remedy))
    };
    let from = &state.images.kubernetes;
    if let Some(before) = &state.upgrading_from {
        return match to == from || to == before.kubernetes {
            true => Ok(()),
            false => {
                refuse(&before.kubernetes, &format!("the change to {from} is unfinished"), "Finish it first.")
            }
        };
    }
    let (old, new) = (numbers(from), numbers(to));
    match (old.first() == new.first(), old.get(1), new.get(1)) {
        (true, Some(old), Some(new)) if new == old || *new == old + 1 => Ok(()),
        (true, old, new) if new < old => refuse(
            from,
            "an older API server may not read what a newer one stored",
            "Keep this version, or restore a snapshot from before the upgrade.",
        ),
        _ => refuse(
            from,
            "Kubernetes moves one minor version at a time",
            "Upgrade through each minor version.",
        ),
    }
}
