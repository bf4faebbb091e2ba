//! etcd. Membership is not part of the container: etcd reads it only while it has no data, so the
//! step that founds or joins passes it, and one member more or less restarts nobody.

use keelson_core::{Code, Finding};
use keelson_images::PartVersion;
use keelson_spec::Account;

use super::Setting;
use super::builder::Builder;
use crate::state::Identity;
use crate::tuning::Raft;
use crate::{Component, Container, ETCD_LOG, peer_url};

const PROGRESS_FLAG: &str = "watch-progress-notify-interval";

pub fn container(setting: &Setting) -> Result<Container, Finding> {
    let Setting { cluster, address, state, .. } = setting;
    let mut etcd = Builder::new(setting, Component::Etcd)?;
    let version = PartVersion::of_etcd_image(&etcd.container.image);
    etcd.container.binds.push(format!("{}/etcd:/var/lib/etcd", cluster.data_dir()));
    // A member that has joined, or whose founding was cut off, keeps those settings for as long as its container lasts.
    // Started at boot without its disk, it would use them again.
    etcd.container.required_directory = Some(format!("{}/{ETCD_LOG}", cluster.data_dir()));
    etcd.container.env.push("ETCD_INITIAL_CLUSTER_STATE=existing".to_owned());
    etcd.container.docker.account = cluster.etcd_account.unwrap_or(Account::ROOT);
    check_flags(setting, version)?;
    etcd.flag("name", &setting.node.name);
    etcd.flag("data-dir", "/var/lib/etcd");
    etcd.flag("listen-client-urls", format!("https://127.0.0.1:2379,https://{address}:2379"));
    etcd.flag("advertise-client-urls", format!("https://{address}:2379"));
    etcd.flag("listen-peer-urls", peer_url(*address));
    etcd.flag("initial-advertise-peer-urls", peer_url(*address));
    etcd.flag("listen-metrics-urls", "http://127.0.0.1:2381");
    for side in ["", "peer-"] {
        etcd.identity(Identity::Etcd, &format!("{side}cert-file"), &format!("{side}key-file"))?;
        etcd.file_flag(&format!("{side}trusted-ca-file"), "etcd-ca.crt", state.etcd_ca.bundle());
        etcd.flag(&format!("{side}client-cert-auth"), true);
    }
    etcd.flag("snapshot-count", 10_000);
    // The API server's watch cache needs these to stay current on quiet resources.
    let prefix = match version {
        Some(version) if version >= PartVersion::new(3, 6, 0) => "",
        // 3.6 takes either name, and 3.7 only the short one.
        _ => "experimental-",
    };
    let names = ["", "experimental-"].map(|prefix| format!("{prefix}{PROGRESS_FLAG}"));
    // etcd refuses both together.
    if !names.iter().any(|name| cluster.etcd.args.contains_key(name)) {
        etcd.flag(&format!("{prefix}{PROGRESS_FLAG}"), "5s");
    }
    let Raft { heartbeat_ms, election_ms } = raft_timeouts(setting);
    etcd.flag("heartbeat-interval", heartbeat_ms);
    etcd.flag("election-timeout", election_ms);
    Ok(etcd.finish(&cluster.etcd))
}

/// A member would exit on such a flag, in the middle of an upgrade.
fn check_flags(setting: &Setting, version: Option<PartVersion>) -> Result<(), Finding> {
    let is_at_least = |minor| version >= Some(PartVersion::new(3, minor, 0));
    let is_gone = |flag: &&String| {
        let is_of_api_v2 = ["enable-v2", "experimental-enable-v2v3", "proxy"].contains(&flag.as_str())
            || flag.starts_with("proxy-");
        (is_of_api_v2 && is_at_least(6)) || (flag.starts_with("experimental-") && is_at_least(7))
    };
    let extras = &setting.cluster.etcd;
    let Some((flag, version)) =
        extras.args.keys().chain(extras.repeated_args.keys()).find(is_gone).zip(version)
    else {
        return Ok(());
    };
    Err(Finding::error(Code::ConfigRemovedFlag, format!("etcd {version} no longer has the flag `{flag}`"))
        .line(setting.cluster.lines.of(&format!("services.etcd.extra_args.{flag}")))
        .evidence("`etcd` would refuse to start")
        .remedy("Remove it. An experimental flag may live on without its prefix, or in `feature-gates`."))
}

/// etcd wants at least five heartbeats in an election timeout, so one that the user sets moves the other.
fn raft_timeouts(setting: &Setting) -> Raft {
    let set = |name| setting.cluster.etcd.args.get(name).and_then(|value| value.parse::<u32>().ok());
    let tuned = setting.state.raft();
    match (set("heartbeat-interval"), set("election-timeout")) {
        (Some(heartbeat_ms), _) => Raft {
            heartbeat_ms,
            election_ms: tuned.election_ms.max(heartbeat_ms.saturating_mul(10)).min(50_000),
        },
        (None, Some(election_ms)) => {
            Raft { heartbeat_ms: tuned.heartbeat_ms.min(election_ms / 5).max(1), election_ms }
        }
        (None, None) => tuned,
    }
}
