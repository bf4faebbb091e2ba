use clap::CommandFactory;
use keelson_core::Failure;
use serde_json::json;

use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that is to read the script
    shell: clap_complete::Shell,
}

pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "keelson", &mut script);
    let script = String::from_utf8_lossy(&script);
    session.show(&json!({ "script": script }), || script.to_string());
    Ok(())
}
