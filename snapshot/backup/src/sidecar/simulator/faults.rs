//! What can go wrong, and which of it a seed chooses.

use super::world::{BUCKET, DIRECTORY, Trouble};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// For so many milliseconds.
    Suffer(Trouble, i64),
    /// The host's sidecars are killed, and one starts after so many milliseconds.
    Kill(usize, i64),
    /// The same, by a signal.
    Stop(usize, i64),
    /// A second sidecar starts on the host.
    Double(usize),
    /// The host's clock is wrong by so many milliseconds until all is mended.
    SetClock(usize, i64),
    LoseObject(usize),
    Elect,
    /// At so many revisions before the last.
    Compact(i64),
    /// The watches miss a put and a delete in one revision, and etcd compacts at it.
    CompactUnderWatch,
    Wipe,
    /// A wipe, and then all the same writes, with one more key in the first.
    WipeAndRepeat,
    /// To a snapshot, under the same cluster ID and without a bump.
    RollBack,
    /// As keelson does it, with a new cluster ID and a bump.
    Restore,
}

impl Fault {
    pub fn starts_a_history(self) -> bool {
        matches!(self, Fault::Wipe | Fault::WipeAndRepeat | Fault::RollBack | Fault::Restore)
    }

    pub fn is_of_the_bucket(self) -> bool {
        use Trouble::*;
        matches!(self, Fault::Suffer(Hangs(BUCKET) | Refuses(BUCKET) | Full(BUCKET) | NoRouteToBucket(_), _))
    }
}

#[derive(Debug)]
pub struct Plan {
    pub hosts: usize,
    /// Each at its tick.
    pub faults: Vec<(u32, Fault)>,
    /// Whether the bucket must stay within 5 s.
    pub is_mild: bool,
}

impl Plan {
    pub fn draw() -> Self {
        let hosts = pick([1, 1, 2, 2, 3]);
        // The first snapshot is stored by tick 8, and the first is pruned near tick 64. Late faults take longer to play.
        let ticks = if fastrand::u8(..8) == 0 { 48..100 } else { 8..40 };
        let tick = || fastrand::u32(ticks.clone());
        match fastrand::u8(..20) {
            0 => Self { hosts, faults: vec![(tick(), Fault::WipeAndRepeat)], is_mild: false },
            1..6 => Self { hosts, faults: vec![(tick(), mild(hosts))], is_mild: true },
            _ => Self {
                hosts,
                faults: (0..fastrand::u8(1..5)).map(|_| (tick(), any(hosts))).collect(),
                is_mild: false,
            },
        }
    }
}

fn pick<T: Copy, const N: usize>(choices: [T; N]) -> T {
    choices[fastrand::usize(..N)]
}

/// It leaves etcd its quorum, and one sidecar its way to the bucket.
fn mild(hosts: usize) -> Fault {
    let host = fastrand::usize(..hosts);
    if hosts == 1 || fastrand::u8(..4) == 0 {
        return pick([
            Fault::Kill(host, 0),
            Fault::Stop(host, 0),
            Fault::Elect,
            Fault::Suffer(Trouble::HangsOnce, 5000),
        ]);
    }
    let troubles = [
        Trouble::Frozen(host),
        Trouble::MemberDown(host),
        Trouble::MemberFrozen(host),
        Trouble::NoRouteToBucket(host),
    ];
    pick([Fault::Kill(host, 7000), Fault::Suffer(pick(troubles), 7000), Fault::Suffer(pick(troubles), 7000)])
}

fn any(hosts: usize) -> Fault {
    let (host, millis) = (fastrand::usize(..hosts), pick([300, 300, 2000, 2000, 2000, 6000, 6000, 24_000]));
    let store = pick([BUCKET, BUCKET, DIRECTORY]);
    let suffer = |trouble| Fault::Suffer(trouble, millis);
    pick([
        suffer(Trouble::Frozen(host)),
        suffer(Trouble::MemberDown(host)),
        suffer(Trouble::MemberFrozen(host)),
        suffer(Trouble::WatchLags(host)),
        suffer(Trouble::SlowLeases(host)),
        suffer(Trouble::NoRouteToBucket(host)),
        suffer(Trouble::Hangs(store)),
        suffer(Trouble::HangsOnce),
        suffer(Trouble::Refuses(store)),
        suffer(Trouble::Full(store)),
        suffer(Trouble::LosesAnswers(store)),
        suffer(Trouble::CutsListings(store)),
        suffer(Trouble::ShortensListings(store)),
        Fault::Kill(host, millis),
        Fault::Stop(host, millis),
        Fault::Double(host),
        Fault::SetClock(host, pick([2000, 60_000, 3_600_000]) * pick([-1, 1])),
        Fault::LoseObject(store),
        Fault::Elect,
        Fault::Compact(fastrand::i64(0..6)),
        Fault::CompactUnderWatch,
        Fault::Wipe,
        Fault::RollBack,
        Fault::Restore,
    ])
}
