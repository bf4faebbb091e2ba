//! Recurring snapshots, from RKE's two generations of keys and keelson's own.

use std::time::Duration;

use croner::parser::{CronParser, Seconds, Year};
use keelson_core::{Code, Finding};

use super::names;
use crate::cursor::At;
use crate::model::*;
use crate::protection::SNAPSHOTS_IN_S3;
use crate::report::{Edit, Report, is_placeholder};

const HOUR: Duration = Duration::from_secs(3600);
const DEFAULT_AGE: Duration = Duration::from_secs(72 * 3600);
/// The interval by which RKE turns `backup_config.retention` into an age, when the file gives none.
const RKE_INTERVAL: Duration = Duration::from_secs(12 * 3600);
/// Longer spans mean "for ever", and would overflow arithmetic on clocks.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

pub(super) fn backup(etcd: &At, report: &mut Report) -> Option<Backup> {
    let at = etcd.get("backup_config");
    if !is_enabled(&etcd.get("snapshot"), &at.get("enabled"), report) {
        let has_bucket = at.get("s3backupconfig.bucket_name").is_set();
        let why = "Recurring snapshots are switched off, so nothing is uploaded.";
        if has_bucket && at.get("enabled").is_set() {
            report.ignored(&at.get("s3backupconfig"), why);
        } else if has_bucket {
            // The older key switches off a block that does not say so itself.
            let remedy =
                "Remove `snapshot: false`. To go without snapshots, set `backup_config.enabled: false`.";
            report.not_given(&at.get("s3backupconfig"), SNAPSHOTS_IN_S3, why, remedy);
            let note = "Removed, so snapshots are taken and go to the bucket that the file names.";
            report.fix(&etcd.get("snapshot"), Edit::Remove, note);
        }
        return None;
    }
    let cron = at.get("cron");
    let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).build();
    if let Some(Err(error)) = cron.text().map(|text| parser.parse(text)) {
        report.invalid_because(&cron, "five cron fields, such as `0 */6 * * *`", error.to_string());
    }
    exclusive(&at.get("interval"), &at.get("interval_hours"), report);
    exclusive(&cron, &at.get("interval").or(at.get("interval_hours")), report);
    exclusive(&at.get("keep"), &at.get("retention"), report);
    let hours = at.get("interval_hours").number().map(|hours| HOUR.saturating_mul(hours));
    let interval = at.get("interval").duration().or(hours).or(etcd.get("creation").duration());
    if interval.is_some_and(|interval| interval < Duration::from_secs(1)) {
        report.invalid(&at.get("interval").or(etcd.get("creation")), "a second or more");
    }
    let every = interval.filter(|_| !cron.is_set()).unwrap_or(HOUR).min(CENTURY);
    let within = |age: Duration| Retention { within: Some(age.min(CENTURY)), ..Retention::default() };
    let retention = keep(&at.get("keep")).unwrap_or_else(|| match at.get("retention").number() {
        Some(count) if cron.is_set() => Retention { last: Some(count), ..Retention::default() },
        Some(count) => within(interval.unwrap_or(RKE_INTERVAL).saturating_mul(count)),
        None => within(etcd.get("retention").duration().unwrap_or(DEFAULT_AGE.max(every * 6))),
    });
    let directory = names::host_path(&at.get("directory"), report);
    if directory.as_deref() == Some("") {
        report.invalid(&at.get("directory"), "a directory other than `/`");
    }
    let encrypt = at.get("encryption").text() != Some("none");
    if !encrypt {
        exclusive(&at.get("encryption"), &at.get("recipients"), report);
    }
    Some(Backup {
        every,
        cron: cron.string(),
        directory,
        s3: s3(&at.get("s3backupconfig"), &retention, report),
        retention,
        recipients: recipients(&at.get("recipients"), report),
        encrypt,
        record_changes: at.get("record_changes").flag().unwrap_or(true),
    })
}

/// RKE obeys `snapshot` and Rancher `backup_config.enabled`. In doubt, snapshots are taken.
fn is_enabled(old: &At, new: &At, report: &mut Report) -> bool {
    match (old.flag(), new.flag()) {
        (Some(first), Some(second)) if first != second => {
            let (off, on) = if first { (new, old) } else { (old, new) };
            report.ignored(off, &format!("Snapshots are taken, because `{}` is `true`.", on.name()));
            true
        }
        (first, second) => first.or(second).unwrap_or(true),
    }
}

