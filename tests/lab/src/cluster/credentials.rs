//! The certificates, keys and token of one throwaway cluster.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::addresses::{API_ADDRESS, API_PORT, API_SERVICE_ADDRESS};
use crate::process::run;

/// Writes `ca.crt`, `server.crt`, `server.key`, `accounts.key` and `tokens.csv` into `folder`, and
/// returns the administrator's token.
pub(super) fn generate(folder: &Path) -> Result<String> {
    let openssl =
        |line: &str| run(Command::new("openssl").args(line.split_whitespace()).current_dir(folder));
    // No configuration file: the machine's own would mark the server's certificate as an authority.
    let request =
        "req -config /dev/null -x509 -days 7 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    openssl(&format!(
        "{request} -subj /CN=lab-ca -keyout ca.key -out ca.crt
         -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign"
    ))?;
    let names = format!(
        "IP:{API_ADDRESS},IP:{API_SERVICE_ADDRESS},IP:127.0.0.1,\
         DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc"
    );
    openssl(&format!(
        "{request} -subj /CN=kube-apiserver -keyout server.key -out server.crt -CA ca.crt
         -CAkey ca.key -addext extendedKeyUsage=serverAuth -addext subjectAltName={names}"
    ))?;
    openssl("ecparam -name prime256v1 -genkey -noout -out accounts.key")?;

    let mut random = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut random)?;
    let token = format!("{:032x}", u128::from_ne_bytes(random));
    fs::write(folder.join("tokens.csv"), format!("{token},admin,admin,system:masters\n"))?;
    Ok(token)
}

/// Writes a kubeconfig for the holder of `token`, with `namespace` as its default.
pub(super) fn kubeconfig(
    folder: &Path,
    user: &str,
    namespace: &str,
    token: &str,
) -> Result<PathBuf> {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": {
            "server": format!("https://{API_ADDRESS}:{API_PORT}"),
            "certificate-authority": folder.join("ca.crt"),
        }}],
        "users": [{"name": user, "user": {"token": token}}],
        "contexts": [
            {"name": "lab", "context": {"cluster": "lab", "user": user, "namespace": namespace}}
        ],
        "current-context": "lab",
    });
    // A new file each time, since a running process may be reading an earlier one.
    let file = tempfile::Builder::new().prefix("kubeconfig-").tempfile_in(folder)?;
    serde_json::to_writer(&file, &config)?;
    Ok(file.keep()?.1)
}
