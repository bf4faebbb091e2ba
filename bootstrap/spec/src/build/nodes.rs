//! The nodes, and how SSH reaches them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv6Addr;

use keelson_core::{Code, Finding};

use super::{names, windows};
use crate::NodeSummary;
use crate::cursor::At;
use crate::model::*;
use crate::report::{Report, is_placeholder, shown};
use crate::yaml::Item;

/// RKE's wizard writes this whether or not the file exists. It is among the files tried anyway.
const RKE_DEFAULT_KEY: &str = "~/.ssh/id_rsa";

pub(crate) fn summaries(tree: &Item) -> Vec<NodeSummary> {
    // An invalid value may have swallowed the lines after it.
    let safe = |text: String| if text.contains([' ', '@']) { shown(&text) } else { text };
    let summary = |at: &At| {
        let address = at.get("address").string()?;
        Some(NodeSummary {
            name: safe(name(at)),
            address: safe(address),
            roles: roles(at).iter().map(|role| role.as_str().to_owned()).collect(),
        })
    };
    At::root(tree).get("nodes").items().iter().filter_map(summary).collect()
}

pub(super) fn nodes(root: &At, report: &mut Report) -> Vec<Node> {
    entries(root).iter().map(|at| node(at, root, report)).collect()
}

fn entries<'a>(root: &At<'a>) -> Vec<At<'a>> {
    root.get("nodes").items().into_iter().filter(|at| !at.is_faulty()).collect()
}

fn canonical(host: &str) -> String {
    host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase()
}

fn name(at: &At) -> String {
    canonical(at.get("hostname_override").or(at.get("address")).text().unwrap_or_default())
}

fn roles(at: &At) -> BTreeSet<Role> {
    let written = at.get("role").strings();
    Role::ALL.into_iter().filter(|role| written.iter().any(|word| word == role.as_str())).collect()
}

fn node(at: &At, root: &At, report: &mut Report) -> Node {
    report.require(&at.get("address"), "Give the node's IP address or DNS name.");
    if !at.get("role").is_set() {
        report.add(
            Finding::error(Code::ConfigMissingRole, "a node has no role")
                .line(at.line)
                .evidence("its `role` is absent or empty")
                .remedy("Add `role: [controlplane, etcd, worker]`, or some of these, indented like its `address`."),
        );
    }
    let address = address(&at.get("address"), report);
    let internal_address = self::address(&at.get("internal_address"), report);
    let traffic = at.get("internal_address").or(at.get("address"));
    let is_ipv6 =
        traffic.text().is_some_and(|text| text.parse::<Ipv6Addr>().is_ok_and(|ip| !ip.is_loopback()));
    if is_ipv6 {
        report.add(super::network::ipv6(&traffic).remedy("Give the node an IPv4 `internal_address`."));
    }
    let name = name(at);
    let named_by = at.get("hostname_override").or(at.get("address"));
    let is_judged =
        if at.get("hostname_override").is_set() { !named_by.is_faulty() } else { address.is_some() };
    // The name is also the value of the Node's hostname label.
    if is_judged && !(names::is_subdomain(&name) && name.len() <= 63) {
        let expected = "a Node's name: up to 63 letters, digits, `-` and `.`";
        match at.get("hostname_override") {
            given if given.is_set() => report.invalid(&given, expected),
            _ => report
                .require(&at.get("hostname_override"), &format!("The address cannot serve as {expected}.")),
        }
    }
    Node {
        name,
        internal_address: internal_address.filter(|internal| Some(internal) != address.as_ref()),
        address: address.unwrap_or_default(),
        roles: roles(at),
        login: login(at, root, report),
        docker_socket: docker_socket(&at.get("docker_socket"), report),
        labels: node_labels(&at.get("labels"), report),
        taints: at.get("taints").items().iter().filter_map(|taint| self::taint(taint, report)).collect(),
    }
}

fn address(at: &At, report: &mut Report) -> Option<String> {
    let text = at.text()?;
    let host = canonical(text);
    if names::is_placeholder_address(text) {
        report.placeholder(at, "the host's IP address or DNS name");
    } else if names::is_host(&host) || host.parse::<Ipv6Addr>().is_ok() {
        return Some(host);
    } else if host.contains([':', '@', '/']) {
        report.invalid(at, "an IP address or DNS name alone, with `port` and `user` as keys of their own");
    } else {
        report.invalid(at, "an IP address or DNS name");
    }
    None
}

