//! Publishes a backend's messages to JetStream, on a thread of its own.

mod connection;
mod probe;
mod window;

pub(crate) use probe::probe;

use crate::config::Nats;
use crate::gateway::{Hatch, Inbox};
use crate::{Error, Result};
use async_nats::connection::State;
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::publish::PublishAck;
use async_nats::jetstream::response::Response;
use async_nats::{Client, ConnectOptions, StatusCode, Subject};
use connection::Complaints;
use floodway_engine::Reason;
use futures_util::{FutureExt, StreamExt};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use window::Window;

/// How long an acknowledgement may take, and how soon a refused message is offered again.
const PATIENCE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(250);
/// How often the connection and the overdue messages are looked at.
const LOOK: Duration = Duration::from_millis(50);

pub(crate) struct Publisher {
    runtime: tokio::runtime::Runtime,
    options: ConnectOptions,
    nats: Nats,
    hatch: Arc<Hatch>,
    complaints: Complaints,
}

fn runtime() -> Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::cannot("start a runtime"))
}

impl Publisher {
    /// Reads the credentials and certificates. It does not connect yet: a broker that is down is no reason not to start.
    pub(crate) fn new(name: &str, nats: &Nats, hatch: Arc<Hatch>) -> Result<Self> {
        let complaints = Complaints::new(name);
        let options = connection::options(nats, complaints.clone())?;
        Ok(Self { runtime: runtime()?, options, nats: nats.clone(), hatch, complaints })
    }

    pub(crate) fn run(self) {
        let Self { runtime, options, nats, hatch, complaints } = self;
        runtime.block_on(async {
            let Some(client) = connection::connect(&nats, options, &hatch, &complaints).await else { return };
            let subjects = nats.subjects.iter().map(|subject| subject.as_str().into()).collect();
            let inbox = client.new_inbox();
            let window = Window::default();
            Session { client, inbox, subjects, window, connects: 0, last_stored: None, hatch, complaints }.run().await;
        });
        runtime.shutdown_background();
    }
}

struct Session {
    client: Client,
    /// Acknowledgements come to this subject, followed by the message's number.
    inbox: String,
    /// By priority.
    subjects: Vec<Subject>,
    window: Window,
    /// How many connections there had been at the last look.
    connects: u64,
    last_stored: Option<Instant>,
    hatch: Arc<Hatch>,
    complaints: Complaints,
}

impl Session {
    async fn run(mut self) {
        let acks = self.client.subscribe(format!("{}.*", self.inbox)).await;
        let mut acks = acks.expect("the subject is valid, and the client never gives up");
        let mut taken = Inbox::default();
        let mut looks = tokio::time::interval(LOOK);
        looks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = looks.tick() => self.look().await,
                open = std::future::poll_fn(|context| self.hatch.poll_take(context, &mut taken)) => {
                    if !open {
                        return;
                    }
                    let first = self.window.next();
                    taken.messages.iter().for_each(|(&label, frame)| self.window.push(label, frame));
                    self.publish(first).await;
                }
                Some(ack) = acks.next() => {
                    let more = std::iter::from_fn(|| acks.next().now_or_never().flatten());
                    [ack].into_iter().chain(more).for_each(|ack| self.note(&ack));
                }
            }
            if !self.window.done.is_empty() {
                self.hatch.post(|outbox| outbox.done.append(&mut self.window.done));
            }
        }
    }

    /// While there is no connection messages stay in their chains, where the urgent ones can still overtake.
    async fn look(&mut self) {
        let connected = self.client.connection_state() == State::Connected;
        let connects = self.client.statistics().connects.load(Relaxed);
        if connected && std::mem::replace(&mut self.connects, connects) != connects {
            self.window.restart();
        } else if connected && self.window.is_unanswered(Instant::now()) {
            self.complaints.raise("does not acknowledge messages");
        }
        self.publish(0).await;
        self.hatch.stuck.store(self.window.stuck(), Relaxed);
        // A broker that refuses one priority and stores another is up.
        let is_storing = self.last_stored.is_some_and(|stored| stored.elapsed() < 2 * PATIENCE);
        let is_down = !connected || (self.window.stuck() != 0 && !is_storing);
        self.hatch.set_trouble(self.complaints.latest().filter(|_| is_down));
        self.hatch.set_open(connected);
    }

    /// Publishes the messages that are due, from number `first` on.
    async fn publish(&mut self, first: u64) {
        let now = Instant::now();
        // On a connection that has not been looked at, these would overtake what must be sent again.
        if self.client.connection_state() != State::Connected
            || self.client.statistics().connects.load(Relaxed) != self.connects
        {
            return;
        }
        let mut failed = Vec::new();
        for (&number, pending) in self.window.due(first, now) {
            let subject = self.subjects[pending.priority()].clone();
            let reply = format!("{}.{number}", self.inbox);
            pending.sent(now + PATIENCE);
            let published =
                self.client.publish_with_reply_and_headers(subject, reply, pending.headers(), pending.payload());
            if let Err(error) = published.await {
                self.complaints.warn(&format!("cannot take a message, which is dropped: {error}"));
                failed.push(number);
            }
        }
        failed.into_iter().for_each(|number| self.window.end(number, Err(Reason::SendFailed)));
    }

    fn note(&mut self, ack: &async_nats::Message) {
        let number = ack.subject.rsplit('.').next().and_then(|number| number.parse().ok());
        let Some((number, pending)) = number.and_then(|number| Some((number, self.window.get(number)?))) else {
            return;
        };
        let trouble = match serde_json::from_slice::<Response<PublishAck>>(&ack.payload) {
            Ok(Response::Ok(_)) => {
                self.last_stored = Some(Instant::now());
                if self.hatch.stuck.load(Relaxed) & !(1 << pending.priority()) == 0 {
                    self.complaints.settle();
                }
                return self.window.end(number, Ok(()));
            }
            // No retry can mend this, and the message would hold up all others.
            Ok(Response::Err { error }) if error.error_code() == ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM => {
                self.complaints.warn(&format!("refuses a message, which is dropped: {error}"));
                return self.window.end(number, Err(Reason::SendFailed));
            }
            Ok(Response::Err { error }) => format!("refuses messages: {error}"),
            Err(_) if ack.status == Some(StatusCode::NO_RESPONDERS) => {
                "has no stream ready for a subject (create one for those that `floodway check` shows)".into()
            }
            // A subscriber that is no stream has answered.
            Err(_) => return,
        };
        self.complaints.raise(&trouble);
        pending.refused(Instant::now() + RETRY);
    }
}
