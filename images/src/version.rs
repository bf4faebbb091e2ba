//! A version of Kubernetes, and what a cluster file may ask of one.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Shown and stored without a `v`: `1.34.3`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KubernetesVersion {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

/// `1.34.3`, or `1.34` for any patch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct VersionRequirement {
    major: u32,
    minor: u32,
    patch: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a Kubernetes version such as 1.34.3")]
pub struct BadVersion(String);

impl KubernetesVersion {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    pub fn same_minor(self, other: Self) -> bool {
        (self.major, self.minor) == (other.major, other.minor)
    }
}

impl VersionRequirement {
    pub fn is_met_by(self, version: KubernetesVersion) -> bool {
        self.is_of_minor(version) && self.patch.is_none_or(|patch| patch == version.patch)
    }

    /// Whether it asks for the minor version of `version`, whatever the patch.
    pub fn is_of_minor(self, version: KubernetesVersion) -> bool {
        (self.major, self.minor) == (version.major, version.minor)
    }

    pub fn minor(self) -> u32 {
        self.minor
    }

    /// The one version that meets it. `None` if any patch does.
    pub fn exact(self) -> Option<KubernetesVersion> {
        self.patch.map(|patch| KubernetesVersion::new(self.major, self.minor, patch))
    }
}

impl From<KubernetesVersion> for VersionRequirement {
    fn from(KubernetesVersion { major, minor, patch }: KubernetesVersion) -> Self {
        Self { major, minor, patch: Some(patch) }
    }
}

impl FromStr for VersionRequirement {
    type Err = BadVersion;

    /// A leading `v`, a closing `.x` and a suffix such as `-rancher1-1` are dropped, since RKE's files have them.
    fn from_str(text: &str) -> Result<Self, BadVersion> {
        let bare = text.trim_start_matches(['v', 'V']);
        let dotted = bare.split_once(['-', '+']).map_or(bare, |(dotted, _)| dotted).trim_end_matches(".x");
        let numbers: Option<Vec<u32>> = dotted.split('.').map(|part| part.parse().ok()).collect();
        match numbers.as_deref() {
            Some(&[major, minor]) => Ok(Self { major, minor, patch: None }),
            Some(&[major, minor, patch]) => Ok(Self { major, minor, patch: Some(patch) }),
            _ => Err(BadVersion(text.to_owned())),
        }
    }
}

impl FromStr for KubernetesVersion {
    type Err = BadVersion;

    fn from_str(text: &str) -> Result<Self, BadVersion> {
        text.parse::<VersionRequirement>()?.exact().ok_or_else(|| BadVersion(text.to_owned()))
    }
}

impl fmt::Display for VersionRequirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)?;
        self.patch.map_or(Ok(()), |patch| write!(f, ".{patch}"))
    }
}

impl fmt::Display for KubernetesVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

impl Serialize for KubernetesVersion {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for KubernetesVersion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse::<Self>().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION: KubernetesVersion = KubernetesVersion::new(1, 34, 3);

    #[test]
    fn only_the_numbers_are_kept() {
        for (text, requirement, version) in [
            ("1.34.3", Some("1.34.3"), Some(VERSION)),
            ("v1.34.3-rancher1-1", Some("1.34.3"), Some(VERSION)),
            ("V1.34.3+k3s1", Some("1.34.3"), Some(VERSION)),
            ("1.34", Some("1.34"), None),
            ("v1.34.x", Some("1.34"), None),
            ("", None, None),
            ("1", None, None),
            ("1.34.", None, None),
            ("1.34.3.1", None, None),
            ("1.34.99999999999", None, None),
            ("latest", None, None),
        ] {
            let shown = text.parse::<VersionRequirement>().ok().map(|it| it.to_string());
            assert_eq!(shown.as_deref(), requirement, "{text}");
            assert_eq!(text.parse::<KubernetesVersion>().ok(), version, "{text}");
        }
    }

    #[test]
    fn a_requirement_without_a_patch_is_met_by_any() {
        for (text, is_met, is_of_minor) in [
            ("1.34", true, true),
            ("1.34.3", true, true),
            ("1.34.30", false, true),
            ("1.3", false, false),
            ("2.34.3", false, false),
        ] {
            let asked: VersionRequirement = text.parse().unwrap();
            assert_eq!(
                (asked.is_met_by(VERSION), asked.is_of_minor(VERSION)),
                (is_met, is_of_minor),
                "{text}"
            );
        }
    }

    #[test]
    fn versions_are_ordered_by_number_and_stored_as_text() {
        assert!(KubernetesVersion::new(1, 9, 20) < VERSION);
        assert!(VERSION < KubernetesVersion::new(1, 34, 10));
        assert_eq!(serde_json::to_string(&VERSION).unwrap(), r#""1.34.3""#);
        assert_eq!(serde_json::from_str::<KubernetesVersion>(r#""1.34.3""#).unwrap(), VERSION);
        let error = serde_json::from_str::<KubernetesVersion>(r#""1.34""#).unwrap_err();
        assert!(error.to_string().contains("is not a Kubernetes version"), "{error}");
    }
}
