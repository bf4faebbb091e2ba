//! From the cluster file to connected hosts, for the commands that need a cluster.

use keelson_airgap::Bundle;
use keelson_cluster::{Access, Fleet, Live};
use keelson_core::Failure;
use keelson_host::{Environment, SshConfig};
use keelson_spec::{Cluster, Reading};

use crate::session::Session;

/// What the file means, for a command that builds nothing from it, and so is not stopped by protection that
/// the file asks for in vain. Its warnings are shown.
pub fn read_cluster(session: &Session) -> Result<(Vec<u8>, Cluster), Failure> {
    let file = session.read_config()?;
    let cluster = accept(keelson_spec::read_leniently(&file), session)?;
    Ok((file, cluster))
}

/// The same for a command that acts on what the file says.
pub fn read_strictly(file: &[u8], session: &Session) -> Result<Cluster, Failure> {
    // The version is judged later, against the bundles and the running cluster.
    accept(keelson_spec::read_for_hosts(file), session)
}

pub fn with_ssh_users(reading: Reading, session: &Session) -> Reading {
    let config = SshConfig::read(&Environment::of_process(), &session.events());
    reading.with_ssh_users(|address| config.has_user_for(address))
}

fn accept(reading: Reading, session: &Session) -> Result<Cluster, Failure> {
    let Reading { cluster, mut findings, .. } = with_ssh_users(reading, session);
    let Some(cluster) = cluster else {
        findings.sort_by_key(|finding| finding.severity);
        return Err(Failure::bad_input(findings));
    };
    findings.into_iter().for_each(|warning| session.events().warn(warning));
    Ok(cluster)
}

/// Reads the file leniently unless the command changes the cluster.
pub async fn open(session: &Session, access: Access) -> Result<Fleet, Failure> {
    if matches!(access, Access::Change(_)) {
        return open_with(session, access, Vec::new()).await;
    }
    let (file, cluster) = read_cluster(session)?;
    connect(file, cluster, session, access, Vec::new()).await
}

/// Reads the file strictly.
pub async fn open_with(session: &Session, access: Access, bundles: Vec<Bundle>) -> Result<Fleet, Failure> {
    open_file(session.read_config()?, session, access, bundles).await
}

/// The same, with these bytes in the place of the cluster file's.
pub async fn open_file(
    file: Vec<u8>,
    session: &Session,
    access: Access,
    bundles: Vec<Bundle>,
) -> Result<Fleet, Failure> {
    let cluster = read_strictly(&file, session)?;
    connect(file, cluster, session, access, bundles).await
}

async fn connect(
    file: Vec<u8>,
    cluster: Cluster,
    session: &Session,
    access: Access,
    bundles: Vec<Bundle>,
) -> Result<Fleet, Failure> {
    let events = session.events();
    let hosts = Live::new(&cluster, session.config_path().to_owned(), bundles, &events)?;
    Box::pin(Fleet::open(hosts, cluster, file, access, events)).await
}
