//! What an operator agrees to before something is lost.

use std::cell::RefCell;
use std::fmt;

use serde::Serialize;

use crate::Failure;
use crate::text::some_of;

/// One loss, by name. It displays, and serializes, as words that complete "This will …".
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Consent {
    /// Drains the node, erases its host and deletes its Node.
    RemoveNode {
        node: String,
    },
    /// Deletes a Node whose host the cluster does not know.
    DeleteNode {
        node: String,
    },
    RemoveEtcdMember {
        name: String,
        peer_url: String,
    },
    /// Takes a member out of etcd, and has its host join again with a copy from the others.
    ReplaceMemberData {
        node: String,
    },
    ChangeDnsDomain {
        from: String,
        to: String,
    },
    ChangeVersion {
        from: String,
        to: String,
    },
    /// To its next minor version.
    UpgradeEtcd {
        from: String,
        to: String,
    },
    /// From 2 to 1.
    DowngradeContainerd,
    StopSnapshots {
        store: String,
    },
    PruneObject {
        addon: String,
        object: ObjectName,
    },
    RemoveAddon {
        addon: String,
        objects: Vec<ObjectName>,
    },
    /// `changes` is unknown when no member says what it holds now.
    ReplaceData {
        source: String,
        changes: Option<ObjectCounts>,
    },
    RestoreCorruptData {
        location: String,
    },
    /// `left_out` are objects that the restored data will not have, and that nothing makes again.
    SucceedRke {
        left_out: Vec<String>,
    },
    /// `tied_to_docker` are the pods that mount Docker's socket or its directory.
    Adopt {
        nodes: Vec<String>,
        tied_to_docker: Vec<String>,
    },
    UndoAdoption {
        nodes: Vec<String>,
    },
    CommitAdoption {
        replaces_dns: bool,
    },
    Reboot {
        nodes: Vec<String>,
    },
    RevokeUser {
        user: String,
    },
    TakeBackRestore,
    RebuildQuorum,
    DropEtcdHistory,
    DestroyCluster {
        name: String,
        nodes: Vec<String>,
    },
    DeleteSnapshots {
        count: usize,
        cluster_id: String,
    },
    PruneImages,
}

/// A Kubernetes object. The namespace is empty for one that has none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ObjectName {
    pub group: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

/// What a restore does to the objects that exist now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ObjectCounts {
    pub lost: u64,
    pub reverted: u64,
    pub returned: u64,
}

impl Consent {
    /// Whether agreeing to this is also agreeing to `other`.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::RemoveNode { node }, Self::DeleteNode { node: deleted }) => node == deleted,
            _ => self == other,
        }
    }

    /// The addons' objects that this allows to be deleted.
    pub fn objects(&self) -> &[ObjectName] {
        match self {
            Self::PruneObject { object, .. } => std::slice::from_ref(object),
            Self::RemoveAddon { objects, .. } => objects,
            _ => &[],
        }
    }
}

