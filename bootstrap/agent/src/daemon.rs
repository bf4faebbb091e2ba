//! The agent: starts its parts and keeps them running.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use k8s_openapi::api::core::v1::Node;
use keelson_core::node::{AGENT_PORT, API_PORT, AgentConfig};
use keelson_core::{Finding, cause_chain};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

use crate::launch::runtime::{self, Image};
use crate::launch::{self, cni_plugins};
use crate::network::flushes::Flushes;
use crate::network::{self, former_sets, topology};
use crate::tools::{BIN, Tools};
use crate::trouble::Trouble;
use crate::{api, keepalived, keeper, metrics, mirror, policy, proxy, report};

/// Runs the agent until it is told to stop. The process must have one thread.
///
/// Routes and rules stay when it ends, so pods do not notice a restart.
pub fn run_agent(data_dir: &Path) -> Result<(), Finding> {
    let failed = |error| launch::not_started("agent", &error);
    let image = Image::open().map_err(failed)?;
    launch::enter_host()?;
    let files = launch::link_files("agent").map_err(failed)?;
    // Two workers, so that computing rules never holds up the API proxy.
    let threads = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let threads = threads.context("cannot start threads").map_err(failed)?;
    let outcome = threads.block_on(serve(data_dir, &files, image));
    threads.shutdown_background();
    outcome.map_err(failed)
}

async fn serve(data_dir: &Path, files: &Path, image: Image) -> Result<()> {
    let mut stop = signal(SignalKind::terminate()).context("cannot listen for signals")?;
    let failure = format!("cannot read {}/agent.json", files.display());
    let config = std::fs::read(files.join("agent.json")).context(failure.clone())?;
    let config: Arc<AgentConfig> = Arc::new(serde_json::from_slice(&config).context(failure)?);
    let api = api::config(&files.join("kubeconfig")).await?;
    if !config.proxy_to.is_empty() {
        let servers = config.proxy_to.iter().map(|server| SocketAddr::from((*server, API_PORT))).collect();
        proxy::start(listen(API_PORT).await?, servers, &api)?;
    }
    if !config.metrics.is_empty() {
        tokio::spawn(metrics::Relay::new(config.clone(), api.clone(), &files.join("metrics.pem"))?.run());
    }
    let reports = listen(AGENT_PORT).await?;
    let client = kube::Client::try_from(api).context("cannot make a client for the API server")?;
    let nodes = api::follow::<Node, topology::Node>(&client);

    let runtime = launch::prepare(data_dir, &image)?;
    let tools = &runtime.tools;
    crate::files::link(Path::new(BIN), &tools.home.join("bin"))?;
    for module in &config.proxy_modules {
        // It may be built in, and kube-proxy says so if it is missing.
        Trouble::default().note(
            module,
            tools.run("modprobe", &[module.as_str()], "").await.err().map(|error| cause_chain(&*error)),
        );
    }
    // While nothing else of ours changes nftables, and before `up` hears that the agent is there.
    Trouble::default()
        .note("Services", former_sets::rewrite(tools).await.err().map(|error| cause_chain(&*error)));
    let mut parts = JoinSet::new();
    let images = keeper::run(data_dir.to_owned());
    parts.spawn(images.then(|()| std::future::pending()));
    parts.spawn(mirror::run(data_dir.to_owned()));
    parts.spawn(keepalived::release_abandoned());
    let flushes = Flushes::watch();
    // Before the network, whose CNI configuration lets pods start.
    let enforcer = policy::Enforcer::start(config.clone(), tools.clone()).await?;
    let network = network::start(&config, tools, nodes.clone(), flushes.clone(), &mut parts).await?;
    let policy = enforcer.status();
    parts.spawn(enforcer.run(client, nodes, network.clone(), flushes));
    parts.spawn(report::serve(reports, report::Sources { config, tools: tools.clone(), network, policy }));
    parts.spawn(tidy_runtimes(data_dir.to_owned(), tools.clone()));

    tokio::select! {
        _ = stop.recv() => Ok(()),
        // Docker starts a whole agent again, which is better than going on with part of one.
        Some(Err(panic)) = parts.join_next() => Err(panic).context("cannot keep the agent running"),
    }
}

async fn listen(port: u16) -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.context(format!("cannot listen on 127.0.0.1:{port}"))
}

async fn tidy_runtimes(data_dir: PathBuf, tools: Tools) -> Infallible {
    let mut trouble = Trouble::default();
    // Not while the cluster starts, when the disk is busy.
    sleep(Duration::from_secs(60)).await;
    loop {
        let (data_dir, home) = (data_dir.clone(), tools.home.clone());
        let tidy = spawn_blocking(move || {
            runtime::settle(&home)?;
            let _lock = launch::lock()?;
            if runtime::kept(&data_dir).len() > 1 {
                // Once their runtime is gone, older plugins would pass for someone else's.
                cni_plugins::install(&data_dir, &home)?;
                runtime::prune(&data_dir)?;
            }
            Ok(())
        });
        trouble.note(
            "old runtimes",
            tidy.await.context("cannot tidy").flatten().err().map(|error| cause_chain(&*error)),
        );
        sleep(Duration::from_secs(600)).await;
    }
}
