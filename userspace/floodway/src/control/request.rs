//! The control socket's protocol: one line of JSON asks, one line answers.

use crate::config::RuleEdit;
use crate::{Error, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

/// How long a client may take over its request, and again over the answer.
pub(super) const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
const GATEWAY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    Stats,
    Rules,
    EditRule {
        // Left out for the sake of an older gateway that is still running.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        backend: Option<String>,
        edit: RuleEdit,
        save: bool,
    },
    Discard {
        backend: Option<String>,
        priority: String,
    },
    Pause {
        backend: Option<String>,
        paused: bool,
    },
    Rate {
        backend: Option<String>,
        rate: String,
    },
    PauseServer {
        backend: Option<String>,
        server: String,
        paused: bool,
    },
    RateServer {
        backend: Option<String>,
        server: String,
        rate: String,
    },
    Reload,
}

impl Request {
    /// Puts the request to the gateway behind a socket. The answer is what the [`Control`](super::Control) method of that name gives.
    pub fn send<T: DeserializeOwned>(&self, socket: &Path) -> Result<T> {
        let stream = UnixStream::connect(socket).map_err(|error| {
            let remedy = match error.kind() {
                io::ErrorKind::PermissionDenied => "run this as the user that runs the gateway",
                _ => "is floodway running? If its socket is elsewhere, use --socket or FLOODWAY_SOCKET",
            };
            Error::Failure(format!("cannot reach a gateway at {}: {error}; {remedy}", socket.display()))
        })?;
        let exchange = || -> io::Result<Result<T>> {
            write_line(&stream, self)?;
            read_line(&stream, u64::MAX, GATEWAY_TIMEOUT)
        };
        exchange().map_err(Error::cannot("get an answer from the gateway"))?
    }
}

/// A stream with a deadline. A socket's own timeouts start anew with every byte, so a trickle would never meet them.
struct DeadlineStream<'a>(&'a UnixStream, Instant);

impl DeadlineStream<'_> {
    fn left(&self) -> io::Result<Duration> {
        self.1.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut.into())
    }
}

impl Read for DeadlineStream<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(Some(self.left()?))?;
        self.0.read(bytes)
    }
}

impl Write for DeadlineStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.set_write_timeout(Some(self.left()?))?;
        // One call waits anew for each buffer that it fills.
        self.0.write(&bytes[..bytes.len().min(16 << 10)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn write_line(stream: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    let line = serde_json::to_string(value)? + "\n";
    DeadlineStream(stream, Instant::now() + CLIENT_TIMEOUT).write_all(line.as_bytes())
}

pub(super) fn read_line<T: DeserializeOwned>(stream: &UnixStream, most: u64, timeout: Duration) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::new(DeadlineStream(stream, Instant::now() + timeout).take(most)).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}
