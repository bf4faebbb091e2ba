//! `images list`.

pub mod needs;

use keelson_core::Failure;
use serde_json::json;

use crate::session::Session;
use crate::table::table;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the images that the cluster file needs, those of its addons included
    List(ListArgs),
}

#[derive(clap::Args)]
pub struct ListArgs {
    #[command(flatten)]
    needs: needs::Args,
    /// Print the names alone, one a line
    #[arg(long, short)]
    quiet: bool,
}

pub async fn run(Command::List(args): Command, session: &Session) -> Result<(), Failure> {
    let needs = args.needs.gather(session, needs::Manifests::FromBundles).await?;
    let library = keelson_airgap::Library::new(needs.bundles.clone(), &[]);
    let images = needs.by_image();
    let row = |(name, users)| json!({ "name": name, "needed_by": users, "bundled": library.has(name) });
    let result = json!({
        "kubernetes": needs.system.as_ref().map(|system| system.kubernetes),
        "images": images.iter().map(|(name, users)| row((name.as_str(), users))).collect::<Vec<_>>(),
    });
    session.show(&result, || match args.quiet {
        true => images.keys().cloned().collect::<Vec<_>>().join("\n"),
        false => table(
            ["IMAGE", "BUNDLED", "NEEDED BY"],
            images.iter().map(|(name, users)| {
                [name.clone(), if library.has(name) { "yes" } else { "no" }.to_owned(), users.join(", ")]
            }),
        ),
    });
    Ok(())
}
