//! Which pod has which address on this node, known from the CNI plugins' own records.
//!
//! The API server learns a pod's address only after its containers have started, which is too late for
//! rules. `host-local` keeps a file per address that names a sandbox, and containerd keeps a file per
//! sandbox that names its pod.
//!
//! An address that rules mention must not pass to another pod, even while the agent is away. So the agent
//! *holds* it first: it changes the address's file so that `host-local` no longer frees it, and frees it
//! itself once the sandbox is gone and the rules have forgotten it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::BRIDGE;
use super::conflist::NETWORK;
use crate::files;

pub(crate) const CNI_RESULTS: &str = "/var/lib/cni/results";
/// No sandbox's ID begins like this.
const HELD: &str = "held-v1:";

pub(super) fn root(data_dir: &Path) -> PathBuf {
    data_dir.join("agent/addresses")
}

/// After a reboot. The record of the last address given out stays, so that new pods do not get addresses
/// that other nodes still know by their old owners.
pub(crate) fn forget_all(data_dir: &Path) -> Result<()> {
    Leases::new(data_dir).all().iter().try_for_each(|(_, file)| files::remove(file))
}

pub(crate) struct Leases {
    dir: PathBuf,
    results: PathBuf,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Survey {
    /// The UID of the pod at each address.
    pub attached: BTreeMap<Ipv4Addr, String>,
    /// One for each of `attached`.
    pub ties: Vec<Tie>,
    /// Held, although the sandbox is gone.
    pub vacated: Vec<Ipv4Addr>,
}

/// A port of the bridge, with the addresses of the pod at its other end.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tie {
    pub address: Ipv4Addr,
    pub link: String,
    pub mac: [u8; 6],
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CniRecord {
    cni_args: Vec<(String, String)>,
    result: CniResult,
}

#[derive(Deserialize)]
struct CniResult {
    interfaces: Vec<CniInterface>,
}

#[derive(Deserialize)]
struct CniInterface {
    name: String,
    #[serde(default)]
    mac: String,
    /// Empty for a link of the host's.
    #[serde(default)]
    sandbox: String,
}

struct Attachment {
    uid: String,
    tie: Tie,
}

impl Leases {
    pub(crate) fn new(data_dir: &Path) -> Self {
        Self { dir: root(data_dir).join(NETWORK), results: CNI_RESULTS.into() }
    }

    /// Cheap enough to ask many times a second.
    pub(crate) fn touched_since(&self, time: SystemTime) -> bool {
        fs::metadata(&self.results).and_then(|dir| dir.modified()).is_ok_and(|touched| touched >= time)
    }

    /// Holds the address of every pod that is attached.
    pub(crate) fn survey_and_hold(&self) -> Result<Survey> {
        let mut survey = Survey::default();
        let Some(_lock) = self.lock()? else { return Ok(survey) };
        for (address, file) in self.all() {
            let content = fs::read_to_string(&file).context(format!("cannot read {}", file.display()))?;
            let held = content.strip_prefix(HELD);
            let result = self.result_of(held.unwrap_or(&content));
            if let Some(Attachment { uid, tie }) = attachment(&result, address) {
                if held.is_none() {
                    files::write(&file, format!("{HELD}{content}").as_bytes(), 0o600)?;
                }
                survey.attached.insert(address, uid);
                survey.ties.push(tie);
            } else if held.is_some() && !exists(&result)? {
                survey.vacated.push(address);
            }
        }
        Ok(survey)
    }

    pub(crate) fn free(&self, vacated: Ipv4Addr) -> Result<()> {
        let _lock = self.lock()?;
        files::remove(&self.dir.join(vacated.to_string()))
    }

    /// Where policies are no longer enforced. A sandbox that is being taken down just then keeps its address
    /// until the next boot.
    pub(crate) fn let_go(&self) -> Result<()> {
        let _lock = self.lock()?;
        for (_, file) in self.all() {
            let content = fs::read_to_string(&file).context(format!("cannot read {}", file.display()))?;
            match content.strip_prefix(HELD) {
                Some(owner) if exists(&self.result_of(owner))? => {
                    files::write(&file, owner.as_bytes(), 0o600)?
                }
                Some(_) => files::remove(&file)?,
                None => {}
            }
        }
        Ok(())
    }

