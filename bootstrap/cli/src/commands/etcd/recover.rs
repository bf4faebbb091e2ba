//! `keelson etcd recover`

use std::io::Write;
use std::path::{Path, PathBuf};

use keelson_backup::Located;
use keelson_backup::restore::{DataDir, Source, WAL};
use keelson_cluster::restore::{Recovered, Terms, recover_quorum};
use keelson_cluster::{Access, Site, snapshots};
use keelson_core::{Code, Consent, Failure, Finding};
use keelson_etcd::{AlarmKind, Cause, Connection, Member, Survey, clear_quota, survey};
use keelson_format::{Keyring, Unpack};
use serde_json::json;

use super::{EtcdFlags, sizes};
use crate::commands::site;
use crate::commands::snapshot::restore::{MemberFlags, show, show_member, tidily};
use crate::commands::up::Bundles;
use crate::mounts;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// Where the copy of another's etcd goes, before anything is changed
    #[arg(long, value_name = "DIR", default_value = ".")]
    copy_to: PathBuf,
    /// Rebuild from this stopped survivor's data directory: one that was restarted without quorum serves nothing
    #[arg(long, value_name = "DIR", requires = "data_dir")]
    from_data_dir: Option<PathBuf>,
    /// That survivor's --wal-dir, if it has one
    #[arg(long, value_name = "DIR", requires = "from_data_dir")]
    wal_dir: Option<PathBuf>,
    /// Give up the last writes, which only that survivor's log has, because the log is lost or damaged
    #[arg(long, requires = "from_data_dir", conflicts_with = "wal_dir")]
    without_wal: bool,
    #[command(flatten)]
    bundles: Bundles,
    #[command(flatten)]
    etcd: EtcdFlags,
    #[command(flatten)]
    member: MemberFlags,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let target = args.member.data_dir()?;
    target.iter().try_for_each(DataDir::check)?;
    if let Some((old, target)) = args.from_data_dir.as_ref().zip(target.as_ref()) {
        mounts::check_input(old).map_err(Failure::bad_input)?;
        let wal = match &args.wal_dir {
            Some(folder) => {
                mounts::check_input(folder).map_err(Failure::bad_input)?;
                std::path::absolute(folder).unwrap_or_else(|_| folder.clone()).display().to_string()
            }
            None => WAL.to_owned(),
        };
        let (wal, events) = ((!args.without_wal).then_some(wal.as_str()), session.events());
        let salvage = target.salvage(old, wal, |alarm| session.confirm(&[alarm.consent()]), &events);
        show_member(&tidily(salvage).await?, session);
        return Ok(());
    }
    match args.etcd.connection()? {
        None if target.is_none() && session.config_path().exists() => {
            let mut site =
                site::open_with(session, Access::Change("etcd recover"), args.bundles.verified()?).await?;
            let outcome = Box::pin(own(&mut site, session)).await;
            site.close().await;
            outcome
        }
        given => {
            Box::pin(other(given.unwrap_or_else(EtcdFlags::local), target, &args.copy_to, session)).await
        }
    }
}

async fn own(site: &mut Site, session: &Session) -> Result<(), Failure> {
    site.standing()?;
    let (agreement, report) = (session.agreement(), |outline: &_| show(outline, false, session));
    if recover_quorum(site, Terms { dry_run: false, agreement: &agreement, report: &report }).await?
        == Recovered::Rebuilt
    {
        return Ok(());
    }
    let connection = site.etcd_connection();
    let seen = survey(&connection).await;
    if !is_full(&seen)? {
        return nothing_to_do(site.etcd_findings(&seen), session);
    }
    session.confirm(&[Consent::DropEtcdHistory])?;
    let copy = snapshots::save(site, None).await?.summary.name;
    make_room(&connection, &copy, session).await
}

async fn other(
    given: Connection,
    target: Option<DataDir>,
    copy_to: &Path,
    session: &Session,
) -> Result<(), Failure> {
    let seen = survey(&given).await;
    seen.mixed_clusters().map_or(Ok(()), Err)?;
    let Some((survivor, status)) = seen.most_advanced() else { return Err(nobody_answers(&seen)) };
    if seen.has_quorum() {
        if !is_full(&seen)? {
            return nothing_to_do(seen.findings(), session);
        }
        session.confirm(&[Consent::DropEtcdHistory])?;
        let copy = copy(&given.member_with_quorum().await?.0, copy_to, session).await?;
        // The alarm comes back unless every member has made room.
        return make_room(&seen.widen(given), &copy.to_string_lossy(), session).await;
    }
    // A member that denies access has said nothing of its quorum.
    if survivor.error.as_ref().is_some_and(|error| !error.is_transient()) {
        return Err(seen.findings().into());
    }
    let Some(target) = target else {
        return Err(Finding::error(Code::EtcdNoQuorum, "etcd has no quorum, and has to be rebuilt")
            .evidence(format!("{} is the most advanced survivor, at revision {}", survivor.endpoint, status.revision))
            .remedy("Run this again with --data-dir NEW_DIRECTORY, --name and --initial-cluster, and start etcd on that.")
            .into());
    };
    let copy = copy(&Member::connect(&survivor.endpoint, &given).await?, copy_to, session).await?;
    let source = Source {
        snapshot: copy.to_string_lossy().into_owned(),
        point: None,
        stores: Vec::new(),
        cluster_id: None,
        s3: Default::default(),
        keyring: Keyring::default(),
    };
    show_member(
        &target.restore(&source, |alarm| session.confirm(&[alarm.consent()]), &session.events()).await?,
        session,
    );
    Ok(())
}

