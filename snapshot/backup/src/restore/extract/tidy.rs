//! Takes out of objects what the cluster put in, so that they can be applied again.

use serde_json::Value;

const SERVER_METADATA: [&str; 9] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
    // The owner's UID will be another, and the garbage collector would take the object at once.
    "ownerReferences",
];
const SERVER_ANNOTATIONS: [&str; 5] = [
    "kubectl.kubernetes.io/last-applied-configuration",
    "deployment.kubernetes.io/revision",
    "kubernetes.io/service-account.uid",
    "pv.kubernetes.io/bind-completed",
    "pv.kubernetes.io/bound-by-controller",
];
const JOB_LABELS: [&str; 2] = ["controller-uid", "batch.kubernetes.io/controller-uid"];
/// What other objects need to exist first.
const EARLY: [&str; 5] = ["Namespace", "ServiceAccount", "Secret", "ConfigMap", "PersistentVolumeClaim"];

/// With `many`, objects that a controller will make again are left out.
pub(super) fn for_apply(mut objects: Vec<Value>, many: bool) -> Vec<Value> {
    if many {
        let selecting =
            objects.iter().filter(|it| it["kind"] == "Service" && it["spec"]["selector"].is_object());
        let selecting: Vec<_> = selecting.map(|service| service["metadata"]["name"].clone()).collect();
        objects.retain(|object| !is_derived(object, &selecting));
    }
    objects.iter_mut().for_each(strip);
    objects.sort_by_cached_key(|object| {
        let rank = EARLY.iter().position(|kind| object["kind"] == *kind).unwrap_or(EARLY.len());
        (rank, object["kind"].to_string(), object["metadata"]["name"].to_string())
    });
    objects
}

fn is_derived(object: &Value, selecting_services: &[Value]) -> bool {
    let (kind, name) = (&object["kind"], &object["metadata"]["name"]);
    let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    // A claim or a Secret that an operator made cannot be made again with the same content.
    let holds_data = kind == "PersistentVolumeClaim" || kind == "Secret";
    (owners.any(|owner| owner["controller"] == true) && !holds_data)
        || (kind == "Endpoints" && selecting_services.contains(name))
        || (kind == "ConfigMap" && name == "kube-root-ca.crt")
}

fn strip(object: &mut Value) {
    remove(object, "", &["status"]);
    remove(object, "/metadata", &SERVER_METADATA);
    remove(object, "/metadata/annotations", &SERVER_ANNOTATIONS);
    match (object["apiVersion"].as_str(), object["kind"].as_str()) {
        (Some("v1"), Some("Service")) if object["spec"]["clusterIP"] != "None" => {
            remove(object, "/spec", &["clusterIP", "clusterIPs"]);
        }
        (Some("v1"), Some("Pod")) => remove(object, "/spec", &["nodeName", "ephemeralContainers"]),
        (Some("v1"), Some("PersistentVolume")) => {
            remove(object, "/spec/claimRef", &["uid", "resourceVersion"])
        }
        (Some("batch/v1"), Some("Job")) if object["spec"]["manualSelector"] != true => {
            remove(object, "/spec", &["selector"]);
            remove(object, "/metadata/labels", &JOB_LABELS);
            remove(object, "/spec/template/metadata/labels", &JOB_LABELS);
        }
        _ => {}
    }
}

fn remove(object: &mut Value, pointer: &str, fields: &[&str]) {
    if let Some(map) = object.pointer_mut(pointer).and_then(Value::as_object_mut) {
        map.retain(|field, _| !fields.contains(&field.as_str()));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_namespace_comes_first_and_without_what_controllers_make() {
        let object = |kind: &str, spec: Value, owned: bool| {
            let owners = json!([{ "controller": owned }]);
            json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": "a", "ownerReferences": owners }, "spec": spec })
        };
        let objects = vec![
            object("Service", json!({ "selector": {}, "clusterIP": "10.43.0.9" }), false),
            object("Endpoints", json!({}), false),
            object("Pod", json!({}), true),
            object("Secret", json!({}), true),
            object("Namespace", json!({}), false),
        ];
        let tidy = for_apply(objects.clone(), true);
        assert_eq!(
            tidy.iter().map(|it| it["kind"].clone()).collect::<Vec<_>>(),
            ["Namespace", "Secret", "Service"]
        );
        assert_eq!(
            (&tidy[2]["spec"], &tidy[2]["metadata"]),
            (&json!({ "selector": {} }), &json!({ "name": "a" }))
        );
        assert_eq!(for_apply(vec![objects[2].clone()], false).len(), 1);
    }
}
