//! `check` and `doctor`.

use std::path::{Path, PathBuf};

use keelson_cluster::Access;
use keelson_cluster::doctor::{self, Examination};
use keelson_core::{Code, Failure, Finding};
use serde_json::json;

use super::fleet;
use super::version::parts_table;
use crate::output;
use crate::session::Session;
use crate::table::table;

const REPORT: output::Kind =
    output::Kind { name: "report", code: Code::ReportPath, recognises: doctor::is_report };

#[derive(clap::Args)]
pub struct Args {
    /// Also write a support archive (.tar.gz) with logs and settings, and without secrets
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

pub async fn check(session: &Session) -> Result<(), Failure> {
    // It listens on the components' ports, so it must not meet a run that is starting them.
    let fleet = fleet::open(session, Access::Change("check")).await?;
    let examination = Box::pin(doctor::check(&fleet)).await;
    fleet.close().await;
    conclude(session, examination, None)
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    if let Some(path) = &args.report {
        output::check(path, &REPORT).map_err(Failure::bad_input)?;
    }
    let fleet = fleet::open(session, Access::Read).await?;
    let mut examination = Box::pin(doctor::doctor(&fleet)).await;
    let mut report = args.report.as_deref();
    if let Some(path) = report
        && let Err(finding) = Box::pin(doctor::write_report(&fleet, &examination, path)).await
    {
        examination.findings.push(finding);
        report = None;
    }
    fleet.close().await;
    conclude(session, examination, report)
}

fn conclude(session: &Session, examination: Examination, report: Option<&Path>) -> Result<(), Failure> {
    let Examination { checks, parts, findings } = examination;
    let (errors, warnings): (Vec<_>, Vec<_>) = findings.into_iter().partition(Finding::is_error);
    warnings.into_iter().for_each(|warning| session.events().warn(warning));
    session.show(
        &json!({"healthy": errors.is_empty(), "checks": checks, "parts": parts, "report": report.map(Path::to_string_lossy)}),
        || {
            let rows = checks
                .iter()
                .map(|check| [check.name.to_owned(), check.state.to_owned(), check.detail.clone()]);
            let sections = [
                Some(table(["CHECK", "STATE", "DETAIL"], rows)),
                (!parts.is_empty()).then(|| parts_table(&parts)),
                report.map(|path| format!("Wrote {}. Read it before you share it.", path.display())),
            ];
            Vec::from_iter(sections.iter().flatten().map(|text| text.trim_end())).join("\n\n")
        },
    );
    if errors.is_empty() { Ok(()) } else { Err(errors.into()) }
}
