//! The matches and targets that iptables, and so ufw, keeps in nftables rules. Each carries the C structure of its
//! header in `linux/netfilter/`, whose offsets these are.

use super::rule::{Action, NEW, Packet, SOURCE_PORT, SYN, Step};
use crate::network::netfilter::Attributes;

const NAME: u16 = 1;
const REVISION: u16 = 2;
const STRUCTURE: u16 = 3;

pub(super) fn target(data: Attributes) -> Step {
    match data.text(NAME).as_str() {
        "REJECT" => Step::Act(Action::Drop),
        "LOG" | "NFLOG" | "MARK" | "CONNMARK" | "TCPMSS" => Step::Next,
        _ => Step::Act(Action::Accept),
    }
}

pub(super) fn matches(data: Attributes, packet: &Packet) -> Step {
    let (structure, port) = (data.get(STRUCTURE).0, packet.flow.port.number());
    Step::Condition(match (data.text(NAME).as_str(), data.number(REVISION)) {
        ("comment", _) => Some(true),
        ("tcp", Some(0)) => tcp(structure, port),
        ("udp", Some(0)) => structure.get(8).and_then(|inverted| ports(structure, *inverted, port)),
        ("multiport", Some(1)) => multiport(structure, port),
        ("state", Some(0)) => structure.first_chunk().map(|states| u32::from_ne_bytes(*states) & NEW != 0),
        ("conntrack", Some(2 | 3)) => conntrack(structure, packet),
        ("addrtype", Some(1)) => address_type(structure, packet),
        _ => None,
    })
}

fn short(structure: &[u8], offset: usize) -> Option<u16> {
    structure.get(offset..)?.first_chunk().copied().map(u16::from_ne_bytes)
}

fn ports(structure: &[u8], inverted: u8, port: u16) -> Option<bool> {
    let within = |offset: usize, port: u16| {
        Some((short(structure, offset)?..=short(structure, offset + 2)?).contains(&port))
    };
    Some(within(0, SOURCE_PORT)? == (inverted & 1 == 0) && within(4, port)? == (inverted & 2 == 0))
}

fn tcp(structure: &[u8], port: u16) -> Option<bool> {
    let [0, mask, flags, inverted] = *structure.get(8..12)? else { return None };
    Some(ports(structure, inverted, port)? && (SYN & mask == flags) == (inverted & 4 == 0))
}

fn multiport(structure: &[u8], port: u16) -> Option<bool> {
    let tried = match *structure.first()? {
        0 => vec![SOURCE_PORT],
        1 => vec![port],
        _ => vec![SOURCE_PORT, port],
    };
    let (mut index, mut listed) = (0, false);
    while index < usize::from(*structure.get(1)?) {
        // A flag makes a range of a port and the next.
        let last = index + usize::from(*structure.get(32 + index)? != 0);
        let range = short(structure, 2 + 2 * index)?..=short(structure, 2 + 2 * last)?;
        listed |= tried.iter().any(|port| range.contains(port));
        index = last + 1;
    }
    Some(listed == (*structure.get(47)? == 0))
}

fn conntrack(structure: &[u8], packet: &Packet) -> Option<bool> {
    const BY_STATE: u16 = 1;
    /// Set when it was written as `-m state`.
    const ALIAS: u16 = 1 << 13;
    const TRANSLATED: u32 = 1 << 7;
    let (conditions, inverted, states) =
        (short(structure, 146)?, short(structure, 148)?, short(structure, 150)?);
    let state = if packet.flow.through_service { NEW | TRANSLATED } else { NEW };
    let holds = (u32::from(states) & state != 0) == (inverted & BY_STATE == 0);
    (conditions & !ALIAS == BY_STATE).then_some(holds)
}

/// Only a plain `--dst-type`.
fn address_type(structure: &[u8], packet: &Packet) -> Option<bool> {
    let plain = short(structure, 0)? == 0 && structure.get(4..8)?.iter().all(|flags| *flags == 0);
    plain.then_some(u32::from(short(structure, 2)?) & (1 << packet.destination_type()) != 0)
}
