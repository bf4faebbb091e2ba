//! Bytes as editors save them, into text with Unix line ends.

use keelson_core::{Code, Finding, units};

use crate::MAX_FILE_BYTES;

/// Bytes that are not UTF-8 become U+FFFD: harmless in a comment, and reported in a value.
pub(super) fn decode(bytes: &[u8]) -> Result<String, Finding> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Finding::error(Code::ConfigTooLarge, "the file is too large to be a cluster file")
            .line(1)
            .evidence(format!("the limit is {}", units::bytes(MAX_FILE_BYTES as u64)))
            .remedy("Check that this is the right file, and move large addons into `addons_include`."));
    }
    // Without a byte-order mark, the zero bytes of the first character tell the encoding.
    let text = match bytes {
        [0, 0, 0xfe, 0xff, ..] | [0, 0, 0, 1..=0x7f, ..] => utf32(bytes, u32::from_be_bytes),
        [0xff, 0xfe, 0, 0, ..] | [1..=0x7f, 0, 0, 0, ..] => utf32(bytes, u32::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes),
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // DOS tools end a file with Ctrl-Z, and a second conversion to CRLF doubles the CR.
    let mut text = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}').to_owned();
    if text.contains('\r') {
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    }
    if let Some(offset) = text.bytes().position(|byte| byte < b' ' && byte != b'\n' && byte != b'\t') {
        return Err(Finding::error(Code::ConfigEncoding, "the file is not plain text")
            .line(text[..offset].matches('\n').count() + 1)
            .evidence(format!("it holds the control character U+{:04X}", text.as_bytes()[offset]))
            .remedy("Check that this is the right file, and save it as plain text in UTF-8."));
    }
    if !text.ends_with('\n') {
        text.push('\n');
    }
    Ok(text)
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let (pairs, rest) = bytes.as_chunks();
    char::decode_utf16(pairs.iter().map(|pair| unit(*pair)))
        .map(|decoded| decoded.unwrap_or(char::REPLACEMENT_CHARACTER))
        .chain(rest.first().map(|_| char::REPLACEMENT_CHARACTER))
        .collect()
}

fn utf32(bytes: &[u8], unit: fn([u8; 4]) -> u32) -> String {
    let (quads, rest) = bytes.as_chunks();
    quads
        .iter()
        .map(|quad| char::from_u32(unit(*quad)).unwrap_or(char::REPLACEMENT_CHARACTER))
        .chain(rest.first().map(|_| char::REPLACEMENT_CHARACTER))
        .collect()
}
