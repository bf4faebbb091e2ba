//! Real etcd on loopback, for tests. Whatever goes wrong is a panic that says what.

mod ports;
mod tls;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use etcd_client::{Client, GetOptions};
use keelson_etcd::{Connection, Member};
use tempfile::TempDir;

pub use ports::free_port;

/// A program from `$KEELSON_TOOLS/bin`, `$KEELSON_TOOLS`, or else `PATH`.
pub fn tool(name: &str) -> PathBuf {
    let tools = std::env::var_os("KEELSON_TOOLS").map(PathBuf::from);
    let mut folders: Vec<PathBuf> = tools.into_iter().flat_map(|tools| [tools.join("bin"), tools]).collect();
    folders.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
    let found = folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| {
        panic!("{name} is not under KEELSON_TOOLS or in PATH: run the tests with `make test`")
    })
}

/// Key, value, create revision, mod revision, version and lease.
pub type Entry = (Vec<u8>, Vec<u8>, i64, i64, i64, i64);

#[derive(Clone)]
pub struct Builder {
    program: &'static str,
    members: usize,
    tls: bool,
    flags: Vec<String>,
    data_dirs: Vec<PathBuf>,
}

impl Builder {
    pub fn version_3_4(self) -> Self {
        Self { program: "etcd-3.4", ..self }
    }

    pub fn members(self, members: usize) -> Self {
        Self { members, ..self }
    }

    /// Mutual TLS on the client port.
    pub fn tls(self) -> Self {
        Self { tls: true, ..self }
    }

    /// Such as `--quota-backend-bytes=16777216`.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Runs the next member on a directory that a restore has made.
    pub fn data_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.data_dirs.push(path.into());
        self
    }

    pub async fn start(self) -> Etcd {
        let dir = TempDir::new().expect("a temporary directory");
        let tls = self.tls.then(|| tls::issue(dir.path()));
        let mut etcd = Etcd { nodes: Vec::new(), dir, tls, options: self };
        for _ in 0..etcd.options.members {
            etcd.reserve();
        }
        (0..etcd.nodes.len()).for_each(|index| etcd.spawn(index));
        etcd.ready().await;
        etcd
    }
}

struct Node {
    client_port: u16,
    peer_port: u16,
    process: Option<Child>,
}

/// A running cluster, whose members are named `m0`, `m1`, … Dropping it kills them.
pub struct Etcd {
    nodes: Vec<Node>,
    dir: TempDir,
    tls: Option<keelson_etcd::Tls>,
    options: Builder,
}

impl Etcd {
    pub fn builder() -> Builder {
        Builder { program: "etcd", members: 1, tls: false, flags: Vec::new(), data_dirs: Vec::new() }
    }

    /// One member of etcd 3.5, over plain HTTP.
    pub async fn start() -> Self {
        Self::builder().start().await
    }

    pub fn endpoint(&self, index: usize) -> String {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://127.0.0.1:{}", self.nodes[index].client_port)
    }

    pub fn peer_url(&self, index: usize) -> String {
        format!("http://127.0.0.1:{}", self.nodes[index].peer_port)
    }

    pub fn data_dir(&self, index: usize) -> PathBuf {
        self.options
            .data_dirs
            .get(index)
            .cloned()
            .unwrap_or_else(|| self.dir.path().join(format!("m{index}")))
    }

    pub fn connection(&self) -> Connection {
        let endpoints = (0..self.nodes.len()).map(|index| self.endpoint(index)).collect();
        Connection { endpoints, tls: self.tls.clone(), user: None }
    }

    /// Holds `ca.crt`, `client.crt` and `client.key` when there is TLS.
    pub fn pki(&self) -> &Path {
        self.dir.path()
    }

    /// What etcdctl and keelson need to reach it.
    pub fn flags(&self) -> Vec<String> {
        let mut flags = vec![format!("--endpoints={}", self.connection().endpoints.join(","))];
        if self.tls.is_some() {
            let files = [("cacert", "ca.crt"), ("cert", "client.crt"), ("key", "client.key")];
            flags.extend(files.map(|(flag, file)| format!("--{flag}={}", self.pki().join(file).display())));
        }
        flags
    }

