use super::*;

const REAL_KEY: &str = "real";

/// Of the cluster `a`, which `holders` hold.
fn state(generation: u64, holders: &str) -> State {
    let mut state = State::parse(include_bytes!("../../../../plan/tests/planner/state-1.json")).unwrap();
    let holder = state.nodes["n1"].clone();
    state.nodes = holders.split(' ').map(|name| (name.to_owned(), holder.clone())).collect();
    state.recovery.mac_key = Secret::new(REAL_KEY);
    State { cluster_id: "a".into(), generation, ..state }
}

/// What a host that never held the state can make up.
fn forged(holders: &str) -> State {
    let mut state = state(100, holders);
    state.recovery.mac_key = Secret::new("guessed");
    state
}

fn of_other_cluster(holders: &str) -> State {
    State { cluster_id: "b".into(), ..forged(holders) }
}

/// The hosts `n0`, `n1` and so on. The file names the first `holders` of them as such, and `n0` is this one.
fn hosts<const N: usize>(holders: usize, states: [Option<State>; N]) -> Vec<Holding> {
    let holding = |(index, state)| Holding {
        node: format!("n{index}"),
        is_local: index == 0,
        reserved: 0,
        should_hold: index < holders,
        state,
        unreadable: None,
        changed_host_keys: BTreeSet::new(),
        containers: Vec::new(),
        foreign_files: Vec::new(),
    };
    states.into_iter().enumerate().map(holding).collect()
}

/// The generation that is believed, or the refusals.
fn verdict_as(cluster_name: &str, hosts: &[Holding], mac_key: Option<&str>) -> Result<Option<u64>, String> {
    let holders = hosts.iter().filter(|host| host.should_hold).count();
    let claim = Claim {
        cluster_name,
        mac_key: mac_key.map(Secret::new),
        holders,
        takes_orphans: false,
        takes_rke: false,
    };
    let brief = |finding: Finding| format!("{} {}", finding.code.as_str(), finding.host.unwrap_or_default());
    let refusals = |all: Vec<Finding>| all.into_iter().map(brief).collect::<String>().trim().to_owned();
    judge(hosts, &claim).map(|ours| ours.map(|state| state.generation)).map_err(refusals)
}

fn verdict(hosts: &[Holding], mac_key: Option<&str>) -> Result<Option<u64>, String> {
    verdict_as("local", hosts, mac_key)
}

#[test]
fn the_highest_generation_of_our_cluster_wins() {
    let copy = |generation| Some(state(generation, "n0 n1 n2"));
    assert_eq!(verdict(&hosts(3, [None, None, None]), None), Ok(None));
    assert_eq!(verdict(&hosts(3, [copy(4), None, None]), None), Ok(Some(4)));
    assert_eq!(verdict(&hosts(3, [None, copy(4), copy(5)]), None), Ok(Some(5)));
    assert_eq!(verdict(&hosts(3, [None, None, copy(1)]), Some(REAL_KEY)), Ok(Some(1)));
}

#[test]
fn another_cluster_is_not_adopted_for_having_the_same_name() {
    let foreign = |host: &str| Err(format!("foreign-cluster {host}"));
    let ours = || Some(state(1, "n0"));
    assert_eq!(verdict(&hosts(3, [None, None, Some(of_other_cluster("n2"))]), None), foreign("n2"));
    assert_eq!(verdict(&hosts(3, [ours(), Some(of_other_cluster("n1")), None]), None), foreign("n1"));
    assert_eq!(verdict_as("other", &hosts(3, [ours(), None, None]), None), foreign("n0"));
}

#[test]
fn a_workers_copy_is_never_believed() {
    for planted in [state(100, "n0"), state(100, "n0 n1"), state(100, "n1"), forged("n1")] {
        for key in [None, Some(REAL_KEY)] {
            assert_eq!(verdict(&hosts(1, [Some(state(6, "n0")), Some(planted.clone())]), key), Ok(Some(6)));
        }
    }
    // Nor does it become the state of a new cluster.
    assert_eq!(verdict(&hosts(1, [None, Some(forged("n0 n1"))]), None), Err("foreign-cluster n1".into()));
}

#[test]
fn a_worker_gains_no_voice_by_being_promoted_in_the_file() {
    let promoted = |planted| hosts(2, [Some(state(6, "n0")), Some(planted)]);
    assert_eq!(verdict(&promoted(state(100, "n0 n1")), None), Ok(Some(6)));
    assert_eq!(verdict(&promoted(forged("n1")), Some(REAL_KEY)), Ok(Some(6)));
    assert_eq!(verdict(&promoted(forged("n1")), None), Err("state-conflict".into()));
}

#[test]
fn a_workers_unreadable_copy_blocks_nothing_and_a_holders_newer_format_does() {
    let mut hosts = hosts(2, [Some(state(6, "n0")), None]);
    hosts[1].unreadable = State::parse(br#"{"format": 99}"#).err();
    assert_eq!(verdict(&hosts, None), Ok(Some(6)));
    hosts[0].state = Some(state(6, "n0 n1"));
    assert_eq!(verdict(&hosts, None), Err("state-too-new".into()));
}

#[test]
fn belief_passes_from_a_stale_holder_to_those_that_joined_while_it_was_away() {
    let (stale, joined) = (state(3, "n0 n1"), state(5, "n0 n1 n2"));
    let copies = [Some(stale.clone()), Some(joined.clone()), Some(state(6, "n0 n1 n2"))];
    assert_eq!(verdict(&hosts(3, copies), None), Ok(Some(6)));
    // Without the host that could vouch for the newcomer, the stale copy is not taken for the newest either.
    assert_eq!(verdict(&hosts(3, [Some(stale), None, Some(joined)]), None), Err("state-conflict".into()));
}

#[test]
fn a_host_with_another_ssh_key_does_not_vouch_for_itself() {
    let honest = || Some(state(6, "n0 n1 n2"));
    let mut hosts = hosts(3, [honest(), honest(), Some(state(100, "n0 n1 n2"))]);
    hosts[..2].iter_mut().for_each(|host| host.changed_host_keys = ["n2".to_owned()].into());
    assert_eq!(verdict(&hosts, None), Ok(Some(6)));
}

#[test]
fn holders_that_the_file_demotes_all_at_once_are_believed_with_the_recovery_key() {
    let mut hosts = hosts(1, [None, Some(state(6, "n1"))]);
    assert_eq!(verdict(&hosts, Some(REAL_KEY)), Ok(Some(6)));
    // A control plane that has lost its copy is no new host.
    hosts[0].containers.push(Listed { name: Component::Etcd.container_name(), ..Listed::default() });
    assert_eq!(verdict(&hosts, Some(REAL_KEY)), Err("foreign-cluster n1".into()));
}
