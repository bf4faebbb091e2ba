//! One of the lab's hosts, and what a user or a fault can do to it.

use std::collections::BTreeMap;
use std::process::Command;

use crate::lab::{self, script};
use crate::{Outcome, Running, WORKLOAD_IMAGE, eventually, run};

/// The documented way to run the appliance, up to the image's name.
const DOCKER_RUN: &str = "docker run --rm --net=host --userns=host --security-opt label=disable \
    -v /var/run/docker.sock:/var/run/docker.sock -v \"$PWD\":/cluster -v ~/.ssh:/root/.ssh:ro";
const KUBECTL: &str = "/lab/tools/kubectl --kubeconfig kube_config_cluster.yml";

/// Commands run as root in `/root/cluster`, through bash: arguments are written as at a prompt.
/// The fetched programs are in `/lab/tools`.
#[derive(Debug, Clone)]
pub struct Host {
    pub name: String,
    pub address: String,
}

impl Host {
    pub(crate) fn named(name: &str) -> Self {
        Self { name: name.to_owned(), address: script(&["address", name]).ok() }
    }

    /// Its name in this machine's Docker engine.
    pub fn container(&self) -> String {
        format!("{}-{}", lab::name(), self.name)
    }

    fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("docker");
        command.args(["exec", "-i", &self.container(), "/lab/guest/enter"]);
        command.args(["bash", "-eo", "pipefail", "-c", script]);
        command
    }

    pub fn try_sh(&self, script: &str) -> Outcome {
        run(&mut self.shell(script))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).ok()
    }

    /// Starts a script in the background. Dropping the result lets go of the script, and does not end it.
    pub fn spawn(&self, script: &str) -> Running {
        Running::start(&mut self.shell(script))
    }

    /// Runs a script with this on its stdin.
    pub fn feed(&self, script: &str, input: impl AsRef<[u8]>) -> Outcome {
        Running::with_input(&mut self.shell(script), input.as_ref()).finish()
    }

    #[track_caller]
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        self.feed(&format!("mkdir -p \"$(dirname {path})\" && cat >{path}"), content).ok();
    }

    /// `docker run … keelson ARGS`. The host needs the `appliance` option.
    pub fn keelson(&self, args: &str) -> Outcome {
        self.spawn_keelson("", args).finish()
    }

    /// The same in the background, with more options for `docker run`, such as `--name` or `-e`.
    pub fn spawn_keelson(&self, docker_options: &str, args: &str) -> Running {
        self.spawn(&format!("{DOCKER_RUN} {docker_options} keelson {args}"))
    }

    /// Makes the image `keelson` here an appliance of this Kubernetes version, or with `None` of the pinned one.
    /// Another version's system images are assembled first, which takes a minute.
    #[track_caller]
    pub fn load_appliance(&self, kubernetes: Option<&str>) {
        script(&["appliance", &self.name, kubernetes.unwrap_or_default()]).ok();
    }

    /// Makes the image `keelson` here the last release's appliance.
    #[track_caller]
    pub fn load_released_appliance(&self, kubernetes: Option<&str>) {
        script(&["released", &self.name, kubernetes.unwrap_or_default()]).ok();
    }

    /// Starts MinIO here, and gives the `backup_config` of a cluster that keeps snapshots in `s3://bucket/prod` on it.
    /// Objects lie under `/var/lib/minio`.
    #[track_caller]
    pub fn serve_bucket(&self) -> String {
        self.sh("mkdir -p /var/lib/minio/bucket
            MINIO_ROOT_USER=tester MINIO_ROOT_PASSWORD=not-a-real-secret MINIO_UPDATE=off MINIO_BROWSER=off \
              /lab/tools/minio server --address :9000 /var/lib/minio >/var/log/minio.log 2>&1 </dev/null &");
        format!(
            "backup_config: {{s3backupconfig: {{endpoint: 'http://{}:9000', region: us-east-1, \
             bucket_name: bucket, folder: prod, access_key: tester, secret_key: not-a-real-secret}}}}",
            self.address
        )
    }

    /// The HTTP status that this host's API server gives curl with these options.
    pub fn api_status(&self, options: &str, path: &str) -> String {
        let curl = "curl -sk -m 10 -o /dev/null -w '%{http_code}'";
        self.try_sh(&format!("{curl} {options} https://127.0.0.1:6443{path}")).stdout
    }

    /// Writes `cluster.yml`, and asserts that `up` succeeds.
    #[track_caller]
    pub fn up(&self, cluster_file: &str) -> Outcome {
        self.write("cluster.yml", cluster_file);
        let outcome = self.keelson("up");
        outcome.exits(0);
        outcome
    }

    /// Stock kubectl, with the kubeconfig that `up` left on this host.
    pub fn try_kubectl(&self, args: &str) -> Outcome {
        self.spawn_kubectl(args).finish()
    }

    #[track_caller]
    pub fn kubectl(&self, args: &str) -> String {
        self.try_kubectl(args).ok()
    }

    pub fn spawn_kubectl(&self, args: &str) -> Running {
        self.spawn(&format!("{KUBECTL} {args}"))
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        // A new namespace has no service account for a moment, and takes no pod until it has.
        eventually("the manifest is accepted", 30, || {
            self.feed(&format!("{KUBECTL} apply -f -"), manifest).result()
        });
    }

    /// Starts a busybox pod that idles on `node`, and waits until it is ready.
    #[track_caller]
    pub fn start_pod(&self, name: &str, node: &Host) {
        node.load_workload();
        self.apply(&format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: {name}, labels: {{name: {name}}}}}, \
             spec: {{nodeName: {}, terminationGracePeriodSeconds: 1, \
             containers: [{{name: main, image: '{WORKLOAD_IMAGE}', command: [sleep, '1000000']}}]}}}}",
            node.name
        ));
        self.kubectl(&format!("wait --for=condition=Ready --timeout=90s pod/{name}"));
    }

    /// Puts [`WORKLOAD_IMAGE`] in this node's containerd.
    #[track_caller]
    pub fn load_workload(&self) {
        script(&["workload", &self.name]).ok();
    }

    /// keelson's lasting containers by name, each with its ID and start time: equal if none was restarted.
    #[track_caller]
    pub fn containers(&self) -> BTreeMap<String, String> {
        let listing = self
            .sh("docker ps -a --format '{{.Names}}' | sed -n '/^keelson-probe/d; /^keelson-/p' \
             | xargs -r docker inspect -f '{{.Name}} {{.Id}} {{.State.StartedAt}}'");
        let rows = listing.lines().filter_map(|line| line.trim_start_matches('/').split_once(' '));
        rows.map(|(name, state)| (name.to_owned(), state.to_owned())).collect()
    }

    /// Cuts the power.
    #[track_caller]
    pub fn stop(&self) {
        script(&["stop", &self.name]).ok();
    }

    /// Switches it on again, and waits for its Docker engine.
    #[track_caller]
    pub fn boot(&self) {
        script(&["boot", &self.name]).ok();
    }

    #[track_caller]
    pub fn restart(&self) {
        script(&["restart", &self.name]).ok();
    }

    /// Shuts an emulated host down in good order, and waits until its Docker engine is back.
    #[track_caller]
    pub fn reboot(&self) {
        script(&["reboot", &self.name]).ok();
    }

    /// Gives this container a `reboot` that works: its engine stops in good order, and it starts again by itself.
    #[track_caller]
    pub fn allow_reboot(&self) {
        run(Command::new("docker").args(["update", "--restart=always", &self.container()])).ok();
        self.write("/usr/local/sbin/reboot", "#!/bin/sh\nkill -TERM 1\n");
        self.sh("chmod +x /usr/local/sbin/reboot");
    }

    /// Removes it with its disks.
    #[track_caller]
    pub fn destroy(&self) {
        script(&["destroy", &self.name]).ok();
    }

    /// Caps the disk writes of etcd and of probes, running or yet to start. 0 lifts the cap.
    #[track_caller]
    pub fn slow_disk(&self, iops: u32) {
        script(&["slow-disk", &self.name, &iops.to_string()]).ok();
    }

    /// Drops what an nftables expression matches, at the hook `input`, `output` or `forward`:
    /// `drop_packets("input", "udp dport 8472")`.
    #[track_caller]
    pub fn drop_packets(&self, hook: &str, matching: &str) {
        let rules = format!(
            "table inet fault {{\n chain {hook}_drop {{\n type filter hook {hook} priority -10\n {matching} drop\n }}\n}}\n"
        );
        self.feed("nft -f -", rules).ok();
    }

    /// Undoes every [`Self::drop_packets`].
    #[track_caller]
    pub fn pass_packets(&self) {
        self.sh("nft delete table inet fault");
    }
}
