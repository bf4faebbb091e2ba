//! Inside the appliance's container, tells what is mounted from what would vanish with it.

use std::path::{Path, PathBuf};

use keelson_core::{Code, Finding};

/// Refuses a missing input whose directory was never mounted, naming the `-v` that is missing.
pub fn check_input(path: &Path) -> Result<(), Finding> {
    match unmounted(path) {
        Some(path) if !path.exists() => Err(Finding::error(
            Code::InputNotMounted,
            format!("{} is not mounted into the container", path.display()),
        )
        .evidence("it does not exist, and no volume covers it")
        .remedy(remedy(path.parent().unwrap_or(&path)))),
        _ => Ok(()),
    }
}

/// Refuses an output directory whose files would vanish with the container.
pub fn check_output(directory: &Path) -> Result<(), Finding> {
    unmounted(directory).map_or(Ok(()), |path| {
        Err(Finding::error(
            Code::OutputNotMounted,
            format!("what is written to {} would vanish with the container", path.display()),
        )
        .evidence("no volume covers it")
        .remedy(remedy(&path)))
    })
}

fn remedy(directory: &Path) -> String {
    let mount = match directory.starts_with("/cluster") {
        true => "\"$PWD\":/cluster".to_owned(),
        false => format!("{0}:{0}", directory.display()),
    };
    format!("Add `-v {mount}` to `docker run`.")
}

fn unmounted(path: &Path) -> Option<PathBuf> {
    let in_container = ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists());
    if !in_container || !Path::new("/usr/share/keelson/bundle").exists() {
        return None;
    }
    let path = std::path::absolute(path).ok()?;
    let existing = path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok())?;
    (!is_mounted(&existing, &std::fs::read_to_string("/proc/self/mountinfo").ok()?)).then_some(path)
}

fn is_mounted(path: &Path, mountinfo: &str) -> bool {
    let mut points = mountinfo.lines().filter_map(|line| line.split(' ').nth(4));
    points.any(|point| point != "/" && path.starts_with(point.replace(r"\040", " ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_under_a_volume_count_as_mounted() {
        let table = "1 0 0:1 / / rw - overlay x rw\n2 1 8:1 /a /my\\040backups rw - ext4 /dev/a rw\n";
        assert!(is_mounted(Path::new("/my backups/today"), table));
        assert!(!is_mounted(Path::new("/my backups2"), table));
        assert!(!is_mounted(Path::new("/cluster"), table));
    }
}
