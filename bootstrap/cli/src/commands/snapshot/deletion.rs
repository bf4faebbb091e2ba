//! `--before-deletion-of`, of `snapshot restore` and `snapshot extract`.

use std::path::{Path, PathBuf};

use clap::Arg;
use clap::builder::ArgPredicate;
use keelson_backup::history::before_deletion;
use keelson_backup::restore::Source;
use keelson_core::Failure;

use super::object::{Object, at_rest_keys};
use crate::session::Session;

const FLAG: &str = "before_deletion_of";

#[derive(clap::Args)]
pub struct BeforeDeletion {
    /// Go to the last revision before this object's deletion began; SNAPSHOT is then `latest` unless it is given
    #[arg(long, value_name = "KIND/NAME", value_parser = Object::parse_named)]
    #[arg(conflicts_with_all = ["at", "revision"])]
    before_deletion_of: Option<Object>,
}

/// For a command that has no other use for a namespace or for the API server's keys.
#[derive(clap::Args)]
pub struct DeletionFlags {
    #[command(flatten)]
    before: BeforeDeletion,
    /// The namespace of the deleted object [default: default]
    #[arg(long, short, requires = FLAG)]
    namespace: Option<String>,
    /// The API server's own, if the deleted object is encrypted at rest [default: the one in the snapshot]
    #[arg(long, value_name = "FILE", requires = FLAG)]
    encryption_provider_config: Option<PathBuf>,
}

/// The flag stands in for the arguments SNAPSHOT and OBJECT.
pub fn excuse_positionals(arg: Arg) -> Arg {
    if arg.get_id() == "snapshot" {
        arg.required(false).required_unless_present(FLAG).default_value_if(
            FLAG,
            ArgPredicate::IsPresent,
            "latest",
        )
    } else if arg.get_id() == "object" {
        arg.required_unless_present(FLAG)
    } else {
        arg
    }
}

impl BeforeDeletion {
    /// The kind and the name, or nothing without the flag.
    pub fn words(&self) -> Vec<&str> {
        let object = self.before_deletion_of.as_ref();
        let (kind, name) = (object.map(|it| it.kind.as_str()), object.and_then(|it| it.name.as_deref()));
        kind.into_iter().chain(name).collect()
    }

    /// Without the flag, `source` stays as it is.
    pub async fn rewind(
        &self,
        source: Source,
        namespace: Option<&str>,
        encryption_config: Option<&Path>,
        session: &Session,
    ) -> Result<Source, Failure> {
        let Some(object) = &self.before_deletion_of else { return Ok(source) };
        let (scope, keys, events) =
            (object.scope(namespace), at_rest_keys(encryption_config)?, session.events());
        Ok(Box::pin(before_deletion(source, &scope, keys, &events)).await?)
    }
}

impl DeletionFlags {
    pub async fn rewind(&self, source: Source, session: &Session) -> Result<Source, Failure> {
        let (namespace, config) = (self.namespace.as_deref(), self.encryption_provider_config.as_deref());
        self.before.rewind(source, namespace, config, session).await
    }
}
