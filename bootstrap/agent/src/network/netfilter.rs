//! Reading nftables from the kernel, for what `nft` does not print and for the probe, which has no `nft`.
//!
//! The numbers are those of `linux/netfilter/nf_tables.h`.

use std::io;
use std::os::fd::AsRawFd;

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

pub(crate) const FAMILY_INET: u8 = 1;
pub(crate) const FAMILY_IP: u8 = 2;
pub(crate) const FAMILY_IP6: u8 = 10;

const SUBSYSTEM: u16 = 0x0a00;
/// `NLM_F_REQUEST | NLM_F_DUMP`.
const DUMP: u16 = 0x0301;
const ERROR: u16 = 2;
const DONE: u16 = 3;
/// Of netlink's header and netfilter's together.
const HEADERS: usize = 20;
/// The bits of an attribute's type that are no flags.
const TYPE_BITS: u16 = 0x3fff;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Listing {
    Tables = 1,
    Chains = 4,
    Rules = 7,
    Sets = 10,
    Elements = 13,
}

pub(crate) struct Object {
    pub family: u8,
    /// Counts the transactions that have changed the ruleset.
    pub generation: u16,
    bytes: Vec<u8>,
}

impl Object {
    pub(crate) fn attributes(&self) -> Attributes<'_> {
        Attributes(&self.bytes)
    }
}

/// A run of netlink attributes, or the value of one. What is absent or cut short reads as empty.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The values of those of one type.
    pub(crate) fn all(self, wanted: u16) -> Vec<Attributes<'a>> {
        let (mut rest, mut found) = (self.0, Vec::new());
        while let [a, b, c, d, ..] = *rest {
            let length = usize::from(u16::from_ne_bytes([a, b]));
            let Some(value) = rest.get(4..length) else { break };
            if u16::from_ne_bytes([c, d]) & TYPE_BITS == wanted {
                found.push(Attributes(value));
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        found
    }

    pub(crate) fn get(self, wanted: u16) -> Attributes<'a> {
        self.all(wanted).first().copied().unwrap_or_default()
    }

    pub(crate) fn number(self, wanted: u16) -> Option<u32> {
        self.get(wanted).0.first_chunk().copied().map(u32::from_be_bytes)
    }

    pub(crate) fn text(self, wanted: u16) -> String {
        String::from_utf8_lossy(self.get(wanted).0).trim_end_matches('\0').to_owned()
    }
}

/// `family` 0 is all of them. `names` narrow the listing: a table's, and then a set's. It fails once it is
/// longer than `most_bytes`.
pub(crate) fn list(what: Listing, family: u8, names: &[&str], most_bytes: usize) -> io::Result<Vec<Object>> {
    let protocol = SockProtocol::NetlinkNetFilter;
    let kernel = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
    send(kernel.as_raw_fd(), &request(what, family, names), MsgFlags::empty())?;
    let (mut buffer, mut objects, mut received) = (vec![0; 1 << 16], Vec::new(), 0);
    while received <= most_bytes {
        let length = recv(kernel.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        if read_messages(&buffer[..length], &mut objects)? {
            return Ok(objects);
        }
        received += length;
    }
    Err(io::Error::other("the listing is too long"))
}

fn request(what: Listing, family: u8, names: &[&str]) -> Vec<u8> {
    let mut body = vec![family, 0, 0, 0];
    for (name, kind) in names.iter().zip(1u16..) {
        body.extend((name.len() as u16 + 5).to_ne_bytes());
        body.extend(kind.to_ne_bytes());
        body.extend(name.as_bytes());
        body.resize((body.len() + 1).next_multiple_of(4), 0);
    }
    let mut message = (body.len() as u32 + 16).to_ne_bytes().to_vec();
    message.extend((SUBSYSTEM | what as u16).to_ne_bytes());
    message.extend(DUMP.to_ne_bytes());
    message.extend([0u8; 8]);
    message.extend(body);
    message
}

/// Whether the listing has ended.
pub(crate) fn read_messages(mut messages: &[u8], objects: &mut Vec<Object>) -> io::Result<bool> {
    while let Some(header) = messages.first_chunk::<HEADERS>() {
        let [l0, l1, l2, l3, k0, k1, .., a, b, c, d] = *header;
        let length = u32::from_ne_bytes([l0, l1, l2, l3]) as usize;
        if [ERROR, DONE].contains(&u16::from_ne_bytes([k0, k1])) {
            return match i32::from_ne_bytes([a, b, c, d]) {
                0 => Ok(true),
                negated => Err(io::Error::from_raw_os_error(negated.saturating_neg())),
            };
        }
        let bytes =
            messages.get(HEADERS..length).ok_or_else(|| io::Error::other("a message is cut short"))?;
        objects.push(Object { family: a, generation: u16::from_be_bytes([c, d]), bytes: bytes.to_vec() });
        messages = messages.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(false)
}
