//! What a cluster file needs in order to run with no network.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use keelson_addons::{Certainty, FoundImage, Sources};
use keelson_airgap::Bundle;
use keelson_core::{Code, Failure, Finding};
use keelson_images::{Publisher, Reference, SystemImages};
use keelson_spec::Cluster;
use serde::Serialize;

use crate::mounts;
use crate::session::Session;

#[derive(clap::Args)]
#[group(id = "needs")]
pub struct Args {
    /// A bundle to take images from, before the appliance's own
    #[arg(long = "bundle", value_name = "FILE")]
    bundles: Vec<PathBuf>,
    /// Whose system images to use [default: own]
    #[arg(long, value_enum, value_name = "WHOSE")]
    system_images: Option<Whose>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Whose {
    /// keelson's
    Own,
    /// Those of registry.k8s.io, for the file's Kubernetes version. The node image stays keelson's
    Upstream,
    /// No system images: applications alone
    None,
}

/// Where charts, and addons that are given by URL, are read from.
#[derive(Clone, Copy)]
pub enum Manifests<'a> {
    /// Only what no bundle has is downloaded.
    FromBundles,
    Downloaded {
        plain_http: &'a [String],
        authorities: &'a [String],
    },
}

pub struct Needs {
    pub cluster: Option<Cluster>,
    pub bundles: Vec<Bundle>,
    pub system: Option<SystemImages>,
    /// The file's `system_images`, by role. `system` lacks those roles.
    pub overrides: BTreeMap<String, String>,
    /// The addons' images, by full name.
    pub others: BTreeMap<String, Use>,
    /// By what a bundle calls them.
    pub manifests: BTreeMap<String, Vec<u8>>,
    /// The warning about a chart that needs a cluster to be rendered, so that its images are not known.
    pub unrendered: Option<Finding>,
}

/// What needs an image, and where it is named most certainly.
#[derive(Clone, Serialize)]
pub struct Use {
    pub needed_by: Vec<String>,
    pub certainty: Certainty,
    /// `None` for a system image.
    pub found_in: Option<String>,
}

impl Use {
    fn certain() -> Self {
        Self { needed_by: Vec::new(), certainty: Certainty::Certain, found_in: None }
    }
}

impl Args {
    pub async fn gather(&self, session: &Session, from: Manifests<'_>) -> Result<Needs, Failure> {
        let mut bundles = self.bundles.iter().map(|path| open(path)).collect::<Result<Vec<_>, _>>()?;
        Bundle::check_agreement(&bundles).map_err(Failure::bad_input)?;
        bundles.extend(Bundle::own()?);
        let cluster = optional_cluster(session)?;
        let system = self.choose_system(&bundles, cluster.as_ref(), session).map_err(Failure::bad_input)?;
        let mut needs = Needs {
            cluster,
            bundles,
            system,
            overrides: BTreeMap::new(),
            others: BTreeMap::new(),
            manifests: BTreeMap::new(),
            unrendered: None,
        };
        let Some(cluster) = &needs.cluster else { return Ok(needs) };

        if self.system_images != Some(Whose::None) {
            needs.overrides = cluster.system_images.clone();
        }
        needs.system = needs.system.take().map(|system| system.without(&cluster.system_images));
        let mut sources = Sources::new(cluster, session.directory());
        sources.kubernetes = needs.system.as_ref().map(|system| system.kubernetes);
        if let Manifests::Downloaded { plain_http, authorities } = from {
            (sources.plain_http, sources.authorities) = (plain_http, authorities);
        }
        for carried in keelson_addons::carried(cluster) {
            let key = carried.bundle_key();
            let bundled = needs.bundles.iter().find_map(|bundle| bundle.manifests().get(&key));
            let bytes = match bundled.filter(|_| matches!(from, Manifests::FromBundles)) {
                Some(bytes) => bytes.clone(),
                None => carried.fetch(&sources).await?,
            };
            needs.manifests.insert(key, bytes.clone());
            sources.fetched.insert(carried.id(), bytes);
        }
        let addons = keelson_addons::load(&sources).await;
        for addon in addons.map_err(Failure::bad_input)? {
            addon.warnings().iter().for_each(|warning| session.events().warn(warning.clone()));
            let unrendered = addon.warnings().iter().find(|warning| warning.code == Code::ChartUnrendered);
            needs.unrendered = needs.unrendered.take().or(unrendered.cloned());
            for FoundImage { name, certainty, place } in addon.images() {
                let known = needs.others.entry(name).or_insert(Use { certainty, ..Use::certain() });
                known.needed_by.push(format!("addon {}", addon.name()));
                if known.found_in.is_none() || certainty > known.certainty {
                    (known.certainty, known.found_in) = (certainty, Some(place));
                }
            }
        }
        Ok(needs)
    }

