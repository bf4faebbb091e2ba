//! Runs that are killed, and what they leave for the next.

use keelson_tests::{Host, Lab, eventually};

const INDEX: &str = "/var/lib/keelson/images/index.json";

pub fn kill_up_at_each_stage(lab: &Lab, [master, worker, old]: [&Host; 3]) {
    for (point, host, sign) in [
        ("while images are sent", old, "find /var/lib/keelson/images -type f -size +1M | grep ."),
        ("once etcd is made", master, "docker inspect keelson-etcd"),
        ("once the API server is made", master, "docker inspect keelson-kube-apiserver"),
        ("once a worker has its pod network", worker, "ls /etc/cni/net.d/*"),
    ] {
        lab.step(&format!("up is killed {point}"));
        if sign.ends_with("apiserver") {
            // It is made straight after etcd, so the last run may have got that far.
            master.sh("docker rm -f keelson-kube-apiserver");
        }
        kill_up_when(master, host, sign);
    }

    lab.check("Ctrl-C ends it, although it is its container's first process", || {
        master.sh("docker run -d -i --name waiting keelson recovery-key confirm");
        master.sh("sleep 2; docker kill -s INT waiting; timeout 10 docker wait waiting; docker rm waiting");
    });
}

/// `cut` has images in its Docker that its store does not list, as after a delivery that was killed.
pub fn assert_up_finishes(master: &Host, cut: &Host) {
    cut.sh(&format!("rm -f {INDEX}"));
    master.keelson("up").exits(0);
    cut.sh(&format!("grep -q keelson/node: {INDEX}"));
}

/// The hosts are first given what is left by kills at instants too short to aim at.
pub fn assert_remove_finishes([master, worker, old]: [&Host; 3]) {
    let leave = |host: &Host, verb: &str, purpose: &str| {
        host.sh(&format!(
            "docker {verb} -i --name keelson-{purpose}-left --label io.keelson.short-lived={purpose} \
             --network none $(docker images -q localhost/keelson/node) recovery-key confirm"
        ))
    };
    leave(old, "create", "probe");
    leave(worker, "run -d", "probe");
    leave(worker, "run -d", "clean");
    let refusal = master.keelson("up --output json").exits(1).finding("cluster-locked");
    assert_eq!(refusal["evidence"], "keelson-clean-left is running");

    old.sh("touch /opt/cni/bin/.bridge.new /etc/cni/net.d/.$(ls /etc/cni/net.d).new");
    master.sh("ls /var/log/kube-audit/*; docker rm -f $(docker ps -aqf label=io.keelson.cluster)");
    // Docker takes long over this many files, so it is still removing the container when it is asked again.
    worker.sh("cd $(docker inspect -f '{{.GraphDriver.Data.UpperDir}}' keelson-kube-proxy); seq 100000 | xargs touch");
    let removing = worker.spawn(
        "until docker ps | grep -q 'keelson-probe-[0-9a-f]\\{8\\}' || ((SECONDS > 30)); do sleep 0.02; done
         docker rm -f keelson-kube-proxy",
    );
    master.keelson("remove --yes").exits(0);
    removing.finish();
}

/// Starts `up`, and kills it as soon as the script `sign` succeeds on `host`.
fn kill_up_when(admin: &Host, host: &Host, sign: &str) {
    let mut up = admin.spawn_keelson("--name doomed", "up");
    eventually("up has started", 30, || admin.try_sh("docker top doomed").result());
    let mut watch =
        host.spawn(&format!("for _ in {{1..2000}}; do ({sign}) && exit; sleep 0.1; done; exit 1"));
    while !watch.has_ended() {
        assert!(!up.has_ended(), "up ended before it could be killed:\n{}", up.output());
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    watch.finish().exits(0);
    admin.sh("docker kill doomed");
    up.finish().exits(137);
    eventually("its container is gone", 30, || admin.try_sh("docker ps -aqf name=doomed").printed(""));
}