    pub async fn member(&self, index: usize) -> Member {
        Member::connect(&self.endpoint(index), &self.connection()).await.expect("a client")
    }

    /// A client of the first member.
    pub async fn client(&self) -> Client {
        self.member(0).await.client()
    }

    /// Returns the revision that it made.
    pub async fn put(&self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> i64 {
        let answer = self.client().await.put(key, value, None).await.expect("a put");
        answer.header().expect("a header").revision()
    }

    /// Every key at `revision`, or now if that is 0.
    pub async fn dump(&self, revision: i64) -> Vec<Entry> {
        let mut client = self.client().await.kv_client().max_decoding_message_size(usize::MAX);
        let options = GetOptions::new().with_all_keys().with_revision(revision);
        let answer = client.get("", Some(options)).await.expect("a read of all keys");
        let entry = |kv: &etcd_client::KeyValue| {
            (
                kv.key().to_vec(),
                kv.value().to_vec(),
                kv.create_revision(),
                kv.mod_revision(),
                kv.version(),
                kv.lease(),
            )
        };
        answer.kvs().iter().map(entry).collect()
    }

    /// Sets ports aside for one more member, and returns its index. [`Etcd::spawn`] starts it.
    pub fn reserve(&mut self) -> usize {
        self.nodes.push(Node { client_port: free_port(), peer_port: free_port(), process: None });
        self.nodes.len() - 1
    }

    pub fn kill(&mut self, index: usize) {
        if let Some(mut process) = self.nodes[index].process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Starts a member that is not running, and does not wait for it.
    pub fn spawn(&mut self, index: usize) {
        let peers: Vec<_> =
            (0..self.nodes.len()).map(|peer| format!("m{peer}={}", self.peer_url(peer))).collect();
        let log = File::create(self.dir.path().join(format!("m{index}.log"))).expect("a log file");
        let mut command = Command::new(tool(self.options.program));
        command.env_clear().stdout(log.try_clone().expect("a log file")).stderr(log);
        command.arg(format!("--name=m{index}")).arg("--data-dir").arg(self.data_dir(index));
        for flag in ["--listen-client-urls", "--advertise-client-urls"] {
            command.args([flag, &self.endpoint(index)]);
        }
        for flag in ["--listen-peer-urls", "--initial-advertise-peer-urls"] {
            command.args([flag, &self.peer_url(index)]);
        }
        command.args(["--initial-cluster", &peers.join(",")]);
        if index >= self.options.members {
            command.arg("--initial-cluster-state=existing");
        }
        if self.nodes.len() == 1 {
            // A lone member has nobody to lose an election to, and starts sooner.
            command.args(["--heartbeat-interval=10", "--election-timeout=100"]);
        }
        if self.tls.is_some() {
            command.arg("--client-cert-auth");
            for (flag, file) in [("trusted-ca", "ca.crt"), ("cert", "server.crt"), ("key", "server.key")] {
                command.arg(format!("--{flag}-file")).arg(self.pki().join(file));
            }
        }
        self.nodes[index].process = Some(command.args(&self.options.flags).spawn().expect("etcd to start"));
    }

    /// Waits until every running member has quorum.
    pub async fn ready(&self) {
        let started = Instant::now();
        for index in (0..self.nodes.len()).filter(|index| self.nodes[*index].process.is_some()) {
            let member = self.member(index).await;
            while let Err(error) = member.revision().await {
                if error.cause == keelson_etcd::Cause::Auth {
                    break;
                }
                assert!(started.elapsed() < Duration::from_secs(60), "{error}\n{}", self.log(index));
                tokio::time::sleep(Duration::from_millis(25)).await;
            }
        }
    }

    pub fn log(&self, index: usize) -> String {
        std::fs::read_to_string(self.dir.path().join(format!("m{index}.log"))).unwrap_or_default()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        (0..self.nodes.len()).for_each(|index| self.kill(index));
    }
}
