//! What a Docker engine says of itself and its host.

use std::collections::BTreeSet;

use bollard::models::{SystemInfo, SystemVersion};
use bollard::{API_DEFAULT_VERSION, BollardRequest, Docker};
use http::Uri;
use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use keelson_core::{Code, Finding};
use serde::Serialize;

/// Docker 20.10.
const OLDEST_API: (u32, u32) = (1, 41);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Engine {
    pub id: String,
    pub version: String,
    pub api_version: (u32, u32),
    /// As images name it: `amd64`, `arm64`.
    pub arch: String,
    /// The distribution.
    pub os: String,
    pub kernel: String,
    /// `cgroupfs`, `systemd` or `none`.
    pub cgroup_driver: String,
    pub cgroup_version: u8,
    /// The engine labels its containers.
    pub rootless: bool,
    pub cpus: u32,
    /// In bytes.
    pub memory: u64,
    pub root_dir: String,
    /// Rather than in Docker's own image store.
    pub images_in_containerd: bool,
    pub http_proxy: Option<String>,
    pub https_proxy: Option<String>,
    pub no_proxy: Option<String>,
    /// The `host[:port]` entries of `insecure-registries`.
    pub insecure_registries: BTreeSet<String>,
    /// Its ranges of addresses, but for the loopback's, which every engine lists.
    pub insecure_ranges: Vec<IpNet>,
    /// The URLs of `registry-mirrors`.
    pub registry_mirrors: Vec<String>,
    /// The host's clock minus ours, give or take `clock_uncertainty`.
    pub clock_offset: SignedDuration,
    pub clock_uncertainty: SignedDuration,
}

impl Engine {
    /// Reads the replies to `/version` and to `/info`, which was asked and answered at the given times.
    pub fn from_replies(
        version: &SystemVersion,
        info: &SystemInfo,
        asked: Timestamp,
        answered: Timestamp,
    ) -> Result<Self, Finding> {
        let text = |value: &Option<String>| value.clone().unwrap_or_default();
        let set = |value: &Option<String>| value.clone().filter(|value| !value.is_empty());
        let has_option = |name: &str| {
            info.security_options.iter().flatten().any(|option| option.split(',').any(|part| part == name))
        };
        let clock_uncertainty = answered.duration_since(asked) / 2;
        let theirs = info.system_time.as_deref().and_then(|time| time.parse::<Timestamp>().ok());
        let registries = info.registry_config.clone().unwrap_or_default();
        let indexes = registries.index_configs.into_iter().flatten();
        let ranges = registries.insecure_registry_cidrs.into_iter().flatten();
        Ok(Self {
            id: text(&info.id),
            version: text(&version.version),
            api_version: supported_api(version)?,
            arch: text(&version.arch),
            os: text(&info.operating_system),
            kernel: text(&info.kernel_version),
            cgroup_driver: info.cgroup_driver.map_or_else(|| "cgroupfs".into(), |driver| driver.to_string()),
            cgroup_version: if info.cgroup_version.is_some_and(|v| v.to_string() == "2") { 2 } else { 1 },

            rootless: has_option("name=rootless"),
            cpus: info.ncpu.and_then(|count| count.try_into().ok()).unwrap_or(0),
            memory: info.mem_total.and_then(|bytes| bytes.try_into().ok()).unwrap_or(0),
            root_dir: text(&info.docker_root_dir),
            images_in_containerd: (info.driver_status.iter().flatten().flatten())
                .any(|cell| cell.starts_with("io.containerd.snapshotter")),
            http_proxy: set(&info.http_proxy),
            https_proxy: set(&info.https_proxy),
            no_proxy: set(&info.no_proxy),
            insecure_registries: indexes
                .filter(|(_, index)| index.secure == Some(false))
                .map(|(host, _)| host)
                .collect(),
            insecure_ranges: ranges
                .filter_map(|range| range.parse::<IpNet>().ok())
                .filter(|range| !range.addr().is_loopback())
                .collect(),
            registry_mirrors: registries.mirrors.unwrap_or_default(),
            clock_offset: theirs
                .map_or(SignedDuration::ZERO, |time| time.duration_since(asked) - clock_uncertainty),
            clock_uncertainty,
        })
    }
}

/// There is no upper limit: requests use only what 1.41 has.
pub(crate) fn supported_api(version: &SystemVersion) -> Result<(u32, u32), Finding> {
    let name = version.version.as_deref().unwrap_or("of an unknown version");
    let api = version.api_version.as_deref().unwrap_or("none");
    if let Some(os) = version.os.as_deref().filter(|os| *os != "linux") {
        return Err(Finding::error(Code::DockerNotLinux, format!("Docker runs {os} containers"))
            .evidence(format!("the engine reports version {name} on {os}"))
            .remedy("Use a Linux host."));
    }
    parse_api(api).filter(|api| *api >= OLDEST_API).ok_or_else(|| {
        Finding::error(Code::DockerTooOld, format!("Docker {name} is older than 20.10"))
            .evidence(format!("its API version is {api}; keelson needs 1.41"))
            .remedy("Upgrade Docker on this host to 20.10 or later.")
    })
}