fn login(at: &At, root: &At, report: &mut Report) -> Login {
    let user = at.get("user");
    // Full-width letters come from an East Asian input method that was left on.
    let is_odd = |c: char| c.is_whitespace() || ('\u{ff01}'..='\u{ff5e}').contains(&c);
    if user.text().is_some_and(|name| is_placeholder(name) || name.contains(is_odd)) {
        report.invalid(&user, "the name of an SSH user, without spaces or full-width letters");
    }
    let path = |at: At, report: &mut Report| {
        if at.text().is_some_and(|text| text.starts_with("-----BEGIN")) {
            report.invalid_because(
                &at,
                "the path of a file",
                "it is the key itself, which goes in `ssh_key`",
            );
        }
        at.string().filter(|path| path != RKE_DEFAULT_KEY).map(Credential::Path)
    };
    let inline = |name| at.get(name).secret().map(Credential::Inline);
    let key = inline("ssh_key").or_else(|| path(at.get("ssh_key_path").or(root.get("ssh_key_path")), report));
    let agent = at.get("ssh_agent_auth").is_true() || root.get("ssh_agent_auth").is_true();
    if !agent && matches!(&key, Some(Credential::Path(file)) if file.starts_with('<') && file.ends_with('>'))
    {
        report.placeholder(&at.get("ssh_key_path").or(root.get("ssh_key_path")), "the private key's path");
    }
    let shares_key = key == path(root.get("ssh_key_path"), report);
    let certificate = at.get("ssh_cert_path");
    let certificate = if shares_key { certificate.or(root.get("ssh_cert_path")) } else { certificate };
    Login {
        user: user.string(),
        port: at.get("port").number().unwrap_or(22),
        is_port_given: at.get("port").is_set(),
        key,
        certificate: inline("ssh_cert").or_else(|| path(certificate, report)),
        agent,
    }
}

pub(super) fn bastion(root: &At, report: &mut Report) -> Option<Bastion> {
    let at = root.get("bastion_host");
    let address = address(&at.get("address"), report)?;
    report.require(&at.get("user"), "Name the SSH user on the bastion.");
    Some(Bastion { address, login: login(&at, root, report) })
}

fn docker_socket(at: &At, report: &mut Report) -> String {
    let text = at.text().unwrap_or(crate::DEFAULT_DOCKER_SOCKET);
    let path = text.strip_prefix("unix://").unwrap_or(text);
    if path.starts_with("npipe:") || path.replace('\\', "/").starts_with("//./pipe/") {
        report.add(windows(at));
    } else if !path.starts_with('/') {
        report.invalid(at, "the absolute path of Docker's socket on the host");
    }
    path.to_owned()
}

fn node_labels(at: &At, report: &mut Report) -> BTreeMap<String, String> {
    for (key, value) in at.entries() {
        if key.ends_with("kubernetes.io/os")
            && value.text().is_some_and(|os| os.eq_ignore_ascii_case("windows"))
        {
            report.add(windows(&value));
        }
    }
    labels(at, report)
}

const LABEL_KEY: &str =
    "named like `example.com/name`: an optional DNS prefix, then up to 63 letters, digits and `-_.`";
const LABEL_VALUE: &str = "up to 63 letters, digits and `-_.`, with a letter or digit at each end";

pub(super) fn labels(at: &At, report: &mut Report) -> BTreeMap<String, String> {
    for (key, value) in at.entries() {
        if !names::is_label_key(key) {
            report.invalid_because(&value, LABEL_KEY, "Kubernetes refuses this label's name");
        } else if value.text().is_some_and(|text| !names::is_label_value(text)) {
            report.invalid(&value, LABEL_VALUE);
        }
    }
    at.string_map()
}

