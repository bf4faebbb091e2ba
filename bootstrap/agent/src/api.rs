//! What the agent knows of the cluster, kept current by watches.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::StreamExt;
use keelson_core::cause_chain;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::trouble::Trouble;

/// A watch that breaks twice within this is not resumed.
const BETWEEN_BREAKS: Duration = Duration::from_secs(5);

pub(crate) async fn config(kubeconfig: &Path) -> Result<Config> {
    // The parser's own message may quote the file, which holds a key.
    let unreadable = || anyhow!("cannot read {}: it is missing or not a kubeconfig", kubeconfig.display());
    let file = Kubeconfig::read_from(kubeconfig).map_err(|_| unreadable())?;
    let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
    let mut config = config.context(format!("cannot use {}", kubeconfig.display()))?;
    // Docker may hand its containers the host's proxy, which has no business in the cluster's own traffic.
    config.proxy_url = None;
    config.default_retry = false;
    Ok(config)
}

/// How soon to try the API again. `up` waits on the first answer, so there is no backoff for a while.
pub(crate) fn retry_pause(failing_for: Duration) -> Duration {
    Duration::from_millis(if failing_for < Duration::from_secs(60) { 80 } else { 1000 })
}

/// The nodes lose the API together, and must not all list a large cluster's objects at the same moment.
fn spread(objects: usize) -> Duration {
    const FOR_EACH: Duration = Duration::from_micros(300);
    const LONGEST: Duration = Duration::from_secs(10);
    FOR_EACH.mul_f64(objects as f64).min(LONGEST).mul_f64(fastrand::f64())
}

/// The objects of one kind, each cut down to what the agent uses.
pub(crate) struct Cache<T> {
    pub objects: BTreeMap<(String, String), Arc<T>>,
    /// Why `objects` may be out of date or, at first, empty.
    pub stale: Option<String>,
}

pub(crate) type Watched<T> = watch::Receiver<Cache<T>>;

impl<T> Cache<T> {
    pub(crate) fn current(&self) -> Result<Vec<Arc<T>>, String> {
        match &self.stale {
            Some(why) => Err(why.clone()),
            None => Ok(self.objects.values().cloned().collect()),
        }
    }
}

/// Receivers wake only when what `T` keeps of an object has changed.
pub(crate) fn follow<K, T>(client: &Client) -> Watched<T>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: From<K> + PartialEq + Send + Sync + 'static,
{
    let stale = Some(format!("the API server has not listed {} yet", K::plural(&())));
    let (cache, watched) = watch::channel(Cache { objects: BTreeMap::new(), stale });
    let api = Api::<K>::all(client.clone());
    tokio::spawn(async move {
        let (mut trouble, mut failing_since) = (Trouble::default(), Instant::now());
        loop {
            // This starts over with a list: after a restore, the old position may lie in the future.
            let why = match list_and_watch(api.clone(), &cache, &mut trouble).await {
                Ok(()) => "the watch ended".to_owned(),
                Err(
                    watcher::Error::InitialListFailed(kube::Error::Api(status))
                    | watcher::Error::WatchError(status),
                ) => status.message,
                Err(error) => cause_chain(&error),
            };
            let why = Some(format!("cannot read {} from the API server: {why}", K::plural(&())));
            trouble.note(&K::plural(&()), why.clone());
            if cache.borrow().stale.is_none() {
                failing_since = Instant::now();
            }
            cache.send_if_modified(|cache| std::mem::replace(&mut cache.stale, why.clone()) != why);
            let objects = cache.borrow().objects.len();
            sleep(retry_pause(failing_since.elapsed()) + spread(objects)).await;
        }
    });
    watched
}

async fn list_and_watch<K, T>(
    api: Api<K>,
    cache: &watch::Sender<Cache<T>>,
    trouble: &mut Trouble,
) -> Result<(), watcher::Error>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: From<K> + PartialEq,
{
    let key = |object: &K| {
        let meta = object.meta();
        (meta.namespace.clone().unwrap_or_default(), meta.name.clone().unwrap_or_default())
    };
    let mut events = std::pin::pin!(watcher::watcher(api, watcher::Config::default()));
    let mut listed = BTreeMap::new();
    let mut last_break: Option<Instant> = None;
    while let Some(event) = events.next().await {
        // When one API server goes, another takes the watch over where it was. If none does, that is an error too.
        let is_first_break = last_break.is_none_or(|at| at.elapsed() > BETWEEN_BREAKS);
        if matches!(event, Err(watcher::Error::WatchFailed(kube::Error::ReadEvents(_)))) && is_first_break {
            last_break = Some(Instant::now());
            continue;
        }
        match event? {
            Event::Init => listed.clear(),
            Event::InitApply(object) => {
                listed.insert(key(&object), Arc::new(T::from(object)));
            }
            Event::InitDone => {
                cache.send_replace(Cache { objects: std::mem::take(&mut listed), stale: None });
                trouble.note(&K::plural(&()), None);
            }
            Event::Apply(object) => {
                let (key, new) = (key(&object), Arc::new(T::from(object)));
                cache.send_if_modified(|cache| cache.objects.insert(key, new.clone()) != Some(new));
            }
            Event::Delete(object) => {
                cache.send_if_modified(|cache| cache.objects.remove(&key(&object)).is_some());
            }
        }
    }
    Ok(())
}
