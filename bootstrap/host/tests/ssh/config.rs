//! `~/.ssh/config`, against real servers.

use keelson_etcd_fixture::free_port;
use keelson_spec::Node;

use crate::rig::{Rig, user};

/// Only the configuration can know anything of it.
fn alias(rig: &Rig, name: &str) -> Node {
    let mut node = Node { address: name.into(), ..rig.node(22) };
    (node.login.user, node.login.key, node.login.is_port_given) = (None, None, false);
    node
}

#[tokio::test]
async fn hosts_users_ports_keys_and_jumps_are_taken_however_the_file_was_saved() {
    let mut rig = Rig::new();
    let [end, outer, inner] = [(); 3].map(|()| rig.sshd("").login.port);
    let config = format!(
        "Host Web1\n  Port {end}\n  ProxyJump gate,127.0.0.1:{inner}\n\
         Match user nobody\n  User nobody\n  Port 1\n\
         Host gate\n\tport={outer}\n  UseKeychain yes\n  AddKeysToAgent 1h\n  ConnectTimeout 10s\n\
         Host web? gate\n  HostName 127.0.0.1\n  User {user} # ours\nHost *\n  IdentityFile \"~/.ssh/key\"\n",
        user = user()
    );
    for saved in [config.clone(), format!("\u{feff}{}", config.replace('\n', "\r\n"))] {
        std::fs::write(rig.path(".ssh/lab.conf"), saved).unwrap();
        std::fs::write(rig.path(".ssh/config"), "Include *.conf absent\n").unwrap();
        let dialer = rig.dialer();
        dialer
            .connect(&alias(&rig, "web1"))
            .await
            .unwrap()
            .docker_for_first_upload()
            .await
            .unwrap()
            .ping()
            .await
            .unwrap();
        assert_eq!(
            Vec::from_iter(dialer.host_keys().into_keys()),
            [format!("127.0.0.1:{inner}"), "gate:22".into(), "web1:22".into()]
        );
    }
}

#[tokio::test]
async fn the_cluster_file_wins_and_a_broken_configuration_stops_nothing() {
    let mut rig = Rig::new();
    let node = rig.sshd("");
    for config in [
        format!("Host *\nUser nobody\nPort {}\nIdentityFile /absent\n", free_port()),
        "Port many\n".to_owned(),
    ] {
        std::fs::write(rig.path(".ssh/config"), config).unwrap();
        rig.works(&node).await;
    }
}

#[tokio::test]
async fn loopback_beyond_a_jump_or_on_another_port_is_not_this_machine() {
    let mut rig = Rig::new();
    let port = rig.sshd("").login.port;
    let common = format!("Host *\nUser {}\nIdentityFile ~/.ssh/key\n", user());
    let configure = |text: String| std::fs::write(rig.path(".ssh/config"), text + &common).unwrap();
    configure(format!("Host far\nHostName localhost\nProxyJump 127.0.0.1:{}\n", free_port()));
    assert!(rig.fails(&alias(&rig, "far"), "ssh-refused").await.message.starts_with("the bastion"));
    configure(format!("Host 127.0.0.1\nPort {port}\n"));
    assert!(!rig.works(&alias(&rig, "127.0.0.1")).await.is_local());
    configure(format!("Port {port}\nProxyJump 127.0.0.1:{port}\n"));
    assert!(rig.works(&alias(&rig, "127.0.0.1")).await.is_local());
}
