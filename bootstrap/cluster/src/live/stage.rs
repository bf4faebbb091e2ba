//! Sends each member its new data directory.

use std::path::Path;

use keelson_backup::restore::{MemberFiles, Membership, Prepared};
use keelson_core::{Failure, Finding, units};
use keelson_format::scratch_failed;
use tokio::io::AsyncReadExt;

use crate::hosts::Host;
use crate::{Fleet, Machine, on_each};

const PIECE: u64 = 2 << 20;

pub(super) async fn stage(
    fleet: &Fleet,
    prepared: &Prepared,
    members: &[Membership],
    folder: &str,
) -> Result<(), Failure> {
    let seated = prepared.seat(members).await?;
    let to_member = async |(member, files): (&Membership, &MemberFiles)| {
        let (machine, events) = (fleet.machine(&member.name)?, fleet.events.on(&member.name));
        let mut sent = 0;
        let mut count = |bytes: usize| {
            sent += bytes as u64;
            events.transfer("staging the data", sent, prepared.size);
        };
        for (relative, file) in &files.files {
            send(machine, file, &machine.path(&format!("{folder}/{relative}")), &mut count).await?;
        }
        events.step(format!("staged {}", units::bytes(prepared.size)));
        Ok(())
    };
    on_each(members.iter().zip(&seated), to_member).await.map(drop)
}

async fn send(machine: &Machine, from: &Path, to: &str, mut count: impl FnMut(usize)) -> Result<(), Finding> {
    let local = |error: std::io::Error| scratch_failed(&error);
    let (mut file, partial) = (tokio::fs::File::open(from).await.map_err(local)?, format!("{to}.part"));
    let mut piece = Vec::new();
    loop {
        piece.clear();
        let length = (&mut file).take(PIECE).read_to_end(&mut piece).await.map_err(local)?;
        // A new log is a few records and then 64 MiB that are only reserved.
        if length == 0 || (to.ends_with(".wal") && piece.iter().all(|byte| *byte == 0)) {
            return machine.host.rename(&partial, to).await;
        }
        machine.host.probe.append(&partial, &piece).await?;
        count(length);
    }
}