/// Without quorum nobody can log in, and a member that was restarted serves nothing. Only its files are left.
fn nobody_answers(seen: &Survey) -> Failure {
    let errors: Vec<_> = seen.members.iter().filter_map(|report| report.error.as_ref()).collect();
    let is_running = |error: &&keelson_etcd::Error| matches!(error.cause, Cause::NoQuorum | Cause::Silent);
    let way_out = "If a majority is gone for good, stop the survivor, and run this with --from-data-dir ITS_DIRECTORY, \
                   --data-dir NEW_DIRECTORY, --name and --initial-cluster.";
    if errors.iter().all(|error| error.is_transient()) && errors.iter().any(is_running) {
        return Finding::error(Code::EtcdNoQuorum, "etcd has no quorum, and no member says what it holds")
            .evidence(errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))
            .remedy(way_out)
            .into();
    }
    let explain = |error: &&keelson_etcd::Error| {
        let finding = Finding::from((*error).clone());
        let remedy = format!("{} {way_out}", finding.remedy);
        if error.is_transient() { finding.remedy(remedy) } else { finding }
    };
    errors.iter().map(explain).collect::<Vec<_>>().into()
}

/// An error if no member could say.
fn is_full(seen: &Survey) -> Result<bool, Failure> {
    let has_alarm = seen.alarms.iter().any(|alarm| alarm.kind == AlarmKind::NoSpace);
    match has_alarm || (seen.has_quorum() && seen.unanswered.is_empty()) {
        true => Ok(has_alarm),
        false => Err(seen.findings().into()),
    }
}

async fn make_room(connection: &Connection, copy: &str, session: &Session) -> Result<(), Failure> {
    let members = clear_quota(connection, &session.events()).await?;
    let text = || format!("{}\netcd takes writes again. The copy from before is {copy}.", sizes(&members));
    session.show(&json!({ "recovered": "quota", "copy": copy, "members": members }), text);
    Ok(())
}

fn nothing_to_do(findings: Vec<Finding>, session: &Session) -> Result<(), Failure> {
    // Such an etcd has quorum, and yet takes no writes or gives wrong answers.
    if findings.iter().any(|finding| matches!(finding.code, Code::EtcdCorrupt | Code::EtcdDiverged)) {
        return Err(findings.into());
    }
    findings.into_iter().for_each(|finding| session.events().warn(finding));
    session.show(&json!({ "recovered": null }), || {
        "etcd has quorum and room: there is nothing to recover.".to_owned()
    });
    Ok(())
}

/// A bare snapshot, which unlike `snapshot save` needs no quorum. It gets its name once it is verified.
async fn copy(member: &Member, directory: &Path, session: &Session) -> Result<PathBuf, Failure> {
    mounts::check_output(directory).map_err(Failure::bad_input)?;
    let failed = |error: std::io::Error| {
        Finding::error(Code::StoreUnwritable, format!("cannot write a copy to {}", directory.display()))
            .caused_by(&error)
            .remedy("Give a writable directory with room for the database as --copy-to. Nothing was changed.")
    };
    let name = format!("before-recover-{}.db", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ"));
    let path = std::path::absolute(directory.join(name)).map_err(failed)?;
    std::fs::create_dir_all(directory).map_err(failed)?;
    let mut file =
        tempfile::Builder::new().prefix(".keelson-partial-").tempfile_in(directory).map_err(failed)?;
    let mut stream = member.snapshot().await?;
    while let Some(chunk) = stream.next().await? {
        file.write_all(&chunk).map_err(failed)?;
    }
    file.as_file().sync_all().map_err(failed)?;
    keelson_backup::open(&Located::file(file.path()), &Keyring::default(), Unpack::Temporary).await?;
    file.persist(&path).map_err(|error| failed(error.error))?;
    session.events().step(format!("copied {} to {}", member.endpoint(), path.display()));
    Ok(path)
}
