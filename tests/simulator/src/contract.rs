//! What the engine relies on a host to do. It runs against the model and against a real host, so they cannot drift apart.
//!
//! The fleet is a standing cluster whose only node has every role.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use keelson_cluster::hosts::{Api, ContainerStatus, Host, Hosts, NewContainer};
use keelson_cluster::{Fleet, Machine};
use keelson_etcd::{Calls, Cause, Tls};
use keelson_host::Lock;
use keelson_host::protocol::{Outcome, Target};
use keelson_plan::state::{Identity, Issuer};
use keelson_plan::{Component, Container, HostTraits, State, Wanted};
use serde_json::json;
use tokio::time::sleep;

/// `other` is a second connection to the same host.
pub async fn check<H: Hosts>(fleet: &Fleet<H>, other: &Fleet<H>) {
    let (machine, second) = (only_machine(fleet), only_machine(other));
    let state = fleet.state().expect("a standing cluster");
    Box::pin(files(machine)).await;
    assert_eq!(machine.host.lock("first").await, Ok(Lock::Held));
    assert_eq!(second.host.lock("second").await, Ok(Lock::Busy { holder: "first".into() }));
    Box::pin(containers(fleet, machine, state)).await;
    Box::pin(api(fleet.api_on(machine.name()).expect("an API server"))).await;
    Box::pin(members(fleet.etcd_on(machine.name()).expect("a member"))).await;
    Box::pin(certificates(fleet, machine, state)).await;
    Box::pin(stopped_etcd(fleet, machine)).await;
}

fn only_machine<H: Hosts>(fleet: &Fleet<H>) -> &Machine<H> {
    fleet.machines.values().next().expect("the host has answered")
}

async fn soon<T, E: Debug>(what: &str, look: impl AsyncFn() -> Result<T, E>) -> T {
    for _ in 0..300 {
        if let Ok(value) = look().await {
            return value;
        }
        sleep(Duration::from_millis(200)).await;
    }
    look().await.unwrap_or_else(|error| panic!("never seen: {what}: {error:?}"))
}

async fn files<H: Hosts>(machine: &Machine<H>) {
    let (host, path) = (&machine.host, |name: &str| machine.path(&format!("contract/{name}")));
    let listing = async |name: &str| -> Vec<_> {
        let entries = host.list(&path(name)).await.expect("a listing");
        entries
            .iter()
            .map(|it| if it.is_dir { format!("{}/", it.name) } else { format!("{} {}", it.name, it.size) })
            .collect()
    };
    assert_eq!((host.read(&path("a/file")).await, listing("a").await), (Ok(None), Vec::new()));
    assert_eq!(host.write(&path("a/file"), b"one").await, Ok(()));
    assert_eq!(host.write(&path("a/file"), b"again").await, Ok(()));
    assert_eq!(host.read(&path("a/file")).await, Ok(Some(b"again".to_vec())));

    for content in ["first", "a later one"] {
        let files = BTreeMap::from([("inner/file".to_owned(), content.as_bytes().to_vec())]);
        assert_eq!(host.write_dir(&path("a/whole"), &files).await, Ok(()));
    }
    assert_eq!(listing("a").await, ["file 5", "whole/"]);
    assert_eq!(listing("a/whole/inner").await, ["file 5"]);

    assert!(host.rename(&path("absent"), &path("b")).await.is_err());
    assert_eq!(host.rename(&path("a/whole"), &path("new/parent/b")).await, Ok(()));
    assert!(
        host.rename(&path("a"), &path("new")).await.is_err(),
        "a directory that is not empty is never replaced"
    );
    assert_eq!(host.make_dir(&path("empty")).await, Ok(()));
    assert_eq!(host.rename(&path("a"), &path("empty")).await, Ok(()));
    assert_eq!(
        (host.exists(&path("a")).await, listing("empty").await),
        (Ok(false), vec!["file 5".to_owned()])
    );

    for _ in 0..2 {
        assert_eq!(host.remove(&machine.path("contract")).await, Ok(()));
    }
    assert_eq!(host.exists(&path("new/parent/b")).await, Ok(false));
}

