//! Succeeding an RKE cluster.

mod in_place;
mod restore;

use keelson_tests::{Host, Outcome};

const WHO_AM_I: &str = "auth whoami -o 'jsonpath={.status.userInfo.username}'";
const DEPLOYER: &str = "system:serviceaccount:default:deployer";

fn as_admin(host: &Host, args: &str) -> Outcome {
    host.try_sh(&format!("/lab/tools/kubectl --kubeconfig rke.kubeconfig {args}"))
}

fn with_token(host: &Host, file: &str) -> Outcome {
    host.try_sh(&format!(
        "/lab/tools/kubectl -s https://{}:6443 --insecure-skip-tls-verify --token $(cat {file}) {WHO_AM_I}",
        host.address
    ))
}
