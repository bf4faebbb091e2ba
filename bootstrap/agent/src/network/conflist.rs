//! The CNI configuration. The kubelet reports Ready once containerd has read it.

use std::path::{Path, PathBuf};

use keelson_core::node::CNI_CONFIG_DIR;
use serde_json::json;

use super::topology::Share;
use super::{BRIDGE, leases};

pub(crate) const NETWORK: &str = "keelson";

pub(crate) fn path() -> PathBuf {
    Path::new(CNI_CONFIG_DIR).join("10-keelson.conflist")
}

pub(super) fn render(own: Share, mtu: u32, data_dir: &Path) -> String {
    let range = json!({"subnet": own.range(), "gateway": own.gateway(), "rangeStart": own.first_pod()});
    let config = json!({
        // Not the newest, since the host may have brought older plugins of its own.
        "cniVersion": "0.4.0",
        "name": NETWORK,
        "plugins": [
            {
                "type": "bridge",
                "bridge": BRIDGE,
                "isDefaultGateway": true,
                // A pod may reach itself through a Service.
                "hairpinMode": true,
                "mtu": mtu,
                "ipam": {
                    "type": "host-local",
                    "dataDir": leases::root(data_dir).to_string_lossy(),
                    "ranges": [[range]],
                },
            },
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ],
    });
    format!("{config:#}\n")
}
