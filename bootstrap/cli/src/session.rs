//! What every command shares: the cluster file, output, consent and the exit code.

use std::io::{BufRead, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use keelson_cluster::files;
use keelson_core::{Agreement, Code, Consent, Events, Failure, Finding};
use serde::Serialize;
use serde_json::{Value, json};

use crate::mounts;
use crate::progress::Progress;

/// One byte past what the reader accepts, so that it can name the cause without all being read.
const LONGEST_FILE: u64 = (16 << 20) + 1;

#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// The cluster file
    #[arg(long, global = true, env = "RKE_CONFIG", default_value = "cluster.yml", value_name = "FILE")]
    config: PathBuf,
    /// The form of the result on standard output
    #[arg(long, global = true, value_enum, default_value_t = Output::Text)]
    output: Output,
    /// Consent to what destroys data or changes the Kubernetes version
    #[arg(long, short, global = true)]
    yes: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Output {
    Text,
    Json,
}

pub struct Session {
    common: Common,
    progress: Arc<Progress>,
    /// Held back until the end, so that a result and a failure make one JSON document.
    result: Mutex<Option<Value>>,
    /// After one consent something may have changed, which exit code 2 would deny.
    has_agreed: AtomicBool,
    /// The JSON document has been started, with a list that is still open.
    has_rows: AtomicBool,
    /// Standard output has a JSON document on each line, and no last one unless something fails.
    streams: AtomicBool,
}

impl Session {
    pub fn new(common: Common) -> Self {
        Self {
            common,
            progress: Arc::new(Progress::new()),
            result: Mutex::new(None),
            has_agreed: AtomicBool::new(false),
            has_rows: AtomicBool::new(false),
            streams: AtomicBool::new(false),
        }
    }

    pub fn config_path(&self) -> &Path {
        &self.common.config
    }

    /// The directory of the cluster file, where its kubeconfig and recovery key lie.
    pub fn directory(&self) -> &Path {
        files::directory_of(self.config_path())
    }

    pub fn read_config(&self) -> Result<Vec<u8>, Failure> {
        let path = self.config_path();
        let mut bytes = Vec::new();
        std::fs::File::open(path).and_then(|file| file.take(LONGEST_FILE).read_to_end(&mut bytes)).map_err(
            |error| {
                Failure::bad_input(mounts::check_input(path).err().unwrap_or_else(|| {
                    Finding::error(Code::ConfigUnreadable, format!("cannot read {}", path.display()))
                        .caused_by(&error)
                        .remedy("Name the cluster file with --config, or start one with `keelson config init` or `keelson up --single-node`.")
                }))
            },
        )?;
        Ok(bytes)
    }

    /// Progress and warnings, shown on standard error.
    pub fn events(&self) -> Events {
        let progress = self.progress.clone();
        Events::new(move |event| progress.show(event))
    }

    /// On standard error, like progress.
    pub fn note(&self, text: &str) {
        self.progress.suspend(|| print_line(std::io::stderr(), text));
    }

    /// Gives the command's result. A command that fails afterwards has its findings added to the JSON.
    pub fn show(&self, result: &impl Serialize, text: impl FnOnce() -> String) {
        match self.common.output {
            Output::Json => {
                *self.result.lock().unwrap_or_else(PoisonError::into_inner) =
                    serde_json::to_value(result).ok();
            }
            Output::Text => self.progress.suspend(|| print_line(std::io::stdout(), &text())),
        }
    }

    /// Writes more rows of the result's one list `field` at once, since it may be too long to hold.
    pub fn show_rows(&self, field: &str, rows: &[impl Serialize], text: impl FnOnce() -> String) {
        if self.common.output == Output::Text {
            return self.progress.suspend(|| print_line(std::io::stdout(), &text()));
        }
        let (start, mut part) = (format!("{{\n  \"{field}\": ["), String::new());
        for row in rows {
            part.push_str(if self.has_rows.swap(true, Ordering::Relaxed) { "," } else { start.as_str() });
            part.push_str("\n    ");
            part.push_str(&json!(row).to_string());
        }
        let _ = self.progress.suspend(|| std::io::stdout().write_all(part.as_bytes()));
    }

    /// Shows one of many results at once. In JSON it is one line.
    pub fn show_one_of_many(&self, result: &impl Serialize, text: impl FnOnce() -> String) {
        let line = if self.common.output == Output::Json { json!(result).to_string() } else { text() };
        self.streams.store(true, Ordering::Relaxed);
        // Under `| head`, a command that follows for ever has to end with its reader.
        if self.progress.suspend(|| writeln!(std::io::stdout(), "{line}")).is_err() {
            std::process::exit(0);
        }
    }

    /// For a command that may have several questions, and asks each once.
    pub fn agreement(&self) -> Agreement<'_> {
        Agreement::asking(|consents| self.confirm(consents))
    }

    /// Passes with `--yes`, or when the operator agrees at a terminal.
    pub fn confirm(&self, consents: &[Consent]) -> Result<(), Failure> {
        let what = &Vec::from_iter(consents.iter().map(ToString::to_string)).join(", and ");
        if self.common.yes || (std::io::stdin().is_terminal() && self.progress.suspend(|| ask(what))) {
            self.has_agreed.store(true, Ordering::Relaxed);
            return Ok(());
        }
        Err(Failure::bad_input(
            Finding::error(Code::ConsentNeeded, format!("this would {what}"))
                .evidence("no consent was given")
                .remedy("If that is what you want, run the command again with --yes."),
        ))
    }

    pub fn finish(self, outcome: Result<(), Failure>) -> ExitCode {
        let warnings = self.progress.finish();
        let (code, mut findings) = match outcome {
            Ok(()) => (0, Vec::new()),
            Err(failure) if failure.bad_input && !self.has_agreed.into_inner() => (2, failure.findings),
            Err(failure) => (1, failure.findings),
        };
        for finding in &findings {
            print_line(std::io::stderr(), &finding.to_string());
        }
        if self.common.output == Output::Json && self.streams.into_inner() {
            if !findings.is_empty() {
                print_line(std::io::stdout(), &json!({ "findings": findings }).to_string());
            }
        } else if self.common.output == Output::Json {
            findings.extend(warnings);
            let result = self.result.into_inner().unwrap_or_else(PoisonError::into_inner);
            let mut result = result.unwrap_or_else(|| json!({}));
            if let Some(fields) = result.as_object_mut() {
                fields.entry("findings").or_insert_with(|| json!(findings));
            }
            let start = if self.has_rows.into_inner() { "\n  ]," } else { "{" };
            print_line(std::io::stdout(), &format!("{result:#}").replacen('{', start, 1));
        }
        ExitCode::from(code)
    }
}

fn ask(what: &str) -> bool {
    let _ = write!(std::io::stderr(), "This will {what}.\nGo on? [y/N] ");
    let mut answer = String::new();
    let _ = std::io::stdin().lock().read_line(&mut answer);
    matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}

/// A closed pipe, as under `| head`, is no reason to panic.
pub fn print_line(mut to: impl Write, text: &str) {
    if !text.is_empty() {
        let _ = writeln!(to, "{}", text.trim_end_matches('\n'));
    }
}

/// Shows help, or a usage error; the latter also as a finding where JSON was asked for.
pub fn report_usage(error: &clap::Error) -> ExitCode {
    let _ = error.print();
    if !error.use_stderr() {
        return ExitCode::SUCCESS;
    }
    let args: Vec<_> = std::env::args_os().collect();
    if args.iter().any(|arg| arg == "--output=json")
        || args.windows(2).any(|pair| pair == ["--output", "json"])
    {
        let text = error.to_string();
        let message = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
        let finding = Finding::error(Code::Usage, message).evidence(&text).remedy("See `keelson --help`.");
        print_line(std::io::stdout(), &format!("{:#}", json!({ "findings": [finding] })));
    }
    ExitCode::from(2)
}
