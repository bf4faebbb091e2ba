//! RSA keys in PKCS#1, and CAs with serial 0, no key identifier and Go's kind of string in their names.

use std::process::Command;

use tempfile::TempDir;

use crate::{Host, run};

/// 32 hexadecimal digits in base64, as RKE makes them.
pub const ENCRYPTION: &str = "apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [secrets]
  providers:
  - aescbc: {keys: [{name: key-x7k2p, secret: MDEyMzQ1Njc4OUFCQ0RFRjAxMjM0NTY3ODlBQkNERUY=}]}
  - identity: {}
";

/// They are made here, since hosts have no openssl.
pub struct Keys(TempDir);

impl Keys {
    pub fn make(servers: &[&Host]) -> Self {
        let names =
            String::from_iter(servers.iter().map(|host| format!(",IP:{},DNS:{}", host.address, host.name)));
        let keys = Self(tempfile::tempdir().expect("a temporary directory"));
        keys.sh(&format!(
            r#"printf '[req]\ndistinguished_name=name\nstring_mask=default\n[name]\n' >openssl.cnf
            request() {{
              openssl genrsa -traditional -out "$1-key.pem" 2048
              openssl req -config openssl.cnf -key "$1-key.pem" -new -subj "$2" | openssl x509 -req -days 3650 -out "$1.pem" \
                -extfile <(printf 'subjectKeyIdentifier=none\nauthorityKeyIdentifier=none\n%b' "$3") "${{@:4}}"
            }}
            for ca in kube-ca kube-apiserver-requestheader-ca; do
              request $ca /CN=$ca 'basicConstraints=critical,CA:true\nkeyUsage=critical,digitalSignature,keyEncipherment,keyCertSign' \
                -set_serial 0 -signkey $ca-key.pem
            done
            leaf() {{ request "$1" "$2" "extendedKeyUsage=$3" -CA kube-ca.pem -CAkey kube-ca-key.pem -set_serial $RANDOM; }}
            for server in kube-apiserver kube-etcd; do
              leaf $server /CN=$server 'serverAuth,clientAuth\nsubjectAltName=IP:127.0.0.1,IP:10.43.0.1,DNS:kubernetes.default.svc{names}'
            done
            for client in kube-proxy kube-scheduler kube-controller-manager; do leaf $client /CN=system:$client clientAuth; done
            leaf kube-node /O=system:nodes/CN=system:node clientAuth
            leaf kube-admin /O=system:masters/CN=kube-admin clientAuth
            cp kube-apiserver.pem kube-service-account-token.pem
            cp kube-apiserver-key.pem kube-service-account-token-key.pem"#
        ));
        keys
    }

    fn sh(&self, script: &str) -> String {
        run(Command::new("bash").args(["-eo", "pipefail", "-c", script]).current_dir(&self.0)).ok()
    }

    /// `files` are shell patterns.
    pub fn copy(&self, host: &Host, files: &str, directory: &str) {
        let archive = self.sh(&format!("tar -c {files} | base64"));
        host.feed(&format!("mkdir -p {directory} && base64 -d | tar -C {directory} -x"), archive).ok();
    }
}
