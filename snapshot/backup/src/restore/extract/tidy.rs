//! Takes out of objects what the cluster put in, so that they can be applied again.

use std::collections::BTreeSet;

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

pub(super) struct Tidied {
    pub objects: Vec<Value>,
    /// Each as `Kind/name`, with what makes it again.
    pub left_out: Vec<String>,
}

/// A whole namespace comes without what its other objects will make again. A kind that is asked for comes whole.
pub(super) fn for_apply(mut objects: Vec<Value>, is_namespace: bool) -> Tidied {
    let mut left_out = Vec::new();
    if is_namespace {
        let present: BTreeSet<_> =
            objects.iter().map(|it| title(&it["kind"], &it["metadata"]["name"])).collect();
        let selecting =
            objects.iter().filter(|it| it["kind"] == "Service" && it["spec"]["selector"].is_object());
        let selecting: Vec<_> = selecting.map(|service| service["metadata"]["name"].clone()).collect();
        // Every namespace is given this one.
        objects.retain(|it| it["kind"] != "ConfigMap" || it["metadata"]["name"] != "kube-root-ca.crt");
        objects.retain(|it| !is_untouched_default_account(it));
        objects.retain(|object| {
            let Some(maker) = maker_of(object, &present, &selecting) else { return true };
            left_out
                .push(format!("{}, made by {maker}", title(&object["kind"], &object["metadata"]["name"])));
            false
        });
        left_out.sort();
    }
    objects.iter_mut().for_each(strip);
    objects.sort_by_cached_key(|object| {
        let rank = EARLY.iter().position(|kind| object["kind"] == *kind).unwrap_or(EARLY.len());
        (rank, object["kind"].to_string(), object["metadata"]["name"].to_string())
    });
    Tidied { objects, left_out }
}

fn title(kind: &Value, name: &Value) -> String {
    format!("{}/{}", kind.as_str().unwrap_or_default(), name.as_str().unwrap_or_default())
}

/// What will make the object again. A controller that is not `present` may be gone, so its objects are kept.
fn maker_of(object: &Value, present: &BTreeSet<String>, selecting_services: &[Value]) -> Option<String> {
    let (kind, name) = (&object["kind"], &object["metadata"]["name"]);
    // A claim or a Secret that an operator made cannot be made again with the same content.
    if kind == "PersistentVolumeClaim" || kind == "Secret" {
        return None;
    }
    if kind == "Endpoints" && selecting_services.contains(name) {
        return Some(title(&Value::from("Service"), name));
    }
    let owner =
        object["metadata"]["ownerReferences"].as_array()?.iter().find(|owner| owner["controller"] == true)?;
    // A kubelet makes the mirror of a static pod again.
    Some(title(&owner["kind"], &owner["name"]))
        .filter(|it| present.contains(it) || (kind == "Pod" && owner["kind"] == "Node"))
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

/// A new namespace gets one at once, and `kubectl apply` fails if that happens between its look and its write.
fn is_untouched_default_account(object: &Value) -> bool {
    let settings =
        ["/imagePullSecrets", "/automountServiceAccountToken", "/metadata/labels", "/metadata/annotations"];
    object["kind"] == "ServiceAccount"
        && object["metadata"]["name"] == "default"
        && settings.iter().all(|it| object.pointer(it).is_none())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_namespace_comes_first_and_without_what_controllers_make() {
        let object = |kind: &str, spec: Value, owned: bool| {
            let owners = json!([{ "controller": owned, "kind": "Service", "name": "a" }]);
            json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": "a", "ownerReferences": owners }, "spec": spec })
        };
        let objects = vec![
            object("Service", json!({ "selector": {}, "clusterIP": "10.43.0.9" }), false),
            object("Endpoints", json!({}), false),
            object("Pod", json!({}), true),
            object("Secret", json!({}), true),
            object("Namespace", json!({}), false),
        ];
        let Tidied { objects: tidy, left_out } = for_apply(objects.clone(), true);
        assert_eq!(left_out, ["Endpoints/a, made by Service/a", "Pod/a, made by Service/a"]);
        assert_eq!(
            tidy.iter().map(|it| it["kind"].clone()).collect::<Vec<_>>(),
            ["Namespace", "Secret", "Service"]
        );
        assert_eq!(
            (&tidy[2]["spec"], &tidy[2]["metadata"]),
            (&json!({ "selector": {} }), &json!({ "name": "a" }))
        );
        assert_eq!(for_apply(objects.clone(), false).objects.len(), 5);
        assert_eq!(for_apply(vec![objects[2].clone()], true).objects.len(), 1);
    }
}
