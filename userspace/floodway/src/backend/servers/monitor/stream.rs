//! Holds the connection to a TCP or TLS server, and writes to it what the worker passes on.

use super::connect::{Connection, Stream, connect, explain};
use super::context::ServerHandle;
use super::health::{Aspect, Condition, Health};
use super::sent::SentMessages;
use crate::backend::servers::egress::{FrameCopy, Outlet, StreamConnection, window_cost};
use crate::backend::servers::record::RecordFormat;
use crate::host::TcpProgress;
use crate::thread::lock;
use crate::transport::{BackendChannel, MessageInfo, ThreadedTransport, ToBackend};
use floodway_engine::{MessageBuffer, Packet, Reason};
use socket2::Socket;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

const RETRY: Duration = Duration::from_millis(250);
/// A connection that has lasted this long may have ended for being idle. So the server is down only if the next fails.
const SOUND: Duration = Duration::from_secs(5);
/// A server that acknowledges nothing for this long, or leaves so many probes unanswered, is taken for dead.
const SILENCE: Duration = Duration::from_secs(3);
const MAX_PROBES: u8 = 3;
/// One whose window stays closed for this long is down, but keeps its connection.
const STALL: Duration = Duration::from_secs(10);
/// How long a reset may take to follow a close.
const LATE_RESET: Duration = Duration::from_millis(200);
/// Nothing announces an acknowledgement, so the socket is looked at: often at first, and less as nothing happens.
const LEAST_POLL: Duration = Duration::from_millis(1);
const MOST_POLL: Duration = Duration::from_millis(50);
/// The most messages that wait for their acknowledgement. They keep their frames until then.
const MAX_IN_FLIGHT: u32 = 4096;

enum Ending {
    /// The worker has no more use for the connection.
    Released,
    ClosedByServer,
    Broken(String),
    Silent,
}

/// Why a connection has ended.
struct Break {
    cause: String,
    /// The server may only have found it idle.
    was_the_servers_doing: bool,
}

/// Works until the server is removed.
pub(super) async fn keep_connected(
    server: &ServerHandle,
    format: &RecordFormat,
    tls: &watch::Receiver<Option<TlsConnector>>,
    health: &Health,
) {
    while !server.is_removed.load(Relaxed) {
        let tls = tls.borrow().clone();
        let cause = match connect(&server.url, tls.as_ref()).await {
            Err(cause) => cause,
            Ok(connection) => {
                let opened = Instant::now();
                match use_connection(connection, server, format, health).await {
                    None => return,
                    Some(Break { was_the_servers_doing: true, .. }) if opened.elapsed() >= SOUND => continue,
                    Some(Break { cause, .. }) => cause,
                }
            }
        };
        health.set(Aspect::Path, Condition::Fault(cause));
        sleep(RETRY).await;
    }
}

/// Says why the connection has ended, unless the worker has let go of it.
async fn use_connection(
    connection: Connection,
    server: &ServerHandle,
    format: &RecordFormat,
    health: &Health,
) -> Option<Break> {
    let Connection { mut stream, socket } = connection;
    let context = &server.context;
    let mut session = Session::new(socket, server, format, health);
    session.give_to_worker();
    health.set(Aspect::Path, Condition::Good);

    let ending = session.run(&mut stream).await;
    session.channel.set_ready(false);
    let ended = Instant::now();
    let was_the_servers_doing = !matches!(ending, Ending::Silent);
    let (was_closed, cause) = match ending {
        Ending::Released => {
            // The server has acknowledged all that counts as delivered, so a failure here loses nothing.
            let _ = timeout(LATE_RESET, stream.shutdown()).await;
            return None;
        }
        Ending::ClosedByServer => {
            sleep(LATE_RESET).await;
            (session.acknowledge().is_ok_and(|tcp| tcp.is_half_closed), "it has closed the connection".into())
        }
        Ending::Broken(cause) => (false, cause),
        Ending::Silent => (false, "it has stopped answering".into()),
    };
    // Or what is still in the socket would arrive too, should the server come back. It cannot fail on an open one.
    let _ = session.socket.set_linger(Some(Duration::ZERO));
    let mut copies = session.sent.in_doubt(was_closed, ended);
    lock(&context.resent).limit(&mut copies);
    if let count @ 1.. = session.take_from_worker(copies) {
        tracing::warn!("{:?}: {}: {cause}; the last {count} messages are sent again", context.name, server.url);
    }
    Some(Break { cause, was_the_servers_doing })
}

