//! Whether a SNAPSHOT argument is a path or a name.

use std::path::Path;

use super::LATEST;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SnapshotForm {
    /// A path or URL, which is anything with a slash.
    Address,
    /// The bare name of a file in the working directory.
    FileHere,
    /// A name or `latest`, to be looked up in stores.
    Name,
}

impl SnapshotForm {
    /// Where stores are given, a bare name is theirs even if a file here has it too.
    pub fn of(argument: &str, stores_are_given: bool) -> Self {
        Self::among(argument, stores_are_given, Path::is_file)
    }

    fn among(argument: &str, stores_are_given: bool, is_file: fn(&Path) -> bool) -> Self {
        if argument.contains('/') {
            Self::Address
        } else if !stores_are_given && argument != LATEST && is_file(Path::new(argument)) {
            Self::FileHere
        } else {
            Self::Name
        }
    }

    /// Whether it needs no store to be looked up in.
    pub fn is_direct(self) -> bool {
        self != Self::Name
    }

    /// `argument`, written so that a file here is not hidden by stores that are opened later.
    pub fn spell(self, argument: &str) -> String {
        if self == Self::FileHere { format!("./{argument}") } else { argument.to_owned() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_name_is_a_file_only_if_one_is_here_and_no_store_is_given() {
        for (argument, stores_are_given, form, spelt) in [
            ("s3://bucket/a", true, SnapshotForm::Address, "s3://bucket/a"),
            ("./absent", false, SnapshotForm::Address, "./absent"),
            ("here", false, SnapshotForm::FileHere, "./here"),
            ("here", true, SnapshotForm::Name, "here"),
            ("absent", false, SnapshotForm::Name, "absent"),
            ("latest", false, SnapshotForm::Name, "latest"),
        ] {
            let found = SnapshotForm::among(argument, stores_are_given, |path| !path.ends_with("absent"));
            assert_eq!(found, form, "{argument}");
            assert_eq!(found.spell(argument), spelt);
        }
    }
}
