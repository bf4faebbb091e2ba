//! Programs on this machine.

use std::fmt;
use std::fs::File;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::NamedTempFile;

/// Longer than any honest command takes. A hang then fails one test, with its output, and not the whole run.
const PATIENCE: Duration = Duration::from_secs(900);

/// The binary under test, cut off from the user's own cloud, etcd and SSH credentials.
pub fn keelson() -> Command {
    let mut command = Command::new(path_in("KEELSON_BINARY"));
    for (name, _) in std::env::vars_os() {
        if ["AWS_", "ETCDCTL_", "SSH_AUTH_SOCK"].iter().any(|start| name.to_string_lossy().starts_with(start))
        {
            command.env_remove(name);
        }
    }
    command.env("AWS_EC2_METADATA_DISABLED", "true");
    command
}

/// A program fetched by `tests/lab/lab tools`: `etcd`, `etcd-3.4`, `etcdutl`, `minio`, `kubectl` and so on.
pub fn tool(name: &str) -> PathBuf {
    let path = path_in("KEELSON_TOOLS").join(name);
    assert!(path.exists(), "{} is missing: run tests/lab/lab tools", path.display());
    path
}

fn path_in(variable: &str) -> PathBuf {
    let value = std::env::var_os(variable);
    value.unwrap_or_else(|| panic!("{variable} is not set: see docs/development.md")).into()
}

/// Runs a command to its end, with no input.
pub fn run(command: &mut Command) -> Outcome {
    Running::start(command).finish()
}

/// A program in the background, killed when dropped. Its output goes to files, so it never blocks on it.
pub struct Running {
    command: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
    started: Instant,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self::with_input(command, b"")
    }

    pub fn with_input(command: &mut Command, input: &[u8]) -> Self {
        let mut stdin = tempfile::tempfile().expect("a temporary file");
        stdin.write_all(input).and_then(|()| stdin.rewind()).expect("room for the input");
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().expect("a temporary file"));
        let into = |file: &NamedTempFile| Stdio::from(File::create(file).expect("a temporary file"));
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let text = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let child = command.stdin(stdin).stdout(into(&stdout)).stderr(into(&stderr)).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {text}: {error}"));
        Self { command: text, child, stdout, stderr, started: Instant::now() }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("our own child").is_some()
    }

    /// What it has printed so far, stdout and then stderr.
    pub fn output(&self) -> String {
        text_of(&self.stdout) + &text_of(&self.stderr)
    }

    /// Waits for its end.
    pub fn finish(mut self) -> Outcome {
        let waiting = Instant::now();
        while !self.has_ended() {
            assert!(waiting.elapsed() < PATIENCE, "{} hangs:\n{}", self.command, self.output());
            std::thread::sleep(
                (waiting.elapsed() / 100).clamp(Duration::from_millis(1), Duration::from_millis(50)),
            );
        }
        Outcome {
            command: self.command.clone(),
            code: self.child.wait().expect("our own child").code(),
            stdout: text_of(&self.stdout),
            stderr: text_of(&self.stderr),
            took: self.started.elapsed(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn text_of(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&std::fs::read(file).expect("our own file")).into_owned()
}

/// How a command ended. It displays as the command with all its output.
#[derive(Debug, Clone)]
pub struct Outcome {
    pub command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub took: Duration,
}

impl Outcome {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    /// Asserts success, and gives stdout without the space around it.
    #[track_caller]
    pub fn ok(&self) -> String {
        self.exits(0).stdout.trim().to_owned()
    }

    /// Like [`Self::ok`], for [`crate::eventually`].
    pub fn result(&self) -> Result<String, String> {
        if self.succeeded() { Ok(self.stdout.trim().to_owned()) } else { Err(self.to_string()) }
    }

    /// Whether it succeeded and printed exactly this, for [`crate::eventually`].
    pub fn printed(&self, expected: &str) -> Result<(), String> {
        if self.result()? == expected { Ok(()) } else { Err(format!("expected {expected:?} from {self}")) }
    }

    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert!(self.code == Some(code), "expected exit code {code} from {self}");
        self
    }

    /// Asserts that stdout or stderr holds this text.
    #[track_caller]
    pub fn mentions(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text) || self.stderr.contains(text), "expected {text:?} from {self}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("stdout is not JSON ({error}): {self}"),
        }
    }

    /// The first finding with this code, from a command run with `--output json`.
    #[track_caller]
    pub fn finding(&self, code: &str) -> Value {
        let report = self.json();
        match report["findings"].as_array().into_iter().flatten().find(|finding| finding["code"] == code) {
            Some(finding) => finding.clone(),
            None => panic!("expected the finding {code} from {self}"),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, code, stdout, stderr, took } = self;
        let code = code.map_or("a signal".to_owned(), |code| format!("exit code {code}"));
        write!(f, "{command}\nended with {code} after {took:.1?}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}
