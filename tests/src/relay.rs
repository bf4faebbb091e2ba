//! A TCP relay on loopback that breaks a server's answers on purpose.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::spawn;

/// What happens to each connection once the server has sent so many bytes on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    None,
    /// Nothing more passes, until the fault is changed.
    Stall(usize),
    Cut(usize),
    /// One bit of the next byte is flipped.
    Flip(usize),
}

pub struct Relay {
    address: String,
    fault: Arc<(Mutex<Fault>, Condvar)>,
}

impl Relay {
    /// `server` is `host:port`, with or without a scheme.
    pub fn to(server: &str, fault: Fault) -> Self {
        let server = server.rsplit('/').next().unwrap_or(server).to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
        let address = listener.local_addr().expect("a port").to_string();
        let relay = Self { address, fault: Arc::new((Mutex::new(fault), Condvar::new())) };
        let fault = relay.fault.clone();
        spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&server) else { continue };
                let [mut from, mut to] =
                    [&client, &server].map(|socket| socket.try_clone().expect("a socket"));
                let _ = (client.set_nodelay(true), server.set_nodelay(true));
                spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
                let fault = fault.clone();
                spawn(move || pass_answers(server, client, &fault));
            }
        });
        relay
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn set(&self, fault: Fault) {
        *self.fault.0.lock().expect("no panic") = fault;
        self.fault.1.notify_all();
    }
}

fn pass_answers(mut server: TcpStream, mut client: TcpStream, (fault, changed): &(Mutex<Fault>, Condvar)) {
    let (mut buffer, mut passed) = (vec![0; 64 << 10], 0);
    while let Ok(length @ 1..) = server.read(&mut buffer) {
        let stalled = |fault: &mut Fault| matches!(*fault, Fault::Stall(limit) if passed >= limit);
        let now = *changed.wait_while(fault.lock().expect("no panic"), stalled).expect("no panic");
        match now {
            Fault::Cut(limit) if passed >= limit => break,
            Fault::Flip(at) if (passed..passed + length).contains(&at) => buffer[at - passed] ^= 1,
            _ => {}
        }
        passed += length;
        if client.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = (client.shutdown(Shutdown::Both), server.shutdown(Shutdown::Both));
}
