use std::path::PathBuf;
use std::time::Duration;

use keelson_cluster::users::{self, User};
use keelson_cluster::{Access, Fleet, files, kubeconfig};
use keelson_core::{Failure, Secret};
use keelson_plan::state::ADMIN_LIFETIME;
use serde_json::{Value, json};

use super::fleet;
use super::maintenance::duration;
use crate::mounts;
use crate::session::Session;

const DAY: i64 = 86_400;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Print it, credentials and all, and write no file
    #[arg(long)]
    print: bool,
    /// For this person, as NAME.kubeconfig. It has only the rights that bindings give to the user or the groups
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// A group of that user's; may be repeated
    #[arg(long, requires = "user")]
    group: Vec<String>,
    /// Also give that user this ClusterRole in all namespaces, such as view, edit or cluster-admin
    #[arg(long, requires = "user", value_name = "ROLE")]
    cluster_role: Option<String>,
    /// As break-glass.kubeconfig, with every right whatever the bindings say. It cannot be revoked
    #[arg(long, conflicts_with = "user")]
    break_glass: bool,
    /// How long it lasts [default: 365d for the administrator, 30d for a user, 1d to break glass]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    valid_for: Option<Duration>,
    /// Have the API servers refuse this user. The first administrator is kube-admin
    #[arg(long, value_name = "NAME", conflicts_with_all = ["print", "user", "break_glass", "valid_for"])]
    revoke: Option<String>,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    args.user.iter().chain(&args.revoke).try_for_each(|name| users::check_name(name))?;
    args.user.as_deref().map_or(Ok(()), users::check_is_personal)?;
    users::check_groups(&args.group)?;
    if let Some(user) = &args.revoke {
        return revoke(user, session).await;
    } else if args.print {
        let kubeconfig = issue(args, session).await?;
        let parsed: Value = serde_json::from_str(kubeconfig.expose()).unwrap_or_default();
        session.show(&json!({ "kubeconfig": parsed }), || kubeconfig.expose().to_owned());
    } else {
        let path = write(args, session).await?;
        session.show(&json!({"path": path.to_string_lossy()}), || path.display().to_string());
    }
    Ok(())
}

pub async fn write_administrators(session: &Session) -> Result<PathBuf, Failure> {
    write(&Args::default(), session).await
}

async fn write(args: &Args, session: &Session) -> Result<PathBuf, Failure> {
    mounts::check_output(session.directory()).map_err(Failure::bad_input)?;
    let path = match args.user.as_deref().or(args.break_glass.then_some("break-glass")) {
        Some(name) => session.config_path().with_file_name(format!("{name}.kubeconfig")),
        None => files::kubeconfig_path(session.config_path()),
    };
    files::write_private(&path, &issue(args, session).await?)?;
    Ok(path)
}

async fn issue(args: &Args, session: &Session) -> Result<Secret, Failure> {
    let lifetime =
        |usual| args.valid_for.map_or(usual, |span| i64::try_from(span.as_secs()).unwrap_or(i64::MAX));
    let fleet: Fleet = fleet::open(session, Access::Read).await?;
    let issued = match &args.user {
        Some(name) => {
            let user = User { name, groups: &args.group, cluster_role: args.cluster_role.as_deref() };
            Box::pin(users::admit(&fleet, &user, lifetime(30 * DAY))).await
        }
        None if args.break_glass => users::break_glass(&fleet, lifetime(DAY)).await,
        None => kubeconfig::for_administrator(&fleet, lifetime(ADMIN_LIFETIME)).await,
    };
    fleet.close().await;
    issued
}

async fn revoke(user: &str, session: &Session) -> Result<(), Failure> {
    mounts::check_output(session.directory()).map_err(Failure::bad_input)?;
    let mut fleet = fleet::open(session, Access::Change("kubeconfig --revoke")).await?;
    let outcome = Box::pin(users::revoke(&mut fleet, user, &session.agreement())).await;
    let administrator = fleet.state().map(|state| state.administrator()).unwrap_or_default();
    fleet.close().await;
    outcome?;
    let path = files::kubeconfig_path(session.config_path());
    session.show(&json!({"revoked": user, "administrator": administrator}), || {
        format!("The API servers refuse {user}. {} is for {administrator}.", path.display())
    });
    Ok(())
}
