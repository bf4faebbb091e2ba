//! Links, addresses, routes and neighbours of the calling thread's network namespace, as plain values.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use ipnet::Ipv4Net;
use nix::errno::Errno;
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::link::{InfoData, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourState,
};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage};
use rtnetlink::{AddressMessageBuilder, Handle, LinkUnspec, RouteMessageBuilder};

/// Marks keelson's routes: `ip route show proto 107`. No routing daemon has this number.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(107);

#[derive(Debug, Clone, Default)]
pub(crate) struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub mac: Vec<u8>,
    pub up: bool,
    pub loopback: bool,
    pub bridge: Option<u32>,
    pub vxlan: Vec<InfoVxlan>,
    pub addresses: Vec<Ipv4Net>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    pub to: Ipv4Net,
    pub via: Option<Ipv4Addr>,
    pub link: Option<u32>,
    pub source: Option<Ipv4Addr>,
    /// The gateway is taken to be on the link although no address of the link says so.
    pub on_link: bool,
    pub ours: bool,
}

/// An address that is never asked for by ARP or, in a VXLAN device's forwarding table, a tunnel's far end.
pub(crate) type Neighbour = ([u8; 6], Ipv4Addr);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Table {
    Arp,
    Forwarding,
}

#[derive(Clone)]
pub(crate) struct Netlink(Handle);

impl Netlink {
    pub(crate) fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// For a change that `rtnetlink` has no builder for. The errors in `harmless` count as success.
    pub(crate) async fn change(
        &self,
        message: RouteNetlinkMessage,
        flags: u16,
        harmless: &[Errno],
    ) -> Result<(), rtnetlink::Error> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        let mut handle = self.0.clone();
        let mut answers = handle.request(request)?;
        while let Some(answer) = answers.next().await {
            if let NetlinkPayload::Error(error) = answer.payload
                && error.raw_code() != 0
                && !harmless.contains(&Errno::from_raw(error.raw_code().abs()))
            {
                return Err(rtnetlink::Error::NetlinkError(error));
            }
        }
        Ok(())
    }

    pub(crate) async fn links(&self) -> Result<Vec<Link>> {
        let messages: Vec<_> =
            self.0.link().get().execute().try_collect().await.context("cannot list links")?;
        let mut links: Vec<_> = messages.into_iter().map(read_link).collect();
        let mut request = self.0.address().get();
        request.message_mut().header.family = AddressFamily::Inet;
        let addresses: Vec<_> = request.execute().try_collect().await.context("cannot list addresses")?;
        for message in addresses {
            let address = message.attributes.iter().find_map(|attribute| match attribute {
                AddressAttribute::Local(IpAddr::V4(local)) => {
                    Ipv4Net::new(*local, message.header.prefix_len).ok()
                }
                _ => None,
            });
            if let Some(link) = links.iter_mut().find(|link| link.index == message.header.index) {
                link.addresses.extend(address);
            }
        }
        Ok(links)
    }

    /// Takes the IPv4 addresses with this label off their links.
    pub(crate) async fn delete_labelled(&self, label: &str) -> Result<()> {
        let mut request = self.0.address().get();
        request.message_mut().header.family = AddressFamily::Inet;
        let addresses: Vec<_> = request.execute().try_collect().await.context("cannot list addresses")?;
        let label = AddressAttribute::Label(label.to_owned());
        for address in addresses.into_iter().filter(|address| address.attributes.contains(&label)) {
            let deletion = self.change(RouteNetlinkMessage::DelAddress(address), 0, &[Errno::EADDRNOTAVAIL]);
            deletion.await.context("cannot remove a virtual address")?;
        }
        Ok(())
    }

    pub(crate) async fn link(&self, name: &str) -> Result<Link> {
        let link = self.links().await?.into_iter().find(|link| link.name == name);
        link.context(format!("cannot find the link {name}: it is gone"))
    }

    pub(crate) async fn add_link(&self, name: &str, link: LinkMessage) -> Result<Link> {
        self.0.link().add(link).execute().await.context(format!("cannot create the link {name}"))?;
        self.link(name).await
    }

    pub(crate) async fn delete_link(&self, link: &Link) -> Result<()> {
        match self.0.link().del(link.index).execute().await {
            // A veth goes by itself some time after its namespace.
            Err(rtnetlink::Error::NetlinkError(error)) if error.raw_code().abs() == nix::libc::ENODEV => {
                Ok(())
            }
            outcome => outcome.context(format!("cannot delete the link {}", link.name)),
        }
    }

    pub(crate) async fn bring_up(&self, link: &Link, mtu: u32) -> Result<()> {
        if link.up && link.mtu == mtu {
            return Ok(());
        }
        let change = LinkUnspec::new_with_index(link.index).mtu(mtu).up().build();
        self.0
            .link()
            .set(change)
            .execute()
            .await
            .context(format!("cannot bring {} up with MTU {mtu}", link.name))
    }

    /// Makes `address` the link's only one.
    pub(crate) async fn set_address(&self, link: &Link, address: Ipv4Net) -> Result<()> {
        let failure = format!("cannot give {} the address {address}", link.name);
        for old in link.addresses.iter().filter(|old| **old != address) {
            let old = AddressMessageBuilder::<Ipv4Addr>::new()
                .index(link.index)
                .address(old.addr(), old.prefix_len());
            self.0.address().del(old.build()).execute().await.context(failure.clone())?;
        }
        if link.addresses != [address] {
            let add = self.0.address().add(link.index, address.addr().into(), address.prefix_len());
            add.replace().execute().await.context(failure)?;
        }
        Ok(())
    }

    pub(crate) async fn routes(&self) -> Result<Vec<Route>> {
        let request = self.0.route().get(RouteMessageBuilder::<Ipv4Addr>::new().build());
        let messages: Vec<_> = request.execute().try_collect().await.context("cannot list routes")?;
        Ok(messages.iter().filter_map(read_route).collect())
    }

    pub(crate) async fn add_route(&self, route: &Route) -> Result<()> {
        let via = route.via.map(|via| format!(" via {via}")).unwrap_or_default();
        self.0
            .route()
            .add(write_route(route))
            .replace()
            .execute()
            .await
            .context(format!("cannot route {}{via}", route.to))
    }

    pub(crate) async fn delete_route(&self, route: &Route) -> Result<()> {
        self.0
            .route()
            .del(write_route(route))
            .execute()
            .await
            .context(format!("cannot delete the route to {}", route.to))
    }

    /// Makes `wanted` the link's permanent entries in `table`.
    pub(crate) async fn set_neighbours(&self, link: &Link, table: Table, wanted: &[Neighbour]) -> Result<()> {
        let failure = format!("cannot set the neighbours of {}", link.name);
        let family = if table == Table::Arp { AddressFamily::Inet } else { AddressFamily::Bridge };
        let neighbours = self.0.neighbours();
        let request = neighbours.get().set_address_family(family);
        let found: Vec<_> = request.execute().try_collect().await.context(failure.clone())?;
        let wanted: BTreeSet<_> = wanted.iter().copied().collect();
        let mut missing = wanted.clone();
        for entry in found.into_iter().filter(|entry| entry.header.ifindex == link.index) {
            let permanent = u16::from(entry.header.state) & u16::from(NeighbourState::Permanent) != 0;
            match read_neighbour(&entry.attributes).filter(|_| permanent) {
                Some(neighbour) if wanted.contains(&neighbour) => drop(missing.remove(&neighbour)),
                Some(_) => neighbours.del(entry).execute().await.context(failure.clone())?,
                None => {}
            }
        }
        for (mac, address) in missing {
            let add = match table {
                Table::Arp => neighbours.add(link.index, address.into()).link_layer_address(&mac),
                Table::Forwarding => neighbours
                    .add_bridge(link.index, &mac)
                    .destination(address.into())
                    .flags(NeighbourFlags::Own),
            };
            add.replace().execute().await.context(failure.clone())?;
        }
        Ok(())
    }
}

