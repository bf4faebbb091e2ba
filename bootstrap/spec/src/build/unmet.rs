//! RKE's keys that ask for protection which keelson does not give.

use crate::cursor::At;
use crate::protection::ENCRYPTED_TRAFFIC;
use crate::report::{Edit, Report};

struct Unmet {
    path: &'static str,
    what: &'static str,
    why: &'static str,
}

const UNMET: [Unmet; 4] = [
    Unmet {
        path: "network.weave_network_provider.password",
        what: ENCRYPTED_TRAFFIC,
        why: "The built-in network does not encrypt. For that, set `plugin: none` and bring a network addon.",
    },
    Unmet {
        path: "rotate_encryption_key",
        what: "a new key for Secrets",
        why: "`up` rotates no key. Run `keelson cert rotate --encryption-key`.",
    },
    Unmet {
        path: "rotate_certificates",
        what: "new certificates",
        why: "`up` does not rotate on request. Run `keelson cert rotate`.",
    },
    Unmet {
        path: "restore.restore",
        what: "a snapshot's data",
        why: "`up` restores nothing. Run `keelson snapshot restore`.",
    },
];

pub(super) fn refuse(root: &At, report: &mut Report) {
    for Unmet { path, what, why } in UNMET {
        let at = root.get(path);
        if at.is_set() && !at.is_faulty() {
            report.give_up(&at, Edit::Remove, what, why);
        }
    }
}