async fn status<H: Hosts>(machine: &Machine<H>, name: &str) -> ContainerStatus {
    machine.host.inspect(name).await.expect("an answer").expect("the container")
}

async fn containers<H: Hosts>(fleet: &Fleet<H>, machine: &Machine<H>, state: &State) {
    let (host, name, aside) = (&machine.host, &Component::Scheduler.container_name(), "keelson-aside");
    assert!(matches!(host.inspect(aside).await, Ok(None)) && host.start(aside).await.is_err());
    assert_eq!(
        [host.stop(aside, 0).await, host.delete(aside).await, host.set_restart(aside, false).await],
        [Ok(()), Ok(()), Ok(())]
    );

    let before = status(machine, name).await;
    assert_eq!(host.start(name).await, Ok(()));
    assert_eq!(status(machine, name).await.started_at, before.started_at, "one that runs stays as it is");
    assert_eq!(host.stop(name, 0).await, Ok(()));
    assert!(host.rename_container(name, &Component::Etcd.container_name()).await.is_err());
    assert_eq!(host.rename_container(name, aside).await, Ok(()));
    let listed =
        host.containers().await.expect("a listing").into_iter().find(|it| it.name == aside).expect("it");
    assert_eq!(
        (listed.running, listed.hash(), listed.cluster()),
        (false, before.hash(), Some(&*state.cluster_id))
    );

    let traits = HostTraits { can_lower_oom_score: machine.facts.cap_sys_resource, ..HostTraits::default() };
    let traits = [(machine.name().to_owned(), traits)].into();
    let wanted = Wanted::render(&fleet.cluster, state, &traits).expect("containers");
    let sound = &wanted.nodes[machine.name()].containers[&Component::Scheduler];
    let directory = &machine.path(&format!("components/kube-scheduler/{}", before.hash()));
    let create = async |container: &Container| {
        let (name, cluster_id) = (name.clone(), &state.cluster_id);
        host.create(&NewContainer { name, container, hash: "", cluster_id, directory, env: Vec::new() }).await
    };

    let required = machine.path("required");
    let crashing = Container {
        command: [&sound.command[..], &["--no-such-flag=1".to_owned()]].concat(),
        required_directory: Some(required.clone()),
        ..sound.clone()
    };
    assert_eq!(host.make_dir(&required).await, Ok(()));
    assert_eq!(create(&crashing).await, Ok(()));
    assert!(create(sound).await.is_err(), "the name is taken");
    assert_eq!(host.start(name).await, Ok(()));
    let is_restarting = async || {
        Some(status(machine, name).await).filter(|it| it.restarting && it.restarts > 1).ok_or("it runs")
    };
    let crashed = soon("Docker restarts it", is_restarting).await;
    assert!(crashed.has_been_crashing() && !crashed.running && crashed.exit_code != 0, "{crashed:?}");
    assert!(host.log_tail(name, 400).await.contains("Error: unknown flag: --no-such-flag"));

    assert_eq!([host.stop(name, 0).await, host.remove(&required).await], [Ok(()), Ok(())]);
    assert!(host.start(name).await.is_err(), "it lacks the directory that it requires");
    let refused = status(machine, name).await;
    assert!(!refused.running && !refused.restarting && refused.error.is_empty(), "{refused:?}");

    assert_eq!([host.delete(name).await, host.rename_container(aside, name).await], [Ok(()), Ok(())]);
    assert_eq!(host.start(name).await, Ok(()));
    let after = status(machine, name).await;
    assert_eq!((after.running, after.restarts, after.arguments), (true, 0, before.arguments));
}

