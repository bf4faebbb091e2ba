//! What a virtual address needs: its holders' link, no other owner, and VRRP between the holders.

use std::collections::BTreeSet;

use futures::future::{join_all, try_join_all};
use ipnet::Ipv4Net;
use keelson_core::text::some_of;
use keelson_core::{Code, Finding};
use keelson_plan::Component;
use keelson_spec::{Cluster, VirtualAddress};

use super::Subject;
use super::paths::SILENCE;
use crate::health::virtual_addresses::holds;

pub async fn check(cluster: &Cluster, hosts: &[Subject]) -> Vec<Finding> {
    let all = cluster.virtual_addresses();
    let checks = all.iter().map(|wanted| async move {
        let findings = check_one(wanted, hosts).await.unwrap_or_else(|lost| vec![lost]);
        findings.into_iter().map(|finding| finding.line(cluster.lines.of(wanted.key())))
    });
    join_all(checks).await.into_iter().flatten().collect()
}

async fn check_one(wanted: &VirtualAddress<'_>, hosts: &[Subject]) -> Result<Vec<Finding>, Finding> {
    let holders: Vec<_> = hosts.iter().filter(|host| wanted.may_be_on(&host.node.name)).collect();
    let elsewhere: Vec<_> = holders.iter().filter_map(|host| off_link(wanted, host)).collect();
    if !elsewhere.is_empty() {
        return Ok(elsewhere);
    }
    let (taken, unheard) = tokio::try_join!(taken(wanted, &holders, hosts), unheard(&holders))?;
    Ok(taken.into_iter().chain(unheard).collect())
}

fn off_link(wanted: &VirtualAddress<'_>, host: &Subject) -> Option<Finding> {
    let (address, link) = (wanted.address, host.facts.interface_with(host.address)?);
    let has_it =
        |net: &Ipv4Net| net.contains(&address) && ![net.network(), net.broadcast()].contains(&address);
    (!link.addresses.iter().any(has_it)).then(|| {
        Finding::error(Code::VirtualAddressOffLink, format!("{address} is not an address of this host's link"))
            .host(&host.node.name)
            .evidence(format!("{} has {}", link.name, some_of(&link.addresses)))
            .remedy("Choose a free address in a subnet that all its holders share. Across routers, use a balancer instead.")
    })
}

/// It names no host, since leaving a worker out would not free the address.
async fn taken(
    wanted: &VirtualAddress<'_>,
    holders: &[&Subject],
    hosts: &[Subject],
) -> Result<Option<Finding>, Finding> {
    let address = wanted.address;
    if hosts.iter().any(|host| holds(&host.facts, address)) {
        return Ok(None);
    }
    // The holder may be the very host that does not answer.
    let is_standing = holders.iter().any(|host| host.installed.contains(&Component::Keepalived));
    let asker = holders.first().filter(|_| !is_standing || holders.len() == wanted.holders.len());
    let own = hosts.iter().find_map(|host| Some((host, host.facts.interface_with(address)?)));
    let evidence = match (own, asker.and_then(|host| Some((host, host.facts.interface_with(host.address)?))))
    {
        (Some((host, link)), _) => Some(format!("{} has it on {}", host.node.name, link.name)),
        (None, Some((host, link))) => {
            let owner = host.probe.who_has(address, &link.name).await?;
            owner.map(|mac| format!("{mac} answers for it, on {}'s {}", host.node.name, link.name))
        }
        (None, None) => None,
    };
    Ok(evidence.map(|evidence| {
        Finding::error(Code::VirtualAddressTaken, format!("{address} is in use"))
            .evidence(evidence)
            .remedy("Choose a free address, outside any DHCP range, or take it off that machine.")
    }))
}

async fn unheard(holders: &[&Subject]) -> Result<Vec<Finding>, Finding> {
    // Where all run it already, `status` tells if two hold the address.
    if holders.len() < 2 || holders.iter().all(|host| host.installed.contains(&Component::Keepalived)) {
        return Ok(Vec::new());
    }
    let listen = async |host: &&Subject| {
        let peers: BTreeSet<_> =
            holders.iter().map(|it| it.address).filter(|it| *it != host.address).collect();
        let heard = host.probe.exchange_vrrp(host.address, peers.clone(), SILENCE).await?;
        Ok::<_, Finding>((heard != peers).then(|| {
            Finding::error(
                Code::VrrpBlocked,
                "VRRP does not reach this host, so it would claim the address too",
            )
            .host(&host.node.name)
            .evidence(format!("nothing of IP protocol 112 came from {}", some_of(peers.difference(&heard))))
            .remedy("Let IP protocol 112 pass between these hosts, in their firewalls and in the network's.")
        }))
    };
    Ok(try_join_all(holders.iter().map(listen)).await?.into_iter().flatten().collect())
}
