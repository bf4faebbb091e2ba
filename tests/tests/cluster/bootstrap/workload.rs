//! A web server on one node and its client on another, driven by stock kubectl.

use keelson_tests::{Host, WORKLOAD_IMAGE, eventually};

/// The server reads this from a top-level directory that its host gets only after the cluster is up.
const PAGE: &str = "the host's own";
/// The client's process is found by this argument.
const CLIENT_SECONDS: &str = "7654321";

pub fn start(admin: &Host, server: &Host, client: &Host) {
    server.write("/brand-new/index.html", PAGE);
    // Many full-sized packets, which a wrong MTU would stop.
    server.sh("head -c 1000000 /dev/urandom >/brand-new/large");
    server.load_workload();
    client.load_workload();
    admin.apply(&format!(
        "
apiVersion: v1
kind: Pod
metadata: {{name: web, labels: {{app: web}}}}
spec:
  nodeName: {server}
  terminationGracePeriodSeconds: 1
  containers:
    - name: web
      image: {WORKLOAD_IMAGE}
      command: [sh, -c, 'echo serving; echo written >/www/by-pod; exec httpd -f -p 80 -h /www']
      ports: [{{containerPort: 80, hostPort: 8080}}]
      volumeMounts: [{{name: pages, mountPath: /www}}, {{name: pages, mountPath: /page, subPath: index.html}}]
  volumes: [{{name: pages, hostPath: {{path: /brand-new, type: Directory}}}}]
---
apiVersion: v1
kind: Service
metadata: {{name: web}}
spec: {{type: NodePort, selector: {{app: web}}, ports: [{{port: 80, nodePort: 30080}}]}}
---
apiVersion: v1
kind: Pod
metadata: {{name: client}}
spec:
  nodeName: {client}
  terminationGracePeriodSeconds: 1
  containers: [{{name: client, image: '{WORKLOAD_IMAGE}', command: [sleep, '{CLIENT_SECONDS}']}}]
",
        server = server.name,
        client = client.name,
    ));
    admin.kubectl("wait --for=condition=Ready --timeout=90s pod/web pod/client");
}

#[track_caller]
pub fn await_traffic(admin: &Host, seconds: u64) {
    eventually("a pod reaches a Service on another host by its name", seconds, || {
        admin
            .try_kubectl("--request-timeout 20s exec client -- timeout 10 wget -qO- http://web")
            .printed(PAGE)
    });
}

pub fn assert_works(admin: &Host, server: &Host, client: &Host) {
    await_traffic(admin, 30);
    assert_eq!(admin.kubectl("exec client -- timeout 20 wget -qO- http://web/large | wc -c"), "1000000");
    assert_eq!(admin.kubectl("logs web"), "serving");
    assert_eq!(admin.kubectl("exec web -- cat /page"), PAGE);
    assert_eq!(server.sh("cat /brand-new/by-pod"), "written");

    let fetch =
        |address: &str, port: u16| admin.try_sh(&format!("curl -sSf -m 5 {address}:{port}")).printed(PAGE);
    for node in [server, client] {
        eventually("the NodePort answers", 15, || fetch(&node.address, 30080));
    }
    fetch(&server.address, 8080).unwrap();
    let _forward = admin.spawn_kubectl("port-forward pod/web 18080:80");
    eventually("the forwarded port answers", 15, || fetch("127.0.0.1", 18080));
}

/// The client's process ID on its host, or nothing.
pub fn process_of_client(host: &Host) -> String {
    host.sh(&format!("pgrep -fx 'sleep {CLIENT_SECONDS}' || true"))
}
