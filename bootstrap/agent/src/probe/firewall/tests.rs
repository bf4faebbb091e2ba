//! On the kernel's own answers, recorded from real firewalls. A recording has, for each listing, a line with its
//! message type, family and names, a line with a length, and that many bytes of netlink messages.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};

use keelson_host::protocol::Port;

use super::*;
use crate::network::netfilter::read_messages;

const POD: &str = "10.42.0.3";
const STRANGE_POD: &str = "10.99.0.3";
const NODE: &str = "192.0.2.2";
const STRANGE_NODE: &str = "192.0.2.3";

fn replay(mut recording: &[u8]) -> Vec<Table> {
    let mut answers = BTreeMap::new();
    while !recording.is_empty() {
        let (mut request, mut length) = (String::new(), String::new());
        recording.read_line(&mut request).unwrap();
        recording.read_line(&mut length).unwrap();
        let mut messages = vec![0; length.trim().parse().unwrap()];
        recording.read_exact(&mut messages).unwrap();
        answers.insert(request, messages);
    }
    let tables = ruleset::read_with(|what, family, names| {
        let mut objects = Vec::new();
        read_messages(&answers[&format!("{} {family} {}\n", what as u16, names.join(" "))], &mut objects)?;
        Ok(objects)
    });
    tables.unwrap()
}

fn to_host(port: Port) -> Flow {
    Flow {
        sources: Vec::new(),
        destination: Ipv4Addr::new(192, 0, 2, 1),
        port,
        in_link: Some("keelson0".into()),
        out_link: None,
        through_service: false,
    }
}

fn to_pod() -> Flow {
    Flow {
        destination: Ipv4Addr::new(10, 42, 1, 3),
        out_link: Some("keelson-vxlan".into()),
        ..to_host(Port::Tcp(7))
    }
}

fn stopped(tables: &[Table], source: &str, flow: Flow) -> Vec<Firewall> {
    let flow = Flow { sources: vec![source.parse().unwrap()], ..flow };
    blocks(tables, &[flow]).into_iter().map(|block| block.firewall).collect()
}

/// ufw 0.36.2 after `allow from 10.42.0.0/16 to any port 6443,10250 proto tcp`, `allow from 192.0.2.2 to any port
/// 8472 proto udp`, `default reject routed` and `route allow from 10.42.0.0/16`.
#[test]
fn ufw_stops_only_what_it_was_not_told_to_allow() {
    let tables = replay(include_bytes!("recorded/ufw.netlink"));
    for (allowed, other, flow) in [
        (POD, STRANGE_POD, to_host(Port::Tcp(6443))),
        (POD, STRANGE_POD, to_host(Port::Tcp(10250))),
        (POD, STRANGE_POD, to_pod()),
        (NODE, STRANGE_NODE, to_host(Port::Udp(8472))),
    ] {
        assert_eq!(stopped(&tables, allowed, flow.clone()), [], "{flow:?}");
        assert_eq!(stopped(&tables, other, flow.clone()), [Firewall::Ufw], "{flow:?}");
    }
    assert_eq!(stopped(&tables, POD, to_host(Port::Tcp(2379))), [Firewall::Ufw]);
}

/// firewalld 2.3 with 10.42.0.0/16 in the zone `trusted`, and UDP 8472 and TCP 2379 open in `public`.
#[test]
fn firewalld_is_named_with_the_zone_that_rejects() {
    let tables = replay(include_bytes!("recorded/firewalld.netlink"));
    let public = [Firewall::Firewalld { zone: Some("public".into()), by_source: false }];
    assert_eq!(stopped(&tables, POD, to_pod()), []);
    assert_eq!(
        stopped(&tables, STRANGE_POD, to_pod()),
        [Firewall::Firewalld { zone: None, by_source: false }]
    );
    assert_eq!(stopped(&tables, POD, to_host(Port::Tcp(10250))), []);
    assert_eq!(stopped(&tables, NODE, to_host(Port::Udp(8472))), []);
    assert_eq!(stopped(&tables, NODE, to_host(Port::Tcp(6443))), public);
    assert_eq!(stopped(&tables, STRANGE_POD, Flow { through_service: true, ..to_host(Port::Tcp(6443)) }), []);
}

/// An input chain that drops the rest, and sends new connections by a verdict map to these rules:
/// `ip saddr @admins tcp dport { 6443, 10000-10300 } accept`, `ip saddr . udp dport { 192.0.2.2 . 8472 } accept`
/// and `tcp dport 2379 meta mark 1 accept`. `admins` has 10.42.0.0/16 and 192.0.2.7.
#[test]
fn sets_and_maps_are_followed_and_what_is_not_understood_may_pass() {
    let tables = replay(include_bytes!("recorded/native.netlink"));
    let chain = [Firewall::Nftables { chain: "inet host input".into() }];
    assert_eq!(stopped(&tables, POD, to_host(Port::Tcp(10250))), []);
    assert_eq!(stopped(&tables, POD, to_host(Port::Tcp(10301))), chain);
    assert_eq!(stopped(&tables, STRANGE_POD, to_host(Port::Tcp(6443))), chain);
    assert_eq!(stopped(&tables, NODE, to_host(Port::Udp(8472))), []);
    assert_eq!(stopped(&tables, STRANGE_NODE, to_host(Port::Udp(8472))), chain);
    assert_eq!(stopped(&tables, STRANGE_NODE, to_host(Port::Tcp(2379))), []);
    assert_eq!(stopped(&tables, STRANGE_POD, to_pod()), []);
}
