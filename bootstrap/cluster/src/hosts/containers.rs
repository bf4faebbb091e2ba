//! Containers, as a host's Docker has them.

use std::collections::HashMap;
use std::path::Path;

use jiff::Timestamp;
use keelson_host::SHORT_LIVED_LABEL;
use keelson_plan::Container;

pub const CLUSTER_LABEL: &str = "io.keelson.cluster";
const COMPONENT_LABEL: &str = "io.keelson.component";
const HASH_LABEL: &str = "io.keelson.hash";
/// The purpose of the container that erases a host.
pub const CLEANER: &str = "clean";

/// A container of anyone's, as the engine lists it.
#[derive(Debug, Clone, Default)]
pub struct Listed {
    pub name: String,
    pub image: String,
    pub running: bool,
    pub labels: HashMap<String, String>,
}

impl Listed {
    pub fn hash(&self) -> &str {
        self.labels.get(HASH_LABEL).map_or("", String::as_str)
    }

    pub fn cluster(&self) -> Option<&str> {
        self.labels.get(CLUSTER_LABEL).map(String::as_str)
    }

    /// What it is for, if it lasts only as long as one command.
    pub fn purpose(&self) -> Option<&str> {
        self.labels.get(SHORT_LIVED_LABEL).map(String::as_str)
    }
}

/// How one container is doing.
#[derive(Debug, Clone, Default)]
pub struct ContainerStatus {
    pub labels: HashMap<String, String>,
    pub image: String,
    pub arguments: Vec<String>,
    pub account: Option<keelson_spec::Account>,
    /// As `docker run -v` takes them.
    pub binds: Vec<String>,
    pub running: bool,
    /// It has exited by itself, and Docker is about to start it again.
    pub restarting: bool,
    /// Since it was last started by hand.
    pub restarts: i64,
    /// By the host's clock.
    pub started_at: Option<Timestamp>,
    pub exit_code: i64,
    pub out_of_memory: bool,
    /// Docker's own reason why it could not start.
    pub error: String,
}

impl ContainerStatus {
    pub fn flag(&self, name: &str) -> Option<&str> {
        keelson_plan::flag(&self.arguments, name)
    }

    /// Where the host has what the container sees at this path.
    pub fn host_path(&self, path: &str) -> Option<String> {
        let through = |bind: &String| {
            let mut parts = bind.split(':');
            let (source, target) = (parts.next()?, Path::new(parts.next()?));
            let whole = Path::new(source).join(Path::new(path).strip_prefix(target).ok()?);
            Some((target.components().count(), whole.to_str()?.trim_end_matches('/').to_owned()))
        };
        self.binds.iter().filter_map(through).max().map(|(_, path)| path)
    }

    /// It runs, or Docker is about to start it again.
    pub fn is_started(&self) -> bool {
        self.running || self.restarting
    }

    pub fn hash(&self) -> &str {
        self.labels.get(HASH_LABEL).map_or("", String::as_str)
    }

    /// It has exited by itself, and nobody has stopped it since.
    pub fn has_been_crashing(&self) -> bool {
        self.restarts > 0 && self.is_started()
    }
}

pub struct NewContainer<'a> {
    pub name: String,
    pub container: &'a Container,
    pub hash: &'a str,
    pub cluster_id: &'a str,
    /// Where its files are on the host.
    pub directory: &'a str,
    /// The container's own, and what a component reads only on its first start.
    pub env: Vec<String>,
}

impl NewContainer<'_> {
    pub fn labels(&self) -> HashMap<String, String> {
        let labels = [
            (CLUSTER_LABEL, self.cluster_id),
            (COMPONENT_LABEL, self.container.component.as_str()),
            (HASH_LABEL, self.hash),
        ];
        labels.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }
}
