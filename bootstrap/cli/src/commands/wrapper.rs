use keelson_core::Failure;
use serde_json::json;

use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// The image that the script runs
    #[arg(long, default_value = "keelson")]
    image: String,
}

pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let quoted = format!("'{}'", args.image.replace('\'', r"'\''"));
    let script = include_str!("wrapper.sh").replace("image=keelson", &format!("image={quoted}"));
    session.show(&json!({ "script": script }), || script.clone());
    Ok(())
}
