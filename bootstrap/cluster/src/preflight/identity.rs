//! Whether each host is one of a kind, and its name is its own.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use keelson_core::text::some_of;
use keelson_core::{Code, Finding, shell};
use keelson_spec::Cluster;

use super::survey::Survey;

/// Each host that shares a key with an earlier one, with that one.
fn repeats<'a, K: Ord>(
    surveys: &'a [Survey],
    key: impl Fn(&'a Survey) -> Option<K>,
) -> Vec<(&'a Survey, &'a Survey)> {
    let mut first = BTreeMap::new();
    let repeat = |survey: &'a Survey| match first.entry(key(survey)?) {
        Entry::Occupied(earlier) => Some((survey, *earlier.get())),
        Entry::Vacant(place) => {
            place.insert(survey);
            None
        }
    };
    surveys.iter().filter_map(repeat).collect()
}

pub fn duplicates(surveys: &[Survey]) -> Vec<Finding> {
    // Clones of one image share the engine's id as well, but not their addresses.
    let twice = repeats(surveys, |survey| {
        let addresses = survey.facts.interfaces.iter().flat_map(|link| &link.addresses);
        Some((&survey.engine.id, addresses.collect::<Vec<_>>()))
    });
    let same_host = twice.iter().map(|(survey, other)| {
        Finding::error(Code::DuplicateHost, format!("this is the same host as {}", other.node.name))
            .host(&survey.node.name)
            .evidence(format!("both have the Docker engine {} and the same addresses", survey.engine.id))
            .remedy("List the host once, with all its roles.")
    });
    let is_distinct =
        |(survey, _): &(&Survey, &Survey)| twice.iter().all(|(same, _)| same.node.name != survey.node.name);
    let ids = repeats(surveys, |survey| Some(&survey.facts.machine_id).filter(|id| !id.is_empty()));
    let same_id = ids.into_iter().filter(is_distinct).map(|(survey, other)| {
        Finding::warning(
            Code::DuplicateMachineId,
            format!("this host has the machine id of {}", other.node.name),
        )
        .host(&survey.node.name)
        .evidence(format!("/etc/machine-id is {} on both", survey.facts.machine_id))
        .remedy(
            "It is a clone, and systemd gives its links the same MAC addresses and DHCP identity. As root, run \
             `rm -f /etc/machine-id /var/lib/dbus/machine-id && systemd-machine-id-setup`, and restart it.",
        )
    });
    let names =
        repeats(surveys, |survey| Some(&survey.facts.hostname).filter(|name| !name.starts_with("localhost")));
    let same_name = names.into_iter().filter(is_distinct).map(|(survey, other)| {
        Finding::warning(Code::DuplicateHostname, format!("this host has the host name of {}", other.node.name))
            .host(&survey.node.name)
            .evidence(format!("both call themselves {}", survey.facts.hostname))
            .remedy(format!(
                "Storage drivers and log shippers take them for one host. As root, run `hostnamectl set-hostname {}`.",
                shell::quote(&survey.node.name)
            ))
    });
    same_host.chain(same_id).chain(same_name).collect()
}

pub fn names(_: &Cluster, survey: &Survey) -> Vec<Finding> {
    let is_own = |address: &std::net::Ipv4Addr| {
        address.is_loopback()
            || survey.facts.interface_with(*address).is_some()
            || [&survey.address.to_string(), &survey.node.address].contains(&&address.to_string())
    };
    // The name that SSH goes by may lead to the outside of a NAT.
    let mut lookups = survey
        .measured
        .lookups
        .iter()
        .filter(|lookup| !lookup.name.eq_ignore_ascii_case(&survey.node.address));
    let astray = lookups.find(|lookup| !lookup.addresses.is_empty() && !lookup.addresses.iter().any(is_own));
    let finding = astray.map(|lookup| {
        Finding::warning(Code::NameResolvesElsewhere, format!("this host's name {} leads to another address", lookup.name))
            .evidence(format!("on {} it resolves to {}; the node is {}", lookup.on, some_of(&lookup.addresses), survey.address))
            .remedy("Correct /etc/hosts or DNS. keelson goes by addresses, but metrics-server and others go by this name.")
    });
    finding.into_iter().collect()
}