/// Writes some of `bytes` and says how many, or flushes if there are none.
async fn write_or_flush(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<Option<usize>> {
    if bytes.is_empty() { writer.flush().await.map(|()| None) } else { writer.write(bytes).await.map(Some) }
}

struct Session<'a> {
    socket: Socket,
    server: &'a ServerHandle,
    channel: Arc<BackendChannel>,
    format: &'a RecordFormat,
    health: &'a Health,
    /// The cost of all that the worker has passed on, and how far it may go.
    taken: u64,
    limit: Arc<AtomicU64>,
    /// The batch that is being written, its records, and how much of those is done.
    writing: Option<MessageBuffer<MessageInfo>>,
    records: Vec<u8>,
    written: usize,
    sent: SentMessages,
    outcomes: Vec<(u32, Result<(), Reason>)>,
    acknowledged: u64,
    /// When anything was last acknowledged or taken.
    last_activity: Instant,
    /// When there was last an acknowledgement, or nothing to acknowledge.
    last_progress: Instant,
    is_stalled: bool,
}

impl<'a> Session<'a> {
    fn new(socket: Socket, server: &'a ServerHandle, format: &'a RecordFormat, health: &'a Health) -> Self {
        Self {
            socket,
            server,
            channel: server.context.new_channel(),
            format,
            health,
            taken: 0,
            limit: Arc::default(),
            writing: None,
            records: Vec::new(),
            written: 0,
            sent: SentMessages::default(),
            outcomes: Vec::new(),
            acknowledged: 0,
            last_activity: Instant::now(),
            last_progress: Instant::now(),
            is_stalled: false,
        }
    }

    fn give_to_worker(&mut self) {
        let context = &self.server.context;
        let transport =
            ThreadedTransport::new(context.backend, MAX_IN_FLIGHT.min(context.frames / 16), self.channel.clone());
        let outlet = Outlet::Stream(Some(Box::new(StreamConnection::new(transport, self.limit.clone()))));
        self.server.tell(|member, _| member.server.outlet = outlet);
        self.channel.set_ready(!self.is_stalled);
    }

    /// Has the worker send the `copies`, and all that is not acknowledged, another way. Says how many that is.
    fn take_from_worker(&mut self, copies: Vec<FrameCopy>) -> usize {
        self.channel.set_ready(false);
        let half_written = self.writing.as_mut().map_or(0, |batch| std::mem::take(batch).len());
        let unconfirmed = self.sent.give_up_unacknowledged() + half_written;
        let count = unconfirmed + copies.len();
        let id = self.server.id;
        self.server.context.tell(move |egress, _| egress.note_break(id, unconfirmed, copies));
        self.channel = self.server.context.new_channel();
        self.limit = Arc::default();
        self.taken = 0;
        count
    }

