//! A network namespace wired like a pod, from which the agent sees the network as pods do.
//!
//! One thread lives in it, and it ends with that thread: there is nothing to clean up after a crash.

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use ipnet::Ipv4Net;
use nix::sched::{CloneFlags, unshare};
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{LinkUnspec, LinkVeth};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::netlink::{Link, Netlink, Route, Table};
use super::topology::Share;
use super::{BRIDGE_MAC, CANARY_LINK, CANARY_MAC, echo};

const INNER_LINK: &str = "eth0";

pub(crate) struct Canary {
    thread: Handle,
    share: Share,
    mtu: u32,
    _until_dropped: oneshot::Sender<()>,
}

impl Canary {
    pub(super) async fn attach(host: &Netlink, bridge: &Link, share: Share, mtu: u32) -> Result<Self> {
        let (until_dropped, dropped) = oneshot::channel();
        let (thread, namespace) = new_namespace(dropped).await?;
        let canary = Self { thread, share, mtu, _until_dropped: until_dropped };
        let inner = LinkUnspec::new_with_name(INNER_LINK)
            .address(CANARY_MAC.to_vec())
            .setns_by_fd(namespace.as_raw_fd());
        let pair = LinkVeth::new(CANARY_LINK, INNER_LINK)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(inner.build())));
        host.add_link(CANARY_LINK, pair.mtu(mtu).controller(bridge.index).up().build()).await?;
        // Both ends are pinned: an ARP request that comes a moment early is not repeated for a second.
        host.set_neighbours(bridge, Table::Arp, &[(CANARY_MAC, share.canary())]).await?;
        canary.inside(configure(share, mtu)).await??;
        Ok(canary)
    }

    pub(super) fn fits(&self, share: Share, mtu: u32) -> bool {
        (self.share, self.mtu) == (share, mtu)
    }

    /// The sockets that `work` opens belong to the canary.
    pub(crate) async fn inside<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T> {
        self.thread.spawn(work).await.context("cannot work in the canary's namespace")
    }
}

async fn new_namespace(dropped: oneshot::Receiver<()>) -> Result<(Handle, File)> {
    let failure = "cannot make a network namespace";
    let (send, made) = oneshot::channel();
    let live = move || {
        let entered = unshare(CloneFlags::CLONE_NEWNET).map_err(std::io::Error::from).and_then(|()| {
            Ok((Builder::new_current_thread().enable_all().build()?, File::open("/proc/thread-self/ns/net")?))
        });
        match entered {
            Ok((runtime, namespace)) => {
                let _ = send.send(Ok((runtime.handle().clone(), namespace)));
                let _ = runtime.block_on(dropped);
            }
            Err(error) => drop(send.send(Err(error))),
        }
    };
    std::thread::Builder::new().name("canary".into()).spawn(live).context(failure)?;
    made.await.context(failure)?.context(failure)
}

async fn configure(share: Share, mtu: u32) -> Result<()> {
    let listener = TcpListener::bind(("0.0.0.0", echo::PORT)).await.context("cannot listen in the canary")?;
    tokio::spawn(echo::serve(listener));
    let netlink = Netlink::open()?;
    let link = netlink.link(INNER_LINK).await?;
    netlink.bring_up(&link, mtu).await?;
    let address =
        Ipv4Net::new(share.canary(), share.range().prefix_len()).context("cannot address the canary")?;
    netlink.set_address(&link, address).await?;
    netlink.set_neighbours(&link, Table::Arp, &[(BRIDGE_MAC, share.gateway())]).await?;
    netlink.add_route(&Route { via: Some(share.gateway()), ..Route::default() }).await
}