fn parse_api(text: &str) -> Option<(u32, u32)> {
    let (major, minor) = text.split_once('.')?;
    major.parse().ok().zip(minor.parse().ok())
}

/// The newest version that both sides know, or the engine's oldest once it has dropped all of those.
fn negotiated_api(version: &SystemVersion) -> (u32, u32) {
    let ours = (API_DEFAULT_VERSION.major_version as u32, API_DEFAULT_VERSION.minor_version as u32);
    let newest = version.api_version.as_deref().and_then(parse_api).unwrap_or(OLDEST_API);
    let oldest = version.min_api_version.as_deref().and_then(parse_api).unwrap_or_default();
    newest.min(ours).max(oldest)
}

/// The client, with each request naming the API version that suits the engine which gave this reply.
pub fn with_negotiated_api(docker: Docker, version: &SystemVersion) -> Docker {
    let api = negotiated_api(version);
    docker.with_request_modifier(move |mut request: BollardRequest| {
        if let Some(uri) = versioned(request.uri(), api) {
            *request.uri_mut() = uri;
        }
        request
    })
}

/// bollard 0.21 loses the version that it is given. One that a later bollard names is replaced.
fn versioned(uri: &Uri, (major, minor): (u32, u32)) -> Option<Uri> {
    let target = uri.path_and_query()?.as_str().strip_prefix('/')?;
    let unversioned = match target.split_once('/') {
        Some((first, rest)) if first.strip_prefix('v').and_then(parse_api).is_some() => rest,
        _ => target,
    };
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(format!("/v{major}.{minor}/{unversioned}").parse().ok()?);
    Uri::from_parts(parts).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn version(name: &str, api: &str) -> SystemVersion {
        from_value(json!({"Version": name, "ApiVersion": api, "Os": "linux", "Arch": "amd64"})).unwrap()
    }

    #[test]
    fn old_engines_are_refused_by_name_and_new_ones_never() {
        for (name, api) in [("19.03.15", "1.40"), ("1.13.1", "1.26"), ("1.0.0", "1.9"), ("odd", "")] {
            let finding = supported_api(&version(name, api)).unwrap_err();
            assert!(finding.code == Code::DockerTooOld && finding.message.contains(name), "{finding}");
        }
        for api in ["1.41", "1.53", "1.100", "2.0"] {
            assert!(supported_api(&version("any", api)).is_ok(), "{api}");
        }
    }

    #[test]
    fn requests_name_a_version_that_the_engine_serves() {
        for (oldest, newest, named) in
            [("1.12", "1.41", (1, 41)), ("1.44", "1.999", (1, 53)), ("1.900", "1.999", (1, 900))]
        {
            let reply = from_value(json!({"ApiVersion": newest, "MinAPIVersion": oldest})).unwrap();
            assert_eq!(negotiated_api(&reply), named);
        }
        for path in ["/volumes/a?force=1", "/v1.53/volumes/a?force=1"] {
            let uri = versioned(&format!("http://docker{path}").parse().unwrap(), (1, 41)).unwrap();
            assert_eq!(uri.to_string(), "http://docker/v1.41/volumes/a?force=1");
        }
    }

    #[test]
    fn the_image_store_is_told_by_the_drivers_status() {
        for (status, in_containerd) in [
            (["driver-type", "io.containerd.snapshotter.v1"], true),
            (["Backing Filesystem", "extfs"], false),
        ] {
            let (info, now) = (from_value(json!({"DriverStatus": [status]})).unwrap(), Timestamp::UNIX_EPOCH);
            let engine = Engine::from_replies(&version("26.1.5", "1.45"), &info, now, now).unwrap();
            assert_eq!(engine.images_in_containerd, in_containerd);
        }
    }

    #[test]
    fn the_clock_is_compared_at_the_middle_of_the_request() {
        let info = from_value(json!({"SystemTime": "2026-01-01T02:10:01.000000000+02:00"})).unwrap();
        let [asked, answered] = ["2026-01-01T00:00:00Z", "2026-01-01T00:00:02Z"].map(|t| t.parse().unwrap());
        let engine = Engine::from_replies(&version("26.1.5", "1.45"), &info, asked, answered).unwrap();
        assert_eq!((engine.clock_offset.as_secs(), engine.clock_uncertainty.as_secs()), (600, 1));
    }
}
