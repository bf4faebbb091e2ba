//! Seeded, so that a failure comes back on every run. `PROPTEST_CASES` asks for a longer search.

use keelson_spec::{migrate, without_credentials};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::{FULL, WIZARD, at_hand, cluster, read, with};

const VALUES: &[&str] = &[
    "",
    "0",
    "-1",
    "1",
    "true",
    "no",
    "null",
    "[]",
    "{}",
    "[[]]",
    "[a, {b: c}]",
    "{a: [b]}",
    "&a x",
    "*a",
    "|",
    "'",
    "none",
    "4294967296",
    "2147483647",
    "99999999999d",
    "1ns",
    "0.0.0.0/0",
    "255.255.255.255/32",
    "10.0.0.0/8",
    "::1",
    "é",
    "“”",
    "{{ a }}",
    "<a",
    "a@b",
    "/",
    "100%",
    "external",
    "calico",
    "\"\\0\"",
    "!!binary x",
    "? a",
];

fn config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..ProptestConfig::default() }
}

/// A sample file with some lines dropped, moved, re-indented or given another value.
fn edited_file() -> impl Strategy<Value = String> {
    let edits = prop::collection::vec((any::<Index>(), any::<Index>(), 0..8, select(VALUES)), 0..4);
    (select(&[FULL, WIZARD][..]), edits).prop_map(|(file, edits)| {
        let mut lines: Vec<_> = file.lines().map(str::to_owned).collect();
        for (place, other, edit, value) in edits {
            let (place, other) = (place.index(lines.len()), other.index(lines.len()));
            match edit {
                0 | 1 => lines[place].clear(),
                2 => lines.swap(place, other),
                3 => lines[place] = lines[place].replacen("  ", "", 1),
                _ => lines[place] = format!("{}: {value}", lines[place].split(':').next().unwrap()),
            }
        }
        lines.join("\n")
    })
}

fn check_everything(bytes: &[u8]) {
    let reading = read(bytes);
    assert_eq!(reading.cluster.is_none(), reading.findings.iter().any(|finding| finding.is_error()));
    for finding in &reading.findings {
        assert!(
            finding.line.is_some() && !finding.evidence.is_empty() && !finding.remedy.is_empty(),
            "{finding}"
        );
    }
    if reading.cluster.is_some() {
        cluster(without_credentials(bytes).unwrap());
    }
    let Ok(first) = migrate(bytes, &at_hand()) else { return assert!(reading.cluster.is_none()) };
    let migrated = cluster(first.text.expose());
    assert!(reading.cluster.is_none_or(|original| original == migrated));
    let second = migrate(first.text.expose().as_bytes(), &at_hand()).unwrap();
    assert_eq!((second.text.expose(), &second.changes[..]), (first.text.expose(), &[][..]));
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn no_bytes_panic(bytes in prop::collection::vec(any::<u8>(), 0..200)) {
        check_everything(&bytes);
    }

    #[test]
    fn no_yaml_punctuation_panics(text in r#"(nodes|role|a|<<|: |- |[-:?,&*!|>'"%@#\[\]{} \t\né“])*"#) {
        check_everything(text.as_bytes());
        check_everything(with(&text).as_bytes());
    }

    #[test]
    fn an_edited_file_migrates_once_and_keeps_its_meaning(file in edited_file()) {
        check_everything(file.as_bytes());
    }

    #[test]
    fn any_text_survives_being_written(text in r#"(yes|null|1e3|---|[-:?,&*!|>'"%@#\[\]{} \t\n\r\\a0~é\x01\x7f\u{85}\u{2028}\u{feff}]){0,8}"#) {
        let policy = json!({"rules": [{&text: [&text, &text], "key": &text}]});
        let api = json!({"extra_args": {"flag": &text}, "audit_log": {"configuration": {"policy": policy}}});
        let escape = |c: char| if (' '..='~').contains(&c) { c.to_string() } else { format!("\\u{:04x}", u32::from(c)) };
        let api: String = api.to_string().chars().map(escape).collect();
        let file = with(&format!("services: {{kube-api: {api}}}"));
        prop_assert_eq!(&cluster(&file).api_server.extras.args["flag"], &text);
        check_everything(file.as_bytes());
    }
}
