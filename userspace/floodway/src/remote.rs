//! The control socket: one line of JSON asks, one line answers.

use crate::config::parse_rate;
use crate::{Control, Error, Result, RuleEdit};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

const MAX_REQUEST: u64 = 64 << 10;
/// Clients served at once, each on a thread of its own, so that those that say nothing hold up no other.
const MAX_CLIENTS: usize = 256;
/// How long a client may take over its request, and again over the answer.
const CLIENT_PATIENCE: Duration = Duration::from_secs(2);
const GATEWAY_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    Stats,
    Rules,
    EditRule { edit: RuleEdit, save: bool },
    Discard { backend: Option<String>, priority: String },
    Pause { backend: Option<String>, paused: bool },
    Rate { backend: Option<String>, rate: String },
    Reload,
}

impl Request {
    /// Puts the request to the gateway behind a socket. The answer is what the [`Control`] method of that name gives.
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
            read_line(&stream, u64::MAX, GATEWAY_PATIENCE)
        };
        exchange().map_err(Error::cannot("get an answer from the gateway"))?
    }

    fn serve(self, control: &Control, stream: &UnixStream) -> io::Result<()> {
        match self {
            Self::Stats => write_line(stream, &control.stats()),
            Self::Rules => write_line(stream, &control.rules()),
            Self::EditRule { edit, save } => write_line(stream, &control.edit_rule(&edit, save)),
            Self::Discard { backend, priority } => write_line(stream, &control.discard(backend.as_deref(), &priority)),
            Self::Pause { backend, paused } => write_line(stream, &control.set_paused(backend.as_deref(), paused)),
            Self::Rate { backend, rate } => write_line(
                stream,
                &parse_rate(&rate).map_err(Error::Failure).and_then(|rate| control.set_rate(backend.as_deref(), rate)),
            ),
            Self::Reload => write_line(stream, &control.reload()),
        }
    }
}

/// A stream with a deadline. A socket's own timeouts start anew with every byte, so a trickle would never meet them.
struct Until<'a>(&'a UnixStream, Instant);

impl Until<'_> {
    fn left(&self) -> io::Result<Duration> {
        self.1.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut.into())
    }
}

impl Read for Until<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(Some(self.left()?))?;
        self.0.read(bytes)
    }
}

impl Write for Until<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.set_write_timeout(Some(self.left()?))?;
        // One call waits anew for each buffer that it fills.
        self.0.write(&bytes[..bytes.len().min(16 << 10)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_line(stream: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    let line = serde_json::to_string(value)? + "\n";
    Until(stream, Instant::now() + CLIENT_PATIENCE).write_all(line.as_bytes())
}

fn read_line<T: DeserializeOwned>(stream: &UnixStream, most: u64, patience: Duration) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::new(Until(stream, Instant::now() + patience).take(most)).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

/// Answers on the socket until it is dropped.
pub(crate) struct Server {
    path: PathBuf,
    listener: Arc<UnixListener>,
}

impl Server {
    /// A socket that a crash left behind is no obstacle.
    pub(crate) fn check_free(path: &Path) -> Result<()> {
        let obstacle = match path.symlink_metadata() {
            Ok(found) if !found.file_type().is_socket() => "is a file that is not a socket; remove it",
            Ok(_) if UnixStream::connect(path).is_ok() => "belongs to a gateway that is running; stop that",
            _ => return Ok(()),
        };
        Err(Error::Failure(format!("{} {obstacle}, or choose another `control.socket`", path.display())))
    }

    pub(crate) fn start(path: &Path, control: Control) -> Result<Self> {
        Self::check_free(path)?;
        let listener = listen(path)
            .map_err(Error::cannot(format!("listen at {} (choose another `control.socket`)", path.display())))?;
        let server = Self { path: path.to_owned(), listener: Arc::new(listener) };
        let listener = server.listener.clone();
        control.clone().spawn("control", move || accept(&listener, &control))?;
        Ok(server)
    }
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    if path.exists() {
        std::fs::remove_file(path)?;
    }
    let fd = socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    // Before binding, so that the file is never open to others.
    nix::sys::stat::fchmod(&fd, nix::sys::stat::Mode::from_bits_truncate(0o600))?;
    socket::bind(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
    socket::listen(&fd, Backlog::MAXCONN)?;
    Ok(fd.into())
}

fn accept(listener: &UnixListener, control: &Control) {
    let mut clients: VecDeque<Weak<UnixStream>> = VecDeque::new();
    loop {
        let stream = match listener.accept() {
            Ok((stream, _)) => Arc::new(stream),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => {
                std::thread::sleep(Duration::from_millis(100));
                continue;
            }
        };
        clients.retain(|client| client.strong_count() > 0);
        if clients.len() >= MAX_CLIENTS
            && let Some(oldest) = clients.pop_front().and_then(|oldest| oldest.upgrade())
        {
            // It fails only when that client has gone already.
            let _ = oldest.shutdown(std::net::Shutdown::Both);
        }
        clients.push_back(Arc::downgrade(&stream));
        let attendant = control.clone();
        // A client that has gone needs no answer, and one that gets no thread sees its connection close.
        let _ = control.spawn("control-client", move || drop(attend(&stream, &attendant)));
    }
}

fn attend(stream: &UnixStream, control: &Control) -> io::Result<()> {
    match read_line::<Request>(stream, MAX_REQUEST, CLIENT_PATIENCE) {
        Ok(request) => request.serve(control, stream),
        Err(error) => {
            let refusal = Error::Failure(format!("not a request of up to {MAX_REQUEST} bytes: {error}"));
            write_line(stream, &Err::<(), _>(refusal))
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Nothing can be done about either failing. The shutdown makes `accept` give up.
        let _ = std::fs::remove_file(&self.path);
        let _ = socket::shutdown(self.listener.as_raw_fd(), socket::Shutdown::Both);
    }
}
