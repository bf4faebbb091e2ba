//! The API's calls. There are Nodes, Secrets and a few of RKE's objects. The only pods are Canal's.

use std::rc::Rc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, NodeCondition, Pod};
use keelson_cluster::hosts::{Api, ApiError, Kind, Object, Pods, SecretName, SecretPage, Unready};
use keelson_core::Consent;
use keelson_plan::Component;
use keelson_plan::access::ADMINS;
use serde_json::{Value, json};

use super::{Broken, Link};
use crate::model::kubernetes::Data;
use crate::model::pki::Credentials;
use crate::model::rke::CANAL;
use crate::{HostId, World};

pub struct SimulatedApi {
    pub(super) link: Rc<Link>,
    pub(super) credentials: Credentials,
}

fn error(status: Option<u16>, text: &str) -> ApiError {
    ApiError { status, text: text.to_owned() }
}

impl SimulatedApi {
    /// The place of the quorum behind this server.
    fn connect(&self, world: &World) -> Result<usize, ApiError> {
        let server = world
            .up(self.link.host, Component::ApiServer)
            .ok_or_else(|| error(None, "connection refused"))?;
        let handshake = self.credentials.handshake(&server.spec.credentials, world.unix_time());
        handshake.map_err(|why| error(None, why))?;
        let serving = world.serving_on(self.link.host).filter(|_| world.election_ends <= world.elapsed);
        serving.map(|it| it.quorum).ok_or_else(|| error(Some(500), "etcdserver: request timed out"))
    }

    async fn read<T>(&self, read: impl FnOnce(&World, &Data) -> T) -> Result<T, ApiError> {
        self.link.simulation.round_trip().await;
        let answer = self.link.look(|world| Ok(read(world, &world.quorums[self.connect(world)?].log.data)));
        answer.unwrap_or_else(|Broken| Err(error(None, "connection reset")))
    }

    async fn write(
        &self,
        call: impl Fn() -> String,
        write: impl FnOnce(&mut World, usize) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        let answer =
            self.link.change(call, |world| self.connect(world).and_then(|place| write(world, place))).await;
        answer.unwrap_or_else(|Broken| Err(error(None, "connection reset")))
    }
}

fn with_status(world: &World, name: &str, node: &Node) -> Node {
    let is_ready = HostId::named(name).and_then(|host| world.api_of_kubelet(host)).is_some();
    let status = if is_ready { "True" } else { "Unknown" };
    let ready = NodeCondition { type_: "Ready".into(), status: status.into(), ..NodeCondition::default() };
    let mut node = node.clone();
    node.status.get_or_insert_default().conditions = Some(vec![ready]);
    node
}

fn key(object: Object) -> String {
    format!("{}/{}/{}", object.kind.plural, object.namespace.unwrap_or_default(), object.name)
}

/// It runs where it is not kept off.
fn canal_pod(world: &World, node: &Node) -> Option<Pod> {
    let name = node
        .metadata
        .name
        .as_ref()
        .filter(|_| !json!(node.metadata.labels).to_string().contains("adopted"))?;
    world.api_of_kubelet(HostId::named(name)?)?;
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "canal", "uid": "canal", "controller": true});
    let pod = json!({
        "metadata": {"namespace": "kube-system", "name": format!("canal-{name}"), "ownerReferences": [owner]},
        "spec": {"nodeName": name, "containers": []},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    });
    serde_json::from_value(pod).ok()
}

fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(fields) = patch else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    for (name, value) in fields {
        merge(&mut target[name], value);
    }
    target.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
}

impl Api for SimulatedApi {
    async fn ready(&self) -> Result<(), Unready> {
        self.read(|_, _| ())
            .await
            .map_err(|error| Unready { answers: error.status.is_some(), reason: error.text })
    }

    async fn nodes(&self) -> Result<Vec<Node>, ApiError> {
        self.read(|world, data| {
            data.nodes.iter().map(|(name, node)| with_status(world, name, node)).collect()
        })
        .await
    }

    async fn node(&self, name: &str) -> Result<Option<Node>, ApiError> {
        self.read(|world, data| data.nodes.get(name).map(|node| with_status(world, name, node))).await
    }

    async fn create_node(&self, node: &Node) -> Result<(), ApiError> {
        let name = node.metadata.name.clone().unwrap_or_default();
        let create = |data: &mut Data| match data.nodes.contains_key(&name) {
            true => Err(error(Some(409), "it already exists")),
            false => {
                data.nodes.insert(name.clone(), Rc::new(node.clone()));
                Ok(())
            }
        };
        self.write(|| format!("create the Node {name}"), |world, place| world.store(place, create)).await
    }

