//! The control socket, which only root can open.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::Inspector;

const FILE: &str = "control.sock";
const LONGEST_QUESTION: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(50);

/// A socket's path holds 107 bytes, and the folder's may be longer.
fn short_path(folder: &File) -> String {
    format!("/proc/self/fd/{}/{FILE}", folder.as_raw_fd())
}

pub(super) struct Listener {
    listener: UnixListener,
    path: PathBuf,
}

impl Listener {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(FILE);
        let bind = || {
            DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
            fs::remove_file(&path).ok();
            let folder = File::open(state_dir)?;
            UnixListener::bind(short_path(&folder))
        };
        Ok(Self { listener: bind().with_context(|| format!("opening {}", path.display()))?, path })
    }

    pub async fn serve(self, inspector: Inspector) {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    _ = tokio::spawn(timeout(PATIENCE, answer(stream, inspector.clone())))
                }
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

async fn answer(mut stream: UnixStream, inspector: Inspector) -> Result<()> {
    let mut question = Vec::new();
    (&mut stream).take(LONGEST_QUESTION).read_to_end(&mut question).await?;
    let answer = match serde_json::from_slice(&question) {
        Ok(question) => inspector.answer(question).await.map_err(|error| format!("{error:#}")),
        Err(_) => Err(format!("wgnode {} does not know that question", env!("CARGO_PKG_VERSION"))),
    };
    Ok(stream.write_all(&serde_json::to_vec(&answer)?).await?)
}

/// The way to the instance on this machine.
pub struct Socket(File);

impl Socket {
    /// `None` if none runs with that state folder.
    pub fn find(state_dir: &Path) -> Result<Option<Self>> {
        let connect = || {
            let folder = File::open(state_dir)?;
            std::os::unix::net::UnixStream::connect(short_path(&folder)).map(|_| Self(folder))
        };
        match connect() {
            Ok(socket) => Ok(Some(socket)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!(
                    "only root can ask the wgnode in {}: use sudo, or --node to go through the cluster",
                    state_dir.display()
                )
            }
            Err(_) => Ok(None),
        }
    }

    pub async fn ask(&self, question: &str) -> Result<Vec<u8>> {
        let exchange = async {
            let (mut stream, mut answer) =
                (UnixStream::connect(short_path(&self.0)).await?, Vec::new());
            stream.write_all(question.as_bytes()).await?;
            stream.shutdown().await?;
            stream.read_to_end(&mut answer).await.map(|_| answer)
        };
        timeout(PATIENCE, exchange).await.context("wgnode did not answer")?.context("asking wgnode")
    }
}
