//! Takes secrets out of text: those that are known, and whatever is shaped like one. Pure.

use keelson_spec::Cluster;

const REMOVED: &str = "<removed>";
/// A value follows a name that ends in one of these.
const SECRET_NAMES: [&str; 9] = [
    "password",
    "passphrase",
    "secret",
    "token",
    "credentials",
    "access_key",
    "secret_key",
    "apikey",
    "key-data",
];
/// Shorter ones are in every text by chance. Their places in the settings are blanked all the same.
const SHORTEST: usize = 6;

pub(super) struct Scrubber {
    /// Longest first, since one may hold another.
    known: Vec<String>,
}

impl Scrubber {
    pub fn new(known: impl IntoIterator<Item = String>) -> Self {
        let mut known: Vec<_> = known.into_iter().filter(|secret| secret.len() >= SHORTEST).collect();
        known.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self { known }
    }

    pub fn scrub(&self, text: &str) -> String {
        let text = self.known.iter().fold(text.to_owned(), |text, secret| text.replace(secret, REMOVED));
        // The same bytes at the same places, for searching.
        let lower = text.to_ascii_lowercase();
        let mut spans = shapes(&lower);
        spans.sort_unstable();
        let (mut clean, mut done) = (String::new(), 0);
        for (start, end) in spans.into_iter().filter(|(start, end)| start < end) {
            if start >= done {
                clean.extend([&text[done..start], REMOVED]);
            }
            done = done.max(end);
        }
        clean + &text[done..]
    }
}

fn shapes(text: &str) -> Vec<(usize, usize)> {
    let after = |mark: &'static str| text.match_indices(mark).map(move |(at, _)| at + mark.len());
    let until = |from: usize, ends: fn(char) -> bool| {
        text[from..].find(ends).map_or(text.len(), |length| from + length)
    };
    let word = |from| (from, until(from, |c| c.is_whitespace() || "\"'\\,&".contains(c)));
    let mut spans = Vec::new();
    // From a BEGIN line to the dashes of its END line, or to the end of a log that was cut.
    let beginnings = after("private key-----")
        .filter(|at| text[..*at].rsplit("-----").nth(1).is_some_and(|line| line.starts_with("begin")));
    spans.extend(
        beginnings.map(|from| (from, text[from..].find("-----").map_or(text.len(), |length| from + length))),
    );
    spans.extend(
        after("age-secret-key-").chain(after("bearer ")).chain(after("authorization: basic ")).map(word),
    );
    // A JSON web token.
    spans.extend(
        text.match_indices("eyj")
            .map(|(at, _)| word(at))
            .filter(|(from, to)| text[*from..*to].matches('.').count() >= 2),
    );
    for from in after("://") {
        let authority = &text[from..until(from, |c| c.is_whitespace() || "/\"".contains(c))];
        spans.extend(authority.rfind('@').map(|length| (from, from + length)));
    }
    for from in SECRET_NAMES.into_iter().flat_map(after) {
        let joined = text[from..].trim_start_matches(['"', '\\']).strip_prefix(['=', ':']);
        spans.extend(
            joined.map(|rest| word(text.len() - rest.trim_start_matches([' ', '"', '\'', '\\']).len())),
        );
    }
    spans
}

/// The settings without what users may have put secrets in, and those secrets. The model hides its own.
pub(super) fn settings(cluster: &Cluster) -> (Cluster, Vec<String>) {
    let mut cluster = Cluster { lines: Default::default(), ..cluster.clone() };
    let mut secrets = Vec::new();
    let Cluster { etcd, api_server, controller_manager, scheduler, kubelet, kube_proxy, .. } = &mut cluster;
    for extras in
        [etcd, &mut api_server.extras, controller_manager, scheduler, &mut kubelet.extras, kube_proxy]
    {
        for entry in &mut extras.env {
            let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
            secrets.push(value.to_owned());
            *entry = format!("{name}={REMOVED}");
        }
    }
    // Admission plugins take whole kubeconfigs, and a signed URL is a credential.
    api_server.admission = api_server.admission.as_ref().map(|_| REMOVED.into());
    for source in &mut cluster.addons.include {
        if let Some((address, query)) = source.split_once('?') {
            secrets.push(query.to_owned());
            *source = format!("{address}?{REMOVED}");
        }
    }
    let passwords = cluster.registries.iter().filter_map(|registry| Some(&registry.login.as_ref()?.1));
    let keys = cluster.backup.iter().filter_map(|backup| backup.s3.as_ref()?.keys.as_ref());
    secrets.extend(
        passwords.chain(keys.flat_map(|(id, key)| [id, key])).map(|secret| secret.expose().to_owned()),
    );
    (cluster, secrets)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_go_and_what_explains_a_fault_stays() {
        let scrubber = Scrubber::new(["known-hunter2".to_owned(), "a".to_owned()]);
        for secret in [
            "é known-hunter2",
            "-----BEGIN EC PRIVATE KEY-----\nhunter2\n-----END EC PRIVATE KEY-----",
            "cut short: -----BEGIN PRIVATE KEY-----\\nhunter2",
            "proxy http://user:p@hunter2@proxy.example/a@b",
            "AGE-SECRET-KEY-1hunter2",
            "Authorization: Bearer hunter2",
            "saw eyJhbGci.hunter2.abc here",
            "--oidc-client-secret=hunter2",
            r#"{\"Password\": \"hunter2\"}"#,
            "AWS_SECRET_ACCESS_KEY=hunter2",
        ] {
            let clean = scrubber.scrub(secret);
            assert!(!clean.contains("hunter2") && clean.contains(REMOVED), "{clean}");
        }
        let useful = "a --token-auth-file=/etc/tokens.csv https://192.0.2.1:6443/a@b secret \"é\" not found\n-----END PRIVATE KEY----- on";
        assert_eq!(scrubber.scrub(useful), useful);
    }

    #[test]
    fn the_settings_show_no_secret_of_the_file() {
        let file = "nodes: [{address: 192.0.2.1, user: u, role: [controlplane, etcd, worker]}]\n\
                    private_registries: [{url: registry.example, user: u, password: hunter2-a}]\n\
                    addons_include: ['https://u:hunter2-b@addons.example/a.yaml?sig=hunter2-c']\n\
                    addons: |\n  {apiVersion: v1, kind: Secret, metadata: {name: a}, stringData: {a: hunter2-d}}\n\
                    services: {kube-api: {extra_env: [A=hunter2-e], extra_args: {client-secret: hunter2-f, v: 4}}}\n";
        let (cluster, secrets) = settings(&keelson_spec::read(file.as_bytes(), &[]).cluster.unwrap());
        let text = Scrubber::new(secrets).scrub(&format!("{cluster:#?} logged: hunter2-a hunter2-e"));
        assert!(
            !text.contains("hunter2") && text.contains("registry.example") && text.contains("\"v\": \"4\""),
            "{text}"
        );
    }
}
