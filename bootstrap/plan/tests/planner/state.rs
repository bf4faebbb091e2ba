use std::collections::BTreeMap;

use keelson_core::{Code, Consent, Finding};
use keelson_pki::SystemKeys;
use keelson_plan::labels::Marks;
use keelson_plan::state::{Identity, Inputs, Issuer, Rotation};
use keelson_plan::{HostTraits, State, Tuning, Wanted, version};
use keelson_spec::{Cluster, Taint};

use crate::world::{ALL, CREATED, NOW, cluster, images, inputs};

fn state_of(cluster: &Cluster) -> State {
    CREATED.follow(&inputs(cluster, "1.33.4")).expect("a state")
}

fn render(cluster: &Cluster, state: &State) -> Wanted {
    let traits: BTreeMap<_, _> =
        cluster.nodes.iter().map(|node| (node.name.clone(), HostTraits::default())).collect();
    Wanted::render(cluster, state, &traits).expect("containers")
}

#[test]
fn every_format_opens_whole() {
    for frozen in [&include_bytes!("state-1.json")[..], include_bytes!("state-2.json")] {
        let state = State::parse(frozen).unwrap();
        let (stored, migrated): (serde_json::Value, _) =
            (serde_json::from_slice(frozen).unwrap(), serde_json::json!(state));
        for (field, value) in stored.as_object().unwrap().iter().filter(|(field, _)| *field != "format") {
            assert_eq!(&migrated[field], value, "{field}");
        }
        assert_eq!(State::parse(&state.to_bytes()).unwrap(), state);
        assert_eq!(state.format, 2);
        assert!(
            state.admin(Issuer::Kubernetes, &SystemKeys, NOW).is_ok()
                && state.leaf("n1", Identity::Etcd).is_some()
        );
    }
}

