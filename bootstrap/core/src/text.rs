//! Files that people write, as text.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::units;

/// Of a key, a list of names or of certificates, and Docker's logins.
pub const SMALL_FILE: u64 = 4 << 20;

/// UTF-8, unless a byte order mark says UTF-16. Bytes that are neither become U+FFFD.
pub fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

/// A file of at most [`SMALL_FILE`] bytes.
pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    Ok(decode(&at_most(File::open(path)?, SMALL_FILE)?))
}

pub fn at_most(input: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit { Err(too_large(limit)) } else { Ok(bytes) }
}

pub fn too_large(limit: u64) -> io::Error {
    io::Error::new(io::ErrorKind::FileTooLarge, format!("it is over the limit of {}", units::bytes(limit)))
}

/// "a, b, c and 12 more".
pub fn some_of<T: std::fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 6;
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_is_no_part_of_the_text() {
        for bytes in [&b"ab"[..], b"\xef\xbb\xbfab", b"\xff\xfea\0b\0", b"\xfe\xff\0a\0b"] {
            assert_eq!(decode(bytes), "ab");
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert_eq!(read("/dev/zero").unwrap_err().to_string(), "it is over the limit of 4.0 MiB");
    }
}
