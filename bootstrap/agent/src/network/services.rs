//! Restarts kube-proxy when something has removed its rules, since it does not put them back in time.
//!
//! In nftables mode it sends only what has changed since its last sync, and so writes the whole table again
//! only after an hour, or after a change has failed. In iptables mode it looks for a flush every 30 seconds.
//! It writes everything when it starts, and Docker starts it again as soon as it has ended.

use std::convert::Infallible;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use keelson_core::cause_chain;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::flushes::Flushes;
use super::topology::Node;
use super::{REPAIR_EVERY, former_sets};
use crate::api::Watched;
use crate::files;
use crate::tools::Tools;
use crate::trouble::Trouble;

pub(crate) const TABLE: &str = "ip kube-proxy";
const PROGRAM: &str = "/usr/local/bin/kube-proxy";
const METRICS_PORT: u16 = 10249;
const LAST_SYNC: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";
/// How long a kube-proxy whose metrics cannot be read is given to put back rules that it had.
const PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// Why the node has no Services, or may have none.
pub(crate) async fn problem(tools: &Tools) -> Option<String> {
    match has_rules(tools).await {
        Ok(true) => None,
        Ok(false) => Some("the kernel has none of kube-proxy's rules".to_owned()),
        Err(error) => Some(cause_chain(&*error)),
    }
}

/// In any mode, since the cluster file can choose another than keelson would.
async fn has_rules(tools: &Tools) -> Result<bool> {
    for (table, chain, jump) in
        [(TABLE, "nat-prerouting", "jump services"), ("ip nat", "PREROUTING", "jump KUBE-SERVICES")]
    {
        if tools.nft_chain(table, chain).await?.is_some_and(|rules| rules.contains(jump)) {
            return Ok(true);
        }
    }
    // Listing a legacy table would load it.
    let loaded = match fs::read_to_string("/proc/net/ip_tables_names") {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        loaded => loaded.context("cannot list the legacy iptables tables")?,
    };
    if !loaded.lines().any(|table| table == "nat") {
        return Ok(false);
    }
    let rules = tools.run("iptables-legacy", &["-w", "-t", "nat", "-S", "PREROUTING"], "").await?;
    Ok(rules.contains("-j KUBE-SERVICES"))
}

pub(crate) async fn keep(tools: Tools, nodes: Watched<Node>, mut flushes: Flushes) -> Infallible {
    let (mut trouble, mut record) = (Trouble::default(), Record::default());
    loop {
        let _ = timeout(REPAIR_EVERY, flushes.next()).await;
        let api_answers = nodes.borrow().stale.is_none();
        let outcome = look(&tools, api_answers, &mut record).await;
        // A former kube-proxy may outlive the former agent, and make its table again.
        let outcome = if api_answers { outcome.and(former_sets::rewrite(&tools).await) } else { outcome };
        trouble.note("Services", outcome.err().map(|error| cause_chain(&*error)));
    }
}

/// A time in which the rules are missing although the API server answers.
struct Absence {
    /// Its beginning, or the last restart.
    since: Instant,
    restarts: u32,
}

#[derive(Default)]
struct Record {
    /// Since this agent started, or last restarted kube-proxy.
    has_seen_rules: bool,
    absence: Option<Absence>,
}

/// Whether kube-proxy has written its rules once.
#[derive(Clone, Copy)]
enum FirstSync {
    Done,
    Pending,
    /// Its metrics cannot be read, as while it starts on a starved host.
    Untold {
        had_rules: bool,
    },
}

async fn look(tools: &Tools, api_answers: bool, record: &mut Record) -> Result<()> {
    let are_there = api_answers && has_rules(tools).await?;
    record.has_seen_rules |= are_there;
    // A new kube-proxy could not list the Services, while this one still knows them.
    if !api_answers || are_there {
        record.absence = None;
        return Ok(());
    }
    let absence = record.absence.get_or_insert_with(|| Absence { since: Instant::now(), restarts: 0 });
    for proxy in running_proxies()? {
        let first_sync = match ask_if_synced(proxy.metrics).await {
            Some(true) => FirstSync::Done,
            Some(false) => FirstSync::Pending,
            None => FirstSync::Untold { had_rules: record.has_seen_rules },
        };
        // The rules are looked for again, since its first sync may have ended just now.
        if is_restart_due(first_sync, absence.since.elapsed(), absence.restarts) && !has_rules(tools).await? {
            tracing::warn!(target: "keelson_agent", "kube-proxy's rules are gone, so it is restarted");
            proxy.restart()?;
            *absence = Absence { since: Instant::now(), restarts: absence.restarts + 1 };
            record.has_seen_rules = false;
        }
    }
    Ok(())
}

/// One that has yet to write its rules is left to do so, and restarts that did not help come ever more slowly.
fn is_restart_due(first_sync: FirstSync, waited: Duration, restarts: u32) -> bool {
    let pause = Duration::from_secs(2u64.saturating_pow(restarts) - 1).min(LONGEST_PAUSE);
    match first_sync {
        FirstSync::Done => waited >= pause,
        FirstSync::Pending => false,
        FirstSync::Untold { had_rules } => waited >= if had_rules { PATIENCE } else { LONGEST_PAUSE },
    }
}

