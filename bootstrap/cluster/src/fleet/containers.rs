//! What is done to a component's containers on one host, in calls that can each be the last.

use std::collections::BTreeMap;

use keelson_core::Finding;
use keelson_plan::{Component, Container, ENCRYPTION_FILE};
use keelson_spec::Account;

use super::Machine;
use crate::hosts::{ContainerStatus, Host, Hosts, NewContainer};

/// An API server needs a few seconds to finish its requests, and etcd to hand over its leadership.
const STOP_SECONDS: i32 = 15;

impl<H: Hosts> Machine<H> {
    pub(crate) async fn status(&self, component: Component) -> Result<Option<ContainerStatus>, Finding> {
        self.host.inspect(&component.container_name()).await
    }

    /// Of the container that a replacement has set aside.
    pub(crate) async fn previous(&self, component: Component) -> Result<Option<ContainerStatus>, Finding> {
        self.host.inspect(&component.previous_name()).await
    }

    /// Whether an older container could serve the cluster's data in the place of the wanted one: it is the same
    /// program, and has the same keys to what is stored.
    pub(crate) async fn can_stand_in(
        &self,
        older: &ContainerStatus,
        wanted: &Container,
    ) -> Result<bool, Finding> {
        if older.image != keelson_images::engine_name(&wanted.image) {
            return Ok(false);
        }
        let path = format!("{}/{}/{ENCRYPTION_FILE}", self.files_dir(wanted.component), older.hash());
        let wanted_keys = wanted.files.get(ENCRYPTION_FILE).map(|keys| keys.expose().as_bytes());
        Ok(self.host.read(&path).await?.as_deref() == wanted_keys)
    }

    /// Writes the container's files, and starts it in place of any that has its name.
    /// `unhashed_env` is for what a component reads only on its first start.
    pub(crate) async fn run(
        &self,
        container: &Container,
        cluster_id: &str,
        unhashed_env: &[String],
    ) -> Result<(), Finding> {
        let (name, hash) = (container.component.container_name(), &container.hash());
        let directory = &format!("{}/{hash}", self.files_dir(container.component));
        let files =
            container.files.iter().map(|(name, text)| (name.clone(), text.expose().as_bytes().to_vec()));
        self.host.write_dir(directory, &files.collect::<BTreeMap<_, _>>()).await?;
        self.remove_container(container.component).await?;
        self.lend_etcd_files(container.docker.account, hash).await?;
        let env = container.with_env(unhashed_env).env;
        self.host
            .create(&NewContainer { name: name.clone(), container, hash, cluster_id, directory, env })
            .await?;
        self.host.start(&name).await
    }

    pub(crate) async fn stop(&self, component: Component) -> Result<(), Finding> {
        self.host.stop(&component.container_name(), STOP_SECONDS).await
    }

    /// Stops it gently first.
    pub(crate) async fn remove_container(&self, component: Component) -> Result<(), Finding> {
        self.stop(component).await?;
        self.host.delete(&component.container_name()).await
    }

    pub(crate) async fn halt(&self, component: Component, seconds: i32) -> Result<(), Finding> {
        self.park(&component.container_name(), seconds).await
    }

    /// Undoes [`Machine::halt`].
    pub(crate) async fn resume(&self, component: Component) -> Result<(), Finding> {
        if component == Component::Etcd
            && let Some(status) = self.status(component).await?
            && !status.running
        {
            self.lend_etcd_files(status.account.unwrap_or(Account::ROOT), status.hash()).await?;
        }
        self.unpark(&component.container_name()).await
    }

    /// Only etcd runs as anyone but root. What a restore or an earlier member wrote is root's.
    async fn lend_etcd_files(&self, account: Account, hash: &str) -> Result<(), Finding> {
        if account == Account::ROOT {
            return Ok(());
        }
        self.host.give_dir(&format!("{}/{hash}", self.files_dir(Component::Etcd)), account).await?;
        self.host.give_dir(&self.path("etcd"), account).await
    }

    /// Stops a component and keeps its container, so that [`Machine::put_back`] can start it again.
    pub(crate) async fn set_aside(&self, component: Component) -> Result<(), Finding> {
        self.halt(component, STOP_SECONDS).await?;
        self.host.rename_container(&component.container_name(), &component.previous_name()).await
    }

    /// It is not started.
    pub(crate) async fn put_back(&self, component: Component) -> Result<(), Finding> {
        self.remove_container(component).await?;
        self.host.rename_container(&component.previous_name(), &component.container_name()).await
    }

    /// Removes a component's previous container, and all its files but those of `keep`.
    pub(crate) async fn tidy(&self, component: Component, keep: Option<&str>) -> Result<(), Finding> {
        self.host.delete(&component.previous_name()).await?;
        let directory = self.files_dir(component);
        for entry in self.host.list(&directory).await? {
            if Some(entry.name.as_str()) != keep {
                self.host.remove(&format!("{directory}/{}", entry.name)).await?;
            }
        }
        Ok(())
    }

    /// Stops a container so that a reboot does not start it either. One that is absent is passed over.
    pub(crate) async fn park(&self, name: &str, seconds: i32) -> Result<(), Finding> {
        // In this order, a run that is cut off leaves nothing running that would not come back.
        self.host.stop(name, seconds).await?;
        self.host.set_restart(name, false).await
    }

    pub(crate) async fn unpark(&self, name: &str) -> Result<(), Finding> {
        self.host.set_restart(name, true).await?;
        self.host.start(name).await
    }

    /// Whether the component's container runs, or RKE's in its place.
    pub(crate) async fn runs(&self, component: Component) -> Result<bool, Finding> {
        for name in [component.container_name().as_str()].into_iter().chain(component.rke_counterpart()) {
            if self.host.inspect(name).await?.is_some_and(|it| it.running) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn files_dir(&self, component: Component) -> String {
        self.path(&format!("components/{component}"))
    }
}
