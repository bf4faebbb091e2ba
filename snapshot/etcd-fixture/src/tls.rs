//! A throwaway authority, with a server and a client certificate.

use std::path::Path;

use keelson_core::Secret;
use keelson_etcd::Tls;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

pub(crate) fn issue(dir: &Path) -> Tls {
    let write = |name: String, pem: &str| std::fs::write(dir.join(name), pem).expect("a PEM file");
    let params = |name: &str| {
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).expect("an address");
        params.distinguished_name.push(DnType::CommonName, name);
        (params, KeyPair::generate().expect("a key"))
    };
    let (mut authority, key) = params("etcd-ca");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = authority.self_signed(&key).expect("an authority").pem();
    write("ca.crt".into(), &ca);
    let issuer = Issuer::new(authority, key);
    let [_, client] = ["server", "client"].map(|name| {
        let (params, key) = params(name);
        let cert = params.signed_by(&key, &issuer).expect("a certificate").pem();
        write(format!("{name}.crt"), &cert);
        write(format!("{name}.key"), &key.serialize_pem());
        Tls { ca: ca.clone(), cert, key: Secret::new(key.serialize_pem()) }
    });
    client
}
