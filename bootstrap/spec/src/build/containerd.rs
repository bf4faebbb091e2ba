//! `services.containerd`.

use std::collections::{BTreeSet, HashMap};

use keelson_core::{Code, Finding, Secret};
use serde_json::Value;

use super::{extras, images, names};
use crate::cursor::At;
use crate::model::{CRI_PLUGIN, Containerd, RUNC_TYPE, RegistryHost, Runtime};
use crate::report::{Report, shown, shown_key};

/// A setting that the rest of a node depends on.
struct Reserved {
    path: &'static [&'static str],
    remedy: &'static str,
}

const FIXED_PLACE: &str = "Remove it: the kubelet, the agent and `remove` rely on keelson's value.";
const OWN_KEYS: &str = "Use `services.containerd.registries`, and `private_registries` for logins.";

const RESERVED: [Reserved; 12] = [
    Reserved {
        path: &["root"],
        remedy: "Use `prefix_path`, or mount a disk at the data directory's `containerd`.",
    },
    Reserved { path: &["required_plugins"], remedy: "Remove it." },
    Reserved { path: &["state"], remedy: FIXED_PLACE },
    Reserved { path: &["grpc", "address"], remedy: FIXED_PLACE },
    Reserved {
        path: &["imports"],
        remedy: "Write the settings here: an imported file would replace keelson's whole section for pods.",
    },
    Reserved {
        path: &["plugins", CRI_PLUGIN, "sandbox_image"],
        remedy: "Use `system_images.pod_infra_container`.",
    },
    Reserved { path: &["plugins", CRI_PLUGIN, "cni", "bin_dir"], remedy: FIXED_PLACE },
    Reserved { path: &["plugins", CRI_PLUGIN, "cni", "conf_dir"], remedy: FIXED_PLACE },
    Reserved { path: &["plugins", CRI_PLUGIN, "registry", "config_path"], remedy: OWN_KEYS },
    Reserved { path: &["plugins", CRI_PLUGIN, "registry", "mirrors"], remedy: OWN_KEYS },
    Reserved { path: &["plugins", CRI_PLUGIN, "registry", "configs"], remedy: OWN_KEYS },
    Reserved { path: &["plugins", CRI_PLUGIN, "registry", "auths"], remedy: OWN_KEYS },
];

pub(super) fn containerd(root: &At, report: &mut Report) -> Containerd {
    let at = root.get("services.containerd");
    let runtimes = runtimes(&at.get("runtimes"), report);
    let config = config(&at.get("config"), report);
    let default_runtime = at.get("default_runtime").text().unwrap_or("runc");
    let is_defined = default_runtime == "runc"
        || runtimes.iter().any(|runtime| runtime.name == default_runtime)
        || config.as_ref().is_some_and(|config| !runtimes_in(config)[default_runtime].is_null());
    if !is_defined {
        report.invalid(&at.get("default_runtime"), "`runc`, or the name of one of `runtimes`");
    }
    extras::check_variables(&at.get("extra_env"), report);
    check_schemes(root, report);
    Containerd {
        runtimes,
        default_runtime: default_runtime.to_owned(),
        cdi: at.get("cdi").flag().unwrap_or(true),
        registries: registries(&at.get("registries"), report),
        config: config.map(|config| Secret::new(config.to_string())),
        env: at.get("extra_env").items().iter().filter_map(At::secret).collect(),
    }
}

fn runtimes(at: &At, report: &mut Report) -> Vec<Runtime> {
    let mut taken = BTreeSet::new();
    let mut runtimes = Vec::new();
    for entry in at.items().iter().filter(|entry| !entry.is_faulty()) {
        report.require(&entry.get("name"), "Name the runtime, as the `handler` of its RuntimeClass does.");
        let Some(name) = entry.get("name").string() else { continue };
        if !names::is_subdomain(&name) || name.contains('.') || !taken.insert(name.clone()) {
            report.invalid(&entry.get("name"), "a name of its own, in lower-case letters, digits and `-`");
        }
        let runtime_type = entry.get("runtime_type").text().unwrap_or(RUNC_TYPE).to_owned();
        if !runtime_type.contains('.') && !runtime_type.starts_with('/') {
            report.invalid(&entry.get("runtime_type"), "a type such as `io.containerd.runsc.v1`");
        }
        let binary_name = entry.get("binary_name").string();
        if binary_name.is_some() && runtime_type != RUNC_TYPE {
            report.invalid_because(
                &entry.get("runtime_type"),
                &format!("`{RUNC_TYPE}` beside `binary_name`"),
                "other types find their programs by themselves",
            );
        }
        runtimes.push(Runtime { name, runtime_type, binary_name });
    }
    runtimes
}

