//! A large cluster with no faults, far from its operator: what the commands cost there.

use std::cell::Cell;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use keelson_cluster::{Access, Fleet, status, up};
use keelson_core::{Agreement, Events};
use tokio::time::Instant;

use crate::{HostId, Simulated, Simulation, Traffic, World};

const LATENCY: Duration = Duration::from_millis(50);
const CONTROL_PLANES: usize = 3;

#[derive(Debug)]
pub struct Cost {
    pub command: &'static str,
    /// On tokio's clock.
    pub took: Duration,
    /// The processor time of keelson's own code.
    pub computing: Duration,
    pub traffic: Traffic,
}

/// Creates a cluster of so many hosts, runs `up` again and `status`, and upgrades it. Panics if any of that fails.
pub async fn costs(hosts: usize) -> Vec<Cost> {
    let mut world = World::new(0);
    world.computers.resize_with(hosts, Default::default);
    world.ledger.control_planes_in_file = CONTROL_PLANES;
    let simulation = Simulation::new(world, false);
    simulation.latency.set(LATENCY);
    let mut costs = Vec::new();
    for (command, minor) in [("up", 33), ("a second up", 33), ("status", 33), ("an upgrade", 34)] {
        let (file, began, busy) = (file(hosts, minor), Instant::now(), Cell::default());
        simulation.begin_command(&[]);
        let mut work = Box::pin(run(&simulation, &file, command == "status"));
        let timed = poll_fn(|context| {
            let polled = std::time::Instant::now();
            let poll = work.as_mut().poll(context);
            busy.set(busy.get() + polled.elapsed());
            poll
        });
        tokio::select! {
            biased;
            () = simulation.killed.notified() => panic!("{:?}", simulation.world().violation),
            () = timed => {}
        }
        let traffic = simulation.traffic.take();
        let computing = Duration::saturating_sub(busy.get(), traffic.modelling);
        costs.push(Cost { command, took: began.elapsed(), computing, traffic });
    }
    costs
}

async fn run(simulation: &Rc<Simulation>, file: &str, only_looks: bool) {
    let cluster = keelson_spec::read(file.as_bytes(), &[]).cluster.expect("a valid file");
    let access = if only_looks { Access::Read } else { Access::Change("up") };
    let opening =
        Fleet::open(Simulated::new(simulation, false), cluster, file.into(), access, Events::new(drop));
    let mut fleet = Box::pin(opening).await.expect("the hosts answer");
    if only_looks {
        let status = Box::pin(status::status(&fleet)).await.expect("a status");
        assert!(status.healthy, "{:?}", status.findings);
    } else {
        Box::pin(up::up(&mut fleet, &[], &Agreement::asking(|_| Ok(())))).await.expect("it comes up");
        simulation.world().check_matches(&fleet.cluster).expect("the cluster is as the file says");
    }
}

fn file(hosts: usize, minor: u32) -> String {
    let node = |host: HostId| {
        let roles = if host.0 < CONTROL_PLANES { "controlplane, etcd, worker" } else { "worker" };
        format!("- {{address: {}, hostname_override: {host}, user: u, role: [{roles}]}}\n", host.address())
    };
    let nodes = String::from_iter((0..hosts).map(HostId).map(node));
    format!(
        "kubernetes_version: v1.{minor}.0\nservices: {{kube-controller: {{cluster_cidr: 10.128.0.0/12}}}}\nnodes:\n{nodes}"
    )
}