async fn api(api: &impl Api) {
    let status =
        |outcome: Result<(), keelson_cluster::hosts::ApiError>| outcome.map_err(|error| error.status);
    let labels = async || api.node("n6").await.expect("an answer").map(|node| json!(node.metadata.labels));
    let node: Node =
        serde_json::from_value(json!({"metadata": {"name": "n6", "labels": {"a": "1", "b": "1"}}}))
            .expect("a Node");
    let patch = json!({"metadata": {"labels": {"a": null, "c": "2"}}});
    assert_eq!((api.ready().await, labels().await), (Ok(()), None));
    assert_eq!(status(api.patch_node("n6", &patch).await), Err(Some(404)));
    assert_eq!(
        [status(api.create_node(&node).await), status(api.create_node(&node).await)],
        [Ok(()), Err(Some(409))]
    );
    assert_eq!(
        (status(api.patch_node("n6", &patch).await), labels().await),
        (Ok(()), Some(json!({"b": "1", "c": "2"})))
    );
    assert_eq!(api.lease_renewal("n6").await.expect("an answer"), None);
    assert_eq!([status(api.delete_node("n6").await), status(api.delete_node("n6").await)], [Ok(()), Ok(())]);
    assert!(api.has_access().await.expect("an answer"));
}

async fn members(etcd: &impl Calls) {
    // Nothing listens there.
    let [url, other_url] = ["https://127.0.0.1:1", "https://127.0.0.1:2"];
    let own = etcd.status().await.expect("a status");
    assert!(own.is_leader() && !own.learner);
    let id = etcd.add_learner(url).await.expect("a learner");
    let peers = etcd.members().await.expect("the members");
    let learner = peers.iter().find(|peer| peer.id == id).expect("the learner");
    assert_eq!((learner.learner, learner.started, learner.name.as_str()), (true, false, ""));
    assert!(etcd.revision().await.is_ok(), "a learner that never starts costs no quorum");
    assert_eq!((etcd.add_learner(url).await, etcd.promote(own.member_id).await), (Ok(id), Ok(())));
    assert_eq!(etcd.add_learner(other_url).await.map_err(|error| error.cause), Err(Cause::NotReady));
    assert_eq!([etcd.remove(id).await, etcd.remove(id).await], [Ok(()), Ok(())]);
}

async fn certificates<H: Hosts>(fleet: &Fleet<H>, machine: &Machine<H>, state: &State) {
    let served = async |issuer| {
        machine.host.served_serial(2379, &state.trust(issuer).bundle()).await.expect("an answer")
    };
    assert_eq!(
        served(Issuer::Etcd).await.ok(),
        state.leaf(machine.name(), Identity::Etcd).map(|it| it.serial.clone())
    );
    assert!(served(Issuer::Kubernetes).await.is_err());
    let admin =
        state.admin(Issuer::Etcd, fleet.hosts.keys(), fleet.hosts.now().as_second()).expect("a certificate");
    let distrustful = Tls { ca: state.kubernetes_ca.bundle(), cert: admin.pem, key: admin.key };
    let refusal = machine
        .host
        .etcd(&distrustful, std::net::Ipv4Addr::LOCALHOST)
        .await
        .expect("a client")
        .status()
        .await
        .expect_err("no handshake");
    assert_eq!((refusal.cause, refusal.is_certificate_expired()), (Cause::Tls, false));
}

async fn stopped_etcd<H: Hosts>(fleet: &Fleet<H>, machine: &Machine<H>) {
    let (host, name) = (&machine.host, &Component::Etcd.container_name());
    let (etcd, api) = fleet.etcd_on(machine.name()).zip(fleet.api_on(machine.name())).expect("both clients");
    let metrics_port = || vec![Target::Tcp(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 2381))];
    let (_, metrics) = host.http_get(2381, "/metrics").await.expect("an answer").expect("metrics");
    assert!(metrics.lines().any(|line| line == "etcd_server_has_leader 1"));

    assert_eq!(host.stop(name, 0).await, Ok(()));
    let failure = etcd.status().await.expect_err("it is stopped");
    // The tunnel takes a new connection and then ends it, so the failure alone does not show that etcd is stopped.
    assert!(failure.is_transient() || failure.detail.contains("handshake eof"), "{failure:?}");
    assert_eq!(host.reach(metrics_port(), Duration::from_secs(1)).await, Ok(vec![Outcome::Refused]));
    let unready = soon("the API server is not ready", async || api.ready().await.err().ok_or("it is")).await;
    assert!(unready.answers && unready.reason.contains("etcd"), "{unready:?}");

    assert_eq!(host.start(name).await, Ok(()));
    soon("the same client reaches etcd again", async || etcd.revision().await).await;
    soon("the API server is ready again", async || api.ready().await).await;
}