fn registries(at: &At, report: &mut Report) -> Vec<RegistryHost> {
    let mut taken = BTreeSet::new();
    let mut registries = Vec::new();
    for entry in at.items().iter().filter(|entry| !entry.is_faulty()) {
        let url = entry.get("url");
        report.require(&url, "Name the registry as images do, such as `docker.io`.");
        let location = images::location(&url, report);
        if !location.path.is_empty() || (url.text().is_some() && !taken.insert(location.host.clone())) {
            report.invalid(&url, "a `host[:port]` that no other entry has, with no path");
        }
        let mirrors = entry.get("mirrors").items();
        registries.push(RegistryHost {
            host: location.host,
            plain_http: location.plain_http,
            skip_verify: entry.get("skip_verify").is_true(),
            custom_ca: names::certificates(&entry.get("custom_ca"), report),
            mirrors: mirrors.iter().map(|mirror| images::location(mirror, report)).collect(),
        });
    }
    registries
}

/// containerd keeps one login for each host, so one `http://` would send a login that was meant for TLS.
fn check_schemes(root: &At, report: &mut Report) {
    let mut entries = root.get("private_registries").items();
    entries.extend(root.get("services.containerd.registries").items());
    let mut earlier = HashMap::new();
    for at in entries.iter().flat_map(|entry| [vec![entry.get("url")], entry.get("mirrors").items()].concat())
    {
        let location = images::location(&at, &mut Report::default());
        if *earlier.entry(location.host.clone()).or_insert(location.plain_http) != location.plain_http {
            let message = format!("`{}` is named both with `http://` and without", shown(&location.host));
            report.lost(
                Finding::error(Code::ConfigInvalidValue, message)
                    .line(at.line)
                    .evidence("a registry is reached in one way, and its login goes that way")
                    .remedy("Write `http://` at each mention of it, or at none."),
            );
        }
    }
}

fn runtimes_in(config: &Value) -> &Value {
    &config["plugins"][CRI_PLUGIN]["containerd"]["runtimes"]
}

/// No value is quoted, and nor is the parser, since a header may hold a token.
fn config(at: &At, report: &mut Report) -> Option<Value> {
    let config: Value = match toml::from_str(at.text()?) {
        Ok(config) => config,
        Err(error) => {
            let place =
                error.line_col().map_or("it".to_owned(), |(line, _)| format!("its line {}", line + 1));
            report.invalid_because(
                at,
                "containerd's configuration, as TOML",
                format!("{place} does not parse"),
            );
            return None;
        }
    };
    let mut refuse = |setting: &str, remedy: &str| {
        report.add(
            Finding::error(Code::ConfigReservedSetting, format!("`{}` cannot set `{setting}`", at.name()))
                .line(at.line)
                .evidence(
                    "the setting would have no effect, or would cut containerd off from the rest of the node",
                )
                .remedy(remedy),
        );
    };
    for Reserved { path, remedy } in RESERVED {
        if !path.iter().fold(&config, |table, key| &table[*key]).is_null() {
            refuse(&path.join("."), remedy);
        }
    }
    let of_version_2 =
        format!("Write version 2 of the format, with pods' settings under `plugins.\"{CRI_PLUGIN}\"`.");
    if config.get("version").is_some_and(|version| version.as_i64() != Some(2)) {
        refuse("version", &of_version_2);
    }
    for plugin in config["plugins"].as_object().into_iter().flat_map(|plugins| plugins.keys()) {
        if !plugin.starts_with("io.containerd.") || plugin.starts_with("io.containerd.cri.v1") {
            refuse(&format!("plugins.{}", shown_key(plugin)), &of_version_2);
        }
    }
    for runtime in runtimes_in(&config).as_object().into_iter().flat_map(|runtimes| runtimes.values()) {
        if runtime["options"].get("SystemdCgroup").is_some() {
            refuse("SystemdCgroup", "Remove it: keelson sets it for each host, to agree with the kubelet.");
        }
    }
    Some(config)
}
