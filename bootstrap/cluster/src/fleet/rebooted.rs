//! The way back to a host that was told to reboot.

use std::time::Duration;

use keelson_core::{Code, Failure, Finding, units};
use tokio::time::{Instant, sleep};

use super::{Access, Fleet};
use crate::hosts::{Host, Hosts};

/// A server may test its memory for many minutes.
const LONGEST_REBOOT: Duration = Duration::from_secs(20 * 60);
/// Pods and services have had their time to stop by then.
const LONGEST_SHUTDOWN: Duration = Duration::from_secs(5 * 60);
const PAUSE: Duration = Duration::from_secs(3);

impl<H: Hosts> Fleet<H> {
    pub(crate) async fn await_return(&mut self, name: &str) -> Result<(), Failure> {
        let machine = self.machine(name)?;
        let (node, earlier_boot, began) = (machine.node.clone(), machine.facts.boot.clone(), Instant::now());
        loop {
            self.clients.forget(name);
            if let Some(machine) = self.machines.remove(name) {
                machine.host.close(false).await;
            }
            sleep(PAUSE).await;
            self.connect(vec![node.clone()]).await;
            let (seen, limit) = match self.unreachable.remove(name) {
                Some(why) => (why.message, LONGEST_REBOOT),
                None if self.machine(name)?.facts.boot != earlier_boot => break,
                None => ("it has not gone down".to_owned(), LONGEST_SHUTDOWN),
            };
            if began.elapsed() > limit {
                return Err(Finding::error(
                    Code::RebootFailed,
                    format!("this host has not rebooted within {}", units::duration(limit)),
                )
                .host(name)
                .evidence(format!("{seen}; it stays cordoned, and no further host was touched"))
                .remedy(format!("Look at its console. Once it works, run `keelson node uncordon {name}`."))
                .into());
            }
            self.events.on(name).status(format!("waiting for the reboot: {seen}"));
        }
        self.events.on(name).step(format!("back after {}", units::duration(began.elapsed())));
        self.reconnect_broken().await;
        self.lock(Access::Change("node reboot")).await?;
        self.clients = Default::default();
        Ok(self.trust_as_recorded().await?)
    }

    /// The host may have been the bastion of others.
    async fn reconnect_broken(&mut self) {
        let looks =
            self.machines.values().map(async |it| it.host.facts().await.is_err().then(|| it.node.clone()));
        let broken: Vec<_> = crate::each(looks).await.into_iter().flatten().collect();
        self.machines.retain(|name, _| broken.iter().all(|node| node.name != *name));
        self.connect(broken).await;
    }
}
