//! The flags that name stores and say how to reach S3.

use std::path::PathBuf;
use std::sync::Arc;

use keelson_backup::Destination;
use keelson_backup::store::{Address, S3Settings, Store};
use keelson_cluster::{Access, Fleet, snapshots};
use keelson_core::{Code, Failure, Finding};
use keelson_format::MacKey;

use super::usage;
use crate::commands::etcd::EtcdFlags;
use crate::commands::fleet;
use crate::mounts;
use crate::session::Session;

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "S3 (keys come from AWS_* variables, a profile or a role)")]
pub struct S3Flags {
    /// The server, if not AWS; http:// for one without TLS [env: AWS_ENDPOINT_URL]
    #[arg(long, value_name = "URL")]
    s3_endpoint: Option<String>,
    /// [env: AWS_REGION] [default: us-east-1]
    #[arg(long, value_name = "NAME")]
    s3_region: Option<String>,
    /// An authority to trust besides the system's [env: AWS_CA_BUNDLE]
    #[arg(long, value_name = "FILE")]
    s3_ca: Option<PathBuf>,
    /// Where the bucket's name goes in a URL [default: found from the endpoint]
    #[arg(long, value_name = "STYLE", value_parser = ["path", "virtual"])]
    s3_addressing: Option<String>,
    /// Server-side encryption: AES256 or aws:kms
    #[arg(long, value_name = "KIND")]
    s3_sse: Option<String>,
    /// The key for aws:kms
    #[arg(long, value_name = "ID")]
    s3_kms_key_id: Option<String>,
}

impl S3Flags {
    /// For one address: the flags, then the cluster file if it names the same bucket, then the variables.
    pub fn settings(&self, address: &Address, session: &Session) -> Result<S3Settings, Failure> {
        let Address::S3 { bucket, .. } = address else { return Ok(S3Settings::default()) };
        let cluster = session.read_config().ok().and_then(|file| {
            crate::commands::fleet::with_ssh_users(keelson_spec::read_leniently(&file), session).cluster
        });
        let s3 = cluster.and_then(|cluster| cluster.backup?.s3);
        let file = s3.filter(|s3| s3.bucket == *bucket).map(|s3| snapshots::s3_settings(&s3));
        let read = |path: &PathBuf| {
            mounts::check_input(path)?;
            keelson_core::text::read(path).map_err(|error| {
                Finding::error(Code::S3SettingsInvalid, format!("cannot read {}", path.display()))
                    .caused_by(&error)
                    .remedy("Give a readable PEM file as --s3-ca.")
            })
        };
        let flags = S3Settings {
            endpoint: self.s3_endpoint.clone(),
            region: self.s3_region.clone(),
            keys: None,
            custom_ca: self.s3_ca.as_ref().map(read).transpose().map_err(Failure::bad_input)?,
            path_style: self.s3_addressing.as_ref().map(|style| style == "path"),
            server_side_encryption: self.s3_sse.clone(),
            kms_key_id: self.s3_kms_key_id.clone(),
        };
        flags.completed_by(file).map_err(Failure::bad_input)
    }

    /// Opens STORE arguments, each once. `check` is shown every directory among them.
    pub fn open(
        &self,
        arguments: &[String],
        check: impl Fn(&std::path::Path) -> Result<(), Finding>,
        session: &Session,
    ) -> Result<Vec<Destination>, Failure> {
        let mut destinations: Vec<Destination> = Vec::new();
        for argument in arguments {
            let address = Address::parse(argument).map_err(Failure::bad_input)?;
            if let Address::Directory(path) = &address {
                check(path).map_err(Failure::bad_input)?;
            }
            let store = address.open(&self.settings(&address, session)?).map_err(Failure::bad_input)?;
            if destinations.iter().all(|known| known.store.location() != store.location()) {
                destinations.push(Destination::new(store));
            }
        }
        Ok(destinations)
    }
}

#[derive(clap::Args, Clone, Default)]
pub struct StoreFlags {
    /// A directory or s3://bucket/prefix; may be repeated [default: the cluster file's stores]
    #[arg(long, value_name = "STORE")]
    pub from: Vec<String>,
    /// Whose snapshots are meant, where a store holds several clusters'
    #[arg(long, value_name = "ID")]
    pub cluster_id: Option<String>,
    #[command(flatten)]
    pub s3: S3Flags,
}

/// The stores to work on, and what is known of the cluster that they belong to.
#[derive(Default)]
pub struct Stores {
    pub destinations: Vec<Destination>,
    pub cluster_id: Option<String>,
    pub mac_key: Option<MacKey>,
    /// Why some of the cluster's stores are not among `destinations`.
    pub missing: Vec<Finding>,
}

impl Stores {
    /// They keep the fleet's probes running, unless it is closed.
    pub fn of_fleet(fleet: &Fleet) -> Result<Self, Failure> {
        Ok(Self {
            destinations: snapshots::reachable_stores(fleet)?,
            missing: snapshots::stores_out_of_reach(fleet),
            cluster_id: fleet.state().map(|state| state.cluster_id.clone()),
            mac_key: fleet.state().map(|state| MacKey::new(&state.recovery.mac_key)),
        })
    }

    /// Whatever has become of the hosts, the bucket can still be read.
    async fn of_cluster(session: &Session) -> Result<Self, Failure> {
        let (_, cluster) = fleet::read_cluster(session)?;
        match (fleet::open(session, Access::Read).await, snapshots::bucket(&cluster)?) {
            (Ok(fleet), _) => Self::of_fleet(&fleet),
            (Err(failure), None) => Err(failure),
            (Err(failure), Some(bucket)) => {
                failure.findings.iter().for_each(|finding| session.events().warn(finding.clone()));
                Ok(Self { destinations: vec![bucket], missing: failure.findings, ..Self::default() })
            }
        }
    }

    pub fn all(&self) -> Vec<Arc<dyn Store>> {
        self.destinations.iter().map(|destination| destination.store.clone()).collect()
    }
}

impl StoreFlags {
    /// Those of `--from`, or else the cluster's.
    pub async fn open(&self, session: &Session) -> Result<Stores, Failure> {
        if self.from.is_empty() && session.config_path().exists() {
            let stores = Stores::of_cluster(session).await?;
            return Ok(Stores { cluster_id: self.cluster_id.clone().or(stores.cluster_id), ..stores });
        }
        if self.from.is_empty() {
            let missing = format!("there is no {}", session.config_path().display());
            return Err(usage(
                "no store is given",
                missing,
                "Give --from DIRECTORY or --from s3://bucket/prefix.",
            ));
        }
        let exists = |path: &std::path::Path| {
            mounts::check_input(path)?;
            std::fs::read_dir(path).map(drop).map_err(|error| {
                Finding::error(Code::StoreUnreadable, format!("cannot read {}", path.display()))
                    .caused_by(&error)
                    .remedy("Give a directory that holds snapshots as --from.")
            })
        };
        let destinations = self.s3.open(&self.from, exists, session)?;
        Ok(Stores { destinations, cluster_id: self.cluster_id.clone(), ..Stores::default() })
    }
}

/// The ID under which the snapshots of the etcd that the flags name are kept.
pub async fn cluster_id_of(etcd: &EtcdFlags) -> Result<Option<String>, Failure> {
    let Some(connection) = etcd.connection()? else { return Ok(None) };
    let (member, _) = connection.member_with_quorum().await?;
    Ok(Some(format!("{:x}", member.status().await?.cluster_id)))
}
