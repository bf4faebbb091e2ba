//! Text that goes into a command line.

/// One word to a POSIX shell, whatever the text holds.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
