//! The host's own nftables tables that filter IPv4 on its way in, through or out.

use std::collections::BTreeMap;
use std::io;

use crate::network::netfilter::{self, Attributes, FAMILY_INET, FAMILY_IP, Listing, Object};

const TABLE_NAME: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const DORMANT: u32 = 1;
const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_HAS_INTERVALS: u32 = 0x4;
/// Packets add to such a set, as in port knocking.
const SET_IS_DYNAMIC: u32 = 0x20;
const ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_FLAGS: u16 = 3;
const ELEMENT_KEY_END: u16 = 10;
const ENDS_INTERVAL: u32 = 1;
pub(super) const LIST_ITEM: u16 = 1;
pub(super) const VALUE: u16 = 1;

/// These bound the time that a check takes. A list of banned addresses can take seconds to read.
const LARGEST_LISTING: usize = 16 << 20;
const LARGEST_SET: usize = 128 << 10;

pub(super) struct Table {
    pub family: u8,
    pub name: String,
    pub chains: Vec<Chain>,
    /// Without those that could not be read, or are of a kind that is not understood.
    pub sets: BTreeMap<String, Set>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Hook {
    Input,
    Forward,
    Output,
}

pub(super) struct Chain {
    pub name: String,
    pub hook: Option<Hook>,
    pub drops_the_rest: bool,
    /// Each rule's expressions, as the kernel gave them.
    pub rules: Vec<Vec<u8>>,
}

pub(super) struct Set {
    has_intervals: bool,
    elements: Vec<Element>,
}

pub(super) struct Element {
    key: Vec<u8>,
    ends_interval: bool,
    /// In a map.
    pub data: Vec<u8>,
}

impl Set {
    pub(super) fn key_length(&self) -> usize {
        self.elements.first().map_or(0, |element| element.key.len())
    }

    pub(super) fn find(&self, key: &[u8]) -> Option<&Element> {
        if !self.has_intervals {
            return self.elements.iter().find(|element| element.key == key);
        }
        // One interval may begin where another ends.
        let below = self.elements.iter().filter(|element| element.key.as_slice() <= key);
        below
            .max_by_key(|element| (element.key.clone(), !element.ends_interval))
            .filter(|last| !last.ends_interval)
    }
}

pub(super) fn read() -> io::Result<Vec<Table>> {
    read_with(|what, family, names| {
        let most = if matches!(what, Listing::Elements) { LARGEST_SET } else { LARGEST_LISTING };
        netfilter::list(what, family, names, most)
    })
}

pub(super) fn read_with(
    list: impl Fn(Listing, u8, &[&str]) -> io::Result<Vec<Object>>,
) -> io::Result<Vec<Table>> {
    let (all_chains, mut tables) = (list(Listing::Chains, 0, &[])?, Vec::new());
    for table in list(Listing::Tables, 0, &[])? {
        let (family, name) = (table.family, table.attributes().text(TABLE_NAME));
        let dormant = table.attributes().number(TABLE_FLAGS).is_some_and(|flags| flags & DORMANT != 0);
        let ours = name.starts_with("keelson") || name == "kube-proxy";
        if dormant || ours || ![FAMILY_IP, FAMILY_INET].contains(&family) {
            continue;
        }
        let own =
            all_chains.iter().filter(|it| it.family == family && it.attributes().text(CHAIN_TABLE) == name);
        let mut chains: Vec<_> = own.map(|it| chain(it.attributes())).collect();
        if chains.iter().all(|chain| chain.hook.is_none()) {
            continue;
        }
        for rule in list(Listing::Rules, family, &[name.as_str()])? {
            let holder = rule.attributes().text(RULE_CHAIN);
            if let Some(chain) = chains.iter_mut().find(|chain| chain.name == holder) {
                chain.rules.push(rule.attributes().get(RULE_EXPRESSIONS).0.to_vec());
            }
        }
        let mut sets = BTreeMap::new();
        for declared in list(Listing::Sets, family, &[name.as_str()])? {
            let set_name = declared.attributes().text(SET_NAME);
            let flags = declared.attributes().number(SET_FLAGS).unwrap_or(0);
            // A rule that looks into a set that is left out may or may not match.
            let parts = list(Listing::Elements, family, &[name.as_str(), set_name.as_str()]).ok();
            sets.extend(parts.and_then(|parts| set(flags, &parts)).map(|set| (set_name, set)));
        }
        tables.push(Table { family, name, chains, sets });
    }
    Ok(tables)
}

fn chain(attributes: Attributes) -> Chain {
    let hook = match attributes.get(CHAIN_HOOK).number(HOOK_NUMBER) {
        Some(1) => Some(Hook::Input),
        Some(2) => Some(Hook::Forward),
        Some(3) => Some(Hook::Output),
        _ => None,
    };
    Chain {
        name: attributes.text(CHAIN_NAME),
        hook: hook.filter(|_| attributes.text(CHAIN_TYPE) == "filter"),
        drops_the_rest: attributes.number(CHAIN_POLICY) == Some(0),
        rules: Vec::new(),
    }
}

fn set(flags: u32, parts: &[Object]) -> Option<Set> {
    let mut elements = Vec::new();
    for element in parts.iter().flat_map(|part| part.attributes().get(ELEMENTS).all(LIST_ITEM)) {
        let key = element.get(ELEMENT_KEY).get(VALUE).0;
        // A catch-all, or ranges of several fields.
        if key.is_empty() || !element.get(ELEMENT_KEY_END).0.is_empty() {
            return None;
        }
        elements.push(Element {
            key: key.to_vec(),
            ends_interval: element.number(ELEMENT_FLAGS).is_some_and(|flags| flags & ENDS_INTERVAL != 0),
            data: element.get(ELEMENT_DATA).0.to_vec(),
        });
    }
    (flags & SET_IS_DYNAMIC == 0).then_some(Set { has_intervals: flags & SET_HAS_INTERVALS != 0, elements })
}
