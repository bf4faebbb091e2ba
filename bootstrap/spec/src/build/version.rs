//! `kubernetes_version`, against the versions that the bundles at hand carry.

use keelson_core::{Code, Finding};

use crate::cursor::At;
use crate::report::{Edit, Report};

/// The release that keelson is built with. Flags are judged by it when nothing names another.
const BUILT_IN_MINOR: u32 = 34;

pub(super) struct Version {
    pub wanted: Option<String>,
    /// For messages: "Kubernetes 1.34.3".
    pub will_run: String,
    pub minor: u32,
}

pub(super) fn version(at: &At, at_hand: &[String], report: &mut Report) -> Version {
    let asked = at.text().and_then(numbers);
    if at.text().is_some() && asked.is_none() {
        report.invalid(at, "a version such as `1.34`, `1.34.3` or `v1.34.3-rancher1-1`");
    }
    let mut at_hand: Vec<_> = at_hand.iter().filter_map(|version| numbers(version)).collect();
    at_hand.sort();
    at_hand.dedup();
    let mut runs = match &asked {
        Some(asked) if at_hand.is_empty() => Some(asked),
        Some(asked) => at_hand.iter().rfind(|version| version.starts_with(asked)),
        None => at_hand.last(),
    };
    if let (Some(asked), None, Some(newest)) = (&asked, runs, at_hand.last()) {
        let choices = at_hand.iter().map(|version| dotted(version)).collect::<Vec<_>>().join(" or ");
        report.add(
            Finding::error(
                Code::ConfigVersionUnavailable,
                format!("Kubernetes {} is not at hand", dotted(asked)),
            )
            .line(at.line)
            .evidence("no bundle here carries it, and keelson fetches nothing")
            .remedy(format!(
                "Ask for {choices}, or remove the key, as `keelson config migrate` does. Another version \
                     needs its bundle, given with `--bundle`."
            )),
        );
        let note =
            format!("Removed. A new cluster runs Kubernetes {}, not {}.", dotted(newest), dotted(asked));
        report.fix(at, Edit::Remove, note);
        runs = Some(newest);
    }
    Version {
        wanted: asked.as_deref().map(dotted),
        will_run: runs
            .map_or("the bundle's Kubernetes".into(), |runs| format!("Kubernetes {}", dotted(runs))),
        minor: runs.map_or(BUILT_IN_MINOR, |runs| runs[1]),
    }
}

/// Major, minor and perhaps patch, without `v` and RKE's suffix.
fn numbers(text: &str) -> Option<Vec<u32>> {
    let core = text.trim_start_matches(['v', 'V']).split(['-', '+']).next()?.trim_end_matches(".x");
    let numbers: Vec<_> = core.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    (2..=3).contains(&numbers.len()).then_some(numbers)
}

fn dotted(numbers: &[u32]) -> String {
    numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(".")
}
