//! People other than the administrator: their kubeconfigs and rights, and the end of both.

use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, RoleRef, Subject};
use keelson_core::{Agreement, Code, Failure, Finding, Secret};
use keelson_pki::{MOST_GROUPS, Request};
use keelson_plan::state::Rotation;
use kube::api::{ObjectMeta, PostParams};

use crate::hosts::{Api, Kind};
use crate::{Fleet, kubeconfig, up};

const RBAC: &str = "rbac.authorization.k8s.io";
/// The API server lets this group do anything, before it asks any authorizer.
const UNSTOPPABLE: &str = "system:masters";
const BREAK_GLASS: &str = "keelson:break-glass";

pub struct User<'a> {
    pub name: &'a str,
    pub groups: &'a [String],
    /// Takes the place of the one that was bound this way before.
    pub cluster_role: Option<&'a str>,
}

fn refusal(message: String, evidence: &str, remedy: &str) -> Failure {
    Failure::bad_input(Finding::error(Code::UserRefused, message).evidence(evidence).remedy(remedy))
}

/// It must not pass for one of the cluster's components, and has to fit a certificate and a file's name.
pub fn check_name(name: &str) -> Result<(), Failure> {
    let is_reserved = ["system:", "keelson:", "kube-apiserver"].iter().any(|start| name.starts_with(start));
    let is_plain = name.starts_with(char::is_alphanumeric)
        && name.chars().all(|c| c.is_alphanumeric() || "@.-_:+".contains(c));
    let evidence = if is_reserved {
        "such names are for the cluster's own components"
    } else if !is_plain || name.len() > 64 {
        "a name has up to 64 letters, digits and `@.-_:+`, and starts with a letter or digit"
    } else {
        return Ok(());
    };
    Err(refusal(
        format!("`{}` cannot be a user's name", name.escape_debug()),
        evidence,
        "Choose another name.",
    ))
}

/// For a new kubeconfig: these are the names of those that keelson makes by itself.
pub fn check_is_personal(name: &str) -> Result<(), Failure> {
    if name == "break-glass" || name.starts_with("kube-admin") {
        let evidence = "the audit log and `--revoke` could not tell this person from the administrator";
        return Err(refusal(format!("the name {name} is taken"), evidence, "Choose another name."));
    }
    Ok(())
}

pub fn check_groups(groups: &[String]) -> Result<(), Failure> {
    match groups.iter().find(|group| group.trim().is_empty() || group.starts_with("system:")) {
        Some(group) => Err(refusal(
            format!("a user cannot be in the group `{}`", group.escape_debug()),
            "a group needs a name, and those that start with `system:` are the cluster's own",
            "For an administrator who can be revoked, give `--cluster-role cluster-admin`. Otherwise see `--break-glass`.",
        )),
        None if groups.len() > MOST_GROUPS => Err(refusal(
            format!("a user can be in at most {MOST_GROUPS} groups"),
            "they are all written into the certificate",
            "Give fewer, or let people log in through OIDC.",
        )),
        None => Ok(()),
    }
}

/// It lasts for `lifetime` seconds.
pub async fn admit(fleet: &Fleet, user: &User<'_>, lifetime: i64) -> Result<Secret, Failure> {
    if fleet.standing()?.revoked_users.contains_key(user.name) {
        return Err(refusal(
            format!("the user {} is revoked", user.name),
            "a new kubeconfig would be refused like the old ones",
            "Choose another name. After `keelson cert rotate --ca`, this one is free again.",
        ));
    } else if !fleet.cluster.api_server.rbac {
        return Err(refusal(
            "every user of this cluster is an administrator".to_owned(),
            "`authorization.mode` is none",
            "Set it to `rbac`, and run `keelson up`.",
        ));
    }
    if let Some(role) = user.cluster_role {
        bind(fleet, user.name, role).await?;
    }
    let holder = Request { more_groups: user.groups.to_vec(), ..Request::client(user.name, None) };
    kubeconfig::issue(fleet, &holder, lifetime).await
}

/// It works without any binding, and only its expiry or a new CA ends it.
pub async fn break_glass(fleet: &Fleet, lifetime: i64) -> Result<Secret, Failure> {
    kubeconfig::issue(fleet, &Request::client(BREAK_GLASS, Some(UNSTOPPABLE)), lifetime).await
}

/// The roll that follows is `up`'s, and leaves a new kubeconfig if the administrator's was revoked.
pub async fn revoke(fleet: &mut Fleet, user: &str, agreement: &Agreement<'_>) -> Result<(), Failure> {
    let state = fleet.standing()?;
    if user == "break-glass" {
        let evidence = "the API server asks no authorizer about its group";
        return Err(refusal(
            "a break-glass kubeconfig cannot be revoked".to_owned(),
            evidence,
            "Run `keelson cert rotate --ca`.",
        ));
    } else if state.revoked_users.contains_key(user) {
        let evidence = format!("the administrator is now {}", state.administrator());
        return Err(refusal(
            format!("the user {user} is revoked already"),
            &evidence,
            "If that command was cut off, `keelson up` finishes it.",
        ));
    }
    let rolled = Box::pin(up::up(fleet, &[Rotation::Revoke { user: user.to_owned() }], agreement)).await;
    if !fleet.standing()?.revoked_users.contains_key(user) {
        return rolled;
    }
    let unbind = async {
        let deleted = fleet
            .await_api()
            .await?
            .delete_object(Kind::CLUSTER_ROLE_BINDINGS.named(&binding_name(user)))
            .await;
        Ok(deleted.map_err(|error| error.finding("delete the user's binding"))?)
    };
    rolled.and(unbind.await)
}

fn binding_name(user: &str) -> String {
    format!("keelson:user:{user}")
}

async fn bind(fleet: &Fleet, user: &str, role: &str) -> Result<(), Failure> {
    let (api, name) = (fleet.await_api().await?, binding_name(user));
    let roles =
        api.objects(Kind::CLUSTER_ROLES).await.map_err(|error| error.finding("list the ClusterRoles"))?;
    if roles.iter().all(|it| it["metadata"]["name"] != role) {
        return Err(refusal(
            format!("the cluster has no ClusterRole `{}`", role.escape_debug()),
            "every cluster has view, edit, admin and cluster-admin",
            "Name one that `keelson kubectl get clusterroles` lists.",
        ));
    }
    // A binding's role cannot be changed.
    api.delete_object(Kind::CLUSTER_ROLE_BINDINGS.named(&name))
        .await
        .map_err(|error| error.finding("replace the user's binding"))?;
    let binding = ClusterRoleBinding {
        metadata: ObjectMeta { name: Some(name), ..Default::default() },
        role_ref: RoleRef { api_group: RBAC.into(), kind: "ClusterRole".into(), name: role.into() },
        subjects: Some(vec![Subject {
            api_group: Some(RBAC.into()),
            kind: "User".into(),
            name: user.into(),
            namespace: None,
        }]),
    };
    let created = kube::Api::all(api.client.clone()).create(&PostParams::default(), &binding).await;
    created.map(drop).map_err(|error| {
        Finding::error(Code::ApiRequestFailed, "cannot bind the user's role")
            .caused_by(&error)
            .remedy("Run the command again.")
            .into()
    })
}
