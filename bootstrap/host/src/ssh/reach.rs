//! The TCP connection under SSH, and the names of its failures.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

use futures::future::select_ok;
use keelson_core::{Code, Finding, units};
use russh::ChannelOpenFailure;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::Hop;
use super::client::Session;
use crate::transport::Stream;

/// Covers three lost SYNs, which are sent again after 1, 3 and 7 s.
const CONNECT: Duration = Duration::from_secs(8);
/// The head start of each address over the next, as in RFC 8305.
const STAGGER: Duration = Duration::from_millis(250);

pub(crate) async fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    let found = timeout(CONNECT, tokio::net::lookup_host((name, 0))).await;
    let found = found.map_err(|_| io::Error::new(ErrorKind::TimedOut, "no name server answered"))??;
    Ok(found.map(|address| address.ip()).collect())
}

pub(super) async fn directly(hop: &Hop) -> Result<Stream, Finding> {
    let unresolved = |evidence: String| {
        Finding::error(Code::SshDns, format!("the name of {hop} does not resolve"))
            .evidence(evidence)
            .remedy("Correct `address`, or use the IP address. In a container, `--net=host` gives the host's resolver.")
    };
    let addresses = resolve(&hop.address).await.map_err(|error| unresolved(error.to_string()))?;
    if addresses.is_empty() {
        return Err(unresolved("it has no address".into()));
    }
    let attempts = addresses.into_iter().zip(0..).map(|(address, turn)| {
        Box::pin(async move {
            if turn > 0 {
                sleep(STAGGER * turn).await;
            }
            TcpStream::connect((address, hop.login.port)).await
        })
    });
    match timeout(CONNECT, select_ok(attempts)).await {
        Ok(Ok((stream, _))) => {
            // Without it, each small request waits for a delayed acknowledgement.
            stream.set_nodelay(true).ok();
            Ok(Box::new(stream))
        }
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => {
            Err(Finding::error(Code::SshRefused, format!("{hop} refuses the connection"))
                .caused_by(&error)
                .remedy("Start sshd there or correct `port`. A firewall that rejects looks the same."))
        }
        Ok(Err(error)) => Err(Finding::error(Code::SshUnreachable, format!("there is no way to {hop}"))
            .caused_by(&error)
            .remedy("Check that the host is on, that `address` is right, and that a route leads there.")),
        Err(_) => Err(dropped(hop, "here")),
    }
}

pub(super) async fn through(bastion: &Session, via: &Hop, hop: &Hop) -> Result<Stream, Finding> {
    let opening =
        bastion.channel_open_direct_tcpip(hop.address.clone(), hop.login.port.into(), "127.0.0.1", 0);
    match timeout(CONNECT, opening).await {
        Ok(Ok(channel)) => Ok(Box::new(channel.into_stream())),
        Ok(Err(russh::Error::ChannelOpenFailure(ChannelOpenFailure::AdministrativelyProhibited))) => {
            Err(Finding::error(Code::SshBastionForbids, format!("{via} does not forward to {hop}"))
                .evidence("it answered: administratively prohibited")
                .remedy(
                    "Allow it there: `AllowTcpForwarding local`, `PermitOpen`, and no `restrict` on the key.",
                ))
        }
        Ok(Err(error)) => Err(Finding::error(Code::SshUnreachable, format!("{via} cannot connect to {hop}"))
            .caused_by(&error)
            .remedy(
                "On the bastion, check that the name resolves and that the host's sshd answers on that port.",
            )),
        Err(_) => Err(dropped(hop, &via.to_string())),
    }
}

fn dropped(hop: &Hop, from: &str) -> Finding {
    Finding::error(
        Code::SshDropped,
        format!("{hop} does not answer: the host is off, or packets are dropped"),
    )
    .evidence(format!("neither accepted nor refused in {}, from {from}", units::duration(CONNECT)))
    .remedy("Check that the host is on, and open the port in its firewall and any in between.")
}