fn read_link(message: LinkMessage) -> Link {
    let flags = message.header.flags;
    let (up, loopback) = (flags.contains(LinkFlags::Up), flags.contains(LinkFlags::Loopback));
    let mut link = Link { index: message.header.index, up, loopback, ..Link::default() };
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Address(mac) => link.mac = mac,
            LinkAttribute::Controller(index) => link.bridge = Some(index),
            LinkAttribute::LinkInfo(infos) => {
                for info in infos {
                    if let LinkInfo::Data(InfoData::Vxlan(vxlan)) = info {
                        link.vxlan = vxlan;
                    }
                }
            }
            _ => {}
        }
    }
    link
}

fn read_route(message: &RouteMessage) -> Option<Route> {
    let header = &message.header;
    if header.table != RouteHeader::RT_TABLE_MAIN || header.kind != RouteType::Unicast {
        return None;
    }
    let mut to = Ipv4Addr::UNSPECIFIED;
    let on_link = header.flags.contains(RouteFlags::Onlink);
    let mut route = Route { ours: header.protocol == PROTOCOL, on_link, ..Route::default() };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(RouteAddress::Inet(address)) => to = *address,
            RouteAttribute::Gateway(RouteAddress::Inet(address)) => route.via = Some(*address),
            RouteAttribute::PrefSource(RouteAddress::Inet(address)) => route.source = Some(*address),
            RouteAttribute::Oif(index) => route.link = Some(*index),
            _ => {}
        }
    }
    Some(Route { to: Ipv4Net::new(to, header.destination_prefix_length).ok()?, ..route })
}

fn write_route(route: &Route) -> RouteMessage {
    let builder = RouteMessageBuilder::<Ipv4Addr>::new().protocol(PROTOCOL);
    let mut builder = builder.destination_prefix(route.to.network(), route.to.prefix_len());
    builder = match route.via {
        Some(via) => builder.gateway(via),
        None => builder.scope(RouteScope::Link),
    };
    if let Some(link) = route.link {
        builder = builder.output_interface(link);
    }
    if let Some(source) = route.source {
        builder = builder.pref_source(source);
    }
    if route.on_link { builder.onlink().build() } else { builder.build() }
}

fn read_neighbour(attributes: &[NeighbourAttribute]) -> Option<Neighbour> {
    let (mut mac, mut address) = (None, None);
    for attribute in attributes {
        match attribute {
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = <[u8; 6]>::try_from(bytes.as_slice()).ok(),
            NeighbourAttribute::Destination(NeighbourAddress::Inet(inet)) => address = Some(*inet),
            NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => {
                address = <[u8; 4]>::try_from(bytes.as_slice()).ok().map(Ipv4Addr::from);
            }
            _ => {}
        }
    }
    mac.zip(address)
}
