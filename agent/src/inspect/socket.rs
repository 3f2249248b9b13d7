//! The control socket: a Unix socket in the state folder, which only root can open.
//!
//! A client writes one JSON question and shuts its side down. The server writes one JSON `Result`.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::question::Question;

const FILE: &str = "control.sock";
const MAX_QUESTION_BYTES: u64 = 4096;
const TIMEOUT: Duration = Duration::from_secs(50);
/// How often the server checks that nobody has removed its socket file.
const CHECK_EVERY: Duration = Duration::from_secs(4);

/// A Unix socket's path is limited to 107 bytes, and the state folder's may be longer. So the socket
/// is addressed through a descriptor of that folder.
fn short_path(folder: &File) -> String {
    format!("/proc/self/fd/{}/{FILE}", folder.as_raw_fd())
}

/// A successful answer, as it is sent. A `serde_json::Value` would take ten times the memory.
pub(super) struct Answer(Vec<u8>);

impl Answer {
    pub fn of(value: &impl Serialize) -> Result<Self> {
        Ok(Self(serde_json::to_vec(&Ok::<_, String>(value))?))
    }

    /// What to send for an answer, or for the lack of one.
    pub fn bytes(answer: Result<Self>) -> Result<Vec<u8>> {
        match answer {
            Ok(Self(bytes)) => Ok(bytes),
            Err(error) => Ok(serde_json::to_vec(&Err::<(), _>(format!("{error:#}")))?),
        }
    }
}

/// The server's end. Dropping it removes the socket file.
pub(super) struct Listener {
    listener: UnixListener,
    path: PathBuf,
}

impl Listener {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(FILE);
        Ok(Self {
            listener: bind(&path).with_context(|| format!("opening {}", path.display()))?,
            path,
        })
    }

    pub async fn serve<F: Future<Output = Result<Answer>> + Send + 'static>(
        mut self,
        answer: impl Fn(Question) -> F + Clone + Send + 'static,
    ) {
        loop {
            match timeout(CHECK_EVERY, self.listener.accept()).await {
                Ok(Ok((stream, _))) => {
                    _ = tokio::spawn(timeout(TIMEOUT, reply(stream, answer.clone())))
                }
                // The process is out of descriptors, most likely. Retrying at once would spin.
                Ok(Err(_)) => tokio::time::sleep(Duration::from_secs(1)).await,
                Err(_)
                    if !self.path.exists()
                        && let Ok(listener) = bind(&self.path) =>
                {
                    self.listener = listener
                }
                Err(_) => {}
            }
        }
    }
}

fn bind(path: &Path) -> std::io::Result<UnixListener> {
    let state_dir = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
    // A process that was killed leaves its socket file behind.
    fs::remove_file(path).ok();
    UnixListener::bind(short_path(&File::open(state_dir)?))
}

impl Drop for Listener {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

async fn reply<F: Future<Output = Result<Answer>>>(
    mut stream: UnixStream,
    answer: impl FnOnce(Question) -> F,
) -> Result<()> {
    let mut question = Vec::new();
    (&mut stream).take(MAX_QUESTION_BYTES).read_to_end(&mut question).await?;
    let answer = match serde_json::from_slice(&question) {
        Ok(question) => answer(question).await,
        Err(_) => Err(anyhow!(
            "the gateway runs wgnode {}, which does not know this request; use a command of the \
             same release",
            env!("CARGO_PKG_VERSION")
        )),
    };
    Ok(stream.write_all(&Answer::bytes(answer)?).await?)
}

/// The client's end: it reaches the gateway that runs on this machine.
pub struct Socket {
    state_dir: File,
}

impl Socket {
    /// Returns `None` if no gateway runs with that state folder.
    pub fn find(state_dir: &Path) -> Result<Option<Self>> {
        let connect = || {
            let state_dir = File::open(state_dir)?;
            std::os::unix::net::UnixStream::connect(short_path(&state_dir))
                .map(|_| Self { state_dir })
        };
        match connect() {
            Ok(socket) => Ok(Some(socket)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => bail!(
                "only root can open the control socket in {}: use sudo, or --node to go through \
                 the cluster",
                state_dir.display()
            ),
            Err(_) => Ok(None),
        }
    }

    pub async fn ask(&self, question: &str) -> Result<Vec<u8>> {
        let exchange = async {
            let mut stream = UnixStream::connect(short_path(&self.state_dir)).await?;
            stream.write_all(question.as_bytes()).await?;
            stream.shutdown().await?;
            let mut answer = Vec::new();
            stream.read_to_end(&mut answer).await.map(|_| answer)
        };
        let answer = timeout(TIMEOUT, exchange).await.with_context(|| {
            format!("the gateway on this machine did not answer within {} s", TIMEOUT.as_secs())
        })?;
        answer.context("asking the gateway on this machine")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn answers_and_errors_reach_the_client_through_a_folder_with_a_long_path() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("x".repeat(200));
        let answer = |question| async move {
            match question {
                Question::System => Answer::of(&7),
                _ => bail!("not now"),
            }
        };
        tokio::spawn(Listener::open(&folder).unwrap().serve(answer));
        let socket = Socket::find(&folder).unwrap().unwrap();
        let ask = async |text| String::from_utf8(socket.ask(text).await.unwrap()).unwrap();

        assert_eq!(ask(r#"{"ask":"system"}"#).await, r#"{"Ok":7}"#);
        assert_eq!(ask(r#"{"ask":"outline"}"#).await, r#"{"Err":"not now"}"#);
        assert!(ask(r#"{"ask":"newer"}"#).await.contains("does not know this request"));
    }

    #[tokio::test]
    async fn the_socket_file_of_a_killed_process_is_no_gateway_and_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        drop(UnixListener::bind(folder.path().join(FILE)).unwrap());
        assert!(Socket::find(folder.path()).unwrap().is_none());

        let listener = Listener::open(folder.path()).unwrap();
        assert!(Socket::find(folder.path()).unwrap().is_some());
        drop(listener);
        assert!(!folder.path().join(FILE).exists());
    }
}
