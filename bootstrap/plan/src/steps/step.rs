use std::fmt;

use serde::Serialize;

use super::{AdoptionStep, MaintenanceStep, SwapStep};
use crate::Component;

/// One change. Each can run twice, and ends only once what it did is seen to work.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum Step {
    WriteState {
        nodes: Vec<String>,
    },
    SendImages {
        node: String,
        images: Vec<String>,
    },
    /// Starts an etcd member of a new cluster.
    #[serde(rename = "found-etcd")]
    CreateEtcd {
        node: String,
    },
    /// Notes in the state that etcd has had quorum, before anything writes to it.
    RecordEstablished,
    /// Adds a learner, starts it, and promotes it once it has caught up.
    JoinEtcd {
        node: String,
    },
    /// Gives a lone member its host's new address.
    MoveMember {
        node: String,
        peer_url: String,
    },
    /// Has etcd store each voter's record again, unchanged.
    RewriteMembers,
    RemoveMember {
        member: String,
        peer_url: String,
    },
    Start {
        node: String,
        component: Component,
    },
    GrantAccess,
    /// Makes the Node if need be, and gives it the file's labels and taints.
    MarkNode {
        node: String,
    },
    Snapshot,
    /// Replaces working containers one by one, and puts them all back if one does not come up.
    Replace {
        node: String,
        components: Vec<Component>,
        drain: bool,
    },
    /// Removes what a node's roles no longer call for.
    Stop {
        node: String,
        components: Vec<Component>,
    },
    /// Stops containers so that Docker does not start them at boot either.
    Halt {
        nodes: Vec<String>,
        components: Vec<Component>,
    },
    /// The same, where a host's fault must not keep the control plane down.
    HaltWherePossible {
        nodes: Vec<String>,
        components: Vec<Component>,
    },
    /// Takes the state, and with it the authorities' keys, off a host that is now a worker.
    RemoveState {
        node: String,
    },
    Drain {
        node: String,
    },
    Uncordon {
        node: String,
    },
    CleanHost {
        node: String,
    },
    DeleteNode {
        node: String,
    },
    ApplyAddons {
        changes: Vec<String>,
    },
    /// Has the API servers store every Secret again, and so under their newest key.
    RewriteSecrets,
    /// Has each Secret that holds a service account's token get a new one.
    ReissueTokens,
    /// Its pods read the CA only when they start.
    RestartDns,
    #[serde(untagged)]
    Swap(SwapStep),
    #[serde(untagged)]
    Adoption(AdoptionStep),
    #[serde(untagged)]
    Maintenance(MaintenanceStep),
}

impl Step {
    pub fn node(&self) -> Option<&str> {
        match self {
            Self::SendImages { node, .. }
            | Self::CreateEtcd { node }
            | Self::JoinEtcd { node }
            | Self::MoveMember { node, .. }
            | Self::Start { node, .. }
            | Self::MarkNode { node }
            | Self::Replace { node, .. }
            | Self::Stop { node, .. }
            | Self::RemoveState { node }
            | Self::Drain { node }
            | Self::Uncordon { node }
            | Self::CleanHost { node }
            | Self::DeleteNode { node } => Some(node),
            Self::WriteState { .. }
            | Self::RecordEstablished
            | Self::RewriteMembers
            | Self::RemoveMember { .. }
            | Self::GrantAccess
            | Self::Snapshot
            | Self::ApplyAddons { .. }
            | Self::RewriteSecrets
            | Self::ReissueTokens
            | Self::RestartDns
            | Self::Halt { .. }
            | Self::HaltWherePossible { .. }
            | Self::Swap(_) => None,
            Self::Adoption(step) => step.node(),
            Self::Maintenance(step) => Some(step.node()),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list =
            |components: &[Component]| components.iter().map(|it| it.as_str()).collect::<Vec<_>>().join(", ");
        if let Some(node) = self.node() {
            write!(f, "{node}: ")?;
        }
        match self {
            Self::WriteState { nodes } => write!(f, "write the cluster state to {}", nodes.join(", ")),
            Self::SendImages { images, .. } => write!(f, "send {} of its images", images.len()),
            Self::CreateEtcd { .. } => write!(f, "start etcd as a founding member"),
            Self::RecordEstablished => write!(f, "record that etcd is established"),
            Self::JoinEtcd { .. } => write!(f, "join etcd"),
            Self::MoveMember { peer_url, .. } => write!(f, "move etcd to {peer_url}"),
            Self::RewriteMembers => write!(f, "store etcd's members again, for its next minor version"),
            Self::RemoveMember { member, peer_url } => write!(f, "remove etcd member {member} ({peer_url})"),
            Self::Start { component, .. } => write!(f, "start {component}"),
            Self::GrantAccess => write!(f, "grant the components their rights"),
            Self::MarkNode { .. } => write!(f, "set the Node's labels and taints"),
            Self::Snapshot => write!(f, "take a snapshot"),
            Self::Replace { components, drain: true, .. } => {
                write!(f, "drain, then replace {}", list(components))
            }
            Self::Replace { components, .. } => write!(f, "replace {}", list(components)),
            Self::Stop { components, .. } => write!(f, "remove {}", list(components)),
            Self::RemoveState { .. } => write!(f, "remove the cluster state"),
            Self::Drain { .. } => write!(f, "drain"),
            Self::Uncordon { .. } => write!(f, "uncordon"),
            Self::CleanHost { .. } => write!(f, "remove keelson's containers and data"),
            Self::DeleteNode { .. } => write!(f, "delete the Node"),
            Self::RewriteSecrets => write!(f, "store every Secret again, under the new key"),
            Self::ReissueTokens => write!(f, "give the service accounts' Secrets new tokens"),
            Self::RestartDns => write!(f, "restart the cluster's DNS"),
            Self::Halt { nodes, components } | Self::HaltWherePossible { nodes, components } => {
                write!(f, "stop {} on {}", list(components), nodes.join(", "))
            }
            Self::Swap(step) => step.fmt(f),
            Self::Adoption(step) => step.fmt(f),
            Self::Maintenance(step) => step.fmt(f),
            Self::ApplyAddons { changes } if changes.is_empty() => write!(f, "apply the addons"),
            Self::ApplyAddons { changes } => write!(f, "apply the addons: {}", changes.join("; ")),
        }
    }
}
