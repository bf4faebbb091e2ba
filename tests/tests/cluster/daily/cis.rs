//! The automated items of the CIS Kubernetes Benchmark, read off running processes and files. Comments give their numbers.

use keelson_tests::{Host, WORKLOAD_IMAGE};
use serde_json::{Value, json};

pub fn holds(operator: &Host, control_plane: &Host) {
    flags(control_plane);
    kubelet(operator, control_plane);
    etcd_has_its_own_account(control_plane);
    // 1.1 and 4.1: configuration, certificates and keys.
    let open = "find /var/lib/keelson/state /var/lib/keelson/components/*/* /etc/cni/net.d/10-keelson.conflist \
                \\( -perm /077 -o \\( ! -user root ! -path '*/components/etcd/*' \\) \\) -print";
    assert_eq!(control_plane.sh(open), "");

    assert_eq!(control_plane.api_status("", "/readyz"), "401");
    let handshake = |cipher: &str| {
        control_plane.api_status(&format!("--tls-max 1.2 --ciphers {cipher}"), "/readyz") != "000"
    };
    assert!(handshake("ECDHE-ECDSA-AES128-GCM-SHA256") && !handshake("ECDHE-ECDSA-AES128-SHA"));
    operator.try_kubectl(&format!("run root --image {WORKLOAD_IMAGE}")).exits(1).mentions("restricted");
    operator
        .try_kubectl(
            "expose service kubernetes --name outside --selector a=b --port 80 --external-ip 192.0.2.9",
        )
        .exits(1)
        .mentions("external IP");

    operator.kubectl("-n kube-system wait --for=condition=Ready --timeout=60s pods --all");
    let addons = operator
        .kubectl("-n kube-system get pods -o custom-columns=:.metadata.name,:..imagePullPolicy --no-headers");
    assert!(
        addons.contains("coredns")
            && addons.contains("traefik")
            && addons.lines().all(|it| it.ends_with("Always")),
        "{addons}"
    );
}

/// 1.1.11 and 1.1.12.
pub fn etcd_has_its_own_account(host: &Host) {
    assert_eq!(host.sh("stat -c '%a %u:%g' /var/lib/keelson/etcd"), "700 52034:52034");
    assert_eq!(host.sh("stat -c %u /proc/$(docker inspect -f '{{.State.Pid}}' keelson-etcd)"), "52034");
}

fn flags(host: &Host) {
    let expected = [
        // 1.2
        (
            "kube-apiserver",
            "anonymous-auth=false !token-auth-file kubelet-client-certificate= kubelet-client-key= \
          kubelet-certificate-authority= authorization-mode=Node,RBAC !AlwaysAdmit !disable-admission-plugins NodeRestriction \
          DenyServiceExternalIPs EventRateLimit AlwaysPullImages profiling=false audit-log-path= audit-log-maxage=30 \
          audit-log-maxbackup=10 audit-log-maxsize=100 !service-account-lookup=false service-account-key-file= etcd-certfile= \
          etcd-keyfile= tls-cert-file= tls-private-key-file= client-ca-file= etcd-cafile= encryption-provider-config= \
          tls-cipher-suites= service-account-extend-token-expiration=false audit-policy-file=",
        ),
        // 1.3
        (
            "kube-controller-manager",
            "terminated-pod-gc-threshold= profiling=false use-service-account-credentials=true \
          service-account-private-key-file= root-ca-file= !RotateKubeletServerCertificate=false bind-address=127.0.0.1",
        ),
        // 1.4
        ("kube-scheduler", "profiling=false bind-address=127.0.0.1"),
        // 2
        (
            "etcd",
            "--cert-file= --key-file= --client-cert-auth=true !auto-tls peer-cert-file= peer-key-file= peer-client-cert-auth=true",
        ),
        // 4.3
        ("kube-proxy", "!metrics-bind-address"),
    ];
    for (component, words) in expected {
        let command = host.sh(&format!(
            "tr '\\0' ' ' </proc/$(docker inspect -f '{{{{.State.Pid}}}}' keelson-{component})/cmdline"
        ));
        for word in words.split_whitespace() {
            assert_eq!(
                command.contains(word.trim_start_matches('!')),
                !word.starts_with('!'),
                "{word} in {command}"
            );
        }
    }
}

/// 4.2
fn kubelet(operator: &Host, node: &Host) {
    let shown: Value = serde_json::from_str(
        &operator.kubectl(&format!("get --raw /api/v1/nodes/{}/proxy/configz", node.name)),
    )
    .unwrap();
    let field = |path: &str| shown["kubeletconfig"].pointer(path).cloned().unwrap_or_default();
    for (path, value) in [
        ("/authentication/anonymous/enabled", json!(false)),
        ("/authorization/mode", json!("Webhook")),
        ("/readOnlyPort", Value::Null),
        ("/makeIPTablesUtilChains", json!(true)),
        ("/rotateCertificates", json!(true)),
        ("/podPidsLimit", json!(16_384)),
        ("/seccompDefault", json!(true)),
    ] {
        assert_eq!(field(path), value, "{path}");
    }
    for path in
        ["/authentication/x509/clientCAFile", "/tlsCertFile", "/tlsPrivateKeyFile", "/tlsCipherSuites/0"]
    {
        assert!(field(path).is_string(), "{path}");
    }
    assert_ne!(field("/streamingConnectionIdleTimeout"), "0s");
}
