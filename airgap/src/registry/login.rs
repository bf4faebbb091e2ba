//! Logins from Docker's `config.json` and its credential helpers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;

use base64::Engine as _;
use keelson_core::Secret;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;

/// What Docker files its own registry under.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

type Login = (String, Secret);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Entry>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    auth: Secret,
    username: String,
    password: Secret,
}

#[derive(Debug, PartialEq)]
enum Kept {
    Nowhere,
    InFile(Login),
    ByHelper { helper: String, server: String },
}

pub async fn from_docker(registry: &str) -> Result<Option<Login>, String> {
    let home = || std::env::var_os("HOME").map(|home| PathBuf::from(home).join(".docker"));
    let Some(directory) = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(home) else {
        return Ok(None);
    };
    let path = directory.join("config.json");
    let kept = match tokio::fs::read(&path).await {
        Ok(bytes) => look_up(&bytes, registry),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        Err(error) => Err(error.to_string()),
    };
    match kept.map_err(|why| format!("{}: {why}", path.display()))? {
        Kept::Nowhere => Ok(None),
        Kept::InFile(login) => Ok(Some(login)),
        Kept::ByHelper { helper, server } => {
            let program = format!("docker-credential-{helper}");
            ask(&program, &server).await.map_err(|error| format!("{program}: {error}"))
        }
    }
}

fn look_up(file: &[u8], registry: &str) -> Result<Kept, String> {
    // serde's own message may quote a password.
    let config: DockerConfig =
        serde_json::from_slice(file).map_err(|error| format!("it is not valid at line {}", error.line()))?;
    let server = if registry == "docker.io" { DOCKER_HUB } else { registry }.to_owned();
    if let Some((_, helper)) = config.cred_helpers.into_iter().find(|(key, _)| host_of(key) == registry) {
        return Ok(Kept::ByHelper { helper, server });
    }
    let Some((_, entry)) = config.auths.into_iter().find(|(key, _)| host_of(key) == registry) else {
        return Ok(Kept::Nowhere);
    };
    if !entry.auth.expose().is_empty() {
        let text = base64::engine::general_purpose::STANDARD.decode(entry.auth.expose()).ok();
        let text = text.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
        let (user, password) = text.split_once(':').ok_or("an `auth` is not user:password in base64")?;
        return Ok(Kept::InFile((user.to_owned(), Secret::new(password))));
    }
    Ok(match config.creds_store {
        _ if !entry.username.is_empty() => Kept::InFile((entry.username, entry.password)),
        Some(helper) if !helper.is_empty() => Kept::ByHelper { helper, server },
        _ => Kept::Nowhere,
    })
}

fn host_of(key: &str) -> &str {
    match key.split_once("://").map_or(key, |(_, rest)| rest).split('/').next().unwrap_or_default() {
        "index.docker.io" | "registry-1.docker.io" => "docker.io",
        host => host,
    }
}

async fn ask(program: &str, server: &str) -> std::io::Result<Option<Login>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: Secret,
    }
    let mut command = tokio::process::Command::new(program);
    let mut child =
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    if let Some(mut input) = child.stdin.take() {
        input.write_all(server.as_bytes()).await?;
    }
    let output = child.wait_with_output().await?;
    match serde_json::from_slice::<Answer>(&output.stdout) {
        Ok(answer) => Ok(Some((answer.username, answer.secret))),
        Err(_) if output.stdout.starts_with(b"credentials not found") => Ok(None),
        Err(_) => Err(std::io::Error::other(format!("it gave no login, and ended with {}", output.status))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_found_where_docker_keeps_it() {
        let file = br#"{"credsStore": "pass", "credHelpers": {"ecr.test": "ecr-login"},
            "auths": {"https://index.docker.io/v1/": {"auth": "bWU6YTpi"}, "site.test:5000": {}}}"#;
        let helper =
            |helper: &str, server: &str| Kept::ByHelper { helper: helper.into(), server: server.into() };
        assert_eq!(look_up(file, "docker.io"), Ok(Kept::InFile(("me".into(), Secret::new("a:b")))));
        assert_eq!(look_up(file, "ecr.test"), Ok(helper("ecr-login", "ecr.test")));
        assert_eq!(look_up(file, "site.test:5000"), Ok(helper("pass", "site.test:5000")));
        assert_eq!(look_up(file, "site.test"), Ok(Kept::Nowhere));
    }

    #[test]
    fn a_broken_file_is_not_quoted() {
        assert!(!look_up(br#"{"auths": "hunter2"}"#, "docker.io").unwrap_err().contains("hunter2"));
    }
}
