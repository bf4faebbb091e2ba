//! Keeps pods shut when something flushes nftables.
//!
//! A gate is a traffic control filter, which no flush touches. It drops every frame that lacks a mark, and
//! only the [ties](super::ties) set that mark. One is on the way into each pod, and one on the way from the
//! bridge to the host. They go with their links.

use anyhow::{Context, Result};
use nix::errno::Errno;
use rtnetlink::packet_core::{DefaultNla, NLM_F_CREATE, NLM_F_EXCL};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};

use super::ties::Ties;
use crate::network::BRIDGE;
use crate::network::netlink::{Link, Netlink};

/// A bit of the packet mark that neither kube-proxy nor the CNI plugins use.
pub(crate) const PASS: u32 = 0x2000_0000;

/// The number of our routes too.
const PRIORITY: u16 = 107;
const ETH_P_ALL: u16 = 3;
const TCA_BPF_OPS_LEN: u16 = 4;
const TCA_BPF_OPS: u16 = 5;
const TCA_BPF_FLAGS: u16 = 8;
/// What the program returns is the verdict, so the kernel needs no module for actions.
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;

/// Classic BPF's `sock_filter`. No program here skips anything when a test holds.
struct Instruction {
    code: u16,
    skip_if_false: u8,
    operand: u32,
}

const PROGRAM: [Instruction; 4] = [
    // Load the mark: `SKF_AD_OFF + SKF_AD_MARK`.
    Instruction { code: 0x20, skip_if_false: 0, operand: 0xffff_f014 },
    // Test the bit.
    Instruction { code: 0x45, skip_if_false: 1, operand: PASS },
    // Return `TC_ACT_UNSPEC`, which leaves the frame to any further filter.
    Instruction { code: 0x06, skip_if_false: 0, operand: u32::MAX },
    // Return `TC_ACT_SHOT`.
    Instruction { code: 0x06, skip_if_false: 0, operand: 2 },
];

/// The kernel must have `ties` already, or the pods would be cut off.
pub(super) async fn fit(netlink: &Netlink, ties: &Ties) -> Result<()> {
    let mut outcome = Ok(());
    for link in netlink.links().await? {
        if link.name == BRIDGE || ties.has(&link.name) {
            let failure =
                format!("cannot filter {} with the kernel modules sch_ingress and cls_bpf", link.name);
            outcome = outcome.and(fit_one(netlink, &link).await.context(failure));
        }
    }
    outcome
}

async fn fit_one(netlink: &Netlink, link: &Link) -> Result<(), rtnetlink::Error> {
    let mut queue = TcMessage::with_index(link.index.cast_signed());
    queue.header.parent = TcHandle::CLSACT;
    queue.header.handle = TcHandle { major: 0xffff, minor: 0 };
    queue.attributes.push(TcAttribute::Kind("clsact".to_owned()));
    // Not exclusive, so that the kernel accepts a `clsact` that is there and refuses another kind.
    netlink.change(RouteNetlinkMessage::NewQueueDiscipline(queue), NLM_F_CREATE, &[Errno::ENODEV]).await?;

    let mut program = Vec::new();
    for Instruction { code, skip_if_false, operand } in PROGRAM {
        program.extend(code.to_ne_bytes());
        program.extend([0, skip_if_false]);
        program.extend(operand.to_ne_bytes());
    }
    let option = |kind: u16, value: &[u8]| TcOption::Other(DefaultNla::new(kind, value.to_vec()));
    let mut gate = gate_of(link);
    gate.attributes.push(TcAttribute::Options(vec![
        option(TCA_BPF_OPS_LEN, &(PROGRAM.len() as u16).to_ne_bytes()),
        option(TCA_BPF_OPS, &program),
        option(TCA_BPF_FLAGS, &TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes()),
    ]));
    let add = RouteNetlinkMessage::NewTrafficFilter(gate);
    netlink.change(add, NLM_F_CREATE | NLM_F_EXCL, &[Errno::EEXIST, Errno::ENODEV]).await
}

pub(super) async fn remove(netlink: &Netlink) -> Result<()> {
    let links = netlink.links().await?;
    let Some(bridge) = links.iter().find(|link| link.name == BRIDGE) else { return Ok(()) };
    // The kernel's ways to say that there is no such filter, queue, link or feature.
    let absent = [Errno::ENOENT, Errno::EINVAL, Errno::ENODEV, Errno::EOPNOTSUPP];
    for link in &links {
        if link.index == bridge.index || link.bridge == Some(bridge.index) {
            let delete = RouteNetlinkMessage::DelTrafficFilter(gate_of(link));
            netlink
                .change(delete, 0, &absent)
                .await
                .context(format!("cannot remove the filter of {}", link.name))?;
        }
    }
    Ok(())
}

fn gate_of(link: &Link) -> TcMessage {
    let side = if link.name == BRIDGE { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
    let mut gate = TcMessage::with_index(link.index.cast_signed());
    gate.header.parent = TcHandle { major: 0xffff, minor: side };
    gate.header.handle = TcHandle { major: 0, minor: 1 };
    gate.header.info = u32::from(TcHandle { major: PRIORITY, minor: ETH_P_ALL.to_be() });
    gate.attributes.push(TcAttribute::Kind("bpf".to_owned()));
    gate
}
