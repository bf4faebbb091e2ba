//! Whether the hosts, and the machine that issues their certificates, agree on the time.

use std::time::Duration;

use keelson_core::{Code, Finding, units};

use super::survey::Survey;

/// etcd complains from one second on.
const NOTICEABLE: Duration = Duration::from_secs(2);
/// Service account tokens are allowed one minute of skew.
const HARMFUL: Duration = Duration::from_secs(60);

/// Milliseconds ahead of our own clock, and how far that may be off.
type Reading = (i128, i128);

pub fn check(surveys: &[Survey]) -> Vec<Finding> {
    let reading = |survey: &Survey| {
        (survey.engine.clock_offset.as_millis(), survey.engine.clock_uncertainty.as_millis())
    };
    let mut all: Vec<Reading> = surveys.iter().map(reading).chain([(0, 0)]).collect();
    all.sort_unstable();
    // The middle one is taken for right; of two, the one nearer to ours.
    let middle = [all[(all.len() - 1) / 2], all[all.len() / 2]];
    let agreed = middle.into_iter().min_by_key(|(offset, _)| offset.abs()).unwrap_or_default();
    let of_hosts = surveys
        .iter()
        .filter_map(|survey| Some(skew("this host's", reading(survey), agreed)?.host(&survey.node.name)));
    skew("the local", (0, 0), agreed).into_iter().chain(of_hosts).collect()
}

fn skew(whose: &str, (offset, doubt): Reading, agreed: Reading) -> Option<Finding> {
    let span = |millis: i128| Duration::from_millis(millis.try_into().unwrap_or(0));
    let (apart, doubt) = (offset - agreed.0, doubt + agreed.1);
    let at_least = span(apart.abs() - doubt);
    let how =
        format!("{} {}", units::duration(span(apart.abs())), if apart > 0 { "ahead" } else { "behind" });
    let finding = Finding::error(Code::ClockSkew, format!("{whose} clock is {how}"))
        .evidence(format!("compared with the middle one of all clocks, give or take {}", units::duration(span(doubt))))
        .remedy("Synchronise the clocks (chrony, systemd-timesyncd). New certificates and tokens are otherwise \"not yet valid\".");
    (at_least > NOTICEABLE).then(|| if at_least > HARMFUL { finding } else { finding.into_warning() })
}