struct Proxy {
    process: Pid,
    metrics: SocketAddr,
}

impl Proxy {
    fn restart(&self) -> Result<()> {
        match kill(self.process, Signal::SIGTERM) {
            Err(Errno::ESRCH) => Ok(()),
            outcome => outcome.context("cannot restart kube-proxy"),
        }
    }
}

pub(super) fn restart_proxies() -> Result<()> {
    running_proxies()?.iter().try_for_each(Proxy::restart)
}

/// The host may also run other clusters' nodes as containers, which have network namespaces of their own.
fn running_proxies() -> Result<Vec<Proxy>> {
    let own = fs::read_link("/proc/self/ns/net").context("cannot read this network namespace")?;
    let proxy = |dir: &Path| {
        let process = Pid::from_raw(files::name_of(dir).parse().ok()?);
        let command = fs::read_to_string(dir.join("cmdline")).ok()?;
        let arguments = command.strip_prefix(PROGRAM)?.strip_prefix('\0')?;
        let is_here = fs::read_link(dir.join("ns/net")).ok()? == own;
        is_here.then(|| Proxy { process, metrics: metrics_address(arguments) })
    };
    Ok(files::children("/proc").iter().filter_map(|dir| proxy(dir)).collect())
}

/// `arguments` are separated by NUL. The flag may name an address without a port.
fn metrics_address(arguments: &str) -> SocketAddr {
    let flag = arguments.rsplit('\0').find_map(|argument| argument.strip_prefix("--metrics-bind-address="));
    let named = flag.and_then(|flag| {
        let without_port = || flag.parse::<IpAddr>().ok().map(|ip| SocketAddr::new(ip, METRICS_PORT));
        flag.parse::<SocketAddr>().ok().or_else(without_port)
    });
    match named {
        Some(address) if !address.ip().is_unspecified() => address,
        _ => (Ipv4Addr::LOCALHOST, named.map_or(METRICS_PORT, |address| address.port())).into(),
    }
}

/// Its `/healthz` will not do: that shows a time of update from the start.
async fn ask_if_synced(metrics: SocketAddr) -> Option<bool> {
    let ask = async {
        let mut stream = TcpStream::connect(metrics).await?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
        let mut answer = String::new();
        stream.take(16 << 20).read_to_string(&mut answer).await.map(|_| answer)
    };
    has_synced(&timeout(Duration::from_secs(2), ask).await.ok()?.ok()?)
}

/// `None` if these are not kube-proxy's metrics.
fn has_synced(metrics: &str) -> Option<bool> {
    let mut samples = metrics.lines().filter_map(|line| line.strip_prefix(LAST_SYNC)?.rsplit_once(' '));
    let synced = samples.any(|(labels, time)| !labels.contains("IPv6") && time != "0");
    metrics.contains("\nkubeproxy_").then_some(synced)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_proxy_that_has_lost_its_rules_is_restarted_at_once() {
        let due = |sync, waited, restarts| is_restart_due(sync, Duration::from_secs(waited), restarts);
        let [silent, starting] = [true, false].map(|had_rules| FirstSync::Untold { had_rules });
        assert!(due(FirstSync::Done, 0, 0));
        assert!(!due(FirstSync::Pending, 3600, 0));
        assert!(!due(silent, 29, 0) && due(silent, 30, 0));
        assert!(!due(starting, 300, 0) && due(starting, 600, 0));
        assert!(!due(FirstSync::Done, 30, 5) && due(FirstSync::Done, 31, 5));
        assert!(due(FirstSync::Done, 600, 1000));
    }

    #[test]
    fn a_sync_counts_once_it_has_written_the_ipv4_rules() {
        let synced = |samples: &str| {
            has_synced(&format!("# TYPE\nkubeproxy_sync_proxy_rules_service_changes_total 1\n{samples}\n"))
        };
        assert_eq!(synced(""), Some(false));
        assert_eq!(synced(&format!("{LAST_SYNC} 0")), Some(false));
        assert_eq!(synced(&format!("{LAST_SYNC}{{ip_family=\"IPv6\"}} 1.7e+09")), Some(false));
        assert_eq!(synced(&format!("{LAST_SYNC}{{ip_family=\"IPv4\"}} 1.7e+09")), Some(true));
        assert_eq!(has_synced("HTTP/1.0 404 Not Found\r\n\r\n"), None);
    }

    #[test]
    fn the_metrics_are_asked_for_where_the_flags_put_them() {
        let at = |flag: &str| metrics_address(&format!("--v=2\0--metrics-bind-address={flag}\0")).to_string();
        assert_eq!(metrics_address("--v=2\0").to_string(), "127.0.0.1:10249");
        assert_eq!(at("0.0.0.0:9000"), "127.0.0.1:9000");
        assert_eq!(at("192.0.2.1"), "192.0.2.1:10249");
    }
}
