//! Makes the host's links and routes match the topology. Every step looks first, so it also repairs.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use ipnet::Ipv4Net;
use keelson_core::cause_chain;
use keelson_core::node::{AgentConfig, AgentNetwork, Vxlan};
use rtnetlink::packet_route::link::InfoVxlan;
use rtnetlink::{LinkBridge, LinkVxlan};

use super::canary::Canary;
use super::netlink::{Link, Netlink, Route, Table};
use super::topology::{Peer, Topology};
use super::uplink::{self, Uplink};
use super::{BRIDGE, BRIDGE_MAC, CANARY_LINK, FarEnd, PeerCanaries, TUNNEL, conflist};
use crate::files;

pub(super) struct Wiring {
    pub config: Arc<AgentConfig>,
    pub netlink: Netlink,
    pub canary: Option<Arc<Canary>>,
}

impl Wiring {
    pub(super) async fn connect(
        &mut self,
        network: &AgentNetwork,
        topology: &Topology,
    ) -> Result<PeerCanaries> {
        let (links, routes) = (self.netlink.links().await?, self.netlink.routes().await?);
        let uplink = uplink::choose(network, self.config.address, &links, &routes)
            .map_err(|why| anyhow!("cannot choose a link: {why}"))?;
        let (own, mtu) = (topology.own, uplink.pod_mtu);
        let bridge = self.bridge(&links, mtu).await?;
        let gateway =
            Ipv4Net::new(own.gateway(), own.range().prefix_len()).context("cannot address the bridge")?;
        self.netlink.set_address(&bridge, gateway).await?;
        let config = conflist::render(own, mtu, Path::new(&self.config.data_dir));
        files::write(&conflist::path(), config.as_bytes(), 0o600)?;

        let old = find(&links, CANARY_LINK);
        let attached = old.is_some_and(|link| link.up && link.bridge == Some(bridge.index));
        if !attached || !self.canary.as_ref().is_some_and(|canary| canary.fits(own, mtu)) {
            self.canary = None;
            self.delete(&links, CANARY_LINK).await?;
            self.canary = Some(Arc::new(Canary::attach(&self.netlink, &bridge, own, mtu).await?));
        }

        let tunnel = match network.vxlan {
            Some(vxlan) => Some(self.tunnel(&links, vxlan, uplink, topology).await?),
            None => self.delete(&links, TUNNEL).await.map(|()| None)?,
        };
        let mut wanted = vec![self.service_route(&links, &bridge)];
        wanted.extend(topology.routable().map(|peer| Route {
            to: peer.share.range(),
            via: Some(if tunnel.is_some() { peer.share.tunnel() } else { peer.address }),
            link: tunnel,
            on_link: tunnel.is_some(),
            ..Route::default()
        }));
        let refused = self.set_routes(&wanted).await?;
        if let Some((_, why)) = refused.iter().find(|(to, _)| *to == wanted[0].to) {
            bail!("cannot reach Services from the host: {why}");
        }
        let hint = if tunnel.is_some() { "" } else { "; host-gw needs all nodes on one network" };
        // Without a tunnel, a flannel node has no address in its pod range that is sure to answer.
        let can_be_tried =
            |peer: &Result<Peer, String>| tunnel.is_some() || !peer.as_ref().is_ok_and(|it| it.runs_flannel);
        let canaries = topology.peers.iter().filter(|(_, peer)| can_be_tried(peer)).map(|(name, peer)| {
            let canary = peer.clone().and_then(|peer| {
                match refused.iter().find(|(to, _)| *to == peer.share.range()) {
                    Some((_, why)) => Err(format!("{why}{hint}")),
                    None if peer.runs_flannel => Ok(FarEnd::Tunnel(peer.share.tunnel())),
                    None => Ok(FarEnd::Canary(peer.share.canary())),
                }
            });
            (name.clone(), canary)
        });
        Ok(canaries.collect())
    }

    /// Where an addon has the pod network. It still needs the `kubernetes` Service to start.
    pub(super) async fn stand_aside(&self) -> Result<()> {
        files::remove(&conflist::path())?;
        let links = self.netlink.links().await?;
        self.delete(&links, TUNNEL).await?;
        if find(&links, BRIDGE).is_some_and(|bridge| !bridge.addresses.is_empty()) {
            self.delete(&links, BRIDGE).await?;
        }
        let links = self.netlink.links().await?;
        let mut wanted = Vec::new();
        if self.netlink.routes().await?.iter().any(|route| route.to.prefix_len() == 0) {
            self.delete(&links, BRIDGE).await?;
        } else {
            wanted.push(self.service_route(&links, &self.bridge(&links, 1500).await?));
        }
        match self.set_routes(&wanted).await?.pop() {
            Some((_, why)) => Err(anyhow!("cannot reach Services from the host: {why}")),
            None => Ok(()),
        }
    }

