//! A real etcd and API server on loopback. With no controller and no node, no pod ever runs.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

const TOKEN: &str = "test-token";

pub struct Server {
    pub client: kube::Client,
    processes: Vec<Child>,
    _dir: tempfile::TempDir,
}

fn tool(name: &str) -> Command {
    let tools = std::env::var_os("KEELSON_TOOLS").expect("KEELSON_TOOLS is set by `make test`");
    Command::new(PathBuf::from(tools).join(name))
}

impl Server {
    /// Returns before the API server listens: what is tested has to wait for it.
    pub fn start() -> Self {
        let dir = tempfile::tempdir().expect("a temporary directory");
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").expect("a free port"));
        let [etcd, peer, api] = listeners.map(|listener| listener.local_addr().expect("its address").port());
        let start = |mut command: Command, args: String| {
            command.args(args.split_whitespace()).current_dir(dir.path());
            command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("the program starts")
        };
        std::fs::write(dir.path().join("tokens"), format!("{TOKEN},admin,1,system:masters\n"))
            .expect("tokens");
        let key = "ecparam -name prime256v1 -genkey -noout -out accounts.key";
        assert!(start(Command::new("openssl"), key.into()).wait().expect("openssl ends").success());
        let etcd_args = format!(
            "--listen-client-urls http://127.0.0.1:{etcd} --advertise-client-urls http://127.0.0.1:{etcd}
             --listen-peer-urls http://127.0.0.1:{peer} --unsafe-no-fsync"
        );
        let api_args = format!(
            "--etcd-servers http://127.0.0.1:{etcd} --bind-address 127.0.0.1 --secure-port {api}
             --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir certs
             --token-auth-file tokens --authorization-mode RBAC --service-cluster-ip-range 10.43.0.0/16
             --service-account-issuer test --service-account-key-file accounts.key
             --service-account-signing-key-file accounts.key"
        );
        let processes = vec![start(tool("etcd"), etcd_args), start(tool("kube-apiserver"), api_args)];

        let mut config = kube::Config::new(format!("https://127.0.0.1:{api}").parse().expect("a URL"));
        config.accept_invalid_certs = true;
        config.auth_info.token = Some(TOKEN.into());
        Self { client: kube::Client::try_from(config).expect("a client"), processes, _dir: dir }
    }

    /// The answer, or null for a 404. A body is a merge patch.
    pub async fn request(&self, method: &str, path: &str, patch: Option<Value>) -> Value {
        let request = http::Request::builder().method(method).uri(path);
        let request = match patch {
            Some(patch) => {
                request.header("content-type", "application/merge-patch+json").body(patch.to_string().into())
            }
            None => request.body(Vec::new()),
        };
        match self.client.request(request.expect("a request")).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Value::Null,
            answer => answer.expect("an answer"),
        }
    }

    pub async fn get(&self, path: &str) -> Value {
        self.request("GET", path, None).await
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for process in &mut self.processes {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}
