//! From the cluster file to connected hosts, for the commands that need a cluster.

use keelson_airgap::Bundle;
use keelson_cluster::{Access, Request, Site};
use keelson_core::Failure;
use keelson_spec::Cluster;

use crate::session::Session;

/// The file's bytes and what they mean. Its warnings are shown.
pub fn read_cluster(session: &Session) -> Result<(Vec<u8>, Cluster), Failure> {
    let file = session.read_config()?;
    // The version is judged later, against the bundles and the running cluster.
    let reading = keelson_spec::read(&file, &[]);
    let Some(cluster) = reading.cluster else {
        let mut findings = reading.findings;
        findings.sort_by_key(|finding| finding.severity);
        return Err(Failure::bad_input(findings));
    };
    reading.findings.into_iter().for_each(|warning| session.events().warn(warning));
    Ok((file, cluster))
}

pub async fn open(session: &Session, access: Access) -> Result<Site, Failure> {
    open_with(session, access, Vec::new()).await
}

pub async fn open_with(session: &Session, access: Access, bundles: Vec<Bundle>) -> Result<Site, Failure> {
    let (file, cluster) = read_cluster(session)?;
    let request =
        Request { cluster, file, path: session.config_path().to_owned(), bundles, events: session.events() };
    Box::pin(Site::open(request, access)).await
}
