//! Asks one DNS server for one name, without the resolver of the host.

use std::net::SocketAddr;

use tokio::net::UdpSocket;

use super::echo::{LIMIT, first_answer};

const HEADER: usize = 12;

pub(crate) async fn resolve(server: SocketAddr, name: &str) -> Result<(), String> {
    let query = query(fastrand::u16(..), name).ok_or_else(|| format!("{name:?} is not a DNS name"))?;
    // A socket for each attempt: conntrack would send a second packet wherever the first one went.
    let reply = first_answer(LIMIT, || async {
        let socket = UdpSocket::bind("0.0.0.0:0").await?;
        socket.connect(server).await?;
        socket.send(&query).await?;
        let mut reply = Vec::with_capacity(512);
        socket.recv_buf(&mut reply).await.map(|_| reply)
    });
    let problem = match reply.await {
        Some(Ok(reply)) => judge(&query, &reply).err().map(str::to_owned),
        Some(Err(error)) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
            Some("refused, as when the DNS Service has no ready pod".to_owned())
        }
        Some(Err(error)) => Some(error.to_string()),
        None => Some(format!("no answer in {} ms", LIMIT.as_millis())),
    };
    problem.map_or(Ok(()), |problem| Err(format!("asking {} for {name}: {problem}", server.ip())))
}

fn query(id: u16, name: &str) -> Option<Vec<u8>> {
    // Recursion desired, one question.
    let mut query = [&id.to_be_bytes()[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0]].concat();
    for label in name.trim_end_matches('.').split('.') {
        query.push(u8::try_from(label.len()).ok().filter(|length| (1..64).contains(length))?);
        query.extend(label.bytes());
    }
    // The root, type A, class IN.
    query.extend([0, 0, 1, 0, 1]);
    Some(query)
}

fn judge(query: &[u8], reply: &[u8]) -> Result<(), &'static str> {
    if reply.len() < HEADER || reply[..2] != query[..2] || reply[2] & 0x80 == 0 {
        return Err("the answer is not DNS");
    }
    match reply[3] & 0x0f {
        0 if reply[6..8] != [0, 0] => Ok(()),
        0 => Err("the answer has no address"),
        2 => Err("SERVFAIL, as when the DNS server cannot read the API"),
        3 => Err("NXDOMAIN: the server does not know the name"),
        _ => Err("the server declines to answer"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_with_a_record_counts() {
        let query = query(0x0102, "a.bc.").unwrap();
        assert_eq!(query, b"\x01\x02\x01\0\0\x01\0\0\0\0\0\0\x01a\x02bc\0\0\x01\0\x01");
        let reply = |code, records| [1, 2, 0x85, code, 0, 1, 0, records, 0, 0, 0, 0];
        assert_eq!(judge(&query, &reply(0, 1)), Ok(()));
        for bad in [&reply(0, 0)[..], &reply(2, 0), &reply(3, 0), &query, &[1]] {
            assert!(judge(&query, bad).is_err(), "{bad:?}");
        }
        assert_eq!(super::query(1, "a..b"), None);
    }
}
