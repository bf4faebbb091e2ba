//! All that is known of one host, as plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use futures::future::try_join_all;
use keelson_core::Finding;
use keelson_core::node::{CNI_CONFIG_DIR, KUBELET_DIR};
use keelson_host::protocol::Port;
use keelson_host::{Disk, Engine, Facts, FsyncLatency};
use keelson_images::KubernetesVersion;
use keelson_plan::Component;
use keelson_spec::{Cluster, Node, Role};

use super::disks::OtherDisks;
use super::firewall::{self, Member, Obstacles};
use super::{Depth, Subject, flag_files, ports, selinux, system};

#[derive(Debug, Clone)]
pub struct Survey {
    pub node: Node,
    pub address: Ipv4Addr,
    pub engine: Engine,
    pub facts: Facts,
    pub installed: BTreeSet<Component>,
    pub kubernetes: Option<KubernetesVersion>,
    pub measured: Measured,
}

#[derive(Debug, Clone, Default)]
pub struct Measured {
    pub kubelet_disk: Option<Disk>,
    /// Holds etcd's data and the pods' images.
    pub data_disk: Option<Disk>,
    pub other_disks: OtherDisks,
    pub fsync: Option<FsyncLatency>,
    pub missing_modules: Vec<String>,
    pub cni_files: Vec<String>,
    pub lookups: Vec<Lookup>,
    /// Of the ports that are needed and taken.
    pub port_owners: BTreeMap<Port, String>,
    /// Of the host's paths that flags name.
    pub missing_files: BTreeSet<String>,
    pub obstacles: Obstacles,
    pub unmet_by_selinux: Vec<selinux::Need>,
}

/// What one of this host's names resolves to on some host.
#[derive(Debug, Clone)]
pub struct Lookup {
    pub name: String,
    pub on: String,
    pub addresses: Vec<Ipv4Addr>,
}

impl Survey {
    pub fn of(subject: &Subject) -> Self {
        Self {
            node: subject.node.clone(),
            address: subject.address,
            engine: subject.host.engine().clone(),
            facts: subject.facts.clone(),
            installed: subject.installed.clone(),
            kubernetes: subject.kubernetes,
            measured: Measured::default(),
        }
    }

    pub fn is_fresh(&self) -> bool {
        self.installed.is_empty()
    }

    pub fn link_mtu(&self) -> Option<u32> {
        self.facts.interface_with(self.address).map(|interface| interface.mtu)
    }

    pub async fn measure(
        &mut self,
        cluster: &Cluster,
        subject: &Subject,
        all: &[Subject],
        depth: Depth,
    ) -> Result<(), Finding> {
        let probe = &subject.probe;
        let (data_dir, modules) = (cluster.data_dir(), system::modules(cluster));
        // A running etcd measures its own disk.
        let times_disk = self.node.has(Role::Etcd)
            && (depth != Depth::Quick || !self.installed.contains(&Component::Etcd));
        let fsync = async {
            // A disk that cannot be written to has a finding of its own.
            Ok(if times_disk { probe.fsync_latency(&format!("{data_dir}/etcd")).await.ok() } else { None })
        };
        let owners = ports::taken(cluster, self).into_iter().map(|(port, _)| async move {
            Ok::<_, Finding>(probe.port_owner(port).await?.map(|owner| (port, owner)))
        });
        let files = flag_files::on_host(cluster, &self.node).into_iter().map(|path| async move {
            // A path that the probe will not look at, as one with `..`, is left to the component.
            Ok::<_, Finding>((!probe.exists(&path).await.unwrap_or(true)).then_some(path))
        });
        let members: Vec<_> =
            all.iter().map(|host| Member { node: &host.node, address: host.address }).collect();
        let own = Member { node: &subject.node, address: subject.address };
        let obstacles = async {
            Ok::<_, Finding>(firewall::obstacles(cluster, own, &subject.facts, probe, &members).await)
        };
        let (
            kubelet_disk,
            data_disk,
            other_disks,
            fsync,
            missing_modules,
            cni_files,
            lookups,
            owners,
            files,
            obstacles,
            unmet_by_selinux,
        ) = tokio::try_join!(
            probe.disk(KUBELET_DIR),
            probe.disk(&data_dir),
            OtherDisks::measure(probe, subject.host.engine()),
            fsync,
            probe.missing_modules(&modules),
            probe.list(CNI_CONFIG_DIR),
            look_up(subject, all, depth),
            try_join_all(owners),
            try_join_all(files),
            obstacles,
            selinux::unmet(cluster, subject),
        )?;
        self.measured = Measured {
            kubelet_disk: Some(kubelet_disk),
            data_disk: Some(data_disk),
            other_disks,
            fsync,
            missing_modules,
            cni_files: cni_files.into_iter().filter(|_| !subject.runs_rke).map(|entry| entry.name).collect(),
            lookups,
            port_owners: owners.into_iter().flatten().collect(),
            missing_files: files.into_iter().flatten().collect(),
            obstacles,
            unmet_by_selinux,
        };
        Ok(())
    }
}

async fn look_up(subject: &Subject, all: &[Subject], depth: Depth) -> Result<Vec<Lookup>, Finding> {
    // A name that does not resolve is no fault, so `up` does not wait for a name server that is away.
    let limit = Duration::from_millis(if depth == Depth::Quick { 250 } else { 2000 });
    let names = BTreeSet::from([subject.node.name.clone(), subject.facts.hostname.to_lowercase()]);
    let mut questions: Vec<_> = names.into_iter().map(|name| (subject, name)).collect();
    let control_plane =
        all.iter().find(|other| other.node.has(Role::ControlPlane) && other.node.name != subject.node.name);
    if let Some(other) = control_plane.filter(|_| depth != Depth::Quick) {
        questions.push((other, subject.node.name.clone()));
    }
    let mut asking = Vec::new();
    for (on, name) in questions {
        asking.push(async move {
            let addresses = on.probe.resolve_within(&name, limit).await?;
            Ok::<_, Finding>(Lookup { name, on: on.node.name.clone(), addresses })
        });
    }
    try_join_all(asking).await
}