impl fmt::Display for Consent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const OBJECTS_SHOWN: usize = 5;
        match self {
            Self::RemoveNode { node } => write!(f, "remove node {node} from the cluster"),
            Self::DeleteNode { node } => write!(f, "delete Node {node}, which is not in the file"),
            Self::RemoveEtcdMember { name, peer_url } => write!(f, "remove etcd member {name} ({peer_url})"),
            Self::ReplaceMemberData { node } => {
                write!(f, "set aside the etcd data of {node}, which is damaged or not the other members', and give it a copy from them")
            }
            Self::ChangeDnsDomain { from, to } => write!(
                f,
                "change the cluster's domain from {from} to {to}, after which running pods must be restarted: \
                 their tokens are refused, and they search the old domain"
            ),
            Self::ChangeVersion { from, to } => write!(f, "change Kubernetes from {from} to {to}"),
            Self::UpgradeEtcd { from, to } => write!(f, "upgrade etcd from {from} to {to}, which only a restore undoes"),
            Self::DowngradeContainerd => write!(f, "go back to containerd 1, which restarts the pods that containerd 2 started"),
            Self::StopSnapshots { store } => write!(f, "stop taking snapshots to {store}"),
            Self::PruneObject { addon, object } => {
                write!(f, "delete {object}, which addon {addon} no longer has")
            }
            Self::RemoveAddon { addon, objects } => {
                let shown: Vec<_> = objects.iter().take(OBJECTS_SHOWN).map(ToString::to_string).collect();
                write!(f, "remove addon {addon}, deleting {}", shown.join(", "))?;
                match objects.len() - shown.len() {
                    0 => Ok(()),
                    more => write!(f, " and {more} more"),
                }
            }
            Self::ReplaceData { source, changes } => {
                write!(f, "stop the API and replace the cluster's data with {source}")?;
                changes.map_or(Ok(()), |ObjectCounts { lost, reverted, returned }| {
                    write!(f, " ({lost} objects go, {reverted} revert and {returned} come back)")
                })
            }
            Self::RestoreCorruptData { location } => {
                write!(
                    f,
                    "restore {location}, which carries the alarm CORRUPT and may hold a corrupt member's data"
                )
            }
            Self::SucceedRke { left_out } => {
                f.write_str(
                    "start the RKE cluster's workloads here, so that cluster must be off, \
                     or it and its storage out of these hosts' reach",
                )?;
                match left_out.is_empty() {
                    true => Ok(()),
                    false => write!(f, "; and leave out {}", left_out.join(", ")),
                }
            }
            Self::Adopt { nodes, tied_to_docker } => {
                write!(f, "take over from RKE, which restarts etcd and the control plane{}", with_pods_of(nodes))?;
                match tied_to_docker.is_empty() {
                    true => Ok(()),
                    false => write!(f, "; {} will no longer find pods in Docker", some_of(tied_to_docker)),
                }
            }
            Self::UndoAdoption { nodes } => {
                write!(f, "give the cluster back to RKE, which restarts etcd and the control plane{}", with_pods_of(nodes))
            }
            Self::CommitAdoption { replaces_dns } => write!(
                f,
                "end the way back to RKE: delete its containers, keys and objects{}, and replace the CAs and the key \
                 that signs tokens, after which RKE's kubeconfigs and all tokens kept outside pods are refused",
                if *replaces_dns { ", replace its CoreDNS and Corefile" } else { "" }
            ),
            Self::Reboot { nodes } => write!(f, "drain and reboot {}, one at a time", some_of(nodes)),
Self::RevokeUser { user } => write!(f, "refuse every kubeconfig of the user {user}, which restarts the API servers in turn"),
Self::TakeBackRestore => {
                f.write_str("put the old data back first, since an earlier restore was cut off, and set aside what was written since")
            }
            Self::RebuildQuorum => f.write_str(
                "rebuild etcd from its most advanced survivor, losing writes that only lost or damaged members had",
            ),
            Self::DropEtcdHistory => f.write_str(
                "take a copy, drop etcd's history, and pause each member in turn to defragment it",
            ),
            Self::DestroyCluster { name, nodes } => {
                write!(f, "destroy cluster {name} and all its data but snapshots on {}", nodes.join(", "))
            }
            Self::DeleteSnapshots { count, cluster_id } => {
                write!(f, "delete {count} snapshots of cluster {cluster_id}")
            }
            Self::PruneImages => f.write_str(
                "delete from the hosts' stores the application images and manifests that this bundle lacks",
            ),
        }
    }
}

fn with_pods_of(nodes: &[String]) -> String {
    match nodes {
        [] => String::new(),
        _ => format!(", and the pods of {}, whose emptyDir volumes start empty", some_of(nodes)),
    }
}

impl Serialize for Consent {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for ObjectName {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{} {}", self.kind, self.name),
            namespace => write!(f, "{} {namespace}/{}", self.kind, self.name),
        }
    }
}

type Ask<'a> = dyn Fn(&[Consent]) -> Result<(), Failure> + 'a;

/// What the operator has agreed to during one command, and the way to ask for more.
pub struct Agreement<'a> {
    ask: Box<Ask<'a>>,
    given: RefCell<Vec<Consent>>,
}

impl<'a> Agreement<'a> {
    pub fn asking(ask: impl Fn(&[Consent]) -> Result<(), Failure> + 'a) -> Self {
        Self { ask: Box::new(ask), given: RefCell::default() }
    }

    /// Asks, in one question, for those that no earlier answer covers.
    pub fn require(&self, needed: &[Consent]) -> Result<(), Failure> {
        let mut open: Vec<Consent> = Vec::new();
        for consent in needed {
            if !self.given.borrow().iter().chain(&open).any(|earlier| earlier.covers(consent)) {
                open.push(consent.clone());
            }
        }
        if !open.is_empty() {
            (self.ask)(&open)?;
            self.given.borrow_mut().extend(open);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_covers_only_what_its_question_named() {
        let remove = |node: &str| Consent::RemoveNode { node: node.into() };
        let delete = |node: &str| Consent::DeleteNode { node: node.into() };
        let questions = RefCell::new(Vec::new());
        let agreement = Agreement::asking(|open| {
            questions.borrow_mut().push(open.to_vec());
            Ok(())
        });
        for needed in
            [vec![remove("a"), delete("a")], vec![delete("a")], vec![delete("b")], vec![remove("b")]]
        {
            agreement.require(&needed).unwrap();
        }
        assert_eq!(*questions.borrow(), [[remove("a")], [delete("b")], [remove("b")]]);
    }

    #[test]
    fn a_refusal_is_no_answer() {
        let agreement = Agreement::asking(|_| Err(Vec::new().into()));
        for _ in 0..2 {
            assert!(agreement.require(&[Consent::RebuildQuorum]).is_err());
        }
    }
}
