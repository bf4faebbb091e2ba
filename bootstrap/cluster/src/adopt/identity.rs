//! The keys that RKE's control planes hold. Pure.

use keelson_backup::rke::Encryption;
use keelson_core::{Code, Finding, Secret};
use keelson_pki::{Ca, ImportError, Keys};
use keelson_plan::state::rke_container::API_SERVER;
use keelson_plan::state::{EncryptionKey, OpenAdoption, RkeIdentity};
use keelson_spec::Cluster;

use super::survey::RkeHost;
use super::{ENCRYPTION_FILE, control_planes, key_directory};

const ENCRYPTION_FLAG: &str = "encryption-provider-config";

pub struct Imported {
    pub identity: RkeIdentity,
    pub front_proxy_ca: Ca,
    pub adoption: OpenAdoption,
}

pub fn import(cluster: &Cluster, hosts: &[RkeHost], keys: &dyn Keys) -> Result<Imported, Finding> {
    let directory = key_directory(cluster);
    let file = |name: &str| {
        agreed(hosts, name, |host| host.files.get(name))?.ok_or_else(|| {
            Finding::error(Code::RkeUnsupported, format!("the control planes lack {name}"))
                .evidence(format!(
                    "it is not in {directory}; after `rke up --custom-certs`, a CA's key may never have been"
                ))
                .remedy("Put it there on each control plane, for as long as the adoption takes.")
        })
    };
    let unusable = |name: &str, error: ImportError| {
        Finding::error(Code::RkeUnsupported, format!("{directory}/{name} cannot be used"))
            .evidence(error.to_string())
            .remedy("Put back the files that RKE wrote. `rke up` writes them again.")
    };
    let ca = |name: &str| {
        let (pem, key) = (file(&format!("{name}.pem"))?, file(&format!("{name}-key.pem"))?);
        keys.import_ca(pem.expose(), key).map_err(|error| unusable(&format!("{name}.pem"), error))
    };
    let (kubernetes_ca, token_file) = (ca("kube-ca")?, "kube-service-account-token-key.pem");
    let token_key =
        keys.import_signing_key(file(token_file)?).map_err(|error| unusable(token_file, error))?;
    let encryption = encryption(cluster, hosts)?;
    let adoption = OpenAdoption {
        owners: Default::default(),
        writes_plain: encryption.writes_plain(),
        replaces_network: cluster.network.built_in.is_some(),
    };
    let encryption_keys = encryption.keys.into_iter().map(|key| EncryptionKey {
        name: key.name,
        secret: key.secret,
        provider: Some(key.provider.to_owned()),
    });
    Ok(Imported {
        identity: RkeIdentity { ca: kubernetes_ca, token_key, encryption_keys: encryption_keys.collect() },
        front_proxy_ca: ca("kube-apiserver-requestheader-ca")?,
        adoption,
    })
}

/// What every control plane has alike.
fn agreed<'a, T: PartialEq>(
    hosts: &'a [RkeHost],
    what: &str,
    of: impl Fn(&'a RkeHost) -> Option<T>,
) -> Result<Option<T>, Finding> {
    let mut planes = control_planes(hosts);
    let Some(first) = planes.next() else { return Ok(None) };
    match planes.find(|other| of(other) != of(first)) {
        None => Ok(of(first)),
        Some(other) => {
            Err(Finding::error(Code::RkeUnhealthy, format!("the control planes do not have the same {what}"))
                .evidence(format!(
                    "{} and {} differ, as in a rotation that broke off",
                    first.node.name, other.node.name
                ))
                .remedy("Finish it with `rke up`."))
        }
    }
}

/// Empty where the file's own configuration takes its place.
fn encryption(cluster: &Cluster, hosts: &[RkeHost]) -> Result<Encryption, Finding> {
    let differs = |evidence: &str| {
        Finding::error(Code::RkeFileDiffers, "the file does not have the encryption that RKE's API servers have")
            .line(cluster.lines.of("services.kube-api"))
            .evidence(evidence)
            .remedy(format!(
                "Make `services.kube-api.secrets_encryption_config.custom_config` what {}/{ENCRYPTION_FILE} is, or remove it if RKE has none.",
                key_directory(cluster)
            ))
    };
    let flag = agreed(hosts, "encryption", |host| host.flag(API_SERVER, ENCRYPTION_FLAG))?;
    if cluster.api_server.extras.args.contains_key(ENCRYPTION_FLAG) {
        return Ok(Encryption::default());
    }
    let read = |config: Option<&Secret>| {
        config
            .and_then(Encryption::parse)
            .ok_or_else(|| differs("RKE's configuration is missing, or cannot be read"))
    };
    let theirs = match flag {
        Some(path) if path.ends_with(&format!("/etc/kubernetes/ssl/{ENCRYPTION_FILE}")) => {
            read(agreed(hosts, ENCRYPTION_FILE, |host| host.files.get(ENCRYPTION_FILE))?)?
        }
        Some(path) => {
            return Err(differs(&format!(
                "they have --{ENCRYPTION_FLAG}={path}, which belongs in `extra_args`"
            )));
        }
        None => Encryption::default(),
    };
    match &cluster.api_server.custom_encryption {
        Some(ours) if Encryption::parse(ours).as_ref() == Some(&theirs) => Ok(Encryption::default()),
        Some(_) => Err(differs("the file's `custom_config` has other keys, providers or resources")),
        None if theirs.is_of_secrets_alone() => Ok(theirs),
        None => Err(differs("they use a KMS, or encrypt more than Secrets")),
    }
}
