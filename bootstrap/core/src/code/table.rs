//! Every code, with its cause and its remedy. docs/reference/findings.md is made from this table.

codes! {
    "Waits and the command line" {
        Usage = "usage",
            "A flag or argument is wrong.",
            "See `keelson --help`.";
        ConsentNeeded = "consent-needed",
            "The command would destroy data or change the Kubernetes version, and nobody agreed.",
            "Run it again with `--yes`.";
        ConfigUnreadable = "config-unreadable",
            "The cluster file cannot be opened.",
            "Name it with `--config`.";
        InputNotMounted = "input-not-mounted",
            "In the container, an input lies outside every volume.",
            "Add the `-v` that the finding gives.";
        OutputNotMounted = "output-not-mounted",
            "In the container, an output would vanish with it.",
            "Add the `-v` that the finding gives.";
        Stalled = "stalled",
            "A wait showed no progress for its whole deadline, and neither etcd's disk nor a busy processor explains it.",
            "Start from what was last seen, or run `keelson doctor`.";
        StalledOnBusyHost = "stalled-on-busy-host",
            "A wait showed no progress for ten deadlines, while a host's components lacked processor time.",
            "Stop what else keeps that host busy, or give it more processor time, and run the command again.";
        StalledOnSlowEtcd = "stalled-on-slow-etcd",
            "A wait for etcd showed no progress for its whole deadline, while etcd's commits take 50 ms or more.",
            "Give etcd a faster disk, or run the command again.";
        WaitCeiling = "wait-ceiling",
            "A wait kept moving for an hour, or ten deadlines, without finishing.",
            "Run the command again to wait on.";
        Internal = "internal",
            "keelson met a state that it should not reach, or the system refused it threads.",
            "Report it with the evidence.";
    }
    "The cluster file" {
        ConfigEncoding = "config-encoding",
            "The file is not text, or a value is not UTF-8.",
            "Save it as plain text in UTF-8.";
        ConfigTooLarge = "config-too-large",
            "The file is over 16 MiB, or over 1,000,000 values or 32 MiB with its aliases written out.",
            "Move large addons into `addons_include`; do not build anchors out of many aliases.";
        ConfigTooDeep = "config-too-deep",
            "The file nests more than 64 levels, or an alias lies inside its own anchor.",
            "Look for unclosed brackets.";
        ConfigSyntax = "config-syntax",
            "The file is not valid YAML.",
            "Mend the line that is named, or one just above it.";
        ConfigIndentation = "config-indentation",
            "A line's indentation is lost or does not fit its block.",
            "Line up the keys of one block.";
        ConfigTab = "config-tab",
            "A tab indents a line.",
            "Use spaces.";
        ConfigTypographicQuotes = "config-typographic-quotes",
            "A value has curly quotes, as pasted from a web page.",
            "Use straight quotes.";
        ConfigPastedCharacter = "config-pasted-character",
            "A non-breaking space, a long dash or a full-width colon stands for the plain one.",
            "Retype the line.";
        ConfigPlaceholder = "config-placeholder",
            "A value is still `<ip>`, `x.x.x.x`, `${name}` or the like, or the file is a template.",
            "Write the real value.";
        ConfigDuplicateKey = "config-duplicate-key",
            "A key is given twice in one block.",
            "Join the two.";
        ConfigExtraDocument = "config-extra-document",
            "Warning: a `---` starts a second document, which is not read and has none of the cluster's keys.",
            "Remove the `---`, or indent it under `addons`.";
        ConfigNotAClusterFile = "config-not-a-cluster-file",
            "The file is empty, another tool's, Rancher's export or RKE's state.",
            "Name the RKE cluster file with `--config`.";
        ConfigUnknownKey = "config-unknown-key",
            "Warning: a key is not known, and has no effect.",
            "Take the suggested spelling, remove the key, or start its name with `x-`.";
        ConfigMisplacedKey = "config-misplaced-key",
            "Warning: a key is known, but in another block.",
            "Restore its indentation.";
        ConfigKeyIgnored = "config-key-ignored",
            "Warning: a key has no effect here. The evidence says what happens instead.",
            "Remove it, or run `config migrate`.";
        ConfigSystemImagesIgnored = "config-system-images-ignored",
            "Warning: `system_images` names RKE's own images. The bundle's run instead.",
            "Remove them, or run `config migrate`.";
        ConfigChartUnpinned = "config-chart-unpinned",
            "Warning: a repository's chart has no `version`, so any `up` may upgrade it.",
            "Give one.";
        ConfigNetworkReplaced = "config-network-replaced",
            "Warning: `calico` or `weave` gets the built-in network.",
            "Remove the key, or set `plugin: none` and bring the plugin as an addon.";
        ConfigInvalidValue = "config-invalid-value",
            "A value is not what its key takes.",
            "Write what the message asks for.";
        ConfigMissingKey = "config-missing-key",
            "A required key is absent or empty.",
            "Add it.";
        ConfigConflict = "config-conflict",
            "Two keys exclude each other, or a flag has another range than its key.",
            "Keep one.";
        ConfigVersionUnavailable = "config-version-unavailable",
            "No bundle at hand carries `kubernetes_version`.",
            "Ask for one that is at hand, remove the key, or give `--bundle`.";
        ConfigRemovedFlag = "config-removed-flag",
            "`extra_args` has a flag, feature gate or admission plugin that this Kubernetes has removed.",
            "Remove it, or run `config migrate`.";
        ConfigPodSecurityPolicy = "config-pod-security-policy",
            "The file switches PodSecurityPolicy on.",
            "Use `pod_security_configuration: restricted`.";
        ConfigInTreeCloudProvider = "config-in-tree-cloud-provider",
            "The file names a cloud provider that was part of Kubernetes.",
            "Use `name: external`, with the provider's controller as an addon.";
        ConfigExternalEtcd = "config-external-etcd",
            "The file has `external_urls`.",
            "Give nodes the `etcd` role instead.";
        ConfigWindows = "config-windows",
            "The file has a Windows node or a `win_` key.",
            "Remove them.";
        ConfigNetworkPlugin = "config-network-plugin",
            "The file asks for the `aci` plugin.",
            "Set `plugin: none` and bring it as an addon.";
        ConfigIpv6 = "config-ipv6",
            "A range, or a node's address for cluster traffic, is IPv6.",
            "Use IPv4.";
        ConfigMissingRole = "config-missing-role",
            "A node has no role, or no node has `controlplane` or `etcd`.",
            "Add the role.";
        ConfigNoWorker = "config-no-worker",
            "Warning: no node has the role `worker`.",
            "Add the role to a node.";
        ConfigEvenEtcd = "config-even-etcd",
            "Warning: an even number of etcd members survives no more failures than one fewer.",
            "Use one, three or five.";
        ConfigDuplicateNode = "config-duplicate-node",
            "Two nodes share an address or a name.",
            "List each host once.";
        ConfigLoopbackAddress = "config-loopback-address",
            "One of several nodes has only a loopback address.",
            "Give it an `internal_address`.";
        ConfigPodRangeTooSmall = "config-pod-range-too-small",
            "`cluster_cidr` has fewer shares than there are nodes.",
            "Make it larger.";
        ConfigServiceRangesDiffer = "config-service-ranges-differ",
            "`kube-api` and `kube-controller` have different service ranges.",
            "Make them the same, or remove one.";
        ConfigRangesOverlap = "config-ranges-overlap",
            "The pod range and the service range share addresses.",
            "Move one.";
        ConfigDnsAddress = "config-dns-address",
            "`cluster_dns_server` is not a free address of the service range.",
            "Remove the key to get the tenth address.";
        ConfigNodeInRange = "config-node-in-range",
            "A node's address lies in the pod or service range. An error for a new node; a warning for one that is in the cluster.",
            "Choose other ranges, or another `internal_address`.";
        ConfigTooManyFindings = "config-too-many-findings",
            "Warning: there are more than 1,000 errors or warnings.",
            "Mend those that are listed, then validate again.";
        ConfigProtectionLost = "config-protection-lost",
            "The file asks for protection that the cluster would not get: a protective key is misspelt, misplaced or below a `---`, or keelson cannot honour it. A warning in commands that only look at a cluster, and in `remove`.",
            "Mend the key, remove it to go without, or run `config migrate`.";
        ConfigReservedSetting = "config-reserved-setting",
            "The file sets something of containerd's or the kubelet's that the rest of a node depends on.",
            "Use the key that the finding names, or remove it.";
    }
    "Hosts and SSH" {
        SshDns = "ssh-dns",
            "The name of a host or of the bastion does not resolve.",
            "Correct `address`, or use the IP address.";
        SshRefused = "ssh-refused",
            "Nothing listens on the SSH port, or a firewall rejects it.",
            "Start sshd, or correct `port`.";
        SshDropped = "ssh-dropped",
            "The SSH port neither accepts nor refuses.",
            "Switch the host on, or open the port.";
        SshUnreachable = "ssh-unreachable",
            "There is no route to the host, from here or from the bastion.",
            "Check `address` and the routes.";
        SshBastionForbids = "ssh-bastion-forbids",
            "The bastion does not forward to the host.",
            "Set `AllowTcpForwarding` and `PermitOpen` there.";
        SshHandshake = "ssh-handshake",
            "The port is not sshd's, shares no algorithm with keelson, or turns clients away.",
            "Check `port`, and read sshd's log.";
        SshKnownHosts = "ssh-known-hosts",
            "A `known_hosts` file cannot be read, or has an unreadable line that may be about the host.",
            "Make the file readable, or mend the line.";
        SshHostKeyChanged = "ssh-host-key-changed",
            "The host shows another key than `known_hosts` or the cluster's record has.",
            "Compare it on the host's console, then put it in `known_hosts`.";
        SshHostKeyRevoked = "ssh-host-key-revoked",
            "`known_hosts` marks the key, its certificate or its authority `@revoked`.",
            "Give the host a new key.";
        SshHostCertificate = "ssh-host-certificate",
            "`known_hosts` has an authority for the host, and its certificate is missing, expired, signed with SHA-1 or for another name.",
            "Sign the host key again, or list it in `known_hosts`.";
        SshNoUser = "ssh-no-user",
            "A host that needs SSH has no `user`.",
            "Set it. For the local host, run with `--net=host`.";
        SshConfigIgnored = "ssh-config-ignored",
            "`~/.ssh/config` cannot be read, or asks for something that keelson does not do.",
            "Correct it, or give the host's settings in the cluster file.";
        SshNoKey = "ssh-no-key",
            "No key is named, in the agent, or in `~/.ssh`.",
            "Set `ssh_key_path`, or mount `~/.ssh`.";
        SshKeyUnreadable = "ssh-key-unreadable",
            "The key or certificate file cannot be read.",
            "Correct the path, or mount it.";
        SshKeyInvalid = "ssh-key-invalid",
            "The file is not a private key, or not a certificate.",
            "Name the right file.";
        SshKeyEncrypted = "ssh-key-encrypted",
            "The key needs a passphrase, and no agent holds it.",
            "`ssh-add` it, or set `KEELSON_SSH_PASSPHRASE`.";
        SshAgent = "ssh-agent",
            "`ssh_agent_auth` is set, and the agent is absent or empty.",
            "`ssh-add` a key, and pass `SSH_AUTH_SOCK` on.";
        SshLoginRefused = "ssh-login-refused",
            "The server accepts none of the keys for this user.",
            "Correct `user` or the key, or authorise the key.";
        SshDockerForbidden = "ssh-docker-forbidden",
            "Sshd forwards no socket, and `docker system dial-stdio` fails too.",
            "Allow forwarding, or give the user the `docker` command.";
        SshConnectionLost = "ssh-connection-lost",
            "The host closed the connection or stopped answering during the run.",
            "Check the host, and run the command again.";
        OpenFilesLimit = "open-files-limit",
            "keelson may open too few files to keep a connection to every host.",
            "Raise the hard limit, with `--ulimit nofile` or `ulimit -Hn`.";
        DockerSocketMissing = "docker-socket-missing",
            "This host's Docker socket is not where keelson runs.",
            "Mount it with `-v`, or start Docker.";
        DockerPermission = "docker-permission",
            "The user may not use Docker's socket.",
            "Add the user to the `docker` group.";
        DockerStopped = "docker-stopped",
            "Nothing listens on Docker's socket.",
            "Start Docker, or set `docker_socket`.";
        DockerUnresponsive = "docker-unresponsive",
            "Docker accepts requests and does not answer.",
            "Read its log, or restart it.";
        DockerTooOld = "docker-too-old",
            "Docker is older than 20.10.",
            "Upgrade it.";
        DockerNotLinux = "docker-not-linux",
            "The engine runs Windows containers.",
            "Use a Linux host.";
        DockerConnectionLost = "docker-connection-lost",
            "Docker closed the connection during a request.",
            "See whether it restarted, and run the command again.";
        DockerFailed = "docker-failed",
            "Docker refused a request.",
            "Mend what its message names.";
        DiskFull = "disk-full",
            "A write on the host found no space.",
            "Free some, and run the command again.";
        ProbeFailed = "probe-failed",
            "The probe container does not start, or cannot enter the host's file system.",
            "Allow privileged containers; use this version's bundle.";
        ProbeEnded = "probe-ended",
            "The probe container ended during the run.",
            "See whether the host or Docker restarted.";
        HostOperationFailed = "host-operation-failed",
            "Reading or writing on the host failed.",
            "Mend what the evidence names.";
        TunnelFailed = "tunnel-failed",
            "A tunnel to a host's port could not be opened.",
            "Check free file descriptors, that the component runs, and that the host's firewall accepts traffic on `lo`.";
    }
    "Preflight and doctor" {
        PortDropped = "port-dropped",
            "same",
            "Run the printed commands, or allow the port in the hosts' firewalls and security groups.";
        PortRefused = "port-refused",
            "Such a port is rejected although something listens on it.",
            "Remove the rejecting rule, or look for a second machine with that address.";
        PortUnreachable = "port-unreachable",
            "There is no route between two hosts, or a firewall answers as if there were none.",
            "Check `internal_address`, the routes and firewalld.";
        PortInUse = "port-in-use",
            "Another program listens on a component's port.",
            "Stop it.";
        PathMtu = "path-mtu",
            "The path between two hosts carries smaller packets than their links send.",
            "Lower the links' MTU, or set `network.mtu`.";
        AddressNotOnHost = "address-not-on-host",
            "The node's cluster address is on none of its interfaces.",
            "Set `internal_address`.";
        InterfaceMissing = "interface-missing",
            "The pod network's named interface is absent on a host.",
            "Name one that every host has, or none.";
        HostGwNotAdjacent = "host-gw-not-adjacent",
            "`host-gw` is chosen, and the hosts are not on one subnet.",
            "Use VXLAN.";
        RangeOverlap = "range-overlap",
            "The pod or service range overlaps a network of the host's or of Docker's.",
            "Choose another range, or move that network.";
        CniConfigForeign = "cni-config-foreign",
            "Another file in `/etc/cni/net.d` sorts before keelson's.",
            "Remove it, or set `network.plugin: none`.";
        DuplicateHost = "duplicate-host",
            "Two nodes of the file are one host.",
            "List it once.";
        DuplicateMachineId = "duplicate-machine-id",
            "Two hosts are clones with one `/etc/machine-id`.",
            "Give one a new id.";
        DuplicateHostname = "duplicate-hostname",
            "Two hosts have one host name.",
            "Rename one.";
        NameResolvesElsewhere = "name-resolves-elsewhere",
            "A node's name resolves to an address that the host does not have.",
            "Correct `/etc/hosts` or DNS.";
        ClockSkew = "clock-skew",
            "A clock is over 2 s (a warning) or 60 s (an error) from the others.",
            "Synchronise the clocks.";
        DiskPressure = "disk-pressure",
            "Free space or inodes are under the kubelet's eviction threshold.",
            "Free some, or set `eviction-hard`.";
        DiskSmall = "disk-small",
            "A new node has under 2 GiB of room.",
            "Free some, or set `prefix_path`.";
        DiskUnusable = "disk-unusable",
            "The data directory's file system is read-only or `noexec`, or that of the kubelet or the CNI plugins is read-only.",
            "Remount it, or set `prefix_path`.";
        EtcdDiskSlow = "etcd-disk-slow",
            "A synced write where etcd keeps its data takes over 10 ms.",
            "Give etcd a faster disk.";
        MemoryLow = "memory-low",
            "The host has too little memory for its roles.",
            "Add memory, or take a role away.";
        SwapOn = "swap-on",
            "Swap is on, and `fail_swap_on` is set.",
            "Switch one of them off.";
        ProxyModeHarmful = "proxy-mode-harmful",
            "The host has IPVS virtual servers of its own, which kube-proxy would delete in the mode that the file sets.",
            "Remove `proxy-mode`, or in IPVS mode list them in `ipvs-exclude-cidrs`.";
        CgroupDriver = "cgroup-driver",
            "`extra_args` force the systemd cgroup driver on a host without systemd.",
            "Remove the flag.";
        CgroupV1 = "cgroup-v1",
            "The host has cgroup v1, which the kubelet refuses from Kubernetes 1.35 on.",
            "Boot it with cgroup v2, or set `failCgroupV1: false` in `services.kubelet.config`.";
        CgroupControllerMissing = "cgroup-controller-missing",
            "One of the `cpu`, `cpuset`, `memory` and `pids` controllers is off.",
            "Enable it on the kernel's command line.";
        KernelModuleMissing = "kernel-module-missing",
            "The kernel lacks a module that the runtime or the pod network needs.",
            "Install the kernel's extra modules.";
        DockerRootless = "docker-rootless",
            "Docker runs rootless.",
            "Use an engine that runs as root.";
        SelinuxEnabled = "selinux-enabled",
            "SELinux is on, and its policy has no type for containers, so pods run unconfined.",
            "Install the policy's module for containers.";
        SelinuxDenies = "selinux-denies",
            "The host's SELinux policy denies what a node needs.",
            "Run the commands that it prints, which add just those rules as a module.";
        ResolverLoopback = "resolver-loopback",
            "The host's name servers are on its loopback or on IPv6, so pods have none.",
            "Set `dns.upstreamnameservers`.";
        ProxyCapturesCluster = "proxy-captures-cluster",
            "`HTTPS_PROXY` is set, and `NO_PROXY` lacks the API servers. kubectl would use the proxy.",
            "Add them to `NO_PROXY`.";
        FlagFileMissing = "flag-file-missing",
            "A flag in `extra_args` names a file that the component would not find.",
            "Put it on the host, and add it to `extra_binds`.";
        ComponentRestarting = "component-restarting",
            "A component is up, but has restarted often and lately.",
            "Read its log.";
        EtcdMemberStray = "etcd-member-stray",
            "An etcd member is still a learner, or is not in the file.",
            "Run `keelson up`.";
        AgentSilent = "agent-silent",
            "The agent runs and gives no report.",
            "Read its log, and restart it.";
        ResolverChanged = "resolver-changed",
            "The host's `resolv.conf` was rewritten, and the kubelet or CoreDNS has the old servers.",
            "Run `keelson up`, and restart CoreDNS.";
        BackupFailing = "backup-failing",
            "A sidecar's snapshots fail or are overdue.",
            "Run `keelson snapshot save` to see why.";
        CheckUnanswered = "check-unanswered",
            "A part of the cluster took `doctor`'s request and did not answer in 12 s.",
            "Mend the findings before it; check load and etcd's latency.";
        ReportPath = "report-path",
            "`--report` names a missing directory, or a file that is not a report.",
            "Name a new file.";
        DockerSettingNotCarried = "docker-setting-not-carried",
            "Warning: pods do not get one of Docker's settings: an insecure range of addresses, an insecure registry that has a login, or a proxy with a login.",
            "Give it in `services.containerd` or `private_registries`.";
        DockerSnap = "docker-snap",
            "Docker is the snap, which cannot mount the data directory.",
            "Install Docker from a package.";
        DockerDiskFull = "docker-disk-full",
            "A disk of Docker's has under 512 MiB free.",
            "Free some space.";
        DiskNoExec = "disk-no-exec",
            "`/opt/cni/bin` or `/var/lib/kubelet` is mounted `noexec`.",
            "Run the bind mount that the finding prints.";
        FapolicydDenies = "fapolicyd-denies",
            "fapolicyd enforces, and has no rule for a node's programs.",
            "Add the rules that the finding prints.";
        LocalhostUnknown = "localhost-unknown",
            "`/etc/hosts` is absent, or does not name `localhost`.",
            "Add `127.0.0.1 localhost`.";
        FirewallBlocksPods = "firewall-blocks-pods",
            "The host's firewall would keep pods from their node's API server or kubelet, or from each other.",
            "Run the commands that the finding prints.";
    }
    "Components and membership" {
        NoCluster = "no-cluster",
            "No host holds a cluster state.",
            "Run `keelson up`, or restore a snapshot.";
        NoBundle = "no-bundle",
            "The plain binary has no images, and the host has none of keelson's.",
            "Use the image, or `--bundle`.";
        VersionNotAtHand = "version-not-at-hand",
            "No bundle carries the Kubernetes version that the file names.",
            "Name one of those listed, or give `--bundle`.";
        VersionUnknown = "version-unknown",
            "The bundle or the cluster has a Kubernetes minor that this keelson has no settings for.",
            "Use a minor that `keelson version` lists, or another keelson.";
        VersionSkew = "version-skew",
            "The change skips a minor version of Kubernetes or etcd, goes back one, overtakes an unfinished upgrade, or leaves etcd's minor from too early a patch.",
            "Go one minor version at a time, through the version that it names.";
        SystemImageUnknown = "system-image-unknown",
            "The bundle has no image for a role.",
            "Make the bundle again, or set `system_images`.";
        ClusterLocked = "cluster-locked",
            "Another run holds the lock, or a removal that was cut off is still erasing a host. The evidence names it.",
            "Wait for it, or end it.";
        ForeignCluster = "foreign-cluster",
            "The host belongs to another keelson cluster.",
            "Take it out of the file, or `keelson remove` it.";
        ForeignInstallation = "foreign-installation",
            "The host runs RKE, kubeadm, k3s or RKE2, or did.",
            "Clear it with that installer's command.";
        TooFewHosts = "too-few-hosts",
            "Too few etcd and control-plane hosts answered to know the newest state.",
            "Bring them back.";
        AddressUnknown = "address-unknown",
            "A node's name gives no IPv4 address but loopback.",
            "Set `internal_address`.";
        StateDamaged = "state-damaged",
            "A host's `state.json` cannot be read. With a good copy elsewhere it is a warning, and `up` writes it again.",
            "Copy it from another host, or restore.";
        StateTooNew = "state-too-new",
            "A later release wrote the state.",
            "Use that release.";
        EncryptionKeyNotOurs = "encryption-key-not-ours",
            "`cert rotate --encryption-key` was asked of a cluster with its own encryption configuration.",
            "Rotate the key in that configuration.";
        SettingIsFixed = "setting-is-fixed",
            "The pod range or service range changed, or a custom encryption was dropped.",
            "Put the setting back.";
        NodeRenamed = "node-renamed",
            "A recorded host appears under another name.",
            "Set `hostname_override` to the old name.";
        RestoreUnfinished = "restore-unfinished",
            "A restore was cut off.",
            "Run it again, or with `--undo`.";
        LocalFile = "local-file",
            "The kubeconfig or the recovery key cannot be read or written.",
            "Check the directory.";
        KubectlMissing = "kubectl-missing",
            "`kubectl` is not on `PATH`.",
            "Install it, or use the image.";
        RecoveryKeyUnconfirmed = "recovery-key-unconfirmed",
            "Nobody has shown that a copy of `recovery.key` exists.",
            "`keelson recovery-key export`, then `confirm`.";
        RecoveryKeyMissing = "recovery-key-missing",
            "The key or its copy cannot be found.",
            "Run the command where the key is.";
        RecoveryKeyMismatch = "recovery-key-mismatch",
            "The copy is another cluster's key.",
            "Give this cluster's.";
        ComponentMissing = "component-missing",
            "A component has no container.",
            "Run `keelson up`.";
        ComponentCrashed = "component-crashed",
            "A component exited. The evidence is its fatal line, and `line` the setting behind it.",
            "Correct what it names.";
        ApiNotReady = "api-not-ready",
            "etcd works and no API server is ready.",
            "Run `keelson up`, or read the server's log.";
        ApiCannotReachEtcd = "api-cannot-reach-etcd",
            "No connection from an API server's host to any of its etcd servers gets through.",
            "Open TCP 2379.";
        ApiRequestFailed = "api-request-failed",
            "The API server refused one of keelson's requests.",
            "Mend what it names.";
        EtcdPeersUnreachable = "etcd-peers-unreachable",
            "A member's packets to every other member are dropped.",
            "Open TCP 2380, or bring the hosts back.";
        EtcdQuorumLost = "etcd-quorum-lost",
            "No member has quorum, or none has data.",
            "Bring hosts back, `keelson etcd recover`, or restore.";
        EtcdSplit = "etcd-split",
            "The etcd hosts hold different clusters.",
            "Move the wrong host's `etcd/member` away, and run `up`.";
        EtcdAddressChanged = "etcd-address-changed",
            "One of several members has a new cluster address.",
            "Take its etcd role away, run `up`, and give it back.";
        EtcdMemberDown = "etcd-member-down",
            "One member does not answer with quorum.",
            "Run `keelson doctor`.";
        EtcdJoinHeld = "etcd-join-held",
            "etcd admits no member while one is down.",
            "Bring that one back, or take it out of the file.";
        ApiAtRisk = "api-at-risk",
            "Stopping an API server would leave none that works, although the file has another.",
            "Bring the other control planes back, or take them out of the file.";
        ClusterDiffers = "cluster-differs",
            "The cluster does not run what the file, read by this keelson, says.",
            "See `keelson up --dry-run`, and run `keelson up`.";
        QuorumAtRisk = "quorum-at-risk",
            "Restarting or removing a member would leave no healthy majority.",
            "Bring back the others first.";
        KubeletCannotRegister = "kubelet-cannot-register",
            "The kubelet cannot reach the API, or the API refuses its Node.",
            "Open TCP 6443, or mend what it names.";
        NodeNotReady = "node-not-ready",
            "A Node is not Ready, or not registered.",
            "Run `keelson doctor`.";
        NodeHasNoAddress = "node-has-no-address",
            "A Node has no InternalIP.",
            "Check `node-ip` and `cloud-provider`.";
        NodeDiskPressure = "node-disk-pressure",
            "The kubelet reports DiskPressure.",
            "Free space; it clears five minutes later.";
        NodePressure = "node-pressure",
            "The kubelet reports MemoryPressure or PIDPressure.",
            "Lighten the node's load.";
        NoPodNetwork = "no-pod-network",
            "`network.plugin` is `none`, and nothing brings a network.",
            "Install one, and run `up` again.";
        PodNetworkNotReady = "pod-network-not-ready",
            "The agent has not set up the node's pod network.",
            "Read the agent's log.";
        PodTrafficBlocked = "pod-traffic-blocked",
            "same",
            "Run the printed firewall commands, or open the VXLAN port between the hosts.";
        PodPacketsTooLarge = "pod-packets-too-large",
            "Only small packets pass between pods.",
            "Set `network.mtu`.";
        ClusterDnsFails = "cluster-dns-fails",
            "The DNS Service does not answer a node's pods.",
            "Look at CoreDNS and kube-proxy.";
        PolicyNotEnforced = "policy-not-enforced",
            "A node cannot load the NetworkPolicy rules.",
            "Mend what the agent names.";
        AddonsPending = "addons-pending",
            "Only addons failed: the cluster itself is up.",
            "Mend them, and run `up` again.";
        UpgradeNeedsHost = "upgrade-needs-host",
            "An etcd or control-plane host is unreachable during an upgrade.",
            "Bring it back, or take it out of the file.";
        RolledBack = "rolled-back",
            "A replacement failed, and the host has its previous containers again.",
            "Mend the cause listed before it.";
        RollbackFailed = "rollback-failed",
            "The previous containers did not come back either.",
            "Run `keelson doctor`.";
        DrainRefused = "drain-refused",
            "Draining would lose a pod with no controller, or an emptyDir.",
            "Move it, or set `force` or `delete_local_data`.";
        DrainBlocked = "drain-blocked",
            "Pods stayed past the drain's timeout, for the reasons listed.",
            "Loosen their budget, or raise the timeout.";
        RebootFailed = "reboot-failed",
            "A host did not go down when told to, or did not come back in time.",
            "Look at its console. Once it works, run `keelson node uncordon`.";
        NodeCordoned = "node-cordoned",
            "A node takes no new pods.",
            "When its maintenance is over, run `keelson node uncordon`.";
        UserRefused = "user-refused",
            "A kubeconfig cannot be given to this user, or the user cannot be revoked.",
            "Follow the finding, which names the reason.";
        HostNotCleaned = "host-not-cleaned",
            "Some of keelson's things are still on a host.",
            "Run `keelson remove` with a file that lists it.";
        ChangeDoesNotHold = "change-does-not-hold",
            "The same steps succeeded twice and are needed again.",
            "Run `keelson doctor`.";
        CertificateExpiring = "certificate-expiring",
            "A certificate ends within 90 days.",
            "Run `keelson up`, or `cert rotate`.";
        CertificateExpired = "certificate-expired",
            "A certificate or a CA has expired.",
            "The same; both work with the API down.";
        CertificateNotIssued = "certificate-not-issued",
            "A key or certificate could not be made.",
            "Check the clock, node names and `sans`.";
        CertificateNotServed = "certificate-not-served",
            "After a rotation, a port serves another certificate than the state's.",
            "See what holds the port.";
        ServiceRulesMissing = "service-rules-missing",
            "kube-proxy's rules are not in a node's kernel, so it has no Services or DNS.",
            "The agent restarts kube-proxy once an API server answers. If it lasts, see kube-proxy's log.";
        StateConflict = "state-conflict",
            "The etcd and control-plane hosts of the file disagree on which of them hold the state, so one copy is stale or forged.",
            "Take that host out of the file, or move its `state/state.json` away.";
        EtcdStateUnknown = "etcd-state-unknown",
            "A member has a leader, and calls to it fail. Nothing is restarted on so little.",
            "Run the command again, or `keelson doctor`.";
        EtcdDataDamaged = "etcd-data-damaged",
            "A member cannot open its data, or that data is no longer of this cluster.",
            "While the others have quorum, `keelson up` replaces it. Otherwise restore a snapshot.";
        EtcdDataMissing = "etcd-data-missing",
            "A member's data is gone, as when its disk is not mounted, so Docker does not start it.",
            "Mount the disk and run `keelson up`, or restore a snapshot.";
        EtcdDataWithoutState = "etcd-data-without-state",
            "A host of a new cluster has etcd data, whose keys are unknown.",
            "Restore that cluster, or move the directory away.";
        UpgradeNeedsQuorum = "upgrade-needs-quorum",
            "An upgrade begins with a snapshot, and etcd has no quorum.",
            "Run `keelson up` at the old version first.";
        KeysExposed = "keys-exposed",
            "Warning: a former etcd or control-plane host still has keys that are in use: it could not be cleaned, or it keeps its snapshots. Or the keys came from RKE.",
            "Run the `keelson cert rotate` that it names.";
        RotationUnfinished = "rotation-unfinished",
            "Warning: a rotation was interrupted, or waits for a host.",
            "Run `keelson up` with every host reachable.";
        AdminsNotBound = "admins-not-bound",
            "The binding that gives a kubeconfig its rights is not in the cluster.",
            "Run `keelson up`.";
        ApiServiceUnreachable = "api-service-unreachable",
            "Pods on a node get no connection to the `kubernetes` Service.",
            "Run the printed firewall commands, or allow TCP 6443 to the control planes from the nodes and the pod range.";
    }
    "The node" {
        NodeStartFailed = "node-start-failed",
            "The `containerd`, `kubelet` or `agent` container could not prepare its host: a full or read-only disk, a port in use, a missing file. It is in that container's log.",
            "Mend what the evidence names. Docker starts the container again by itself.";
        NodeNotOnHost = "node-not-on-host",
            "A `keelson node` or `keelson-seed` command ran outside a privileged container with the host's PID namespace.",
            "Leave these commands to `up` and `remove`.";
        NodeCleanRefused = "node-clean-refused",
            "The data directory is not an absolute path that ends in `keelson`, or a directory to keep is not absolute. Nothing was removed.",
            "Correct the path.";
        NodeCleanIncomplete = "node-clean-incomplete",
            "A mount, link, rule, cgroup or file could not be removed. A volume that is still mounted is never entered.",
            "Free what the evidence names, or reboot, and run `remove` again.";
    }
    "Addons" {
        AddonUnreadable = "addon-unreadable",
            "An entry of `addons_include` cannot be read, or is a directory with no manifest.",
            "Paths are relative to the cluster file. Mount one that lies elsewhere.";
        AddonDownload = "addon-download",
            "A URL in `addons_include` could not be fetched.",
            "Check the URL; without a network, include a file or use a bundle.";
        AddonYaml = "addon-yaml",
            "A manifest is not valid YAML.",
            "Correct it at the file and line given.";
        AddonNotAnObject = "addon-not-an-object",
            "A document lacks `apiVersion`, `kind` or `metadata.name`, or a Secret's value is not text.",
            "Correct it at the file and line given.";
        AddonRemovedApi = "addon-removed-api",
            "A manifest uses an API version that Kubernetes removed.",
            "Use the replacement that the finding names.";
        AddonObjectTwice = "addon-object-twice",
            "Two manifests, or one and the built-in DNS, define one object in different ways.",
            "Keep one, or make them the same.";
        AddonRejected = "addon-rejected",
            "The API server, a policy or a webhook refuses an object.",
            "Correct the manifest. For an immutable field, delete the object first.";
        AddonUnknownKind = "addon-unknown-kind",
            "The cluster serves no such kind, and nothing that could add it is still starting.",
            "Check `apiVersion` and `kind`, or add the CustomResourceDefinition.";
        AddonWebhookAway = "addon-webhook-away",
            "A webhook does not answer, and nothing that could serve it is still starting.",
            "Mend its pods, or delete a leftover configuration.";
        AddonImageAbsent = "addon-image-absent",
            "A pod's image is not on its node and was not pulled.",
            "Check the name, or add the image to the bundle.";
        AddonApiUnavailable = "addon-api-unavailable",
            "An APIService does not become available.",
            "Check its Service and its pods.";
        AddonEmpty = "addon-empty",
            "Warning: a manifest has no object, so what it had is pruned.",
            "Check the command that made the file.";
        AddonKustomize = "addon-kustomize",
            "A directory has a kustomization that `kubectl kustomize` cannot build.",
            "Mend what it says.";
        AddonRepeatedEntry = "addon-repeated-entry",
            "Warning: an object gives a variable, a port or the like twice, and is written as kubectl writes it.",
            "Remove one of the two.";
        AddonChangesMoved = "addon-changes-moved",
            "The cluster's addon records changed after the plan was shown.",
            "Run the command again.";
        ChartUnreadable = "chart-unreadable",
            "A chart or a file of its values cannot be read or fetched, or has another version than the file says.",
            "Check `chart`, `repo` and `version`. Without a network, use a bundle.";
        ChartUnrendered = "chart-unrendered",
            "A chart's templates fail with these values. Only a warning if they ask the cluster, which may differ.",
            "Mend the values. After the warning, add its images to a bundle with `--image`.";
        ChartFailed = "chart-failed",
            "helm failed, for the reason that is quoted.",
            "Mend it, and run the command again.";
        ChartBusy = "chart-busy",
            "The release is pending, from a helm that keelson did not start.",
            "Wait for that, or end it with `helm rollback`.";
        ChartDropsData = "chart-drops-data",
            "helm would delete a volume claim or its owner, a namespace or a definition, and no consent names it.",
            "Give `--yes`, or annotate the object `helm.sh/resource-policy: keep`.";
        AddonTooLarge = "addon-too-large",
            "A manifest, or what its YAML aliases expand to, is past a [limit](../guides/airgap.md#limits).",
            "Check that it is the right file, or split it.";
        AddonUnschedulable = "addon-unschedulable",
            "No node can take a pod. The evidence lists the nodes and their taints.",
            "Change the selector, tolerations or requests.";
        AddonPodRefused = "addon-pod-refused",
            "Pod security, a quota or a missing service account keeps pods from being created.",
            "Change the pod template or the policy.";
        AddonPodSetup = "addon-pod-setup",
            "A pod lacks a Secret, ConfigMap, volume or sandbox.",
            "Provide what the evidence names.";
        AddonCrashLoop = "addon-crash-loop",
            "A container has failed three times.",
            "Mend what its log shows.";
        AddonPermissionDenied = "addon-permission-denied",
            "A container exited on \"permission denied\" for one of its volumes.",
            "Make the file's owner and mode fit the pod's user.";
        AddonSelinuxDenied = "addon-selinux-denied",
            "The same, where the node's SELinux policy denies the pod that path of the host.",
            "Label the path `container_file_t`, or give the pod the type `spc_t`.";
        AddonJobFailed = "addon-job-failed",
            "A Job or a bare pod has failed.",
            "Mend what its log shows. The next run makes a failed Job anew.";
        AddonFailed = "addon-failed",
            "`doctor` found an addon whose last apply failed.",
            "Run `keelson addons apply`.";
        AddonObjectGone = "addon-object-gone",
            "A workload was deleted while it was waited for.",
            "Find what deletes it.";
        AddonDeletionHeld = "addon-deletion-held",
            "A finalizer holds an object, or one of its pods.",
            "Let its controller finish, or take the finalizer off.";
        AddonRecord = "addon-record",
            "An addon's record is damaged, or is from a newer keelson.",
            "Use that keelson, or delete the Secret.";
        AddonRecordsUnread = "addon-records-unread",
            "The API server did not give the addons' records.",
            "See `keelson status`.";
        AddonUnfinished = "addon-unfinished",
            "Warning: an addon was not waited for, because another failed.",
            "Run the command again.";
        AddonPruneNeedsConsent = "addon-prune-needs-consent",
            "Warning: objects that the file no longer has were kept.",
            "`keelson addons apply --yes`, or annotate them `keelson.io/prune=false`.";
        AddonLogsUnavailable = "addon-logs-unavailable",
            "Warning: a Job's log could not be read.",
            "Open the node's port 10250 to the control plane.";
    }
    "Ingress and virtual addresses" {
        IngressAnnotationsLost = "ingress-annotations-lost",
            "Ingresses have nginx's annotations, which are listed. `doctor` warns, and `up` does not start Traefik for them.",
            "Replace each with a middleware, give the Ingress the class `nginx`, or waive this.";
        VirtualAddressOffLink = "virtual-address-off-link",
            "A virtual address is not in the subnet of a host that would hold it.",
            "Choose one of a subnet that they share, or use a balancer.";
        VirtualAddressSplit = "virtual-address-split",
            "Several hosts hold one virtual address, since they do not hear each other.",
            "Let IP protocol 112 pass between them.";
        VirtualAddressTaken = "virtual-address-taken",
            "Another machine answers for a virtual address, or a host has it as its own.",
            "Choose a free one.";
        VirtualAddressUnanswered = "virtual-address-unanswered",
            "No host serves a virtual address.",
            "Mend the API server or the ingress controller, or open the port.";
        VrrpBlocked = "vrrp-blocked",
            "IP protocol 112 does not pass between the hosts that may hold a virtual address.",
            "Run the commands that are printed, or open it in the network.";
    }
    "Snapshots and stores" {
        ClusterAmbiguous = "cluster-ambiguous",
            "The stores hold snapshots of several clusters.",
            "Give `--cluster-id`, or name a snapshot.";
        DatabaseDamaged = "database-damaged",
            "The database's checksum is right but its pages are not: it was corrupt in etcd.",
            "Use an earlier snapshot, and replace that member.";
        IdentityInvalid = "identity-invalid",
            "A key file cannot be read, lacks its passphrase, or is no age identity.",
            "Give `recovery.key` or a file from `age-keygen`, and set `KEELSON_IDENTITY_PASSPHRASE` if it is protected.";
        IdentityNeeded = "identity-needed",
            "The snapshot is encrypted and no key was given.",
            "Give `--identity FILE`.";
        IncludeSkipped = "include-skipped",
            "An error: a link under `--include` has no target, a name is not UTF-8, or the path itself is no file or directory; the snapshot is kept. A warning: the recovery key, a link in a circle, or a socket, pipe or device inside a directory.",
            "Mount the link's target, or remove the link.";
        IncludeTooLarge = "include-too-large",
            "The included files pass 32 MiB or 4096 files.",
            "Include only keys and configuration.";
        IncludeUnreadable = "include-unreadable",
            "An `--include` path cannot be read.",
            "Correct the path or its permissions.";
        MetricsPortTaken = "metrics-port-taken",
            "The sidecar cannot listen for `/healthz` and `/metrics`.",
            "Free the port, or give `--listen`.";
        NotASnapshot = "not-a-snapshot",
            "The file is empty, text, or of an unknown format.",
            "Give an archive, an etcdctl snapshot, or a zip of RKE, k3s or RKE2.";
        ObjectTooLarge = "object-too-large",
            "An object is far larger than any that keelson writes under that name.",
            "Move it out of the store.";
        PruneIneffective = "prune-ineffective",
            "The store reported a deletion and still lists the object.",
            "Check the bucket's policy and object lock.";
        RecipientInvalid = "recipient-invalid",
            "A recipient is no age public key.",
            "Give what `age-keygen -y` prints.";
        RecordUnusable = "record-unusable",
            "A record is unreadable, or its archive is missing or has changed size.",
            "Copy both from a store that has them whole, or take a new snapshot. Delete nothing.";
        S3CredentialsMissing = "s3-credentials-missing",
            "No keys, profile or role could be loaded.",
            "Set the `AWS_*` variables or the file's keys.";
        S3Denied = "s3-denied",
            "The keys are wrong or lack a permission, the KMS key cannot be used, or the clocks disagree.",
            "Check them against [s3.md](s3.md#permissions).";
        S3CredentialsExpired = "s3-credentials-expired",
            "The session token has expired or is not valid.",
            "Renew it, or give the sidecar a profile or a role.";
        S3Failed = "s3-failed",
            "S3 answered with another error.",
            "See the evidence.";
        S3NoBucket = "s3-no-bucket",
            "The bucket does not exist.",
            "Create it, or correct its name.";
        S3SettingsInvalid = "s3-settings-invalid",
            "The endpoint, authority or server-side encryption cannot be used.",
            "Correct it.";
        S3Unreachable = "s3-unreachable",
            "The server does not answer.",
            "Check the endpoint, its scheme, the network and any proxy.";
        S3Untrusted = "s3-untrusted",
            "The server's certificate is not trusted.",
            "Give its authority by `custom_ca`, `--s3-ca` or `AWS_CA_BUNDLE`.";
        S3UploadAborted = "s3-upload-aborted",
            "Another client aborted the upload, or wrote or deleted the object meanwhile.",
            "Run the command again.";
        S3WrongRegion = "s3-wrong-region",
            "The bucket is in another region.",
            "Set the region.";
        ScheduleInvalid = "schedule-invalid",
            "The interval is under a second, or the cron expression is bad.",
            "Correct it.";
        ScratchFailed = "scratch-failed",
            "The working copy of the database cannot be written or read.",
            "Free space, or set `TMPDIR`.";
        SidecarSettingsUnreadable = "sidecar-settings-unreadable",
            "The sidecar's settings or the cluster state are missing on the host.",
            "Run `keelson up`.";
        SnapshotDamaged = "snapshot-damaged",
            "A checksum does not match, or the file cannot be decoded.",
            "Use another copy or an earlier snapshot.";
        SnapshotExists = "snapshot-exists",
            "A snapshot has that name, or took it while this one was being saved.",
            "Choose another name.";
        SnapshotForged = "snapshot-forged",
            "The MAC names this cluster's key and does not match.",
            "Do not restore it; find out who can write to the store.";
        SnapshotInterrupted = "snapshot-interrupted",
            "A signal ended the save.",
            "Run it again.";
        SnapshotMismatch = "snapshot-mismatch",
            "The archive is not the one that its record describes.",
            "Use another, or give the archive's path.";
        SnapshotNameInvalid = "snapshot-name-invalid",
            "The name has other characters than letters, digits and `._-+:@`, or is reserved.",
            "Choose another.";
        SnapshotNotFound = "snapshot-not-found",
            "No such file, and no such name in the stores.",
            "See `keelson snapshot list`.";
        SnapshotOversized = "snapshot-oversized",
            "The file unpacks to more than it states.",
            "Use another copy or an earlier snapshot.";
        SnapshotStale = "snapshot-stale",
            "The member's snapshot lacks acknowledged writes.",
            "Give members' own endpoints; run `keelson etcd status`.";
        SnapshotStreamCut = "snapshot-stream-cut",
            "The connection to etcd broke during the save.",
            "Check the member and the network, and try again.";
        SnapshotTooNew = "snapshot-too-new",
            "A later keelson wrote it, in a later format.",
            "Use that keelson, or unpack it with age, zstd and tar.";
        SnapshotTruncated = "snapshot-truncated",
            "The file ends early.",
            "Use another copy or an earlier snapshot.";
        SnapshotWithoutHash = "snapshot-without-hash",
            "The database lacks etcd's SHA-256: it was cut, or copied from a data directory.",
            "Use another snapshot, or `etcdutl snapshot restore --skip-hash-check`.";
        StoreFull = "store-full",
            "The directory's disk is full.",
            "Free space, or keep fewer snapshots.";
        StoreInvalid = "store-invalid",
            "A store is neither a directory nor `s3://bucket/prefix`.",
            "Correct it.";
        StoreUnreadable = "store-unreadable",
            "A directory or object cannot be read.",
            "Check the path, its permissions and the connection.";
        StoreUnwritable = "store-unwritable",
            "A directory or object cannot be written.",
            "Check its permissions and mount.";
        UploadUnencrypted = "upload-unencrypted",
            "A bucket is given without a recipient, so nothing is uploaded to it.",
            "Give `--recipient`, or choose `--encryption none`.";
        WrongKey = "wrong-key",
            "The snapshot is not encrypted to any identity given.",
            "Give the cluster's `recovery.key`, or another recipient's key.";
        ListingIncomplete = "listing-incomplete",
            "A store's listing broke off, or disagrees with the objects themselves. Nothing is deleted because of it.",
            "Run the command again; if it stays so, check the server and any proxy.";
        LatestAfterWipe = "latest-after-wipe",
            "The stores show that etcd's revision fell, so `latest` may mean an etcd that came back empty.",
            "Name the snapshot of the history that is meant. If it was started anew on purpose, save one named `started-anew`.";
        LatestUnknown = "latest-unknown",
            "A store or an etcd host that may hold something newer cannot be listed.",
            "Mend it, or name a snapshot and a revision.";
        LatestUnusable = "latest-unusable",
            "A snapshot that may be the newest is damaged or has no readable record, in every store.",
            "Add a store that has it, go past it with `--at end`, or name the older one.";
        StoreDenied = "store-denied",
            "This user may not read a file or directory of a store.",
            "Run the command as a user who may.";
    }
    "etcd and restores" {
        BumpTooLow = "bump-too-low",
            "The restored etcd would start too low for the revisions that the stores know of.",
            "Restore every member with the bump that it names.";
        ChangesDamaged = "changes-damaged",
            "A segment of the change log fails its checks.",
            "Use another store, or an earlier revision.";
        ChangesForged = "changes-forged",
            "A segment lacks the MAC that its snapshot has.",
            "Restore to before it, and find out who can write to the store.";
        ChangesMissing = "changes-missing",
            "A segment before the point is gone.",
            "Restore up to the gap, or use another store.";
        ChangesMoved = "changes-moved",
            "A segment was merged or pruned while it was being read.",
            "Run the command again.";
        ChangesOtherHistory = "changes-other-history",
            "The changes do not follow from the named snapshot.",
            "Start from `latest` or a scheduled snapshot.";
        ChangesTooNew = "changes-too-new",
            "A segment has a newer format.",
            "Use the keelson that wrote it.";
        ChangesUntimed = "changes-untimed",
            "Nothing watched etcd at that time, or the sidecar's clock jumped across it.",
            "Give `--revision`.";
        DataDirNotEmpty = "data-dir-not-empty",
            "The directory holds something, or another restore is writing to it.",
            "Restore into a new one.";
        DataDirUnwritable = "data-dir-unwritable",
            "The directory cannot be made or written.",
            "Check its permissions and free space.";
        EtcdAuth = "etcd-auth",
            "etcd refuses the user or the password.",
            "Give a user with the root role.";
        EtcdCorrupt = "etcd-corrupt",
            "etcd has raised the alarm CORRUPT. A snapshot taken meanwhile is kept and marked.",
            "Replace that member and disarm the alarm, or restore.";
        EtcdDiverged = "etcd-diverged",
            "Members' hashes differ at one revision.",
            "Replace the odd member, or restore.";
        EtcdMixedClusters = "etcd-mixed-clusters",
            "The endpoints belong to different clusters.",
            "Name one cluster's members.";
        EtcdNearQuota = "etcd-near-quota",
            "A member has used 80% of its quota.",
            "Defragment, or raise the quota.";
        EtcdNoQuorum = "etcd-no-quorum",
            "No member can answer a linearizable read.",
            "Bring back a majority, or run `etcd recover`.";
        EtcdNoSpace = "etcd-no-space",
            "etcd has reached its quota.",
            "Run `etcd recover`.";
        EtcdLearnerFull = "etcd-learner-full",
            "The voters have room again, but a learner is full and will raise NOSPACE anew.",
            "Remove the learner, run `etcd recover` again, and add it anew.";
        EtcdNoSurvivor = "etcd-no-survivor",
            "No host that answered has a sound database.",
            "Restore a snapshot.";
        EtcdNotReady = "etcd-not-ready",
            "etcd finds the request unsafe for now.",
            "Try again once all members are healthy.";
        EtcdRefused = "etcd-refused",
            "Nothing listens at the endpoint.",
            "Check that etcd runs there.";
        EtcdRejected = "etcd-rejected",
            "etcd turned the request down.",
            "See its reason, and the member's log.";
        EtcdSettings = "etcd-settings",
            "An endpoint, PEM file or user cannot be used.",
            "Correct the flag or variable.";
        EtcdSilent = "etcd-silent",
            "A member took a call and did not answer in time.",
            "Read its log.";
        EtcdStillFull = "etcd-still-full",
            "The live data alone fills the quota.",
            "Raise it, or delete keys.";
        EtcdTls = "etcd-tls",
            "One side does not accept the other's certificate.",
            "Check `--cacert`, `--cert`, `--key` and the address.";
        EtcdUnreachable = "etcd-unreachable",
            "There is no route, or the connection broke.",
            "Check the address, the scheme and firewalls.";
        MemberDataUnusable = "member-data-unusable",
            "A member's database is missing or in use, or its log is missing or damaged.",
            "Stop the member and give its data directory; see `--wal-dir` and `--without-wal`.";
        MembershipInvalid = "membership-invalid",
            "`--initial-cluster` lacks `--name`.",
            "List this member too.";
        NothingToUndo = "nothing-to-undo",
            "No data from before a restore is kept.",
            "Restore a snapshot.";
        ObjectEncrypted = "object-encrypted",
            "An object is encrypted at rest, and no keys are in hand.",
            "Give `--encryption-provider-config`.";
        ObjectNotFound = "object-not-found",
            "The object does not exist at that point, or anywhere on record.",
            "Check its name and namespace, or go further back.";
        ObjectsLeftOut = "objects-left-out",
            "A namespace was extracted without the objects that its other objects make again.",
            "Extract one by KIND/NAME if it is needed as it was.";
        ObjectUndecodable = "object-undecodable",
            "keelson or the scratch API server cannot read an object.",
            "Use the cluster's version and encryption keys.";
        OutsideWindow = "outside-window",
            "No window holds the time or revision.",
            "Choose from `snapshot list`.";
        ProgramFailed = "program-failed",
            "`etcd`, `etcdutl` or `kube-apiserver` ended with an error.",
            "Act on its message.";
        ProgramMissing = "program-missing",
            "A program that the command runs, such as etcdutl, helm or kubectl, is not in `PATH`.",
            "Run from the image, or fetch it from where the remedy says.";
        RehearsalDiffers = "rehearsal-differs",
            "The scratch etcd serves other data than the snapshot holds.",
            "Take a new snapshot, and rehearse it.";
        RestoreInterrupted = "restore-interrupted",
            "A signal stopped the command.",
            "Run it again.";
        RestoreNeedsMembers = "restore-needs-members",
            "An etcd host of the file does not answer, or a control plane that lacks the snapshot's encryption key; no etcd host has the data that the restore would replace; or the file leaves out a host that still runs the cluster.",
            "Bring the host back or take it out of the file; keep one member that has the data.";
        RestoreNoSpace = "restore-no-space",
            "A member has no room for the new data beside the old.",
            "Free some space.";
        RestoreOverQuota = "restore-over-quota",
            "The data is larger than etcd's quota (a warning with `--data-dir` when the quota is not given).",
            "Raise `quota-backend-bytes`.";
        RestoreTakenBack = "restore-taken-back",
            "The swap failed, and the old data is in place again.",
            "Mend the cause, and restore again.";
        RestoredAddonsPending = "restored-addons-pending",
            "The data is restored, and CoreDNS is not ready.",
            "Mend the cause, and run `etcd recover` or `up`.";
        RestoredNotConverged = "restored-not-converged",
            "The data is restored, and a later step failed.",
            "Mend the cause and run `etcd recover` or `up`, or use `--undo`.";
        SnapshotHadCorrupt = "snapshot-had-corrupt",
            "The snapshot carries the alarm CORRUPT, so `latest` does not take it. A warning if it was named.",
            "Name an earlier one, give `latest --at end`, or name this one and agree.";
        SnapshotHadNospace = "snapshot-had-nospace",
            "The snapshot carries the alarm NOSPACE.",
            "Raise the quota if etcd fills again.";
        SnapshotNeedsVersion = "snapshot-needs-version",
            "The snapshot is of another minor version of Kubernetes.",
            "Set that version. Hosts that never ran it need its bundle.";
        SnapshotOfOtherCluster = "snapshot-of-other-cluster",
            "The hosts hold another cluster than the snapshot's.",
            "Add `--allow-other-cluster` if that is meant.";
        SnapshotUnauthenticated = "snapshot-unauthenticated",
            "The snapshot's MAC is missing, or from an unknown key.",
            "Give the recovery key, or add `--allow-unverified`.";
        SnapshotWithoutState = "snapshot-without-state",
            "The snapshot is of neither a keelson cluster nor an RKE cluster.",
            "Restore over a standing cluster, or use `--data-dir`.";
        RkeStateMissing = "rke-state-missing",
            "RKE's snapshot lacks the cluster's keys, or holds them only in an encrypted Secret.",
            "Give the cluster's file with `--rkestate`.";
        RkeStateInvalid = "rke-state-invalid",
            "The rkestate cannot be read, or lacks a certificate or key.",
            "Give the whole file, as RKE wrote it.";
        RkeStateMismatch = "rke-state-mismatch",
            "The rkestate has another CA than the snapshot, or lacks a key of its encrypted objects.",
            "Give the rkestate of that cluster, from the time of the snapshot.";
        RkeUnsupported = "rke-unsupported",
            "The RKE cluster has no CA key, is dual-stack, or is older than any Kubernetes that keelson knows.",
            "Make a new cluster, and bring objects over with `snapshot extract`.";
        RkeFileDiffers = "rke-file-differs",
            "The cluster file asks for a range, domain, network, ingress or encryption that RKE's data cannot run under.",
            "Set what it names.";
        RkeNotFound = "rke-not-found",
            "A host of the file lacks the containers or files that RKE gives its roles.",
            "Give `adopt` the hosts and roles of RKE's cluster.yml.";
        RkeUnhealthy = "rke-unhealthy",
            "One of RKE's containers, etcd members or Nodes does not work.",
            "Mend what it names, or take a lost host out of the file.";
        RkeFlagDropped = "rke-flag-dropped",
            "One of RKE's containers runs with a flag that the cluster file does not give.",
            "Add it to `extra_args`, or waive this check to go without it.";
        AdoptionUnfinished = "adoption-unfinished",
            "The cluster is being adopted from RKE, and the way back is still open.",
            "Run `keelson adopt`, and then `adopt --commit`; or `adopt --undo`.";
        NoAdoption = "no-adoption",
            "No adoption is open on these hosts, so there is none to go on with or to undo.",
            "Use `keelson up`. After a commit, the way back is a snapshot.";
        WayBackGone = "way-back-gone",
            "A parked container of RKE's was deleted, so its part cannot be given back.",
            "Finish with `keelson adopt --commit`, or restore a snapshot with RKE.";
        HandoverFailed = "handover-failed",
            "A host's pods, rules or images could not be handed between RKE and keelson.",
            "Mend what it names, and run the command again.";
        PodsNotBack = "pods-not-back",
            "Pods that were Ready before their node was moved are not Ready after it.",
            "Mend them, raise `node_drain_input.timeout`, or run `keelson adopt --undo`.";
        BumpUnknown = "bump-unknown",
            "A store that may know of later revisions cannot be listed.",
            "Mend it, or give every member the same `--bump-revision`.";
        ChangesOutOfReach = "changes-out-of-reach",
            "The stores hold later revisions, and no usable snapshot, or not the named one, leads to them.",
            "Start from the snapshot that it names, add a store, or give the `--revision` that it names.";
        AddonsDiffer = "addons-differ",
            "Warning: a restore left the addons as the snapshot has them, and the file has others. Error: `status` could not read the file's.",
            "Take out of the file what the restore was to undo, and run `up`. Run `status` beside the addons' files.";
        DeletionInGap = "deletion-in-gap",
            "The object's deletion began, or may have begun, where no changes are recorded.",
            "Add a store that has them, or give the point before the gap that it names.";
        DeletionNotRecorded = "deletion-not-recorded",
            "The object still stands where the record ends.",
            "Check its name and namespace, or give `--at end`.";
        ObjectAmbiguous = "object-ambiguous",
            "Custom resources of several groups have that kind and name.",
            "Give the kind with its group.";
        ChangesBehind = "changes-behind",
            "A store lacks changes that etcd made more than 15 s ago.",
            "Read the sidecar's log, and mend the store or the route to it.";
    }
    "Images and bundles" {
        ArchiveUnusable = "archive-unusable",
            "An `--archive` is damaged, for another platform, lacks platforms that `--all-platforms` asks for, or has an image with no full name.",
            "Save it again by name and tag, with all its platforms.";
        BundleDamaged = "bundle-damaged",
            "A blob is missing, short or does not hash to its name; the image is named.",
            "Copy or make the bundle again.";
        BundleEmpty = "bundle-empty",
            "`bundle create` has nothing to put in.",
            "Name images, or give a cluster file.";
        BundleFormat = "bundle-format",
            "The bundle is of a format that this keelson does not know.",
            "Use the keelson that made it.";
        BundleInput = "bundle-input",
            "The file given to a flag of `bundle` cannot be used.",
            "Check the path and its content.";
        BundleNeeded = "bundle-needed",
            "The plain binary has no bundle of its own.",
            "Name one.";
        BundleSignature = "bundle-signature",
            "The signature is another key's, or the file has changed since.",
            "Do not use it; get it again.";
        BundleUnreadable = "bundle-unreadable",
            "The file is absent, compressed, or not a bundle.",
            "Name a file that `bundle create` made.";
        BundleUnsafe = "bundle-unsafe",
            "A path or link leads out of the archive.",
            "Do not unpack it; get it again.";
        BundleUnsigned = "bundle-unsigned",
            "A public key was given, and there is no `.minisig` beside the bundle.",
            "Carry the signature in too.";
        ImageAbsent = "image-absent",
            "Images are in no bundle, in no private registry, and on no host that may give them; all are listed.",
            "Add them with `bundle create`, and give `--bundle`.";
        ImageDeliveryFailed = "image-delivery-failed",
            "A host's store or Docker did not take images, often for lack of space.",
            "Free space and run the command again.";
        ImageFileFailed = "image-file-failed",
            "The bundle or the cache cannot be written.",
            "Check space and permissions.";
        ImageImportFailed = "image-import-failed",
            "A node's containerd did not take an image from the store.",
            "Free space and run the command again.";
        ImageName = "image-name",
            "Not `[registry/]repository[:tag][@sha256:digest]`.",
            "Correct the name.";
        ImageNotFound = "image-not-found",
            "The registry, or with `--from engine` the engine, does not have the image.",
            "Check the name and tag.";
        ImagePullFailed = "image-pull-failed",
            "A host's Docker cannot pull a system image that no bundle has.",
            "Check `private_registries`, or bundle it.";
        ImageSourceDamaged = "image-source-damaged",
            "A blob in a bundle, an archive or a peer's store is not what its digest says.",
            "Get the bundle again and run `bundle load`.";
        ImageStoreUnreadable = "image-store-unreadable",
            "A host's `images/index.json` is damaged or of a newer format.",
            "Use the newer keelson, or delete that file.";
        ImageUnusable = "image-unusable",
            "The image lacks the platform, has a manifest that containerd does not run, or is past a [limit](../guides/airgap.md#limits).",
            "Choose `--platform`, or build it again.";
        LocalEngineFailed = "local-engine-failed",
            "The local Docker socket refuses or fails.",
            "Check access, or use `--from registry`.";
        PublicKeyUnreadable = "public-key-unreadable",
            "`--public-key` is neither a minisign public key nor a file with one.",
            "Give the `.pub` file.";
        PushIndexRefused = "push-index-refused",
            "Warning: the registry refuses an index without its other platforms.",
            "Make the bundle with `--all-platforms`.";
        PushNameClash = "push-name-clash",
            "Two images differ only in their registry.",
            "Push them from two bundles to two paths.";
        RegistryDenied = "registry-denied",
            "The registry refuses the login, or needs one.",
            "`docker login`, or `private_registries`.";
        RegistryFailed = "registry-failed",
            "The registry cannot be reached, or kept failing.",
            "Check the route and proxy, and run the command again.";
        RegistryLoginUnreadable = "registry-login-unreadable",
            "Docker's `config.json` or a credential helper fails.",
            "Mend it, or use `private_registries`.";
        RegistryName = "registry-name",
            "No registry was named, or not as `host[:port][/path]`.",
            "Give `--to` without a scheme.";
        RegistryNoRepository = "registry-no-repository",
            "The registry does not create a project or repository on a push.",
            "Create it, or push below one that exists.";
        RegistryPolicy = "registry-policy",
            "A rule on signatures or vulnerabilities blocks the image.",
            "Take another image, or have an exception made.";
        RegistryQuota = "registry-quota",
            "The project's storage is used up.",
            "Raise the quota, or delete images.";
        RegistryReadOnly = "registry-read-only",
            "The registry is in maintenance, or is a cache.",
            "Wait, or push to a hosted repository.";
        RegistryRefused = "registry-refused",
            "The registry refuses for another reason, which is quoted.",
            "Act on its answer.";
        RegistrySilent = "registry-silent",
            "A request got no answer, or a download stopped twice.",
            "Check the registry's load and any proxy, and run the command again.";
        RegistryTagImmutable = "registry-tag-immutable",
            "The tag names another image there, and may not be changed.",
            "Use a new tag or another path.";
        RegistryThrottled = "registry-throttled",
            "The registry kept limiting requests, or asks for a pause of over two minutes.",
            "Try again when it says, log in, or use a mirror.";
        RegistryUnsupportedType = "registry-unsupported-type",
            "The registry refuses or converts an OCI manifest or a zstd layer.",
            "Enable them there, or use `bundle load`.";
        RegistryUploadTooLarge = "registry-upload-too-large",
            "A proxy before the registry refuses even the smallest part of an upload.",
            "Raise its limit.";
        RegistryUntrusted = "registry-untrusted",
            "The registry's certificate is not trusted or not for that name, or its token server has no TLS.",
            "Give `--registry-ca` or `custom_ca`.";
        SigningKeyUnreadable = "signing-key-unreadable",
            "Not a minisign secret key, or its password is missing or wrong.",
            "Set `MINISIGN_PASSWORD`.";
        SystemImagesAbsent = "system-images-absent",
            "No bundle at hand has system images of the file's version; a warning for the plain binary.",
            "Give `--bundle`, or `--system-images none`.";
        WrongArchitecture = "wrong-architecture",
            "A host, or `--platform`, does not match the images.",
            "Use an appliance and a bundle of that architecture.";
        ImageLost = "image-lost",
            "Warning: no bundle at hand and no host has a recorded application image with its digest.",
            "`bundle load` its bundle, or `bundle load --prune` one that lacks it.";
        BundleTooLarge = "bundle-too-large",
            "A bundle or an archive is past a [limit](../guides/airgap.md#limits), which the evidence names.",
            "Leave that image out, or make several bundles.";
        InputsDisagree = "inputs-disagree",
            "Two files give one name to different contents, or two flags contradict each other.",
            "Give only the one that is meant.";
        FlagWithoutEffect = "flag-without-effect",
            "Warning: a flag applies to none of the images.",
            "Check its spelling, or leave it out.";
    }
}
