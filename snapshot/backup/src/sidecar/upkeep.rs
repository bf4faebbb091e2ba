//! Defragments keelson's own etcd when much of its file is free.

use std::sync::Arc;
use std::time::Duration;

use keelson_core::{Events, Failure};
use keelson_etcd::{Connection, Threshold};
use tokio_util::sync::CancellationToken;

use super::seat::{Handover, Holder, Seat};

const INTERVAL: Duration = Duration::from_secs(3600);

pub(super) async fn run(etcd: Connection, events: Events) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        if let Err(failure) = round(&etcd, Threshold::ROUTINE, &events).await {
            failure.findings.into_iter().for_each(|finding| events.warn(finding));
        }
    }
}

/// Gives the number of members that it defragmented.
async fn round(etcd: &Connection, threshold: Threshold, events: &Events) -> Result<usize, Failure> {
    let (member, _) = etcd.member_with_quorum().await?;
    if !threshold.is_reached(&member.status().await?) {
        return Ok(0);
    }
    let members = member.call(member.client().member_list()).await?;
    let endpoints = members.members().iter().filter_map(|member| member.client_urls().first().cloned());
    let all = Connection { endpoints: endpoints.collect(), ..etcd.clone() };

    let stop = CancellationToken::new();
    let _release = stop.clone().drop_guard();
    let (seat, contender) = Seat::contend(Arc::new(all.clone()), "defragmentation", Handover::Patient, stop);
    tokio::spawn(contender);
    match seat.decided().await {
        Holder::Us => Ok(keelson_etcd::defragment(&all, threshold, events).await?.len()),
        _ => Ok(0),
    }
}

#[cfg(test)]
mod tests {
    use keelson_etcd_fixture::Etcd;

    use super::*;

    #[tokio::test]
    async fn past_the_threshold_one_sidecar_defragments_every_member() {
        let etcd = Etcd::builder().members(2).start().await;
        let beside = |index| Connection { endpoints: vec![etcd.endpoint(index)], ..etcd.connection() };
        let (first, second, events) = (beside(0), beside(1), Events::discard());
        assert_eq!(round(&first, Threshold::ROUTINE, &events).await, Ok(0));

        let stop = CancellationToken::new();
        let (seat, contender) =
            Seat::contend(Arc::new(first), "defragmentation", Handover::Patient, stop.clone());
        let giving_back = tokio::spawn(contender);
        assert_eq!(seat.decided().await, Holder::Us);
        assert_eq!(round(&second, Threshold::default(), &events).await, Ok(0));
        stop.cancel();
        giving_back.await.unwrap();
        assert_eq!(round(&second, Threshold::default(), &events).await, Ok(2));
    }
}