    fn choose_system(
        &self,
        bundles: &[Bundle],
        cluster: Option<&Cluster>,
        session: &Session,
    ) -> Result<Option<SystemImages>, Finding> {
        let at_hand: Vec<_> = bundles.iter().filter_map(Bundle::system_images).collect();
        let version = cluster.and_then(|cluster| cluster.kubernetes_version);
        let publisher = match self.system_images.unwrap_or(Whose::Own) {
            Whose::Own => Publisher::Own,
            Whose::Upstream => Publisher::Upstream,
            Whose::None => return Ok(None),
        };
        if let Some(chosen) = publisher.choose(&at_hand, version) {
            return Ok(Some(chosen));
        }
        let versions: Vec<_> = at_hand.iter().map(|system| system.kubernetes.to_string()).collect();
        let finding = match version.filter(|_| !at_hand.is_empty()) {
            Some(version) => Finding::error(
                Code::SystemImagesAbsent,
                format!("there are no system images of Kubernetes {version}"),
            )
            .evidence(format!("at hand: {}", versions.join(", ")))
            .line(cluster.and_then(|cluster| cluster.lines.of("kubernetes_version"))),
            None => Finding::error(Code::SystemImagesAbsent, "there are no system images at hand")
                .evidence("this is not the appliance, and no --bundle has them"),
        };
        let finding = finding.remedy(
            "Run the appliance of that version, give its bundle to --bundle, or use `--system-images none`.",
        );
        // The plain binary is still of use for applications.
        if at_hand.is_empty() && self.system_images.is_none() {
            session.events().warn(finding);
            return Ok(None);
        }
        Err(finding)
    }
}

impl Needs {
    /// The system's images and the addons', by full name.
    pub fn by_image(&self) -> BTreeMap<String, Use> {
        let system =
            self.system.iter().flat_map(|system| &system.names).map(|(role, name)| (role.as_str(), name));
        let mut images = self.others.clone();
        for (role, name) in system.chain(self.overrides.iter().map(|(role, name)| (role.as_str(), name))) {
            let name = name.parse::<Reference>().map_or_else(|_| name.clone(), |name| name.to_string());
            let known = images.entry(name).or_insert_with(Use::certain);
            known.certainty = Certainty::Certain;
            known.needed_by.push(role.to_owned());
        }
        images
    }
}

pub fn open(path: &Path) -> Result<Bundle, Failure> {
    mounts::check_input(path).map_err(Failure::bad_input)?;
    Bundle::open(path)
        .map_err(|finding| if path.exists() { finding.into() } else { Failure::bad_input(finding) })
}

/// `None` if no cluster file was named and there is none here.
pub fn optional_cluster(session: &Session) -> Result<Option<Cluster>, Failure> {
    if session.config_path() == Path::new("cluster.yml") && !session.config_path().exists() {
        return Ok(None);
    }
    let reading = crate::commands::fleet::with_ssh_users(
        keelson_spec::read_leniently(&session.read_config()?),
        session,
    );
    let errors: Vec<_> = reading.findings.into_iter().filter(Finding::is_error).collect();
    reading.cluster.map(Some).ok_or_else(|| Failure::bad_input(errors))
}
