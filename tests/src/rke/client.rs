//! A customer of the stand-in's application, who also writes to its API.

use super::RunningRke;
use crate::{Host, Running, eventually};

pub struct Client<'a> {
    host: &'a Host,
    calling: Running,
}

#[derive(Debug)]
pub struct Seen {
    pub answered: u64,
    /// The requests that a node lost while it was not cordoned.
    pub lost: Vec<String>,
    /// The Secrets whose creation was acknowledged.
    pub written: Vec<String>,
    /// The longest time, in seconds, in which no API server took a write.
    pub longest_gap: f64,
}

impl<'a> Client<'a> {
    pub fn start(host: &'a Host, rke: &RunningRke, nodes: &[&Host]) -> Self {
        rke.give_login_to(host);
        for node in nodes {
            eventually("the application", 60, || {
                host.try_sh(&format!("curl -fsS -m 2 {}:30080", node.address)).result()
            });
        }
        let nodes = String::from_iter(nodes.iter().map(|node| format!(" {}={}", node.name, node.address)));
        Self {
            host,
            calling: host
                .spawn(&format!("rm -f enough no-more-writes; python3 /lab/guest/rke/client.py{nodes}")),
        }
    }

    pub fn stop_writing(&self) {
        self.host.sh("touch no-more-writes");
    }

    pub fn finish(self) -> Seen {
        self.host.sh("touch enough");
        let seen = self.calling.finish().exits(0).json();
        let texts = |name: &str| serde_json::from_value(seen[name].clone()).expect("a list of texts");
        Seen {
            answered: seen["answered"].as_u64().expect("a count"),
            lost: texts("lost"),
            written: texts("written"),
            longest_gap: seen["longest_gap"].as_f64().expect("a time"),
        }
    }
}