fn exclusive(first: &At, second: &At, report: &mut Report) {
    if first.is_set() && second.is_set() {
        report.add(
            Finding::error(
                Code::ConfigConflict,
                format!("`{}` and `{}` exclude each other", first.name(), second.name()),
            )
            .line(first.line.max(second.line))
            .evidence(format!("they are on lines {} and {}", first.line, second.line))
            .remedy("Keep one of them."),
        );
    }
}

fn keep(at: &At) -> Option<Retention> {
    at.is_set().then(|| Retention {
        last: at.get("last").number(),
        within: at.get("within").duration(),
        hourly: at.get("hourly").number(),
        daily: at.get("daily").number(),
        weekly: at.get("weekly").number(),
    })
}

#[expect(deprecated, reason = "the recovery key is X25519, and age does not mix that with post-quantum keys")]
fn recipients(at: &At, report: &mut Report) -> Vec<String> {
    let is_key = |text: &str| text.parse::<age::x25519::Recipient>().is_ok();
    for recipient in at.items().iter().filter(|at| at.text().is_some_and(|text| !is_key(text))) {
        // Not quoted: a likely mistake is to give the secret key.
        let evidence = "it is another kind of key, or was not copied whole";
        report.invalid_because(recipient, "an X25519 age public key, which starts with `age1`", evidence);
    }
    at.strings()
}

fn s3(at: &At, local: &Retention, report: &mut Report) -> Option<S3> {
    if !at.is_set() || at.is_faulty() {
        return None;
    }
    let bucket = at.get("bucket_name");
    // Rancher's forms fill in these two for everyone, with Amazon's values.
    if at.entries().iter().all(|(key, _)| ["endpoint", "region"].contains(key)) {
        let why = "It names no bucket, so nothing is uploaded.";
        if at.get("endpoint").text().is_some_and(|endpoint| !endpoint.contains("amazonaws.com")) {
            report.not_given(at, SNAPSHOTS_IN_S3, why, "Add `bucket_name`, or remove the block.");
            report.fix(at, Edit::Remove, format!("Given up: {SNAPSHOTS_IN_S3}. {why}"));
        } else {
            report.warn_ignored(at, why);
            report.fix(at, Edit::Remove, "Removed. It names no bucket.");
        }
        return None;
    }
    report.require(&bucket, "Name the bucket that snapshots go to.");
    if bucket.text().is_some_and(|name| !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)))
    {
        report.invalid(&bucket, "a bucket's name alone, with any path in `folder`");
    }
    let folder = at.get("folder").text().unwrap_or_default().trim_matches('/');
    if folder.split('/').any(|part| part == ".." || part == ".") {
        report.invalid(&at.get("folder"), "a prefix without `.` or `..`");
    }
    let region = at.get("region");
    if region.text().is_some_and(|name| is_placeholder(name) || name.contains([' ', '/'])) {
        report.invalid(&region, "a region such as `eu-west-1`");
    }
    let (access, secret) = (at.get("access_key"), at.get("secret_key"));
    if access.is_set() || secret.is_set() {
        for key in [&access, &secret] {
            report.require(key, "Give both keys, or neither to use the instance's role.");
        }
    }
    let (mode, kms_key) = (at.get("server_side_encryption"), at.get("kms_key_id"));
    if mode.text() == Some("AES256") {
        exclusive(&mode, &kms_key, report);
    }
    Some(S3 {
        bucket: bucket.string()?,
        folder: folder.to_owned(),
        endpoint: endpoint(&at.get("endpoint"), report),
        region: region.string(),
        keys: access.secret().zip(secret.secret()),
        custom_ca: names::certificates(&at.get("custom_ca"), report),
        path_style: at.get("path_style").flag(),
        server_side_encryption: mode.string().or(kms_key.is_set().then(|| "aws:kms".into())),
        kms_key_id: kms_key.string(),
        retention: keep(&at.get("keep")).unwrap_or_else(|| local.clone()),
    })
}

fn endpoint(at: &At, report: &mut Report) -> Option<String> {
    let text = at.text()?.trim_end_matches('/').to_ascii_lowercase();
    let (scheme, host) = text.split_once("://").unwrap_or(("https", &text));
    if !["http", "https"].contains(&scheme) || !names::is_host_and_port(host) {
        report.invalid(at, "`host[:port]`, after `http://` if it has no TLS");
    }
    (host != "s3.amazonaws.com").then(|| format!("{scheme}://{host}"))
}