fn taint(at: &At, report: &mut Report) -> Option<Taint> {
    if at.is_faulty() {
        return None;
    }
    let (key, value, effect) = (at.get("key"), at.get("value"), at.get("effect"));
    report.require(&key, "Name the taint.");
    report.require(&effect, "Give `NoSchedule`, `PreferNoSchedule` or `NoExecute`.");
    if key.text().is_some_and(|key| !names::is_label_key(key)) {
        report.invalid(&key, LABEL_KEY);
    }
    if value.text().is_some_and(|value| !names::is_label_value(value)) {
        report.invalid(&value, LABEL_VALUE);
    }
    Some(Taint { key: key.string()?, value: value.string().unwrap_or_default(), effect: effect.string()? })
}

pub(super) fn check_together(root: &At, nodes: &[Node], report: &mut Report) {
    let list = root.get("nodes");
    report.require(&list, "List the hosts under `nodes`, each with its `address`, `user` and `role`.");
    let places = entries(root);
    let (mut addresses, mut names) = (HashMap::new(), HashMap::new());
    for (at, node) in places.iter().zip(nodes).filter(|(_, node)| !node.address.is_empty()) {
        if nodes.len() > 1 && !names::is_loopback(&node.address) {
            report.require_user(&at.get("user"), &node.address);
        }
        let traffic = node.internal_address.as_ref().unwrap_or(&node.address);
        if nodes.len() > 1 && names::is_loopback(traffic) {
            report.add(
                Finding::error(
                    Code::ConfigLoopbackAddress,
                    "the other nodes cannot reach a loopback address",
                )
                .line(at.get("internal_address").or(at.get("address")).line)
                .evidence(format!("cluster traffic would go to {traffic}"))
                .remedy("Give this node an `internal_address` that the others can reach."),
            );
        }
        let mut is_unique = claim(&mut addresses, &node.address, &at.get("address"), report);
        if let Some(internal) = &node.internal_address {
            is_unique &= claim(&mut addresses, internal, &at.get("internal_address"), report);
        }
        if is_unique && !node.name.is_empty() {
            claim(&mut names, &node.name, &at.get("hostname_override").or(at.get("address")), report);
        }
    }
    let is_understood =
        |at: &At| at.get("role").is_set() && at.get("role").items().iter().all(|role| !role.is_faulty());
    if !nodes.is_empty() && list.items().iter().all(is_understood) {
        check_roles(root, nodes, report);
    }
}

/// Whether no earlier node has this address or name.
fn claim<'a>(taken: &mut HashMap<&'a str, usize>, value: &'a str, at: &At, report: &mut Report) -> bool {
    let Some(first) = taken.get(value) else {
        taken.insert(value, at.line);
        return true;
    };
    report.add(
        Finding::error(
            Code::ConfigDuplicateNode,
            format!("two nodes are `{}`, on lines {first} and {}", shown(value), at.line),
        )
        .line(at.line)
        .evidence(format!("`{}` repeats an earlier node's address or name", at.name()))
        .remedy("List each host once, with all its roles, and give each its own addresses and name."),
    );
    false
}

fn check_roles(root: &At, nodes: &[Node], report: &mut Report) {
    let line = root.get("nodes").line;
    let count = |role| nodes.iter().filter(|node| node.has(role)).count();
    let has_external_etcd = root.get("services.etcd.external_urls").is_set();
    for role in [Role::ControlPlane, Role::Etcd] {
        if count(role) == 0 && !(role == Role::Etcd && has_external_etcd) {
            report.add(
                Finding::error(Code::ConfigMissingRole, format!("no node has the role `{}`", role.as_str()))
                    .line(line)
                    .evidence("a cluster needs an API server and etcd")
                    .remedy(format!("Add `{}` to the `role` of one node, or of three.", role.as_str())),
            );
        }
    }
    if count(Role::Worker) == 0 {
        report.add(
            Finding::warning(Code::ConfigNoWorker, "no node has the role `worker`")
                .line(line)
                .evidence("the other roles taint their nodes, so ordinary pods would stay pending")
                .remedy("Add `worker` to the `role` of at least one node."),
        );
    }
    let members = count(Role::Etcd);
    if members > 0 && members.is_multiple_of(2) {
        report.add(
            Finding::warning(Code::ConfigEvenEtcd, format!("etcd has an even number of members: {members}"))
                .line(line)
                .evidence(format!(
                    "it needs {} of them, so survives no more failures than with {}",
                    members / 2 + 1,
                    members - 1
                ))
                .remedy("Give the `etcd` role to one, three or five nodes."),
        );
    }
}