    async fn patch_node(&self, name: &str, patch: &Value) -> Result<(), ApiError> {
        let apply = |data: &mut Data| {
            let node = data.nodes.get_mut(name).ok_or_else(|| error(Some(404), "it is not found"))?;
            let mut value = json!(**node);
            merge(&mut value, patch);
            *node = Rc::new(serde_json::from_value(value).map_err(|why| error(Some(422), &why.to_string()))?);
            Ok(())
        };
        self.write(|| format!("patch the Node {name}"), |world, place| world.store(place, apply)).await
    }

    async fn delete_node(&self, name: &str) -> Result<(), ApiError> {
        let delete = |world: &mut World, place| {
            world.check_named(name, "keelson deleted the Node", |it| {
                *it == Consent::DeleteNode { node: name.into() }
            });
            world.store(place, |data| data.nodes.remove(name));
            Ok(())
        };
        self.write(|| format!("delete the Node {name}"), delete).await
    }

    async fn lease_renewal(&self, node: &str) -> Result<Option<String>, ApiError> {
        self.read(|world, _| world.lease_renewal(HostId::named(node)?).map(|at| format!("{at:?}"))).await
    }

    async fn pods(&self, which: Pods<'_>) -> Result<Vec<Pod>, ApiError> {
        let is_listed = matches!(which, Pods::All);
        self.read(|world, data| {
            data.nodes
                .values()
                .filter(|_| is_listed && data.objects.contains_key(CANAL))
                .filter_map(|node| canal_pod(world, node))
                .collect()
        })
        .await
    }

    async fn evict(&self, _: &Pod, _: Option<Duration>) -> Result<(), ApiError> {
        self.read(|_, _| ()).await
    }

    async fn delete_pod(&self, _: &Pod, _: Option<Duration>) -> Result<(), ApiError> {
        self.read(|_, _| ()).await
    }

    async fn secrets(&self, only_tokens: bool, _: &str) -> Result<SecretPage, ApiError> {
        let name = |number: &usize| SecretName { namespace: "default".into(), name: number.to_string() };
        self.read(|_, data| SecretPage {
            secrets: data.secrets.keys().filter(|_| !only_tokens).map(name).collect(),
            next: String::new(),
        })
        .await
    }

    async fn patch_secret(&self, secret: &SecretName, _: &Value) -> Result<(), ApiError> {
        let store_again = |world: &mut World, place| {
            let server =
                world.up(self.link.host, Component::ApiServer).expect("it has answered").spec.clone();
            let number = secret.name.parse().map_err(|_| error(Some(404), "it is not found"))?;
            world.store(place, |data| data.secrets.insert(number, server.encryption_keys[0].as_str().into()));
            Ok(())
        };
        self.write(|| format!("store Secret {} again", secret.name), store_again).await
    }

    async fn has_access(&self) -> Result<bool, ApiError> {
        self.read(|_, data| data.has_access).await
    }

    async fn objects(&self, kind: Kind) -> Result<Vec<Value>, ApiError> {
        self.read(|_, data| {
            data.objects
                .iter()
                .filter(|(key, _)| key.starts_with(kind.plural))
                .map(|(_, it)| json!(**it))
                .collect()
        })
        .await
    }

    async fn object(&self, object: Object<'_>) -> Result<Option<Value>, ApiError> {
        self.read(|_, data| match object.name {
            ADMINS => data.has_access.then(|| json!({})),
            _ => data.objects.get(&key(object)).map(|it| json!(**it)),
        })
        .await
    }

    async fn patch_object(&self, object: Object<'_>, patch: &Value) -> Result<(), ApiError> {
        let apply = |data: &mut Data| {
            data.objects.get_mut(&key(object)).into_iter().for_each(|it| merge(Rc::make_mut(it), patch))
        };
        self.write(
            || format!("patch {}", key(object)),
            |world, place| {
                world.store(place, apply);
                Ok(())
            },
        )
        .await
    }

    async fn delete_object(&self, object: Object<'_>) -> Result<(), ApiError> {
        if self.object(object).await?.is_none() {
            return Ok(());
        }
        let delete = |data: &mut Data| {
            data.has_access &= object.name != ADMINS;
            data.objects.remove(&key(object));
        };
        self.write(
            || format!("delete {}", key(object)),
            |world, place| {
                world.store(place, delete);
                Ok(())
            },
        )
        .await
    }
}
