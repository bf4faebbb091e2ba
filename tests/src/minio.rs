//! A real MinIO on loopback, with one bucket.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Running, eventually, free_port, run, tool};

pub struct Minio {
    process: Option<Running>,
    home: TempDir,
    port: u16,
}

impl Minio {
    pub const BUCKET: &str = "backups";
    pub const ACCESS_KEY: &str = "keelson-test";
    pub const SECRET_KEY: &str = "not-a-real-secret";
    /// Under which it also takes virtual-host requests. Nothing resolves it: use the server as its proxy.
    pub const DOMAIN: &str = "objects.test";

    pub fn start() -> Self {
        Self::with(|_| {})
    }

    /// With `server.crt` and `server.key` from `pki`.
    pub fn start_tls(pki: &Path) -> Self {
        Self::with(|certs| {
            for (from, to) in [("server.crt", "public.crt"), ("server.key", "private.key")] {
                std::fs::copy(pki.join(from), certs.join(to)).expect("a server certificate");
            }
        })
    }

    fn with(add_certificates: impl FnOnce(&Path)) -> Self {
        let mut minio = Self { process: None, home: TempDir::new().expect("a directory"), port: free_port() };
        for folder in [minio.bucket(), minio.home.path().join("certs")] {
            std::fs::create_dir_all(folder).expect("a directory");
        }
        add_certificates(&minio.home.path().join("certs"));
        minio.resume();
        minio
    }

    pub fn stop(&mut self) {
        self.process = None;
    }

    pub fn resume(&mut self) {
        let mut command = Command::new(tool("minio"));
        command.env_clear().env("HOME", self.home.path()).current_dir(self.home.path()).envs([
            ("MINIO_ROOT_USER", Self::ACCESS_KEY),
            ("MINIO_ROOT_PASSWORD", Self::SECRET_KEY),
            ("MINIO_DOMAIN", Self::DOMAIN),
            ("MINIO_KMS_SECRET_KEY", "test-key:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
        ]);
        command.args(["server", "--quiet", "--certs-dir", "certs", "--address", &self.address(), "data"]);
        let process = self.process.insert(Running::start(&mut command));
        let address = format!("127.0.0.1:{}", self.port);
        eventually("MinIO listening", 60, || TcpStream::connect(&address).map_err(|_| process.output()));
        let health = format!("{}/minio/health/cluster", self.endpoint());
        eventually("MinIO ready", 60, || {
            run(Command::new("curl").args(["-fsk", "--noproxy", "*", &health])).result()
        });
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn endpoint(&self) -> String {
        let secure = self.home.path().join("certs/public.crt").exists();
        format!("http{}://{}", if secure { "s" } else { "" }, self.address())
    }

    /// What a client needs in its environment.
    pub fn variables(&self) -> [(&'static str, String); 4] {
        [
            ("AWS_ENDPOINT_URL", self.endpoint()),
            ("AWS_REGION", "us-east-1".to_owned()),
            ("AWS_ACCESS_KEY_ID", Self::ACCESS_KEY.to_owned()),
            ("AWS_SECRET_ACCESS_KEY", Self::SECRET_KEY.to_owned()),
        ]
    }

    /// On disk, where each object is a directory that holds `xl.meta`.
    pub fn bucket(&self) -> PathBuf {
        self.home.path().join("data").join(Self::BUCKET)
    }

    /// Every key, read from the disk and so independent of any client.
    pub fn keys(&self) -> Vec<String> {
        objects_under(&self.bucket())
    }

    /// How many multipart uploads are neither finished nor aborted.
    pub fn open_uploads(&self) -> usize {
        objects_under(&self.home.path().join("data/.minio.sys/multipart")).len()
    }
}

fn objects_under(folder: &Path) -> Vec<String> {
    let mut keys = Vec::new();
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        keys.extend(objects_under(&entry.path()).into_iter().map(|key| format!("{name}/{key}")));
        keys.extend(entry.path().join("xl.meta").exists().then_some(name));
    }
    keys.sort();
    keys
}