    async fn run(&mut self, stream: &mut Box<dyn Stream>) -> Ending {
        let broken = |error: io::Error| Ending::Broken(format!("the connection has broken: {}", explain(&error)));
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut taken = ToBackend::default();
        // A server has nothing to say to a terminal here.
        let mut ignored = [0; 1024];
        loop {
            if let Err(ending) = self.acknowledge().map_err(broken).and_then(|tcp| self.judge(&tcp)) {
                return ending;
            }
            let is_writing = self.writing.is_some();
            tokio::select! {
                read = reader.read(&mut ignored) => match read {
                    Ok(0) => return Ending::ClosedByServer,
                    Ok(_) => {}
                    // Many close without TLS's own farewell.
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ending::ClosedByServer,
                    Err(error) => return broken(error),
                },
                wrote = write_or_flush(&mut writer, &self.records[self.written..]), if is_writing => match wrote {
                    Ok(Some(len)) => self.written += len,
                    Ok(None) => if let Err(error) = self.finish_batch() { return broken(error) },
                    Err(error) => return broken(error),
                },
                is_open = std::future::poll_fn(|context| self.channel.poll_take(context, &mut taken)), if !is_writing => {
                    if !is_open {
                        return Ending::Released;
                    }
                    self.begin_batch(&taken.messages);
                }
                () = sleep((self.last_activity.elapsed() / 8).clamp(LEAST_POLL, MOST_POLL)) => {
                    if self.channel.is_closed() {
                        return Ending::Released;
                    }
                }
            }
        }
    }

    fn begin_batch(&mut self, messages: &MessageBuffer<MessageInfo>) {
        self.records.clear();
        self.written = 0;
        self.last_activity = Instant::now();
        let writing = self.writing.insert(MessageBuffer::with_capacity(messages.len(), messages.size()));
        for (&info, frame) in messages.iter() {
            self.taken += window_cost(Packet::parse_start(frame).map_or(0, |packet| packet.declared_len()));
            match Packet::verified(frame) {
                Some(packet) if self.format.push(packet.source(), packet.payload(), &mut self.records) => {
                    writing.push(info, |bytes| bytes.extend_from_slice(frame));
                }
                Some(_) => self.outcomes.push((info.id, Err(Reason::SendFailed))),
                None => self.outcomes.push((info.id, Err(Reason::BadChecksum))),
            }
        }
    }

    fn finish_batch(&mut self) -> io::Result<()> {
        let end = TcpProgress::of(self.socket.as_fd())?.written;
        self.sent.push(self.writing.take().unwrap_or_default(), end);
        Ok(())
    }

    /// Tells the worker what has been delivered, and how much more would fit in the window.
    fn acknowledge(&mut self) -> io::Result<TcpProgress> {
        let tcp = TcpProgress::of(self.socket.as_fd())?;
        let now = Instant::now();
        if std::mem::replace(&mut self.acknowledged, tcp.acknowledged) != tcp.acknowledged {
            self.last_activity = now;
            self.last_progress = now;
        } else if tcp.written == tcp.acknowledged {
            self.last_progress = now;
        }
        if self.writing.is_none() {
            let window = tcp.peer_window.min(2 * tcp.congestion_window);
            self.limit.store((self.taken + window).saturating_sub(tcp.written - tcp.acknowledged), Relaxed);
        }
        self.sent.acknowledge(tcp.acknowledged, tcp.peer_window, now, |id| self.outcomes.push((id, Ok(()))));
        if !self.outcomes.is_empty() {
            self.channel.post(|to_worker| to_worker.outcomes.append(&mut self.outcomes));
        }
        Ok(tcp)
    }

    fn judge(&mut self, tcp: &TcpProgress) -> Result<(), Ending> {
        let waited = self.last_progress.elapsed();
        if tcp.probes > MAX_PROBES || (tcp.has_in_flight && waited.min(tcp.since_last_ack) > SILENCE) {
            return Err(Ending::Silent);
        }
        if std::mem::replace(&mut self.is_stalled, waited > STALL) != self.is_stalled {
            if self.is_stalled {
                // Even one message that stays here would keep its batch on disk from ending, and with it all behind.
                self.take_from_worker(Vec::new());
                self.give_to_worker();
            }
            self.channel.set_ready(!self.is_stalled);
        }
        let stalled = || Condition::Fault(format!("it has read nothing for {} s", STALL.as_secs()));
        self.health.set(Aspect::Service, if self.is_stalled { stalled() } else { Condition::Good });
        Ok(())
    }
}
