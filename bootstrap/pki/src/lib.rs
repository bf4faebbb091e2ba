//! CAs, certificates and kubeconfigs. No I/O and no clock: times are Unix seconds, passed in.

mod ca;
mod groups;
mod import;
mod keys;
mod kubeconfig;

pub use ca::{Ca, Certificate, Request, Usage, serial_of};
pub use groups::MOST_GROUPS;
pub use import::{ImportError, hosts_in};
use keelson_core::{Code, Finding};
pub use keys::{Keys, SigningKey, SystemKeys, sha256_hex};
pub use kubeconfig::kubeconfig;

#[derive(Debug, thiserror::Error)]
pub enum PkiError {
    #[error("cannot make the certificate for {name}")]
    Certificate {
        name: String,
        #[source]
        source: rcgen::Error,
    },
    #[error("cannot make a key")]
    Key(#[source] rcgen::Error),
    #[error("the system gives no random bytes")]
    Random,
    #[error("{0} is not a time that a certificate can hold")]
    Time(i64),
}

impl From<PkiError> for Finding {
    fn from(error: PkiError) -> Self {
        Finding::error(Code::CertificateNotIssued, error.to_string())
            .caused_by(&error)
            .remedy("Check this host's clock, and that node names and `sans` are plain ASCII.")
    }
}
