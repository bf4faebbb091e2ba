use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keelson_addons::Certainty;
use keelson_airgap::{Bundle, Recipe, SigningKey, Sources};
use keelson_cluster::files;
use keelson_core::{Code, Failure, Finding, Secret};
use keelson_images::{Platform, Reference};

use super::needs::Use;
use super::registries::{read_text, unusable};
use super::{needs, registries, summary};
use crate::session::Session;
use crate::{mounts, output};

const BUNDLE: output::Kind =
    output::Kind { name: "bundle", code: Code::BundleInput, recognises: |path| Bundle::open(path).is_ok() };

#[derive(clap::Args)]
pub struct Args {
    /// The file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// An image to add to those that the cluster file needs
    #[arg(long = "image", value_name = "REF")]
    images: Vec<Reference>,
    /// A file of more images, one a line; # starts a comment
    #[arg(long = "image-list", value_name = "FILE")]
    lists: Vec<PathBuf>,
    /// Leave out an image that `images list` calls likely. `up` then does not ask for it either
    #[arg(long = "skip-image", value_name = "REF")]
    skipped: Vec<Reference>,
    /// An archive of `docker save`, or an OCI layout, whose images are all added
    #[arg(long = "archive", value_name = "FILE")]
    archives: Vec<PathBuf>,
    /// Add the appliance's image, so that `docker load` of the bundle gives it
    #[arg(long, value_name = "REF", num_args = 0..=1, default_missing_value = "keelson")]
    appliance: Option<Reference>,
    /// The hosts' platform [default: that of the system images, or of this machine]
    #[arg(long, value_name = "linux/ARCH")]
    platform: Option<Platform>,
    /// Carry every platform of an image that is pinned by digest, as `bundle push` needs to keep that digest
    #[arg(long)]
    all_platforms: bool,
    /// Sign with this minisign secret key. Its password is read from MINISIGN_PASSWORD
    #[arg(long, value_name = "FILE")]
    sign_key: Option<PathBuf>,
    /// Look for images only here [default: bundles, the local engine, then registries]
    #[arg(long, value_enum, value_name = "SOURCE")]
    from: Option<Source>,
    /// Ask a mirror in place of a registry: docker.io=mirror.example:5000/hub
    #[arg(long = "mirror", value_name = "REGISTRY=MIRROR", value_parser = parse_mirror)]
    mirrors: Vec<(String, String)>,
    /// Where downloads and compressed layers are kept for the next run [default: .keelson-cache beside the file]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    #[command(flatten)]
    registries: registries::Args,
    #[command(flatten)]
    needs: needs::Args,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Source {
    Engine,
    Registry,
}

fn parse_mirror(text: &str) -> Result<(String, String), String> {
    let (registry, mirror) = text.split_once('=').ok_or("expected REGISTRY=MIRROR")?;
    let mirror = mirror.trim_end_matches('/');
    // A misspelt registry would match no image, and the real one would be asked instead.
    match format!("{registry}/a/b").parse::<Reference>() {
        Ok(name) if name.repository() == "a/b" => match name.moved_to(mirror) {
            Ok(_) => Ok((name.registry().to_owned(), mirror.to_owned())),
            Err(_) => Err("the mirror must be host[:port][/path], without a scheme".to_owned()),
        },
        _ => Err("the registry must be host[:port], as image names have it".to_owned()),
    }
}

pub async fn run(args: Args, session: &Session) -> Result<(), Failure> {
    if args.from == Some(Source::Engine) && (args.registries.is_given() || !args.mirrors.is_empty()) {
        return Err(Failure::bad_input(
            Finding::error(Code::InputsDisagree, "`--from engine` asks no registry")
                .evidence("--mirror, --registry-ca and --plain-http are for registries")
                .remedy("Leave out the one or the others."),
        ));
    }
    output::check(&args.out, &BUNDLE).map_err(Failure::bad_input)?;
    let directory = files::directory_of(&args.out);
    for path in &args.archives {
        mounts::check_input(path).map_err(Failure::bad_input)?;
        path.metadata().map_err(|error| unusable(path, "--archive", error.to_string()))?;
    }
    let sign_with = args.sign_key.as_deref().map(signing_key).transpose().map_err(Failure::bad_input)?;
    let mut images: Vec<_> = args.images.iter().map(Reference::to_string).collect();
    for path in &args.lists {
        images.extend(read_list(path)?);
    }
    let (plain_http, authorities) = (&args.registries.plain_http, &args.registries.authorities()?);
    let needs = args.needs.gather(session, needs::Manifests::Downloaded { plain_http, authorities }).await?;
    if let Some(warning) = needs.unrendered.as_ref().filter(|_| images.is_empty() && args.archives.is_empty())
    {
        let refusal =
            Finding::error(warning.code, format!("{}, so its images are not known", warning.message));
        let remedy = "Correct its values. If it needs a cluster, name its images with --image, --image-list or --archive.";
        return Err(Failure::bad_input(refusal.evidence(&warning.evidence).remedy(remedy)));
    }
    let Chosen { images, guesses, skipped } = choose(images, &args.skipped, &needs.others)?;
    let has_images = needs.system.is_some()
        || args.appliance.is_some()
        || images.len() + needs.overrides.len() + args.archives.len() > 0;
    if !has_images && needs.manifests.is_empty() {
        return Err(Failure::bad_input(
            Finding::error(Code::BundleEmpty, "the bundle would be empty")
                .evidence("there are no system images, no addon has an image, and none was named")
                .remedy("Name images with --image, --image-list or --archive."),
        ));
    }

    let mut registries = args.registries.registries(needs.cluster.as_ref(), &session.events())?;
    for (registry, mirror) in &args.mirrors {
        registries.mirror(registry, mirror).map_err(Failure::bad_input)?;
    }
    let architecture = needs
        .bundles
        .iter()
        .find(|bundle| bundle.system_images().is_some())
        .map(|bundle| bundle.architecture());
    let recipe = Recipe {
        platform: args
            .platform
            .unwrap_or_else(|| Platform::linux(architecture.as_deref().unwrap_or(std::env::consts::ARCH))),
        all_platforms: args.all_platforms,
        system: needs.system,
        overrides: needs.overrides.into_values().collect(),
        images,
        guesses,
        skipped,
        archives: args.archives,
        appliance: args.appliance.map(|name| name.to_string()),
        manifests: needs.manifests,
        sign_with,
    };
    let default_cache = directory.join(".keelson-cache");
    let sources = Sources {
        bundles: needs.bundles,
        only_own_from_bundles: args.from.is_some(),
        engine: args.from != Some(Source::Registry),
        registries: (args.from != Some(Source::Engine)).then_some(registries),
        cache: args.cache.unwrap_or_else(|| default_cache.clone()),
    };
    let created = keelson_airgap::create(recipe, &sources, &args.out, &session.events()).await;
    hand_over(&default_cache, directory);
    let created = created?;
    for file in
        [&created.file, &created.file.with_added_extension("sha256")].into_iter().chain(&created.signature)
    {
        hand_over(file, directory);
    }
    session.show(&created, || {
        let signature = created
            .signature
            .iter()
            .map(|path| format!("\nsignature {}", path.display()))
            .collect::<String>();
        format!(
            "{}: {}\nsha256 {}{signature}",
            created.file.display(),
            summary(&created.inventory),
            created.sha256
        )
    });
    Ok(())
}

/// The fields of these names in a [`Recipe`].
struct Chosen {
    images: Vec<String>,
    guesses: BTreeMap<String, String>,
    skipped: BTreeSet<String>,
}

/// `images` are those that flags name. Only a guess can be skipped: a pod would not start without any other.
fn choose(
    mut images: Vec<String>,
    skipped: &[Reference],
    of_addons: &BTreeMap<String, Use>,
) -> Result<Chosen, Failure> {
    let canonical =
        |name: &String| name.parse::<Reference>().map_or_else(|_| name.clone(), |it| it.canonical());
    let with = |certainty| of_addons.iter().filter(move |(_, used)| used.certainty == certainty);
    images.extend(with(Certainty::Certain).map(|(name, _)| name.clone()));
    let certain: BTreeSet<_> = images.iter().map(canonical).collect();
    let likely = || with(Certainty::Likely).filter(|(name, _)| !certain.contains(&canonical(name)));
    let guesses: BTreeMap<_, _> =
        likely().map(|(name, used)| (canonical(name), used.found_in.clone().unwrap_or_default())).collect();
    let skipped: BTreeSet<_> = skipped.iter().map(Reference::canonical).collect();
    if let Some(name) = skipped.iter().find(|name| !guesses.contains_key(*name)) {
        let why = if certain.contains(name) {
            "a pod template or another flag asks for it"
        } else {
            "it would not go in anyway"
        };
        return Err(Failure::bad_input(
            Finding::error(Code::InputsDisagree, format!("--skip-image cannot leave out {name}"))
                .evidence(why)
                .remedy("Skip only what `keelson images list` calls likely."),
        ));
    }
    images.extend(likely().map(|(name, _)| name.clone()).filter(|name| !skipped.contains(&canonical(name))));
    Ok(Chosen { images, guesses, skipped })
}

/// The appliance runs as root, and what it writes is for whoever owns the directory. Others may not give files away.
fn hand_over(path: &Path, directory: &Path) {
    let (Ok(owner), Ok(found)) = (directory.metadata(), path.symlink_metadata()) else { return };
    if found.is_dir() {
        path.read_dir().into_iter().flatten().flatten().for_each(|entry| hand_over(&entry.path(), directory));
    }
    if found.is_dir() || (found.is_file() && found.nlink() == 1) {
        let _ = std::os::unix::fs::lchown(path, Some(owner.uid()), Some(owner.gid()));
    }
}

fn signing_key(path: &Path) -> Result<SigningKey, Finding> {
    mounts::check_input(path)?;
    SigningKey::read(path, std::env::var("MINISIGN_PASSWORD").ok().map(Secret::new).as_ref())
}

fn read_list(path: &Path) -> Result<Vec<String>, Failure> {
    let mut names = Vec::new();
    for (index, line) in
        read_text(path, "--image-list")?.replace("\r\n", "\n").split(['\r', '\n']).enumerate()
    {
        let name = line.split('#').next().unwrap_or_default().trim();
        match name.parse::<Reference>() {
            _ if name.is_empty() => {}
            Ok(name) => names.push(name.to_string()),
            Err(error) => return Err(unusable(path, "--image-list", format!("line {}: {error}", index + 1))),
        }
    }
    Ok(names)
}
