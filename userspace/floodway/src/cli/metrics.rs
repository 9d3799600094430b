//! The port that Prometheus scrapes. Whatever its clients do, workers see at most one question every `FRESH`.

mod families;

use floodway::{Config, Control, Error, Result};
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

const MAX_REQUEST: usize = 8 << 10;
/// Connections served at once. More wait in the kernel's backlog.
const SERVER_THREADS: usize = 8;
/// How long a connection may last.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// Scrapes this close together share one snapshot.
const FRESH: Duration = Duration::from_millis(50);

/// A port that is held, and not yet answered.
pub struct MetricsPort {
    listener: TcpListener,
    spool: Option<Arc<SpoolUsageGauge>>,
}

/// The spool's size. A thread of its own measures it, so that a stalled disk stalls no scrape.
struct SpoolUsageGauge {
    directory: PathBuf,
    bytes: AtomicU64,
    max_bytes: u64,
}

struct MetricsServer {
    port: MetricsPort,
    control: Control,
    latest: Mutex<Option<(Instant, Result<Arc<str>>)>>,
}

impl MetricsPort {
    pub fn open(address: SocketAddr, config: &Config) -> Result<Self> {
        let listener = TcpListener::bind(address).map_err(|error| {
            Error::Failure(format!("cannot serve metrics at {address}: {error}; choose another `control.metrics`"))
        })?;
        let directory = config.spool_directory.clone();
        let max_bytes = config.spool_size;
        let spool = config.sweeps().then(|| Arc::new(SpoolUsageGauge { directory, bytes: 0.into(), max_bytes }));
        Ok(Self { listener, spool })
    }

    /// Answers until the process ends.
    pub fn serve(self, control: Control) {
        if let Some(spool) = self.spool.clone() {
            thread::spawn(move || {
                loop {
                    spool.bytes.store(size_of_tree(&spool.directory), Relaxed);
                    thread::sleep(Duration::from_secs(1));
                }
            });
        }
        let server = Arc::new(MetricsServer { port: self, control, latest: Mutex::default() });
        for server in std::iter::repeat_n(server, SERVER_THREADS) {
            thread::spawn(move || {
                for connection in server.port.listener.incoming() {
                    match connection {
                        Ok(stream) => server.serve_client(&stream),
                        Err(_) => thread::sleep(Duration::from_millis(100)),
                    }
                }
            });
        }
    }
}

/// A file that vanishes meanwhile counts for nothing.
fn size_of_tree(directory: &Path) -> u64 {
    let size = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => size_of_tree(&entry.path()),
        found => found.map_or(0, |found| found.len()),
    };
    directory.read_dir().into_iter().flatten().flatten().map(size).sum()
}

impl MetricsServer {
    /// A socket's own timeouts start anew with every byte, so a second thread keeps the time.
    fn serve_client(&self, stream: &TcpStream) {
        let (done, finished) = mpsc::channel();
        thread::scope(|scope| {
            // Each of these fails only when the client has gone, or is about to be sent away.
            let _ = thread::Builder::new().spawn_scoped(scope, move || done.send(self.answer(stream)));
            let _ = finished.recv_timeout(CLIENT_TIMEOUT);
            let _ = stream.shutdown(Shutdown::Both);
        });
    }

    fn answer(&self, mut stream: &TcpStream) -> io::Result<()> {
        let (status, body) = match refusal(stream)? {
            Some(status) => (status, "floodway answers GET /metrics\n".into()),
            None => match self.page() {
                Ok(page) => ("200 OK", page),
                Err(error) => ("503 Service Unavailable", format!("{error}\n").into()),
            },
        };
        let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nAllow: GET\r\nConnection: close";
        let response = format!("HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(response.as_bytes())
    }

    fn page(&self) -> Result<Arc<str>> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|(made, _)| made.elapsed() >= FRESH);
        let make = || {
            let spool = self.port.spool.as_ref().map(|spool| (spool.bytes.load(Relaxed), spool.max_bytes));
            let page = self.control.stats().and_then(|stats| families::page(stats, spool));
            (Instant::now(), page.map(Arc::from))
        };
        latest.get_or_insert_with(make).1.clone()
    }
}

/// Reads a request, and gives the status that refuses it unless it is a scrape.
fn refusal(mut stream: &TcpStream) -> io::Result<Option<&'static str>> {
    const TOO_LARGE: &str = "431 Request Header Fields Too Large";
    let mut bytes = [0; MAX_REQUEST];
    let mut filled = 0;
    while filled < MAX_REQUEST {
        match stream.read(&mut bytes[filled..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        return Ok(match request.parse(&bytes[..filled]) {
            Ok(httparse::Status::Partial) => continue,
            Ok(_) if request.method != Some("GET") => Some("405 Method Not Allowed"),
            Ok(_) if request.path.and_then(|path| path.split('?').next()) != Some("/metrics") => Some("404 Not Found"),
            Ok(_) => None,
            Err(httparse::Error::TooManyHeaders) => Some(TOO_LARGE),
            Err(_) => Some("400 Bad Request"),
        });
    }
    Ok(Some(TOO_LARGE))
}
