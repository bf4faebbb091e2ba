use std::time::{Duration, Instant};

use keelson_spec::{MAX_FILE_BYTES, migrate};

use crate::{ONE_NODE, at_hand, only, read, with};

#[track_caller]
fn refused_at_once(file: String, code: &str) {
    let start = Instant::now();
    let reading = read(file);
    assert_eq!(reading.findings.iter().map(|finding| finding.code.as_str()).collect::<Vec<_>>(), [code]);
    assert!(reading.cluster.is_none());
    // Milliseconds on an idle machine. Writing any of these files out would take minutes.
    assert!(start.elapsed() < Duration::from_secs(2), "{:?}", start.elapsed());
}

#[test]
fn a_file_over_the_limit_is_refused() {
    refused_at_once(
        ONE_NODE.to_owned() + &"#".repeat(MAX_FILE_BYTES + 1 - ONE_NODE.len()),
        "config-too-large",
    );
}

#[test]
fn nesting_stops_at_64_levels() {
    let nested =
        |levels: usize| with(&format!("x-deep: {}{}", "[".repeat(levels - 1), "]".repeat(levels - 1)));
    assert_eq!(read(nested(64)).findings, []);
    only(nested(65), "config-too-deep", 3);
    refused_at_once(nested(100_000), "config-too-deep");
    refused_at_once(with(&format!("x-deep:\n  {}a", "- ".repeat(100_000))), "config-too-deep");
    let chain: String = (1..100).map(|n| format!("x-{n}: &a{n} [*a{}]\n", n - 1)).collect();
    refused_at_once(with(&format!("x-0: &a0 []\n{chain}")), "config-too-deep");
    refused_at_once(with("x-loop: &a [*a]"), "config-too-deep");
}

#[test]
fn an_alias_bomb_is_refused() {
    let level = |n: usize| format!("x-{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(", "));
    refused_at_once(
        with(&format!("x-0: &a0 ha\n{}", (1..12).map(level).collect::<String>())),
        "config-too-large",
    );
    let wide = format!("x-0: &a0 {}\naddons_include: [{}]", "h".repeat(100_000), "*a0, ".repeat(1000));
    refused_at_once(with(&wide), "config-too-large");
}

#[test]
fn a_thousand_nodes_may_share_one_anchor() {
    let node = |n: usize| format!("  - {{<<: *worker, address: 172.16.{}.{}}}\n", n / 250, n % 250 + 1);
    let file = format!(
        "x-worker: &worker {{user: admin, port: '22', role: [worker], colour: blue}}\n\
         services: {{kube-controller: {{cluster_cidr: 10.128.0.0/14}}}}\n{ONE_NODE}{}",
        (0..999).map(node).collect::<String>()
    );
    only(&file, "config-unknown-key", 1);
    let migration = migrate(file.as_bytes(), &at_hand()).unwrap();
    assert_eq!(read(migration.text.expose()).cluster.unwrap().nodes.len(), 1000);
    assert!(migration.changes.len() < 5, "{:?}", migration.changes);
}

#[test]
fn a_flood_of_findings_is_cut_short_and_hides_no_error() {
    let flood: String = (0..1100).map(|n| format!("z{n}: 1\n")).collect();
    let reading = read(with(&format!("{flood}prefix_path: relative")));
    assert!(reading.cluster.is_none());
    let last: Vec<_> = reading.findings[1000..].iter().map(|finding| finding.code.as_str()).collect();
    assert_eq!(last, ["config-too-many-findings", "config-invalid-value"]);
}
