//! A loopback port for one connection. Any user of the host can reach it, so that one must know a pass.

use std::fs::File;
use std::io::{self, Read};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use keelson_host::protocol::{Opened, Pass, SILENCE};
use socket2::SockRef;

use super::locked;

/// Gives `serve` the first connection that begins with the pass, and then closes the port.
pub(super) fn open(serve: impl FnOnce(&TcpStream) + Send + 'static) -> io::Result<Opened> {
    let listener = Arc::new(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
    let mut pass = Pass::default();
    // aws-lc's generator would first spend 70 ms on gathering entropy of its own.
    File::open("/dev/urandom")?.read_exact(&mut pass)?;
    let port = listener.local_addr()?.port();
    let serve = Arc::new(Mutex::new(Some(serve)));
    thread::Builder::new().spawn(move || {
        while let Ok((stream, _)) = listener.accept() {
            let (listener, serve) = (listener.clone(), serve.clone());
            // On a thread of its own, so that a silent stranger delays nobody.
            let _ = thread::Builder::new().spawn(move || {
                check(&stream, &pass)?;
                let serve = locked(&serve).take().ok_or(io::ErrorKind::AlreadyExists)?;
                SockRef::from(&*listener).shutdown(Shutdown::Both)?;
                serve(&stream);
                finish(&stream)
            });
        }
    })?;
    Ok(Opened { port, pass })
}

fn check(mut stream: &TcpStream, pass: &Pass) -> io::Result<()> {
    let mut given = Pass::default();
    stream.set_read_timeout(Some(SILENCE))?;
    stream.read_exact(&mut given)?;
    verify_slices_are_equal(&given, pass).map_err(|_| io::ErrorKind::PermissionDenied)?;
    stream.set_read_timeout(None)?;
    stream.set_nodelay(true)
}

/// The other end closes first. Closing under a writer would reset the connection, and could lose the last reply.
fn finish(mut stream: &TcpStream) -> io::Result<()> {
    io::copy(&mut stream, &mut io::sink()).map(drop)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn answer_to(port: u16, bytes: &[u8]) -> io::Result<String> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.write_all(bytes)?;
        stream.shutdown(Shutdown::Write)?;
        io::read_to_string(stream)
    }

    fn greeter() -> Opened {
        open(|mut stream| stream.write_all(b"welcome").unwrap()).unwrap()
    }

    #[test]
    fn only_the_pass_gets_in_and_only_once_whoever_else_is_waiting() {
        let Opened { port, pass } = greeter();
        let _silent = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        assert_eq!(answer_to(port, &greeter().pass).unwrap(), "");
        assert_eq!(answer_to(port, &pass).unwrap(), "welcome");
        assert_eq!(answer_to(port, &pass).unwrap_or_default(), "");
    }

    #[test]
    fn a_reply_reaches_a_sender_that_is_still_writing() {
        let Opened { port, pass } = greeter();
        assert_eq!(answer_to(port, &[&pass[..], &vec![0; 16 << 20]].concat()).unwrap(), "welcome");
    }
}
