//! SHA-256, the name of every blob.

use std::fmt;
use std::io::{self, Read, Write};

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

/// Large enough that system calls and thread hand-overs do not show in a copy's time.
pub(crate) const CHUNK: usize = 256 << 10;

/// `sha256:` and 64 hex digits. Nothing else can be made, so it is safe in a path.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let mut hashing = Hashing::new(io::sink());
        hashing.context.update(bytes);
        hashing.digest()
    }

    pub(crate) fn of_reader(reader: impl Read) -> io::Result<Self> {
        let mut hashing = Hashing::new(io::sink());
        copy(reader, &mut hashing)?;
        Ok(hashing.digest())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn hex(&self) -> &str {
        &self.0["sha256:".len()..]
    }

    /// Where the blob lies in an OCI layout.
    pub(crate) fn path(&self) -> String {
        format!("blobs/sha256/{}", self.hex())
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_hex = |hex: &str| hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        match text.strip_prefix("sha256:") {
            Some(hex) if hex.len() == 64 && is_hex(hex) => Ok(Self(text)),
            _ => Err(format!("{text:?} is not a SHA-256 digest")),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Hashes and counts what is read or written through it.
pub(crate) struct Hashing<T> {
    pub inner: T,
    pub length: u64,
    context: Context,
}

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, length: 0, context: Context::new(&SHA256) }
    }

    pub fn digest(&self) -> Digest {
        Digest(format!("sha256:{}", hex::encode(self.context.clone().finish())))
    }

    /// Counts bytes as if they had passed through.
    pub fn note(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
        self.length += bytes.len() as u64;
    }
}

impl<T: Write> Write for Hashing<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.note(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<T: Read> Read for Hashing<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.note(&buffer[..count]);
        Ok(count)
    }
}

/// `io::copy` in larger steps.
pub(crate) fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<u64> {
    let (mut buffer, mut total) = (vec![0; CHUNK], 0);
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(total),
            Ok(count) => {
                to.write_all(&buffer[..count])?;
                total += count as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// Bytes that are not what they should be, as opposed to a disk or a network that fails.
pub(crate) fn invalid(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

pub(crate) fn expect_digest(expected: &Digest, found: &Digest) -> io::Result<()> {
    match expected == found {
        true => Ok(()),
        false => Err(invalid(format!("the content of {expected} hashes to {found}"))),
    }
}
