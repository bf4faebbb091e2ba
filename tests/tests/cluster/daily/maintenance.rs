use keelson_tests::{Host, eventually};

/// Through the worker's own proxy, as its kubelet does. A write is tried for five seconds, and counts once acknowledged.
const WRITER: &str = "rm -f enough; count=0
    put() { /lab/tools/kubectl --kubeconfig kube_config_cluster.yml -s https://127.0.0.1:6443 --request-timeout 2s create configmap $1 2>&1; }
    until [ -e enough ]; do
      began=$SECONDS
      until put w$((++count)) >/dev/null; do [ $((SECONDS - began)) -le 5 ] || { echo away; break; }; done
      echo configmap/w$count
      sleep 0.5
    done";

pub fn loses_nothing(worker: &Host, control_planes: [&Host; 3]) {
    let cordoned = || worker.kubectl("get nodes --field-selector spec.unschedulable=true -o name");
    worker.keelson("node drain node9").exits(2).mentions("node1");
    worker.keelson("node drain node2").exits(0);
    worker.keelson("up").exits(0);
    assert_eq!(cordoned(), "node/node2");
    worker.keelson("status").exits(0).mentions("Ready,cordoned");
    worker.keelson("node uncordon node2").exits(0);
    assert_eq!(cordoned(), "");

    let starts = || control_planes.map(|host| host.sh("cut -d' ' -f22 /proc/1/stat"));
    let before = starts();
    worker.keelson("node reboot node1 node2 node3 --dry-run").exits(0).mentions("then node3: reboot");
    worker.keelson("node reboot node1").exits(2).mentions("--yes");
    control_planes.iter().for_each(|host| host.allow_reboot());
    let writer = worker.spawn(WRITER);
    let rebooted = worker.keelson("node reboot node1 node2 node3 --yes");
    worker.sh("touch enough");
    let (written, kept) = (writer.finish().ok(), worker.kubectl("get configmaps -o name"));
    rebooted.exits(0);
    eprintln!("{}", rebooted.stderr);
    assert!(starts().iter().zip(&before).all(|(now, before)| now != before));
    let lost: Vec<_> = written.lines().filter(|name| !kept.lines().any(|it| it == *name)).collect();
    assert!(lost.is_empty() && written.lines().count() > 20, "lost, or the API was away: {lost:?}");
    assert_eq!(cordoned(), "");

    // The host that the command runs on.
    worker.allow_reboot();
    let start = || worker.try_sh("cut -d' ' -f22 /proc/1/stat").result();
    let before = start();
    worker.keelson("node reboot node4 --yes").exits(0).mentions("This host, node4");
    eventually("the reboot", 90, || {
        start().and_then(|now| (Ok(&now) != before.as_ref()).then_some(()).ok_or(now))
    });
    eventually("a healthy cluster", 180, || worker.keelson("status").result());
    assert_eq!(cordoned(), "");
}
