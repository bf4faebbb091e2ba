//! A host's files. A member's data is one of them, so it is renamed, cloned and lost like any other.

use std::collections::BTreeMap;
use std::rc::Rc;

use keelson_host::Entry;

use super::etcd::Replica;

#[derive(Clone)]
enum Item {
    Directory,
    File(Rc<[u8]>),
    EtcdLog(Replica),
}

/// By absolute path.
#[derive(Clone, Default)]
pub struct Disk(BTreeMap<String, Item>);

const LOG: &str = "/member/wal/0.wal";
const OWN_LOG: &str = "/var/lib/keelson/etcd/member/wal/0.wal";
const RKES_LOG: &str = "/var/lib/etcd/member/wal/0.wal";

impl Disk {
    pub fn exists(&self, path: &str) -> bool {
        self.0.contains_key(path)
    }

    pub fn read(&self, path: &str) -> Option<&[u8]> {
        match self.0.get(path)? {
            Item::File(bytes) => Some(bytes),
            Item::Directory | Item::EtcdLog(_) => None,
        }
    }

    pub fn write(&mut self, path: &str, bytes: &[u8]) {
        self.put(path, Item::File(bytes.into()));
    }

    pub fn make_dir(&mut self, path: &str) {
        if !self.exists(path) {
            self.put(path, Item::Directory);
        }
    }

    fn put(&mut self, path: &str, item: Item) {
        if let Some((parent, _)) = path.rsplit_once('/').filter(|(parent, _)| !parent.is_empty()) {
            self.make_dir(parent);
        }
        self.0.insert(path.to_owned(), item);
    }

    /// `0` is the character after `/`.
    fn below(&self, path: &str) -> impl Iterator<Item = (&String, &Item)> {
        self.0.range(format!("{path}/")..format!("{path}0"))
    }

    pub fn list(&self, path: &str) -> Vec<Entry> {
        let entry = |(inner, item): (&String, &Item)| {
            let name = &inner[path.len() + 1..];
            let size = if let Item::File(bytes) = item { bytes.len() as u64 } else { 0 };
            let is_dir = matches!(item, Item::Directory);
            (!name.contains('/')).then(|| Entry { name: name.to_owned(), is_dir, size })
        };
        self.below(path).filter_map(entry).collect()
    }

    /// Removes the path with all that it holds, and gives that.
    pub fn take(&mut self, path: &str) -> Disk {
        let mut paths: Vec<_> = self.below(path).map(|(inner, _)| inner.clone()).collect();
        paths.push(path.to_owned());
        Disk(paths.iter().filter_map(|path| self.0.remove_entry(path)).collect())
    }

    pub fn put_back(&mut self, taken: Disk) {
        taken.0.into_iter().for_each(|(path, item)| self.put(&path, item));
    }

    pub fn rename(&mut self, from: &str, to: &str) -> Result<(), &'static str> {
        if !self.exists(from) {
            return Err("No such file or directory");
        } else if self.below(to).next().is_some() {
            return Err("Directory not empty");
        }
        for (path, item) in self.take(from).0 {
            self.put(&format!("{to}{}", &path[from.len()..]), item);
        }
        Ok(())
    }

    /// The data that etcd would start on.
    pub fn replica(&self) -> Option<&Replica> {
        self.replica_at(OWN_LOG).or_else(|| self.replica_at(RKES_LOG))
    }

    pub fn replica_mut(&mut self) -> Option<&mut Replica> {
        let path = if self.exists(OWN_LOG) { OWN_LOG } else { RKES_LOG };
        match self.0.get_mut(path)? {
            Item::EtcdLog(replica) => Some(replica),
            Item::Directory | Item::File(_) => None,
        }
    }

    pub fn replica_in(&self, folder: &str) -> Option<&Replica> {
        self.replica_at(&format!("{folder}{LOG}"))
    }

    fn replica_at(&self, path: &str) -> Option<&Replica> {
        match self.0.get(path)? {
            Item::EtcdLog(replica) => Some(replica),
            Item::Directory | Item::File(_) => None,
        }
    }

    pub fn write_replica(&mut self, folder: &str, replica: Replica) {
        self.write(&format!("{folder}/member/snap/db"), b"");
        self.put(&format!("{folder}{LOG}"), Item::EtcdLog(replica));
    }

    /// Wherever they are.
    pub fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.0
            .values()
            .filter_map(|item| if let Item::EtcdLog(replica) = item { Some(replica) } else { None })
    }
}
