use keelson_tests::{Host, eventually};
use serde_json::Value;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub fn is_scraped(operator: &Host, control_plane: &Host) {
    operator.apply(include_str!("../../../../monitoring/access.yaml"));
    operator.write("prometheus.yml", include_str!("../../../../monitoring/prometheus.yml"));
    operator.write("alerts.yml", include_str!("../../../../monitoring/alerts.yml"));
    // As a pod would have them.
    operator.write(&format!("{ACCOUNT}/token"), operator.kubectl("-n monitoring create token prometheus"));
    operator.write(
        &format!("{ACCOUNT}/ca.crt"),
        operator.kubectl("get configmap kube-root-ca.crt -o jsonpath='{.data.ca\\.crt}'"),
    );
    operator.sh("KUBERNETES_SERVICE_HOST=10.43.0.1 KUBERNETES_SERVICE_PORT=443 /lab/tools/prometheus --config.file prometheus.yml \
         --web.listen-address 127.0.0.1:9090 --storage.tsdb.path /var/lib/prometheus >/var/log/prometheus.log 2>&1 </dev/null &
         echo $! >prometheus.pid");
    let count = |query: &str| {
        let answer = operator
            .try_sh(&format!("curl -fsS 127.0.0.1:9090/api/v1/query --data-urlencode 'query={query}'"))
            .result()?;
        Ok::<_, String>(
            serde_json::from_str::<Value>(&answer).unwrap()["data"]["result"].as_array().unwrap().len(),
        )
    };
    eventually("four components of three nodes, and four kube-proxies", 90, || match count("up == 1")? {
        16 => Ok(()),
        _ => Err(operator.sh(
            "curl -s 127.0.0.1:9090/api/v1/targets?state=active | grep -o '\"lastError\":\"[^\"]*' || true",
        )),
    });
    assert_eq!(count("up"), Ok(16));
    for metric in [
        "etcd_server_has_leader",
        "etcd_mvcc_db_total_size_in_bytes / etcd_server_quota_backend_bytes",
        "keelson_recovery_key_confirmed",
    ] {
        assert_eq!(count(metric), Ok(3), "{metric}");
    }
    operator.sh("kill $(cat prometheus.pid)");

    let status = |token: &str| {
        operator.sh(&format!(
            "curl -s --cacert {ACCOUNT}/ca.crt -o /dev/null -w '%{{http_code}}' -H 'Authorization: {token}' https://{}:10246/metrics/etcd",
            control_plane.address
        ))
    };
    let without_right = format!("Bearer {}", operator.kubectl("create token default"));
    assert_eq!([status(""), status("Bearer made-up"), status(&without_right)], ["401", "401", "403"]);
    let latency = operator.keelson("etcd latency --duration 1s").ok();
    assert!(latency.contains("node2") && !latency.contains("127.0.0.1"), "{latency}");
}
