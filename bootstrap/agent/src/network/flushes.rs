//! Tells of every nftables table that is deleted, so that a repair need not wait for its turn.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use keelson_core::cause_chain;
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket,
};
use tokio::sync::watch;

/// `NFNLGRP_NFTABLES`, as a bit.
const NFTABLES_GROUP: u32 = 1 << 6;
/// `NFT_MSG_DELTABLE` and `NFT_MSG_DESTROYTABLE`, in the subsystem `NFNL_SUBSYS_NFTABLES`.
const TABLE_DELETIONS: [u16; 2] = [0x0a02, 0x0a1a];
const HEADER_LENGTH: usize = 16;
/// Keeps a storm of changes from becoming a storm of repairs.
const QUIET_AFTER: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct Flushes(watch::Receiver<()>);

impl Flushes {
    /// If the kernel cannot be listened to, nothing is ever told, and the periodic repairs do the work.
    pub(crate) fn watch() -> Self {
        let (tell, told) = watch::channel(());
        let started = subscribe().and_then(|socket| {
            let thread = std::thread::Builder::new().name("flushes".into());
            thread.spawn(move || listen(&socket, &tell)).context("cannot start a thread")
        });
        if let Err(error) = started {
            tracing::warn!(target: "keelson_agent", "{}", cause_chain(&*error));
        }
        Self(told)
    }

    /// Whether there was one since this was last asked.
    pub(crate) fn happened(&mut self) -> bool {
        self.0.borrow_and_update().has_changed()
    }

    pub(crate) async fn next(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

fn subscribe() -> Result<OwnedFd> {
    let failure = "cannot listen for changes to nftables";
    let protocol = SockProtocol::NetlinkNetFilter;
    let events =
        socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol).context(failure)?;
    bind(events.as_raw_fd(), &NetlinkAddr::new(0, NFTABLES_GROUP)).context(failure)?;
    Ok(events)
}

fn listen(events: &OwnedFd, tell: &watch::Sender<()>) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match recv(events.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
            Ok(length) if !deletes_a_table(&buffer[..length]) => {}
            Err(Errno::EINTR) => {}
            // `ENOBUFS` means that events were lost, as they are when a large ruleset is flushed.
            Ok(_) | Err(Errno::ENOBUFS) => {
                tell.send_replace(());
                std::thread::sleep(QUIET_AFTER);
            }
            Err(error) => {
                tracing::warn!(target: "keelson_agent", "cannot listen for changes to nftables: {error}");
                return;
            }
        }
    }
}

fn deletes_a_table(mut messages: &[u8]) -> bool {
    while let [a, b, c, d, e, f, ..] = *messages {
        if TABLE_DELETIONS.contains(&u16::from_ne_bytes([e, f])) {
            return true;
        }
        let length = (u32::from_ne_bytes([a, b, c, d]) as usize).max(HEADER_LENGTH);
        messages = messages.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(kind: u16, length: u32) -> Vec<u8> {
        let mut message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes()[..]].concat();
        message.resize((length as usize).next_multiple_of(4), 0);
        message
    }

    #[test]
    fn a_deleted_table_is_found_anywhere_in_a_batch() {
        let (deleted_rule, deleted_table) = (message(0x0a08, 22), message(0x0a02, 20));
        assert!(!deletes_a_table(&deleted_rule));
        assert!(!deletes_a_table(&deleted_rule[..10]));
        assert!(deletes_a_table(&[deleted_rule, deleted_table].concat()));
    }
}
