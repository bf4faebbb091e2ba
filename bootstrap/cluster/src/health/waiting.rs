//! Whether a failed request leaves a wait with etcd, or names another cause. Pure.

use keelson_core::Progress;
use keelson_etcd::{Cause, Error};

use crate::hosts::{ApiError, Unready};

/// The checks of `/readyz` that pass only once etcd has answered.
const CHECKS_OF_ETCD: [&str; 3] = ["etcd", "poststarthook/", "informer-sync"];

pub fn api_unready<T>(why: Unready) -> Progress<T> {
    let is_etcds = why.answers && CHECKS_OF_ETCD.iter().any(|check| why.reason.contains(check));
    Progress::pending(why.reason, is_etcds)
}

pub fn api_failed<T>(error: ApiError) -> Progress<T> {
    let is_etcds = error.status.is_some_and(|status| keelson_addons::is_etcd_late(status, &error.text));
    Progress::pending(error.text, is_etcds)
}

pub fn etcd_failed<T>(error: Error) -> Progress<T> {
    Progress::pending(error.detail, error.cause == Cause::Silent)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn awaits_etcd(progress: Progress<()>) -> bool {
        matches!(progress, Progress::AwaitsEtcd(_))
    }

    #[test]
    fn a_refused_connection_or_another_check_is_not_etcds_doing() {
        let unready =
            |answers, reason: &str| awaits_etcd(api_unready(Unready { answers, reason: reason.into() }));
        assert!(unready(true, "/readyz says 500: etcd, etcd-readiness"));
        assert!(!unready(true, "/readyz says 500: kms-providers") && !unready(false, "connection refused"));
        let failed = |status, text: &str| awaits_etcd(api_failed(ApiError { status, text: text.into() }));
        assert!(
            failed(Some(500), "500: etcdserver: request timed out") && !failed(None, "connection refused")
        );
        let member =
            |cause| awaits_etcd(etcd_failed(Error { endpoint: String::new(), cause, detail: String::new() }));
        assert!(member(Cause::Silent) && !member(Cause::Refused) && !member(Cause::Tls));
    }
}
