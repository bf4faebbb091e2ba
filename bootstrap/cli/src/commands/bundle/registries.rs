use std::path::{Path, PathBuf};

use keelson_airgap::Registries;
use keelson_core::{Code, Failure, Finding};
use keelson_spec::Cluster;

use crate::mounts;

#[derive(clap::Args)]
#[group(id = "registries")]
pub struct Args {
    /// Trust this PEM authority for registries, besides the system's
    #[arg(long, value_name = "FILE")]
    registry_ca: Vec<PathBuf>,
    /// Speak to this registry without TLS
    #[arg(long, value_name = "HOST[:PORT]")]
    plain_http: Vec<String>,
}

impl Args {
    pub fn registries(&self, cluster: Option<&Cluster>) -> Result<Registries, Failure> {
        let mut registries = Registries::new(cluster.map_or(&[], |cluster| &cluster.registries));
        for path in &self.registry_ca {
            let pem = read_text(path, "--registry-ca")?;
            if !pem.contains("-----BEGIN CERTIFICATE-----") {
                return Err(unusable(path, "--registry-ca", "it holds no PEM certificate".to_owned()));
            }
            registries.trust(pem);
        }
        self.plain_http.iter().for_each(|host| registries.allow_plain_http(host));
        Ok(registries)
    }
}

pub fn read_text(path: &Path, flag: &str) -> Result<String, Failure> {
    mounts::check_input(path).map_err(Failure::bad_input)?;
    std::fs::read_to_string(path).map_err(|error| unusable(path, flag, error.to_string()))
}

pub fn unusable(path: &Path, flag: &str, why: String) -> Failure {
    Failure::bad_input(
        Finding::error(Code::BundleInput, format!("cannot use {} for {flag}", path.display()))
            .evidence(why)
            .remedy("Check the path. `--help` says what the flag takes."),
    )
}