    fn all(&self) -> Vec<(Ipv4Addr, PathBuf)> {
        let lease = |file: PathBuf| Some((files::name_of(&file).parse().ok()?, file));
        files::children(&self.dir).into_iter().filter_map(lease).collect()
    }

    /// `owner` is a sandbox's ID and its interface, on two lines.
    fn result_of(&self, owner: &str) -> PathBuf {
        self.results.join(format!("{NETWORK}-{}", owner.split_whitespace().collect::<Vec<_>>().join("-")))
    }

    /// The lock that `host-local` takes. There is none before the first pod.
    fn lock(&self) -> Result<Option<File>> {
        match File::open(self.dir.join("lock")) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            file => file
                .and_then(|file| file.lock().map(|()| Some(file)))
                .context("cannot lock the pods' addresses"),
        }
    }
}

fn exists(file: &Path) -> Result<bool> {
    file.try_exists().context(format!("cannot look for {}", file.display()))
}

/// `None`, which leaves the address shut, until the record is there and whole.
fn attachment(record: &Path, address: Ipv4Addr) -> Option<Attachment> {
    let record: CniRecord = serde_json::from_slice(&fs::read(record).ok()?).ok()?;
    let (_, uid) = record.cni_args.into_iter().find(|(name, _)| name == "K8S_POD_UID")?;
    let links = record.result.interfaces;
    let inner = links.iter().find(|link| !link.sandbox.is_empty())?;
    let outer = links.iter().find(|link| link.sandbox.is_empty() && link.name != BRIDGE)?;
    let mac = <[u8; 6]>::try_from(hex::decode(inner.mac.replace(':', "")).ok()?).ok()?;
    Some(Attachment { uid, tie: Tie { address, link: outer.name.clone(), mac } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_held_from_its_attachment_until_it_is_freed() {
        let temp = tempfile::tempdir().unwrap();
        let leases = Leases { dir: temp.path().into(), results: temp.path().into() };
        let address = Ipv4Addr::new(10, 42, 0, 3);
        let (lease, result) = (temp.path().join("10.42.0.3"), temp.path().join("keelson-abc-eth0"));
        fs::write(temp.path().join("lock"), "").unwrap();
        fs::write(&lease, "abc\r\neth0").unwrap();
        assert_eq!(leases.survey_and_hold().unwrap(), Survey::default());
        assert_eq!(
            fs::read_to_string(&lease).unwrap(),
            "abc\r\neth0",
            "a failed setup must be able to free it"
        );

        let record = r#"{"kind":"cniCacheV1","cniArgs":[["IgnoreUnknown","1"],["K8S_POD_UID","u1"]],
            "result":{"cniVersion":"0.4.0","interfaces":[
                {"name":"keelson0","mac":"0e:6b:00:00:00:01"},
                {"name":"veth07c01be2","mac":"6a:42:79:70:e4:39"},
                {"name":"eth0","mac":"fa:b2:7a:23:5d:96","sandbox":"/var/run/netns/cni-1"}]}}"#;
        fs::write(&result, record).unwrap();
        let tie = Tie { address, link: "veth07c01be2".into(), mac: [0xfa, 0xb2, 0x7a, 0x23, 0x5d, 0x96] };
        assert_eq!(leases.survey_and_hold().unwrap().ties, [tie]);
        for _ in 0..2 {
            assert_eq!(leases.survey_and_hold().unwrap().attached, [(address, "u1".to_owned())].into());
            assert_eq!(fs::read_to_string(&lease).unwrap(), "held-v1:abc\r\neth0");
        }
        leases.let_go().unwrap();
        assert_eq!(fs::read_to_string(&lease).unwrap(), "abc\r\neth0");

        leases.survey_and_hold().unwrap();
        fs::remove_file(&result).unwrap();
        assert_eq!(leases.survey_and_hold().unwrap(), Survey { vacated: vec![address], ..Survey::default() });
        leases.free(address).unwrap();
        assert!(!lease.exists());
    }
}
