//! Preflight, images and addons on real hosts.

use keelson_addons::Options;
use keelson_core::{Failure, Finding};
use keelson_images::SystemImages;
use keelson_plan::goals::AddonScope;
use keelson_plan::{State, access};

use super::{Live, accounts};
use crate::hosts::{AddonChange, AddonRun, Delivery, ImageRecord};
use crate::{Fleet, Machine, addons, images, preflight};

impl Delivery for Live {
    async fn preflight(fleet: &Fleet) -> Result<Vec<Finding>, Failure> {
        Ok(preflight::preflight(&fleet.cluster, &preflight::subjects(fleet).await?, &fleet.events).await)
    }

    async fn firewall_instructions(fleet: &Fleet) -> Option<String> {
        preflight::firewall_instructions(fleet).await
    }

    fn system_images(&self, running: Option<&SystemImages>) -> Vec<SystemImages> {
        self.images.system_images(running)
    }

    async fn image_record(
        fleet: &Fleet,
        base: Option<&State>,
        system: &SystemImages,
    ) -> Result<ImageRecord, Finding> {
        images::next_record(fleet, base, system).await
    }

    async fn check_images(fleet: &Fleet, state: &State, scope: AddonScope) -> Result<(), Failure> {
        images::check(fleet, state, addons::own(fleet, scope).await?).await
    }

    async fn missing_images(fleet: &Fleet, state: &State, machine: &Machine) -> Result<Vec<String>, Finding> {
        images::missing(fleet, state, machine).await
    }

    async fn send_images(fleet: &Fleet, state: &State, machine: &Machine) -> Result<(), Finding> {
        images::deliver(fleet, state, machine).await
    }

    async fn await_applications(fleet: &Fleet, state: &State) -> Vec<Finding> {
        images::await_applications(fleet, state, |_| true).await
    }

    async fn load_addons(fleet: &Fleet) -> Result<(), Failure> {
        addons::own(fleet, AddonScope::All).await.map(drop)
    }

    async fn keep_manifests(fleet: &Fleet) -> Vec<Finding> {
        images::keep_manifests(fleet).await
    }

    async fn expects_network(fleet: &Fleet, scope: AddonScope) -> Result<bool, Failure> {
        Ok(addons::expects_network(fleet, addons::own(fleet, scope).await?).await?)
    }

    async fn addon_changes(
        fleet: &Fleet,
        state: &State,
        scope: AddonScope,
    ) -> Result<Vec<AddonChange>, Failure> {
        let wanted = addons::wanted(fleet, state, scope).await?;
        let mut changes = keelson_addons::pending(&fleet.kube_client().await?, &wanted).await?;
        changes.retain(|change| {
            scope == AddonScope::All || wanted.iter().any(|addon| addon.name() == change.addon())
        });
        Ok(changes
            .iter()
            .map(|change| AddonChange { description: change.to_string(), consent: change.consent() })
            .collect())
    }

    async fn apply_addons(fleet: &Fleet, state: &State, run: AddonRun) -> Result<(), Failure> {
        let AddonRun { scope, agreed, shown, joined } = run;
        let options = Options {
            agreed,
            shown,
            joined,
            built_in_only: scope == AddonScope::BuiltIn,
            ..addons::options(fleet)
        };
        addons::apply(fleet, state, &addons::wanted(fleet, state, scope).await?, options).await
    }

    async fn grant_access(fleet: &Fleet) -> Result<(), Failure> {
        let (client, options) = (fleet.kube_client().await?, addons::options(fleet));
        keelson_addons::apply_objects(&client, &access::objects().0, &options, &fleet.events).await?;
        if fleet.state().is_none() {
            // The kubelets wait for this step, and not for those.
            tokio::spawn(accounts::create_for_controllers(client));
        }
        Ok(())
    }
}
