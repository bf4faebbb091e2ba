//! What lies beside the cluster file: the kubeconfig and the recovery key.

use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keelson_core::node::API_PORT;
use keelson_core::{Code, Failure, Finding, Secret};
use keelson_format::RecoveryKey;
use keelson_plan::access::ADMINS;
use keelson_spec::Role;

use crate::{Site, now};

/// As RKE names it: `kube_config_` and the cluster file's whole name.
pub fn kubeconfig_path(config: &Path) -> PathBuf {
    config.with_file_name(format!("kube_config_{}", config.file_name().unwrap_or_default().to_string_lossy()))
}

pub fn recovery_key_path(config: &Path) -> PathBuf {
    config.with_file_name("recovery.key")
}

pub fn read_recovery_key(config: &Path) -> Result<Option<RecoveryKey>, Finding> {
    let path = recovery_key_path(config);
    match std::fs::read_to_string(&path) {
        Ok(text) => RecoveryKey::parse(&text).map(Some),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(failed("read", &path, &error)),
    }
}

/// Atomically, with mode 0600, and owned by the directory's owner: in the container we are root, and they are not.
pub fn write_private(path: &Path, text: &Secret) -> Result<(), Finding> {
    write_private_bytes(path, format!("{}\n", text.expose().trim_end()).as_bytes())
}

pub(crate) fn write_private_bytes(path: &Path, bytes: &[u8]) -> Result<(), Finding> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let write = || {
        let mut file = tempfile::Builder::new().prefix(".keelson-").tempfile_in(directory)?;
        file.write_all(bytes)?;
        let owner = directory.metadata()?;
        // Only root may give a file away, and anyone else owns it already.
        let _ = std::os::unix::fs::fchown(file.as_file(), Some(owner.uid()), Some(owner.gid()));
        file.as_file().sync_all()?;
        file.persist(path)?;
        std::fs::File::open(directory)?.sync_all()
    };
    write().map_err(|error| failed("write", path, &error))
}

fn failed(doing: &str, path: &Path, error: &std::io::Error) -> Finding {
    Finding::error(Code::LocalFile, format!("cannot {doing} {}", path.display()))
        .caused_by(error)
        .remedy("Check the directory's permissions and free space, and that it is not mounted read-only.")
}

impl Site {
    /// A fresh admin kubeconfig: for `api_address`, or with a context for each control plane.
    pub async fn kubeconfig(&self) -> Result<Secret, Failure> {
        self.check_admins_are_bound().await?;
        let (state, cluster) = (self.standing()?, &self.cluster);
        let url = |host: &str| {
            if host.contains(':') { format!("https://{host}") } else { format!("https://{host}:{API_PORT}") }
        };
        let mut nodes: Vec<_> = cluster.nodes_with(Role::ControlPlane).collect();
        nodes.sort_by_key(|node| !self.machines.contains_key(&node.name));
        let direct = nodes.into_iter().map(|node| {
            let is_loopback = node.address == "localhost"
                || node.address.parse::<std::net::IpAddr>().is_ok_and(|it| it.is_loopback());
            let reachable = self.addresses.get(&node.name).filter(|_| is_loopback).map(ToString::to_string);
            (
                format!("{}-{}", cluster.name, node.name),
                url(&reachable.unwrap_or_else(|| node.address.clone())),
            )
        });
        let mut servers: Vec<_> = direct.collect();
        // The current context has the cluster's name, as in RKE's.
        let first = cluster.api_address.as_deref().map(url).or_else(|| Some(servers.first()?.1.clone()));
        if cluster.api_address.is_some() || servers.len() == 1 {
            servers.clear();
        }
        servers.splice(0..0, first.map(|url| (cluster.name.clone(), url)));
        let admin = state.kubeconfig_user(now()).map_err(Finding::from)?;
        let user = format!("kube-admin-{}", cluster.name);
        Ok(keelson_pki::kubeconfig(&servers, &state.kubernetes_authority.bundle(), &user, &admin))
    }

    /// A kubeconfig that may do nothing must not take the place of one that works. With the API down, neither does.
    async fn check_admins_are_bound(&self) -> Result<(), Finding> {
        let Some(api) = self.ready_api().await.ok().filter(|_| self.cluster.api_server.rbac) else {
            return Ok(());
        };
        let path = format!("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/{ADMINS}");
        let binding =
            api.get(&path).await.map_err(|error| error.finding("read the administrators' binding"))?;
        binding.map(drop).ok_or_else(|| {
            Finding::error(Code::AdminsNotBound, "a new kubeconfig would have no rights, so none was made")
                .evidence(format!("the cluster has no ClusterRoleBinding {ADMINS}"))
                .remedy("Run `keelson up`, which makes it.")
        })
    }

    pub async fn write_kubeconfig(&self) -> Result<PathBuf, Failure> {
        let path = kubeconfig_path(&self.path);
        write_private(&path, &self.kubeconfig().await?)?;
        Ok(path)
    }

    /// Asks for a copy of the recovery key until one has been shown.
    pub(crate) fn recovery_reminder(&self) -> Option<Finding> {
        (!self.state()?.recovery.confirmed).then(|| {
            Finding::warning(Code::RecoveryKeyUnconfirmed, "keep a copy of recovery.key away from these hosts")
                .evidence("it opens this cluster's snapshots, and neither the hosts nor the snapshots hold it")
                .remedy("Store what `keelson recovery-key export` prints, then give it to `keelson recovery-key confirm`.")
        })
    }

    /// Records that a copy of the recovery key exists.
    pub async fn confirm_recovery_key(&mut self, copy: &RecoveryKey) -> Result<(), Failure> {
        let state = self.standing()?;
        if copy.recipient() != state.recovery.recipient {
            return Err(Finding::error(Code::RecoveryKeyMismatch, "that is not this cluster's recovery key")
                .evidence(format!(
                    "it is for {}; the cluster's is for {}",
                    copy.recipient(),
                    state.recovery.recipient
                ))
                .remedy("Give the copy of the recovery.key that the cluster's first `up` wrote.")
                .into());
        }
        self.check_majority()?;
        let confirmed = state.changed(|next| {
            next.recovery.confirmed = true;
            Ok::<_, Finding>(())
        })?;
        self.adopt(confirmed).await?;
        self.write_state().await
    }
}
