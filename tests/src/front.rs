//! A gateway in front of MinIO, for the faults that MinIO itself does not have.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use crate::Minio;

pub struct Request {
    /// The request line and the headers, without the empty line after them.
    head: String,
    body: Vec<u8>,
    server: String,
}

impl Request {
    fn read(client: &TcpStream, server: String) -> Option<Self> {
        let (mut input, mut head) = (BufReader::new(client), String::new());
        while !head.ends_with("\r\n\r\n") {
            input.read_line(&mut head).ok().filter(|length| *length > 0)?;
        }
        head.truncate(head.len() - 2);
        let lower = head.to_lowercase();
        let length = lower.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().expect("a length"))];
        input.read_exact(&mut body).ok()?;
        Some(Self { head, body, server })
    }

    pub fn line(&self) -> &str {
        self.head.lines().next().unwrap_or_default()
    }

    pub fn is_conditional(&self) -> bool {
        self.head.to_lowercase().contains("if-none-match:")
    }

    pub fn has_header(&self, name: &str) -> bool {
        self.head.to_lowercase().contains(&format!("\r\n{name}:"))
    }

    /// Of the objects at a store's top.
    pub fn is_listing(&self) -> bool {
        self.head.contains("list-type=2") && self.head.contains("delimiter=")
    }

    /// MinIO's whole answer.
    pub fn pass(&self) -> Vec<u8> {
        let (mut server, mut answer) = (TcpStream::connect(&self.server).expect("MinIO"), Vec::new());
        let head = format!("{}connection: close\r\n\r\n", self.head);
        server.write_all(&[head.as_bytes(), &self.body[..]].concat()).expect("MinIO");
        server.read_to_end(&mut answer).expect("MinIO");
        answer
    }
}

/// An answer without a Content-Length, which ends where its connection does.
pub fn answer(status: &str, body: &str) -> Vec<u8> {
    format!("HTTP/1.1 {status}\r\nconnection: close\r\n\r\n{body}").into_bytes()
}

/// Gives its URL.
pub fn front(minio: &Minio, handle: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
    let url = format!("http://{}", listener.local_addr().expect("a port"));
    let (server, handle) = (minio.address(), Arc::new(handle));
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (server, handle) = (server.clone(), handle.clone());
            std::thread::spawn(move || {
                if let Some(request) = Request::read(&client, server) {
                    let _ = client.write_all(&handle(&request));
                }
            });
        }
    });
    url
}