    /// The kernel wants a route to a Service's address before kube-proxy's rules get to change it, and a
    /// host may have no default one.
    fn service_route(&self, links: &[Link], bridge: &Link) -> Route {
        let source = uplink::holder(links, self.config.address).map(|_| self.config.address);
        Route { to: self.config.service_range.trunc(), link: Some(bridge.index), source, ..Route::default() }
    }

    async fn bridge(&self, links: &[Link], mtu: u32) -> Result<Link> {
        let bridge = match find(links, BRIDGE).filter(|bridge| bridge.mac == BRIDGE_MAC) {
            Some(bridge) => bridge.clone(),
            None => {
                self.delete(links, BRIDGE).await?;
                // Left alone, a bridge changes its MAC as pods come and go.
                let bridge = LinkBridge::new(BRIDGE).address(BRIDGE_MAC.to_vec()).nf_call_ip6tables(true);
                self.netlink.add_link(BRIDGE, bridge.mtu(mtu).build()).await?
            }
        };
        self.netlink.bring_up(&bridge, mtu).await?;
        Ok(bridge)
    }

    async fn tunnel(&self, links: &[Link], vxlan: Vxlan, uplink: Uplink, topology: &Topology) -> Result<u32> {
        let mac = topology.own.tunnel_mac();
        let fits = |link: &&Link| {
            let local = link
                .vxlan
                .iter()
                .find_map(|info| if let InfoVxlan::Local(local) = info { Some(*local) } else { None });
            let settings = [InfoVxlan::Id(vxlan.vni), InfoVxlan::Port(vxlan.port)];
            link.mac == mac
                && local == uplink.local
                && settings.iter().all(|setting| link.vxlan.contains(setting))
        };
        let link = match find(links, TUNNEL).filter(fits) {
            Some(link) => link.clone(),
            None => {
                self.delete(links, TUNNEL).await?;
                // The inner packet has a checksum, and some kernels get the outer one wrong after NAT.
                let mut link =
                    LinkVxlan::new(TUNNEL, vxlan.vni).port(vxlan.port).learning(false).udp_csum(false);
                if let Some(local) = uplink.local {
                    link = link.local(local);
                }
                self.netlink.add_link(TUNNEL, link.address(mac.to_vec()).build()).await?
            }
        };
        self.netlink
            .bring_up(&link, uplink.pod_mtu)
            .await
            .context(format!("cannot use UDP port {}", vxlan.port))?;
        self.netlink.set_address(&link, topology.own.tunnel().into()).await?;
        let (arp, ends): (Vec<_>, Vec<_>) = topology
            .routable()
            .map(|peer| ((peer.mac, peer.share.tunnel()), (peer.mac, peer.address)))
            .unzip();
        self.netlink.set_neighbours(&link, Table::Forwarding, &ends).await?;
        self.netlink.set_neighbours(&link, Table::Arp, &arp).await?;
        Ok(link.index)
    }

    /// Makes `wanted` our only routes, and gives those that the kernel refused.
    async fn set_routes(&self, wanted: &[Route]) -> Result<Vec<(Ipv4Net, String)>> {
        // A route that names no link is met by one on whichever link the kernel chose.
        let meets = |found: &Route| [*found, Route { link: None, ..*found }];
        let wanted: BTreeSet<_> = wanted.iter().map(|route| Route { ours: true, ..*route }).collect();
        let found: Vec<_> = self.netlink.routes().await?.into_iter().filter(|route| route.ours).collect();
        for route in found.iter().filter(|route| !meets(route).iter().any(|it| wanted.contains(it))) {
            self.netlink.delete_route(route).await?;
        }
        let mut refused = Vec::new();
        for route in wanted.difference(&found.iter().flat_map(meets).collect()) {
            if let Err(error) = self.netlink.add_route(route).await {
                refused.push((route.to, cause_chain(&*error)));
            }
        }
        Ok(refused)
    }

    async fn delete(&self, links: &[Link], name: &str) -> Result<()> {
        match find(links, name) {
            Some(link) => self.netlink.delete_link(link).await,
            None => Ok(()),
        }
    }
}

fn find<'a>(links: &'a [Link], name: &str) -> Option<&'a Link> {
    links.iter().find(|link| link.name == name)
}
