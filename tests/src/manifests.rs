//! Addon manifests that the scenarios and the benchmark share.

use serde_json::{Value, json};

use crate::WORKLOAD_IMAGE;

pub fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

/// A Job, Deployment or DaemonSet whose container `main` runs a shell script.
pub fn workload(kind: &str, namespace: &str, name: &str, script: &str) -> Value {
    let container = json!({"name": "main", "image": WORKLOAD_IMAGE, "command": ["sh", "-c", script]});
    let pod = json!({"terminationGracePeriodSeconds": 1, "containers": [container]});
    let mut object = json!({
        "apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name, "namespace": namespace},
        "spec": {"template": {"metadata": {"labels": {"name": name}}, "spec": pod}},
    });
    if kind == "Job" {
        object["apiVersion"] = "batch/v1".into();
        pod_of(&mut object)["restartPolicy"] = "Never".into();
    } else {
        object["spec"]["selector"] = json!({"matchLabels": {"name": name}});
    }
    object
}

pub fn pod_of(workload: &mut Value) -> &mut Value {
    &mut workload["spec"]["template"]["spec"]
}

/// So many ConfigMaps and the Job `last`, all labelled with a version and changed by it.
pub fn bulk(namespace: &str, maps: usize, version: &str) -> Vec<Value> {
    let map = |n| {
        let metadata = json!({"name": format!("map-{n}"), "namespace": namespace});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"version": version}})
    };
    let job = workload("Job", namespace, "last", &format!("echo ran {version}"));
    let mut objects: Vec<_> = (0..maps).map(map).chain([job]).collect();
    for object in &mut objects {
        object["metadata"]["labels"] = json!({"version": version});
    }
    objects
}

/// A Deployment whose pod runs and never becomes ready.
pub fn stalling(namespace: &str) -> Value {
    let mut deployment = workload("Deployment", namespace, "unready", "sleep 1000000");
    pod_of(&mut deployment)["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": 1}});
    deployment
}

/// One document for each object.
pub fn yaml(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}
