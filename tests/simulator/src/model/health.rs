//! What "healthy and as the file says" means, judged from the world itself.

use keelson_plan::{Component, State};
use keelson_spec::{Cluster, Node, Role};

use super::docker::Container;
use super::etcd::host_of;
use super::{Computer, HostId, World};

impl World {
    /// Whether all that can run does, so that a dry run sees the whole cluster.
    pub fn is_steady(&self) -> bool {
        let is_well = |host: HostId| {
            let computer = self.computer(host);
            let works = |it: &Container| it.is_up(self.elapsed) && !it.spec.is_doomed();
            computer.answers_operator() && !computer.is_partitioned && computer.containers.values().all(works)
        };
        self.hosts().all(is_well) && self.serving().next().is_some() && !self.is_addon_failing
    }

    /// In the state that every host has that has one.
    pub fn rotations_under_way(&self) -> bool {
        let states: Vec<_> = self.computers.iter().filter_map(Computer::state).collect();
        let is_rotating = |state: &State| state.ca_rotation.is_some() || state.key_rotation.is_some();
        !states.is_empty() && states.iter().all(is_rotating)
    }

    /// The first thing that is not so.
    pub fn check_matches(&self, cluster: &Cluster) -> Result<(), String> {
        let [quorum] = &self.quorums[..] else { return Err("etcd has no quorum".to_owned()) };
        let mut members: Vec<_> = quorum.log.peers.iter().filter_map(host_of).collect();
        let mut wanted: Vec<_> =
            cluster.nodes_with(Role::Etcd).filter_map(|it| HostId::named(&it.name)).collect();
        members.sort();
        wanted.sort();
        if members != wanted || !wanted.iter().all(|host| quorum.has_voter_on(*host)) {
            return Err(format!("etcd's members are {members:?}, of which {:?} work", quorum.hosts));
        }
        let damage = |host: &HostId| self.computer(*host).disk.replica().and_then(|it| it.damage);
        if members.iter().any(|host| damage(host) != damage(&quorum.leader)) {
            return Err("a member holds other data than the rest".to_owned());
        }
        if !quorum
            .log
            .data
            .addons
            .zip(cluster.kubernetes_version)
            .is_some_and(|(applied, asked)| asked.is_met_by(applied))
        {
            return Err("the addons are not applied".to_owned());
        }
        if let Some(stray) = quorum.log.data.nodes.keys().find(|name| cluster.node(name).is_none()) {
            return Err(format!("the Node {stray} is not in the file"));
        }
        cluster.nodes.iter().try_for_each(|node| {
            let is_registered = quorum.log.data.nodes.contains_key(&node.name);
            let checked =
                if is_registered { self.check_node(cluster, node) } else { Err("it has no Node".to_owned()) };
            checked.map_err(|why| format!("{}: {why}", node.name))
        })
    }

    fn check_node(&self, cluster: &Cluster, node: &Node) -> Result<(), String> {
        let host = HostId::named(&node.name).ok_or("no such host")?;
        let wanted = Component::run_by(&node.roles, cluster.backup.is_some());
        for component in Component::ALL {
            let spec = match (self.computer(host).running(component), wanted.contains(&component)) {
                (None, false) => continue,
                (None, true) => return Err(format!("{component} does not run")),
                (Some(_), false) => return Err(format!("{component} still runs")),
                (Some(container), true) => &container.spec,
            };
            if spec.variable("ETCD_INITIAL_CLUSTER_STATE") == Some("new") {
                return Err("its member would found a cluster again if it lost its log".to_owned());
            }
            let extras = match component {
                Component::Etcd => Some(&cluster.etcd),
                Component::ApiServer => Some(&cluster.api_server.extras),
                Component::Kubelet => Some(&cluster.kubelet.extras),
                _ => None,
            };
            let has_flags =
                extras.is_none_or(|it| it.args.get("setting").map(String::as_str) == spec.flag("setting"));
            if spec.is_doomed()
                || !has_flags
                || !cluster.kubernetes_version.is_none_or(|it| it.is_met_by(spec.version))
            {
                return Err(format!("{component} keeps crashing, or has another version or other flags"));
            }
        }
        if node.has(Role::ControlPlane) && self.serving_on(host).is_none() {
            return Err("its API server does not work".to_owned());
        }
        self.api_of_kubelet(host).map(drop).ok_or_else(|| "its kubelet reaches no API server".to_owned())
    }
}
