//! An addon: objects that are applied, waited for and recorded together.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use crate::json::{Fields, sha256};
use crate::object::Object;

/// Cheap to clone.
#[derive(Clone)]
pub struct Addon {
    name: String,
    digest: String,
    pub(crate) objects: Arc<[Object]>,
    /// The cluster needs it, so it runs to its end even when another addon has failed.
    pub(crate) built_in: bool,
}

impl Addon {
    /// A built-in addon.
    pub fn from_objects(name: impl Into<String>, objects: Vec<Value>) -> Self {
        let objects = objects.into_iter().map(|body| Object::new(body, None)).collect();
        Self { built_in: true, ..Self::new(name.into(), objects) }
    }

    pub(crate) fn new(name: String, mut objects: Vec<Object>) -> Self {
        let mut digests = BTreeSet::new();
        objects.retain(|object| digests.insert(object.digest.clone()));
        let digest = sha256(digests.into_iter().collect::<String>());
        Self { name, digest, objects: objects.into(), built_in: false }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_built_in(&self) -> bool {
        self.built_in
    }

    /// Changes with the objects, and not with their order, layout or comments.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    /// The images of every pod template, those inside custom objects included. Sorted.
    pub fn images(&self) -> Vec<String> {
        let mut images = BTreeSet::new();
        for object in self.objects.iter() {
            collect_images(&object.body, &mut images);
        }
        images.into_iter().filter(|image| !image.is_empty()).map(str::to_owned).collect()
    }
}

fn collect_images<'a>(value: &'a Value, images: &mut BTreeSet<&'a str>) {
    match value {
        Value::Object(fields) => {
            let containers = value.list("/containers").iter().chain(value.list("/initContainers"));
            images.extend(containers.map(|container| container.text("/image")));
            images.extend(value.list("/volumes").iter().map(|volume| volume.text("/image/reference")));
            fields.values().for_each(|field| collect_images(field, images));
        }
        Value::Array(items) => items.iter().for_each(|item| collect_images(item, images)),
        _ => {}
    }
}

impl fmt::Debug for Addon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Addon").field("name", &self.name).field("objects", &self.objects.len()).finish()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::object::tests::body;

    #[test]
    fn images_are_found_at_any_depth() {
        let pod =
            json!({"initContainers": [{"image": "b"}], "containers": [{"image": "a"}, {"name": "none"}]});
        let cron = json!({"kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": {"spec": pod}}}}});
        assert_eq!(Addon::from_objects("x", vec![cron]).images(), ["a", "b"]);
    }

    #[test]
    fn the_digest_follows_content_and_not_order() {
        let [a, b] = ["a", "b"].map(|name| body("v1", "ConfigMap", "n", name));
        let digest = |objects: &[&Value]| {
            Addon::from_objects("x", objects.iter().copied().cloned().collect()).digest().to_owned()
        };
        assert_eq!(digest(&[&a, &b]), digest(&[&b, &a, &a]));
        assert_ne!(digest(&[&a, &b]), digest(&[&a]));
    }
}
