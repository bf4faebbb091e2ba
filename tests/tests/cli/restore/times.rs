//! What a time means, also in stores that an earlier keelson has dated and named badly.

use std::fs;
use std::path::Path;

use keelson_tests::run;

use super::{Desk, files_under};

impl Desk {
    /// With one of the stores under `format-1`.
    fn with_store(name: &str) -> Self {
        let desk = Self::new();
        let store = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/restore/format-1").join(name);
        for file in files_under(&store) {
            let copy = desk.path("backups").join(file.strip_prefix(&store).unwrap());
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::copy(&file, copy).unwrap();
        }
        desk
    }
}

#[tokio::test]
async fn a_takeover_is_listed_as_one_window_and_restored_across() {
    let desk = Desk::with_store("takeover");
    let list = desk.list();
    assert_eq!(list["gaps"], serde_json::json!([]));
    let [window] = list["windows"].as_array().unwrap().as_slice() else { panic!("{list}") };
    assert_eq!([&window["first_revision"], &window["last_revision"]], [2, 5]);
    let restored = desk.restore("20261231T062031Z-scheduled-7bcc8fd4-1aa5 --at end").await;
    let keys: Vec<_> = restored.dump(0).await.into_iter().map(|entry| entry.0).collect();
    assert_eq!(keys, ["first", "k1", "k2", "k3"].map(str::as_bytes));
}

/// In this store `precious` is deleted by revision 4, at 06:20:28.065. The manual snapshot of that revision is
/// dated 06:20:25.080, because its connection stalled.
#[tokio::test]
async fn a_time_holds_no_later_write_though_a_snapshot_is_dated_too_early() {
    let (desk, manual) = (Desk::with_store("early"), "20261231T062025Z-manual-f4dbb4d4-8ef0");
    let restored = desk.restore("latest --at 2026-12-31T06:20:27Z").await;
    let keys: Vec<_> = restored.dump(0).await.into_iter().map(|entry| entry.0).collect();
    assert_eq!(keys, ["other", "precious"].map(str::as_bytes));
    desk.refuses(&format!("{manual} --at 2026-12-31T06:20:27Z"), "outside-window");
    let (outcome, _) = desk.try_restore(&format!("{manual} --at 2026-12-31T06:20:29Z"));
    assert_eq!(outcome.exits(0).json()["revision"], 4);
    // No log says when the first snapshot was really taken.
    desk.refuses("latest --at 2026-12-31T06:20:22Z", "changes-untimed");
}

#[test]
fn times_are_taken_as_people_type_and_paste_them() {
    let desk = Desk::with_store("early");
    let at = |time: &str| {
        let words = "snapshot restore latest --from backups --data-dir new --dry-run --output=json --at";
        run(desk.command(words).arg(time))
    };
    for time in [
        "2026-12-31 06:20:27 UTC",
        "2026-12-31 07:20:27 +0100",
        "2026-12-31T07:20:27[Europe/Berlin]",
        "Thu Dec 31 06:20:27 UTC 2026",
        "1798698027",
    ] {
        assert_eq!(at(time).exits(0).json()["revision"], 3, "{time}");
    }
    assert_eq!(at("now").exits(0).json()["revision"], 5);
    at("2000 weeks ago").exits(1).finding("outside-window");
    at("Thu Dec 31 06:20:27 CST 2026").exits(2).mentions("CST does not tell the zone");
}
