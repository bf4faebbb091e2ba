//! A real sshd on loopback, in front of a socket that answers as a Docker engine does.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use keelson_core::{Event, Events, Finding};
use keelson_etcd_fixture::free_port;
use keelson_host::{Dialer, Environment, Host};
use keelson_spec::{Bastion, Credential, Login, Node};

/// Killed when dropped.
pub struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

pub struct Rig {
    directory: tempfile::TempDir,
    pub environment: Environment,
    pub bastion: Option<Bastion>,
    pub recorded: BTreeMap<String, String>,
    pub steps: Arc<Mutex<Vec<String>>>,
    daemons: Vec<Daemon>,
}

pub fn user() -> String {
    nix::unistd::User::from_uid(nix::unistd::getuid()).unwrap().unwrap().name
}

fn until(what: &str, ready: impl Fn() -> bool) {
    let started = Instant::now();
    while !ready() {
        assert!(started.elapsed() < Duration::from_secs(20), "{what} did not start");
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Rig {
    /// With the authorised key `~/.ssh/key`, the host key `host`, and an engine on `docker.sock`.
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join(".ssh")).unwrap();
        let environment = Environment {
            home: Some(directory.path().into()),
            system_directory: Some(directory.path().into()),
            ..Environment::default()
        };
        let rig = Self {
            directory,
            environment,
            bastion: None,
            recorded: BTreeMap::new(),
            steps: Arc::default(),
            daemons: Vec::new(),
        };
        rig.key("host", "-t ed25519");
        rig.authorised_key(".ssh/key", "-t ed25519");
        rig.engine("docker.sock", "26.1.5", "1.45");
        rig
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// In the rig's directory, with its agent if it has one.
    pub fn sh(&self, script: &str) {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .current_dir(self.directory.path())
            .env("SSH_AUTH_SOCK", self.path("agent"));
        let output = shell.stdin(Stdio::null()).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    }

    pub fn key(&self, name: &str, options: &str) {
        self.sh(&format!("ssh-keygen -q -N '' -f {name} {options}"));
    }

    pub fn authorised_key(&self, name: &str, options: &str) {
        self.key(name, options);
        self.sh(&format!("cat {name}.pub >>authorized_keys"));
    }

    pub fn start_agent(&mut self) {
        let socket = self.path("agent");
        let agent = Command::new("ssh-agent").arg("-Da").arg(&socket).stdout(Stdio::null()).spawn().unwrap();
        self.daemons.push(Daemon(agent));
        until("ssh-agent", || UnixStream::connect(&socket).is_ok());
        self.environment.agent_socket = Some(socket);
    }

    /// `settings` go first in sshd's file, and so win. `@` stands for the rig's directory.
    pub fn sshd(&mut self, settings: &str) -> Node {
        // As root, sshd wants the directory that its service would make.
        fs::create_dir_all("/run/sshd").ok();
        let port = free_port();
        let config = format!(
            "{settings}\nListenAddress 127.0.0.1:{port}\nHostKey @/host\nAuthorizedKeysFile @/authorized_keys\n\
             PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n\
             PermitUserRC no\nSetEnv HOME=@\n"
        );
        let file = self.path(&format!("sshd-{port}"));
        fs::write(&file, config.replace('@', self.directory.path().to_str().unwrap())).unwrap();
        let mut sshd = Command::new("/usr/sbin/sshd");
        sshd.arg("-Df").arg(file).arg("-E").arg(self.path("sshd.log"));
        self.daemons.push(Daemon(sshd.spawn().expect("sshd, from openssh-server")));
        until("sshd", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        self.node(port)
    }

    pub fn node(&self, port: u16) -> Node {
        let key = Some(Credential::Path("~/.ssh/key".into()));
        Node {
            name: "one".into(),
            address: "127.0.0.1".into(),
            internal_address: None,
            roles: Default::default(),
            login: Login {
                user: Some(user()),
                port,
                is_port_given: true,
                key,
                certificate: None,
                agent: false,
            },
            docker_socket: self.path("docker.sock").to_str().unwrap().into(),
            labels: BTreeMap::new(),
            taints: Vec::new(),
        }
    }

    pub fn engine(&self, socket: &str, version: &str, api: &str) -> String {
        let listener = UnixListener::bind(self.path(socket)).unwrap();
        let about = format!(r#"{{"Version": "{version}", "ApiVersion": "{api}", "Os": "linux", "NCPU": 3}}"#);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let about = about.clone();
                std::thread::spawn(move || answer(&stream, &about));
            }
        });
        self.path(socket).to_str().unwrap().into()
    }

    pub fn dialer(&self) -> Dialer {
        let steps = self.steps.clone();
        let events = Events::new(move |event| {
            if let Event::Step { text, .. } = event {
                steps.lock().unwrap().push(text);
            }
        });
        Dialer::with_environment(
            self.environment.clone(),
            self.bastion.as_ref(),
            self.recorded.clone(),
            &events,
        )
    }

    pub async fn works(&self, node: &Node) -> Host {
        let host =
            self.dialer().connect(node).await.unwrap_or_else(|finding| panic!("{finding}\n{}", self.log()));
        assert_eq!((host.engine().version.as_str(), host.engine().cpus), ("26.1.5", 3));
        host
    }

    pub async fn fails(&self, node: &Node, code: &str) -> Finding {
        let finding = self.dialer().connect(node).await.expect_err(code);
        assert_eq!(
            (finding.code.as_str(), finding.host.as_deref()),
            (code, Some("one")),
            "{finding}\n{}",
            self.log()
        );
        assert!(!finding.evidence.is_empty() && !finding.remedy.is_empty(), "{finding}");
        finding
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("sshd.log")).unwrap_or_default()
    }
}

/// `/events` sends one and then stays open, as a real engine's does.
fn answer(mut stream: &UnixStream, about: &str) -> std::io::Result<()> {
    let mut lines = BufReader::new(stream).lines();
    while let Some(request) = lines.next().transpose()? {
        while lines.next().transpose()?.is_some_and(|header| !header.is_empty()) {}
        let path = Path::new(request.split([' ', '?']).nth(1).unwrap_or_default());
        let body = if request.starts_with("HEAD") { "" } else { about };
        match path.ends_with("events") {
            true => write!(stream, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\n{{}}\n\r\n")?,
            false => write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len())?,
        }
    }
    Ok(())
}
