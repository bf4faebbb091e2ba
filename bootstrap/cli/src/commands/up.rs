use std::path::{Path, PathBuf};
use std::time::Duration;

use keelson_airgap::{Bundle, PublicKey};
use keelson_cluster::timeline::{self, Phase, Timeline};
use keelson_cluster::{Access, Fleet, files, up};
use keelson_core::{Code, Failure, Finding, Secret};
use keelson_host::Host;
use serde_json::json;

use super::{fleet, preview};
use crate::session::Session;
use crate::table::table;
use crate::{mounts, output};

const TRACE: output::Kind = output::Kind { name: "trace", code: Code::Usage, recognises: timeline::is_trace };

#[derive(clap::Args)]
pub struct Args {
    /// Print the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// First write a cluster file for this host alone
    #[arg(long)]
    single_node: bool,
    /// Write each step's time on each host to this file, for Perfetto
    #[arg(long, value_name = "FILE", conflicts_with = "dry_run")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    bundles: Bundles,
}

#[derive(clap::Args)]
pub struct Bundles {
    /// A bundle of images, preferred to the appliance's own
    #[arg(long, value_name = "FILE")]
    bundle: Vec<PathBuf>,
    /// The minisign key, or its file, that every --bundle must be signed with
    #[arg(long, value_name = "KEY", requires = "bundle")]
    public_key: Option<String>,
}

impl Bundles {
    /// Every byte is checked before any host is touched.
    pub fn verified(&self) -> Result<Vec<Bundle>, Failure> {
        let key = self.public_key.as_deref().map(PublicKey::read).transpose().map_err(Failure::bad_input)?;
        let open = |path: &PathBuf| {
            mounts::check_input(path).map_err(Failure::bad_input)?;
            let bundle = Bundle::open(path)?;
            bundle.verify(key.as_ref())?;
            Ok(bundle)
        };
        let bundles = self.bundle.iter().map(open).collect::<Result<Vec<_>, Failure>>()?;
        Bundle::check_agreement(&bundles).map_err(Failure::bad_input)?;
        Ok(bundles)
    }
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    if !args.dry_run {
        mounts::check_output(session.directory()).map_err(Failure::bad_input)?;
    }
    if let Some(path) = &args.trace {
        output::check(path, &TRACE).map_err(Failure::bad_input)?;
    }
    let new_file = if args.single_node { single_node_file(session).await? } else { None };
    if let Some(text) = new_file.as_ref().filter(|_| !args.dry_run) {
        files::write_private(session.config_path(), &Secret::new(text))?;
    }
    let file = new_file.map_or_else(|| session.read_config(), |text| Ok(text.into_bytes()))?;
    let access = if args.dry_run { Access::Preview } else { Access::Change("up") };
    let mut fleet = fleet::open_file(file, session, access, args.bundles.verified()?).await?;
    let outcome =
        if args.dry_run { dry_run(&mut fleet, session).await } else { change(&mut fleet, session).await };
    if let Some(path) = &args.trace
        && let Err(unwritten) = write_trace(path, &fleet.timeline)
    {
        session.events().warn(unwritten);
    }
    fleet.close().await;
    outcome
}

fn write_trace(path: &Path, timeline: &Timeline) -> Result<(), Finding> {
    // The run may have put the recovery key or the kubeconfig there.
    output::check(path, &TRACE)?;
    files::write_private(path, &Secret::new(timeline.trace().to_string()))
}

/// Of a run that was long enough to wonder about.
fn summary(timeline: &Timeline) -> String {
    const LONG: Duration = Duration::from_secs(15);
    const COLUMNS: f64 = 40.0;
    let total = timeline.elapsed();
    let column = |time: Duration| (time.div_duration_f64(total) * COLUMNS) as usize;
    let row = |Phase { name, began, ended }| {
        let bar = " ".repeat(column(began)) + &"#".repeat((column(ended) - column(began)).max(1));
        [name.to_owned(), format!("{:.1} s", (ended - began).as_secs_f64()), format!("|{bar}")]
    };
    if total < LONG {
        return String::new();
    }
    table(["PHASE", "TOOK", "WHEN"], timeline.phases().into_iter().map(row))
}

async fn dry_run(fleet: &mut Fleet, session: &Session) -> Result<(), Failure> {
    preview::show(Box::pin(up::dry_run(fleet, &[])).await?, session)
}

async fn change(fleet: &mut Fleet, session: &Session) -> Result<(), Failure> {
    Box::pin(up::up(fleet, &[], &session.agreement())).await?;
    session.note(&summary(&fleet.timeline));
    let (state, kubeconfig) = (fleet.standing()?, files::kubeconfig_path(session.config_path()));
    let (name, version, nodes) = (&state.cluster_name, &state.images.kubernetes, fleet.cluster.nodes.len());
    let result = json!({"name": name, "kubernetes_version": version, "nodes": nodes, "kubeconfig": kubeconfig.to_string_lossy()});
    session.show(&result, || {
        let plural = if nodes == 1 { "" } else { "s" };
        format!(
            "Cluster {name} is up: Kubernetes {version} on {nodes} node{plural}. Its kubeconfig is {}.",
            kubeconfig.display()
        )
    });
    Ok(())
}

/// A cluster file for this host alone. `None` if there is one already, so that the same command can be run again.
async fn single_node_file(session: &Session) -> Result<Option<String>, Failure> {
    let path = session.config_path();
    if path.exists() {
        return match fleet::read_cluster(session)?.1.nodes.len() {
            1 => Ok(None),
            count => Err(Failure::bad_input(
                Finding::error(Code::Usage, format!("--single-node would overwrite {}", path.display()))
                    .evidence(format!("it lists {count} nodes"))
                    .remedy("Leave out --single-node, or use another directory."),
            )),
        };
    }
    // Docker's name for its host. This process may be in a container, with a name of its own.
    let hostname = Host::local(keelson_spec::DEFAULT_DOCKER_SOCKET).await?.name().to_lowercase();
    let name = hostname.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    let name = Some(name.trim_matches(['-', '.'])).filter(|name| !name.is_empty()).unwrap_or("node");
    let text = format!(
        "nodes:\n  - address: 127.0.0.1 # this host; give its own address before you add others\n    \
         hostname_override: \"{name}\"\n    role: [controlplane, etcd, worker]\n"
    );
    Ok(Some(text))
}
