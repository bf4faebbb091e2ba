//! As much of nftables as our scripts use. It panics on anything else, and on what the kernel would refuse.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use super::Packet;
use crate::policy::JUDGED;

/// An interval for each field of a concatenation.
type Element = Vec<(u32, u32)>;

enum Test {
    InSet(Vec<String>, String),
    FromBridge,
    ToBridge,
    /// Never true here: every packet is the first of its connection.
    Established,
}

struct Rule {
    tests: Vec<Test>,
    verdict: String,
}

#[derive(Default)]
pub struct Machine {
    sets: BTreeMap<String, Vec<Element>>,
    chains: BTreeMap<String, Vec<Rule>>,
}

impl Machine {
    pub fn outline(&self) -> String {
        self.sets.keys().map(|name| format!("\tset {name} {{\n\t}}\n")).collect()
    }

    pub fn run(&mut self, script: &str) {
        let mut chain = String::new();
        for line in script.lines().map(str::trim) {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["add", "table", _, _] | ["table", _, _, "{"] | ["}"] => {}
                ["type", "filter", "hook", "forward", .., "policy", "accept;"] => {
                    assert!(chain == "forward" || chain == "judged")
                }
                ["flush", "table", _, _] => self.chains.clear(),
                ["delete", "set", _, _, name] => assert!(self.sets.remove(name).is_some()),
                ["set", name, ..] => assert!(self.sets.insert(name.into(), elements(line)).is_none()),
                ["chain", name, "{"] => chain = name.into(),
                _ => self.chains.entry(chain.clone()).or_default().push(rule(line)),
            }
        }
        let tests = self.chains.values().flatten().flat_map(|rule| &rule.tests);
        let used: std::collections::BTreeSet<_> =
            tests.filter_map(|test| if let Test::InSet(_, set) = test { Some(set) } else { None }).collect();
        assert!(used.into_iter().eq(self.sets.keys()), "a set is missing or left over after:\n{script}");
    }

    pub fn forwards(&self, packet: Packet, from_bridge: bool, to_bridge: bool) -> bool {
        let passes = |test: &Test| match test {
            Test::FromBridge => from_bridge,
            Test::ToBridge => to_bridge,
            Test::Established => false,
            Test::InSet(fields, set) => self.sets[set].iter().any(|element| {
                assert_eq!(element.len(), fields.len());
                fields.iter().zip(element).all(|(name, (first, last))| {
                    field(packet, name).is_some_and(|value| (*first..=*last).contains(&value))
                })
            }),
        };
        // The firewall's table drops the pods' packets that this one has not marked.
        let mark = format!("meta mark set meta mark | {JUDGED:#x}");
        let marks = |rule: &Rule| rule.verdict == mark && rule.tests.iter().all(passes);
        let marked = self.chains["judged"].iter().any(marks);
        assert_eq!(marked, from_bridge || to_bridge);
        self.walk("forward", &passes).unwrap_or(true)
    }

    fn walk(&self, chain: &str, passes: &impl Fn(&Test) -> bool) -> Option<bool> {
        for rule in self.chains[chain].iter().filter(|rule| rule.tests.iter().all(passes)) {
            let verdict = match rule.verdict.as_str() {
                "accept" => Some(true),
                "drop" => Some(false),
                "return" => return None,
                jump => self.walk(jump.strip_prefix("jump ").unwrap(), passes),
            };
            if verdict.is_some() {
                return verdict;
            }
        }
        None
    }
}

fn field(packet: Packet, name: &str) -> Option<u32> {
    match name {
        "ip saddr" => Some(packet.from.to_bits()),
        "ip daddr" => Some(packet.to.to_bits()),
        _ => name
            .strip_suffix(" dport")
            .unwrap()
            .eq_ignore_ascii_case(packet.protocol)
            .then_some(packet.port.into()),
    }
}

fn elements(line: &str) -> Vec<Element> {
    assert!(line.contains("{ typeof "), "a host's older nft may crash on {line}");
    let number = |text: &str| text.parse().unwrap_or_else(|_| text.parse::<Ipv4Addr>().unwrap().to_bits());
    let interval = |text: &str| {
        assert!(!text.contains('-') || line.contains("flags interval"), "{line}");
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        (number(first), number(last))
    };
    let list = line.split_once("elements = { ").unwrap().1.strip_suffix(" } }").unwrap();
    let elements: Vec<Element> =
        list.split(", ").map(|element| element.split(" . ").map(interval).collect()).collect();
    if line.contains("flags interval") {
        assert!(elements.windows(2).all(|pair| pair[0][0].1 < pair[1][0].0), "intervals overlap in {line}");
    }
    elements
}

fn rule(line: &str) -> Rule {
    let (mut rest, comment) = line.split_once(" comment ").unwrap_or((line, "\"\""));
    assert!(comment.matches('"').count() == 2 && comment.ends_with('"'), "{line}");
    let mut tests = Vec::new();
    let plain = [
        ("iifname \"keelson0\" ", Test::FromBridge),
        ("oifname \"keelson0\" ", Test::ToBridge),
        ("ct state established,related ", Test::Established),
    ];
    for (text, test) in plain {
        if let Some(after) = rest.strip_prefix(text) {
            tests.push(test);
            rest = after;
        }
    }
    while let Some((fields, after)) = rest.split_once(" @") {
        let (set, after) = after.split_once(' ').unwrap();
        tests.push(Test::InSet(fields.split(" . ").map(str::to_owned).collect(), set.into()));
        rest = after;
    }
    Rule { tests, verdict: rest.into() }
}
