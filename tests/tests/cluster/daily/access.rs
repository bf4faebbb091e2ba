use keelson_tests::Host;

pub fn is_given_and_revoked(operator: &Host) {
    let by = |user: &str, args: &str| operator.try_kubectl(&format!("--kubeconfig {user}.kubeconfig {args}"));
    operator.kubectl("create secret generic hidden --from-literal word=hush");

    operator
        .keelson("kubeconfig --user alice --group dev --group qa --cluster-role view --valid-for 7d")
        .exits(0);
    assert_eq!(operator.sh("stat -c %a alice.kubeconfig"), "600");
    by("alice", "auth whoami").mentions("dev qa");
    by("alice", "get pods -A").exits(0).mentions("coredns");
    by("alice", "get secret hidden").exits(1).mentions("Forbidden");
    by("alice", "create configmap mine").exits(1);
    for refused in
        ["--user bob --cluster-role veiw", "--user bob --group system:masters", "--user system:node:node1"]
    {
        operator.keelson(&format!("kubeconfig {refused} --output json")).exits(2).finding("user-refused");
    }

    operator.keelson("kubeconfig --break-glass").exits(0);
    operator.sh("cp kube_config_cluster.yml former.kubeconfig");
    operator.keelson("kubeconfig --revoke kube-admin").exits(2).mentions("--yes");
    operator.keelson("kubeconfig --revoke kube-admin --yes").exits(0).mentions("kube-admin-2");
    for node in ["node1", "node2", "node3"] {
        by("former", &format!("--context local-{node} get secret hidden"))
            .exits(1)
            .mentions("this-user-was-revoked");
    }
    operator.kubectl("get secret hidden");
    by("alice", "get pods -A").exits(0);
    operator.keelson("kubeconfig --revoke alice --yes").exits(0);
    by("alice", "get pods -A").exits(1).mentions("this-user-was-revoked");
    operator.keelson("kubeconfig --user alice --output json").exits(2).finding("user-refused");

    operator.kubectl("delete clusterrolebinding keelson:cluster-admins");
    operator.try_kubectl("get secret hidden").exits(1);
    by("break-glass", "get secret hidden").exits(0);
    operator.keelson("up").exits(0);
}