#[test]
fn a_newer_or_damaged_state_is_refused_without_quoting_it() {
    assert_eq!(State::parse(br#"{"format": 3}"#).unwrap_err().code.as_str(), "state-too-new");
    let damaged = State::parse(br#"{"format": 1, "generation": "hunter2"}"#).unwrap_err();
    assert!(damaged.code == Code::StateDamaged && !damaged.to_string().contains("hunter2"));
}

#[test]
fn keys_are_only_in_files_and_a_worker_gets_no_authoritys() {
    let file = cluster(&[(1, "controlplane, etcd"), (2, "worker")], "");
    let state = state_of(&file);
    let mut guarded = Issuer::ALL.map(|issuer| state.trust(issuer).signer.0.key.expose()).to_vec();
    guarded.extend([state.service_account.private.expose(), state.encryption_keys[0].secret.expose()]);
    for (name, node) in render(&file, &state).nodes {
        for container in node.containers.values() {
            let shown = format!("{container:?}");
            assert!(!shown.contains("PRIVATE KEY") && !guarded.iter().any(|key| shown.contains(key)));
            let holds =
                container.files.values().any(|text| guarded.iter().any(|key| text.expose().contains(key)));
            assert!(name == "n1" || !holds, "{}", container.component);
        }
    }
    assert!(!format!("{state:?}").contains("PRIVATE KEY"));
}

#[test]
fn certificates_are_renewed_in_the_last_fifth_of_their_life() {
    let file = cluster(&[(1, ALL)], "");
    let state = state_of(&file);
    let after_days =
        |days: i64| state.follow(&Inputs { now: NOW + days * 86_400, ..inputs(&file, "1.33.4") }).unwrap();
    assert_eq!(after_days(1400), state);
    let renewed = after_days(1500);
    assert!(
        state
            .leaves
            .iter()
            .all(|(name, old)| renewed.leaves[name].certificate.not_after > old.certificate.not_after)
    );
    assert_eq!((renewed.generation, &renewed.etcd_ca), (state.generation + 1, &state.etcd_ca));
}

#[test]
fn in_a_rotation_each_phase_accepts_what_the_one_before_and_after_it_use() {
    let file = cluster(&[(1, ALL)], "");
    let mut phases = vec![state_of(&file)];
    let mut state = phases[0].clone();
    state.begin(&Rotation::Ca, &file, &SystemKeys, NOW).unwrap();
    state.begin(&Rotation::EncryptionKey, &file, &SystemKeys, NOW).unwrap();
    state.begin(&Rotation::ServiceAccountKey, &file, &SystemKeys, NOW).unwrap();
    for _ in 0..3 {
        phases.push(state.clone());
        state.advance(&file, &SystemKeys, NOW).unwrap();
    }
    for (a, b) in phases.windows(2).flat_map(|pair| [(&pair[0], &pair[1]), (&pair[1], &pair[0])]) {
        assert!(
            Issuer::ALL
                .iter()
                .all(|issuer| a.trust(*issuer).bundle().contains(&b.trust(*issuer).signer.0.pem))
        );
        assert!(a.encryption_keys.contains(&b.encryption_keys[0]));
        assert!(a.token_verifiers().any(|public| public == b.service_account.public));
    }
    assert_eq!(state, phases[3]);
    assert!(state.token_verifiers().all(|public| public != phases[0].service_account.public));
    assert!(state.has_same_origin(&phases[0]) && phases[0].has_same_origin(&state));
    assert!(!state.kubernetes_ca.bundle().contains(&phases[0].kubernetes_ca.signer.0.pem));
    assert!(!state.encryption_keys.contains(&phases[0].encryption_keys[0]));
    assert!(
        state.leaves.iter().all(|(name, leaf)| leaf.issuer_serial != phases[0].leaves[name].issuer_serial)
    );
}

#[test]
fn tuning_follows_a_slow_disk_up_and_never_back_and_yields_to_the_user() {
    let file = cluster(&[(1, ALL)], "");
    let slow = state_of(&file).follow(&Inputs { tuning: Tuning::Slow, ..inputs(&file, "1.33.4") }).unwrap();
    assert_eq!(slow.follow(&inputs(&file, "1.33.4")).unwrap(), slow);
    let flag = |file: &Cluster, component, name| {
        render(file, &slow).nodes["n1"].containers[&component].flag(name).map(str::to_owned)
    };
    use keelson_plan::Component::{Etcd, Scheduler};
    assert_eq!(flag(&file, Etcd, "election-timeout").unwrap(), "5000");
    assert_eq!(flag(&file, Scheduler, "leader-elect-lease-duration").unwrap(), "60s");
    let own = cluster(&[(1, ALL)], "services: {etcd: {extra_args: {election-timeout: 1500}}}");
    assert_eq!(
        [flag(&own, Etcd, "election-timeout"), flag(&own, Etcd, "heartbeat-interval")].map(Option::unwrap),
        ["1500", "300"]
    );
}

#[test]
fn a_standing_cluster_keeps_its_version_and_moves_one_minor_at_a_time() {
    let file = cluster(&[(1, ALL)], "");
    let state = state_of(&file);
    let at_hand = ["1.35.0", "1.34.3", "1.32.1"].map(images);
    let choose = |asked: Option<&str>, state| {
        version::choose(asked.map(|it| it.parse().unwrap()), state, &at_hand)
            .map(|it| it.kubernetes.to_string())
            .map_err(|it: Finding| it.code.as_str())
    };
    assert_eq!(choose(None, None).unwrap(), "1.35.0");
    assert_eq!(choose(None, Some(&state)).unwrap(), "1.33.4");
    assert_eq!(choose(Some("1.34"), Some(&state)).unwrap(), "1.34.3");
    assert_eq!(choose(Some("1.35"), Some(&state)), Err("version-skew"));
    assert_eq!(choose(Some("1.32"), Some(&state)), Err("version-skew"));
    assert_eq!(choose(Some("1.34.9"), Some(&state)), Err("version-not-at-hand"));
    let unfinished = state.follow(&inputs(&file, "1.34.3")).unwrap();
    assert_eq!(
        state.consents_for(&unfinished),
        [Consent::ChangeVersion { from: "1.33.4".into(), to: "1.34.3".into() }]
    );
    assert_eq!(choose(Some("1.33.4"), Some(&unfinished)).unwrap(), "1.33.4");
    assert_eq!(choose(Some("1.35"), Some(&unfinished)), Err("version-skew"));
}

#[test]
fn changes_that_would_break_or_wipe_a_cluster_are_refused_or_need_consent() {
    let state = state_of(&cluster(&[(1, ALL)], ""));
    let follow = |file: &Cluster| state.follow(&inputs(file, "1.33.4"));
    let moved = cluster(&[(1, ALL)], "services: {kube-controller: {cluster_cidr: 10.9.0.0/16}}");
    assert_eq!(follow(&moved).unwrap_err().code.as_str(), "setting-is-fixed");
    let mut renamed = cluster(&[(1, ALL)], "");
    renamed.nodes[0].name = "other".into();
    assert_eq!(follow(&renamed).unwrap_err().code.as_str(), "node-renamed");
    let no_backups = follow(&cluster(&[(1, ALL)], "services: {etcd: {snapshot: false}}")).unwrap();
    assert_eq!(
        state.consents_for(&no_backups),
        [Consent::StopSnapshots { store: "/var/lib/keelson/snapshots".into() }]
    );
}

#[test]
fn labels_and_taints_follow_the_file_and_leave_others_alone() {
    let taint = |key: &str| Taint { key: key.into(), value: String::new(), effect: "NoSchedule".into() };
    let mut node = cluster(&[(1, ALL)], "").nodes.remove(0);
    let plain = Marks::wanted(&node);
    node.labels.insert("ours".into(), "1".into());
    node.taints.push(taint("ours"));
    let mut found = Marks::wanted(&node);
    found.labels.insert("theirs".into(), "1".into());
    found.taints.insert(taint("theirs"));
    assert_eq!(found.following(&Marks::wanted(&node)), found);
    let next = found.following(&plain);
    assert!(next.labels.contains_key("theirs") && !next.labels.contains_key("ours"));
    assert_eq!(Vec::from_iter(next.taints), [taint("theirs")]);
}

#[test]
fn the_users_admission_plugins_add_to_ours() {
    for (args, enabled) in [
        ("enable-admission-plugins: Priority", "NodeRestriction,Priority"),
        ("enable-admission-plugins: 'Priority,NodeRestriction'", "Priority,NodeRestriction"),
        ("disable-admission-plugins: NodeRestriction", ""),
    ] {
        let file = cluster(&[(1, ALL)], &format!("services: {{kube-api: {{extra_args: {{{args}}}}}}}"));
        let api =
            &render(&file, &state_of(&file)).nodes["n1"].containers[&keelson_plan::Component::ApiServer];
        assert_eq!(api.flag("enable-admission-plugins"), Some(enabled));
    }
}

#[test]
fn a_lost_holders_keys_are_named_until_each_is_retired() {
    let (before, after) = (cluster(&[(1, ALL), (2, ALL), (3, "worker")], ""), cluster(&[(1, ALL)], ""));
    let mut state = state_of(&before).follow(&inputs(&after, "1.33.4")).unwrap();
    state.forget_departed(&after);
    let told = |state: &State| {
        let brief = |it: Finding| format!("{} {}", it.host.unwrap(), it.remedy.split('`').nth(1).unwrap());
        state.exposed_keys().into_iter().map(brief).collect::<Vec<_>>()
    };
    let finish = |state: &mut State| (0..2).for_each(|_| state.advance(&after, &SystemKeys, NOW).unwrap());
    assert_eq!(told(&state), ["n2 keelson cert rotate --ca --service-account-key --encryption-key"]);
    state.begin(&Rotation::Ca, &after, &SystemKeys, NOW).unwrap();
    assert_eq!(told(&state).len(), 1);
    finish(&mut state);
    assert_eq!(told(&state), ["n2 keelson cert rotate --service-account-key --encryption-key"]);
    state.begin(&Rotation::ServiceAccountKey, &after, &SystemKeys, NOW).unwrap();
    state.begin(&Rotation::EncryptionKey, &after, &SystemKeys, NOW).unwrap();
    finish(&mut state);
    state.forget_former_holders(|_, _| false);
    assert!(state.former_holders.is_empty() && told(&state).is_empty());
}

#[test]
fn a_new_node_in_the_pod_range_is_refused_and_a_standing_one_stays() {
    let file = cluster(&[(1, ALL), (2, "worker")], "");
    let mut astray = inputs(&file, "1.33.4");
    astray.addresses.insert("n2".into(), "10.42.0.9".parse().unwrap());
    assert_eq!(CREATED.follow(&astray).unwrap_err().code.as_str(), "config-node-in-range");
    let mut standing = state_of(&file);
    assert_eq!(standing.follow(&astray).unwrap_err().code.as_str(), "config-node-in-range");
    standing.nodes.get_mut("n2").unwrap().cluster_address = astray.addresses["n2"];
    assert!(standing.follow(&astray).is_ok());
}

#[test]
fn anonymous_callers_get_the_health_paths_or_nothing_unless_the_file_decides() {
    let flags = |args: &str| {
        let file = cluster(&[(1, ALL)], &format!("services: {{kube-api: {{extra_args: {{{args}}}}}}}"));
        let wanted = render(&file, &state_of(&file));
        let api = &wanted.nodes["n1"].containers[&keelson_plan::Component::ApiServer];
        (api.files.contains_key("authentication.json"), api.flag("anonymous-auth").map(str::to_owned))
    };
    assert_eq!(flags(""), (true, None));
    assert_eq!(flags("oidc-client-id: a"), (false, Some("false".into())));
    assert_eq!(flags("anonymous-auth: true"), (false, Some("true".into())));
    assert_eq!(flags("authentication-config: /etc/own.yaml"), (false, None));
}

#[test]
fn another_domain_needs_consent_once_the_cluster_is_established() {
    let state = state_of(&cluster(&[(1, ALL)], ""));
    let renamed = cluster(&[(1, ALL)], "services: {kubelet: {cluster_domain: corp.test}}");
    let consents = |state: &State| state.consents_for(&state.follow(&inputs(&renamed, "1.33.4")).unwrap());
    assert_eq!(consents(&State { established: false, ..state.clone() }), []);
    assert_eq!(
        consents(&state.once_established()),
        [Consent::ChangeDnsDomain { from: "cluster.local".into(), to: "corp.test".into() }]
    );
}

#[test]
fn a_revocation_ends_only_with_the_last_ca_that_may_have_signed_for_the_user() {
    let file = cluster(&[(1, ALL)], "");
    let mut state = state_of(&file);
    let revoke = |user: &str| Rotation::Revoke { user: user.into() };
    for rotation in [revoke("kube-admin"), Rotation::Ca] {
        state.begin(&rotation, &file, &SystemKeys, NOW).unwrap();
    }
    assert_eq!(state.administrator(), "kube-admin-2");
    state.advance(&file, &SystemKeys, NOW).unwrap();
    state.begin(&revoke("alice"), &file, &SystemKeys, NOW).unwrap();
    state.advance(&file, &SystemKeys, NOW).unwrap();
    assert_eq!(
        (state.ca_rotation, Vec::from_iter(state.revoked_users.into_keys())),
        (None, vec!["alice".to_owned()])
    );
}
