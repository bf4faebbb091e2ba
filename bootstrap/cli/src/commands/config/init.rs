//! A first cluster file, with the keys that most clusters come to need as comments.

use keelson_cluster::files;
use keelson_core::{Code, Events, Failure, Finding, Secret};
use keelson_host::{Environment, SshConfig};
use serde_json::json;

use crate::commands::fleet;
use crate::mounts;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// The hosts. Of three or more, the first three run etcd and the control plane; otherwise the first does
    #[arg(value_name = "ADDRESS")]
    addresses: Vec<String>,
    /// The SSH user, who needs access to the Docker socket [default: the one in ~/.ssh/config, or root]
    #[arg(long)]
    user: Option<String>,
}

pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let path = session.config_path();
    mounts::check_output(session.directory()).map_err(Failure::bad_input)?;
    if path.symlink_metadata().is_ok() {
        return Err(Failure::bad_input(
            Finding::error(Code::Usage, format!("{} exists already", path.display()))
                .evidence("`config init` overwrites nothing")
                .remedy("Edit that file, or name another with --config."),
        ));
    }
    let text = first_file(args, &session.events());
    let next = if args.addresses.is_empty() {
        "Fill in its hosts, and run `keelson check`."
    } else {
        fleet::read_strictly(text.as_bytes(), session)?;
        "Read it, and run `keelson check`."
    };
    files::write_private(path, &Secret::new(text))?;
    session.show(&json!({"path": path.to_string_lossy()}), || format!("Wrote {}. {next}", path.display()));
    Ok(())
}

fn first_file(args: &Args, events: &Events) -> String {
    let ssh = SshConfig::read(&Environment::of_process(), events);
    let placeholder = ["<first-host>".to_owned()];
    let addresses = if args.addresses.is_empty() { &placeholder[..] } else { &args.addresses };
    let control_planes = if addresses.len() >= 3 { 3 } else { 1 };
    let node = |(place, address): (usize, &String)| {
        let user = args.user.as_deref().or((!ssh.has_user_for(address)).then_some("root"));
        // A JSON string is a YAML string too, so what was typed stays one value.
        let user = user.map(|user| format!("    user: {}\n", json!(user))).unwrap_or_default();
        let roles = if place < control_planes { "controlplane, etcd, worker" } else { "worker" };
        format!("  - address: {}\n{user}    role: [{roles}]\n", json!(address))
    };
    include_str!("init.yml").replacen(
        "nodes:\n",
        &format!("nodes:\n{}", String::from_iter(addresses.iter().enumerate().map(node))),
        1,
    )
}
