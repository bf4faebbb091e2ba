//! What the host's firewall would do to connections that cannot be tried before there are pods.
//!
//! The rules are read from the kernel and followed, so it does not matter what wrote them. A connection counts as
//! blocked only if it is so whichever way the conditions that are not understood here turn out.

mod iptables;
mod rule;
mod ruleset;
#[cfg(test)]
mod tests;

use std::io;
use std::net::Ipv4Addr;

use keelson_host::protocol::{Block, Filtering, Firewall, Flow};

use self::rule::{Action, Packet};
use self::ruleset::{Chain, Hook, Table};
use super::facts::text;
use crate::network::netfilter::FAMILY_IP;

/// The kernel allows no deeper jumps.
const DEEPEST: usize = 16;
/// Of a range that is kept for documentation. Nothing is sent.
const STRANGER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);

pub fn judge(flows: &[Flow]) -> io::Result<Filtering> {
    let has_line = |path: &str, wanted: &str| text(path).lines().any(|line| line == wanted);
    Ok(Filtering {
        blocks: blocks(&ruleset::read()?, flows),
        legacy_ufw: has_line("/etc/ufw/ufw.conf", "ENABLED=yes")
            && has_line("/proc/net/ip_tables_names", "filter"),
    })
}

fn blocks(tables: &[Table], flows: &[Flow]) -> Vec<Block> {
    let mut blocks: Vec<Block> = Vec::new();
    for (index, flow) in flows.iter().enumerate() {
        for &source in &flow.sources {
            for firewall in blockers(tables, flow, source) {
                match blocks.iter_mut().find(|block| block.flow == index && block.firewall == firewall) {
                    Some(block) => block.sources.push(source),
                    None => blocks.push(Block { flow: index, sources: vec![source], firewall }),
                }
            }
        }
    }
    blocks
}

/// A packet must pass every chain on its hook: no table can overrule another's drop.
fn blockers(tables: &[Table], flow: &Flow, source: Ipv4Addr) -> Vec<Firewall> {
    let (packet, stranger) = (Packet::first_of(flow, source), Packet::first_of(flow, STRANGER));
    let hook = match (&flow.in_link, &flow.out_link) {
        (None, _) => Hook::Output,
        (_, None) => Hook::Input,
        _ => Hook::Forward,
    };
    let mut found = Vec::new();
    for table in tables {
        for chain in table.chains.iter().filter(|chain| chain.hook == Some(hook)) {
            let mut walk = Walk { table, packet: &packet, entered: Vec::new() };
            let ends = walk.follow(chain, 0);
            let passes = ends.accepts || ends.returns && (!chain.drops_the_rest || agent_opens(table, chain));
            if !passes {
                let mut elsewhere = Walk { table, packet: &stranger, entered: Vec::new() };
                elsewhere.follow(chain, 0);
                found.push(owner(chain, &walk, &elsewhere));
            }
        }
    }
    found
}

fn is_iptables(table: &Table, chain: &Chain) -> bool {
    table.family == FAMILY_IP
        && table.name == "filter"
        && ["INPUT", "FORWARD", "OUTPUT"].contains(&chain.name.as_str())
}

/// The agent accepts pods' traffic at the end of this chain, or before a rule of it that drops everything.
fn agent_opens(table: &Table, chain: &Chain) -> bool {
    is_iptables(table, chain) && chain.hook == Some(Hook::Forward)
}

/// `elsewhere` is the walk of a like packet from an address that no rule names.
fn owner(chain: &Chain, walk: &Walk, elsewhere: &Walk) -> Firewall {
    let Walk { table, entered, .. } = walk;
    // With its iptables backend, firewalld has no table of its own.
    if table.name == "firewalld" || entered.iter().any(|name| ["INPUT_ZONES", "FORWARD_ZONES"].contains(name))
    {
        let by_source = ["IN_", "FWD_"].iter().any(|start| walk.zone(start) != elsewhere.zone(start));
        Firewall::Firewalld { zone: walk.zone("IN_").map(str::to_owned), by_source }
    } else if entered.iter().any(|name| name.starts_with("ufw-")) {
        Firewall::Ufw
    } else if is_iptables(table, chain) {
        Firewall::Iptables
    } else {
        let family = if table.family == FAMILY_IP { "ip" } else { "inet" };
        Firewall::Nftables { chain: format!("{family} {} {}", table.name, chain.name) }
    }
}

/// How a chain may end for a packet, besides by dropping it.
#[derive(Default)]
struct Ends {
    accepts: bool,
    returns: bool,
}

struct Walk<'a> {
    table: &'a Table,
    packet: &'a Packet<'a>,
    entered: Vec<&'a str>,
}

impl<'a> Walk<'a> {
    /// Of firewalld's. A zone's own chain comes before those with suffixes, and policies have chains of the same form.
    fn zone(&self, start: &str) -> Option<&'a str> {
        let mut zones =
            self.entered.iter().filter_map(|name| name.trim_start_matches("filter_").strip_prefix(start));
        zones.find(|zone| !zone.starts_with("policy_"))
    }

    fn follow(&mut self, chain: &'a Chain, depth: usize) -> Ends {
        // A ufw that is switched off leaves its chains behind, empty.
        self.entered.extend((!chain.rules.is_empty()).then_some(chain.name.as_str()));
        let (table, mut ends) = (self.table, Ends::default());
        for expressions in &chain.rules {
            let Some(effect) = rule::apply(expressions, table, self.packet) else { continue };
            let goes_on = match &effect.action {
                Action::Continue => true,
                Action::Drop => {
                    ends.accepts |= effect.unconditional && agent_opens(table, chain);
                    false
                }
                Action::Accept => {
                    ends.accepts = true;
                    false
                }
                Action::Return => {
                    ends.returns = true;
                    false
                }
                Action::Jump(name) | Action::Goto(name) => {
                    let inner = match table.chains.iter().find(|chain| chain.name == *name) {
                        Some(inner) if depth < DEEPEST => self.follow(inner, depth + 1),
                        _ => Ends { accepts: true, returns: true },
                    };
                    let comes_back = matches!(effect.action, Action::Jump(_));
                    ends.accepts |= inner.accepts;
                    ends.returns |= inner.returns && !comes_back;
                    inner.returns && comes_back
                }
            };
            if ends.accepts || effect.certain && !goes_on {
                return ends;
            }
        }
        Ends { returns: true, ..ends }
    }
}
