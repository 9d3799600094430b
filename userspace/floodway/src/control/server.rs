//! Serves the control socket.

use super::Control;
use super::request::{CLIENT_TIMEOUT, Request, read_line, write_line};
use crate::config::parse_rate;
use crate::{Error, Result};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

const MAX_REQUEST: u64 = 64 << 10;
/// Clients served at once, each on a thread of its own, so that those that say nothing hold up no other.
const MAX_CLIENTS: usize = 256;

/// Answers on the socket until it is dropped.
pub(crate) struct ControlServer {
    path: PathBuf,
    listener: Arc<UnixListener>,
}

impl ControlServer {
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
        control.shutdown.clone().spawn("control", move || accept(&listener, &control))?;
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
        let client_control = control.clone();
        // A client that has gone needs no answer, and one that gets no thread sees its connection close.
        let _ = control.shutdown.spawn("control-client", move || drop(serve_client(&stream, &client_control)));
    }
}

fn serve_client(stream: &UnixStream, control: &Control) -> io::Result<()> {
    match read_line::<Request>(stream, MAX_REQUEST, CLIENT_TIMEOUT) {
        Ok(request) => answer(request, control, stream),
        Err(error) => {
            let refusal = Error::Failure(format!("not a request of up to {MAX_REQUEST} bytes: {error}"));
            write_line(stream, &Err::<(), _>(refusal))
        }
    }
}

fn answer(request: Request, control: &Control, stream: &UnixStream) -> io::Result<()> {
    let parsed = |rate: &str| parse_rate(rate).map_err(Error::Failure);
    match request {
        Request::Stats => write_line(stream, &control.stats()),
        Request::Rules => write_line(stream, &control.rules()),
        Request::EditRule { backend, edit, save } => {
            write_line(stream, &control.edit_rule_of(backend.as_deref(), &edit, save))
        }
        Request::Discard { backend, priority } => write_line(stream, &control.discard(backend.as_deref(), &priority)),
        Request::Pause { backend, paused } => write_line(stream, &control.set_paused(backend.as_deref(), paused)),
        Request::Rate { backend, rate } => {
            write_line(stream, &parsed(&rate).and_then(|rate| control.set_rate(backend.as_deref(), rate)))
        }
        Request::PauseServer { backend, server, paused } => {
            write_line(stream, &control.set_server_paused(backend.as_deref(), &server, paused))
        }
        Request::RateServer { backend, server, rate } => write_line(
            stream,
            &parsed(&rate).and_then(|rate| control.set_server_rate(backend.as_deref(), &server, rate)),
        ),
        Request::Reload => write_line(stream, &control.reload()),
    }
}

impl Drop for ControlServer {
    fn drop(&mut self) {
        // Nothing can be done about either failing. The shutdown makes `accept` give up.
        let _ = std::fs::remove_file(&self.path);
        let _ = socket::shutdown(self.listener.as_raw_fd(), socket::Shutdown::Both);
    }
}
