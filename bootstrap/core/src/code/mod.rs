//! What kind of finding it is. Code branches on this, and never on a finding's words.

use std::fmt;

use serde::Serialize;

/// A part of the reference page.
#[cfg(test)]
struct Section {
    title: &'static str,
    rows: &'static [Row],
}

#[cfg(test)]
struct Row {
    code: Code,
    cause: &'static str,
    remedy: &'static str,
}

macro_rules! codes {
    ($($title:literal { $($variant:ident = $name:literal, $cause:literal, $remedy:literal;)* })*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Code {
            $($(#[doc = $cause] $variant,)*)*
        }

        impl Code {
            /// Stable: scripts match on it.
            pub fn as_str(self) -> &'static str {
                match self {
                    $($(Self::$variant => $name,)*)*
                }
            }
        }

        #[cfg(test)]
        pub(super) const SECTIONS: &[super::Section] = &[$(super::Section {
            title: $title,
            rows: &[$(super::Row { code: Code::$variant, cause: $cause, remedy: $remedy }),*],
        }),*];
    };
}

mod table;

pub use table::Code;

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Serialize for Code {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::table::SECTIONS;
    use super::*;

    const PAGE: &str = "../../docs/reference/findings.md";
    const OPENING: &str = "# Findings\n\n\
        <!-- Made from bootstrap/core/src/code/table.rs by `KEELSON_BLESS=1 cargo test -p keelson-core`. -->\n\n\
        Every failure and warning has a stable `code`. With `--output json` it is printed as \
        `{\"findings\": [{\"code\", \"severity\", \"host\", \"message\", \"evidence\", \"remedy\"}]}`.\n";

    #[test]
    fn the_reference_page_is_current() {
        let mut page = OPENING.to_owned();
        for Section { title, rows } in SECTIONS {
            page += &format!("\n## {title}\n\n| code | cause | remedy |\n| --- | --- | --- |\n");
            page.extend(
                rows.iter().map(|Row { code, cause, remedy }| format!("| `{code}` | {cause} | {remedy} |\n")),
            );
        }
        if std::env::var_os("KEELSON_BLESS").is_some() {
            std::fs::write(PAGE, &page).unwrap();
        }
        assert!(
            std::fs::read_to_string(PAGE).unwrap() == page,
            "{PAGE} is stale: run this with KEELSON_BLESS=1"
        );
    }

    #[test]
    fn each_code_has_a_name_of_its_own_which_is_its_variants() {
        let mut names = BTreeSet::new();
        for code in SECTIONS.iter().flat_map(|section| section.rows).map(|row| row.code) {
            assert!(names.insert(code.as_str()), "{code}");
            assert_eq!(code.as_str().replace('-', ""), format!("{code:?}").to_lowercase());
        }
    }
}
