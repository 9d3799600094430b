//! Publishes a backend's messages to JetStream, on a thread of its own.

use super::config::NatsConfig;
use super::connection::{self, ACK_TIMEOUT, ProblemLog, RETRY};
use super::unacked::UnackedMessages;
use crate::Result;
use crate::thread::runtime;
use crate::transport::{BackendChannel, ToBackend};
use async_nats::connection::State;
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::publish::PublishAck;
use async_nats::jetstream::response::Response;
use async_nats::{Client, ConnectOptions, StatusCode, Subject};
use floodway_engine::Reason;
use futures_util::{FutureExt, StreamExt};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How often the connection and the overdue messages are looked at.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct Publisher {
    runtime: tokio::runtime::Runtime,
    options: ConnectOptions,
    nats: NatsConfig,
    channel: Arc<BackendChannel>,
    problems: ProblemLog,
}

impl Publisher {
    /// Reads the credentials and certificates. It does not connect yet: a broker that is down is no reason not to start.
    pub(super) fn new(name: &str, nats: &NatsConfig, channel: Arc<BackendChannel>) -> Result<Self> {
        let problems = ProblemLog::new(name);
        let options = connection::options(nats, problems.clone())?;
        Ok(Self { runtime: runtime()?, options, nats: nats.clone(), channel, problems })
    }

    pub(super) fn run(self) {
        let Self { runtime, options, nats, channel, problems } = self;
        runtime.block_on(async {
            let Some(client) = connection::connect(&nats, options, &channel, &problems).await else { return };
            let subjects = nats.subjects.iter().map(|subject| subject.as_str().into()).collect();
            let inbox = client.new_inbox();
            let unacked = UnackedMessages::default();
            NatsSession { client, inbox, subjects, unacked, connects: 0, last_stored: None, channel, problems }
                .run()
                .await;
        });
        runtime.shutdown_background();
    }
}

struct NatsSession {
    client: Client,
    /// Acknowledgements come to this subject, followed by the message's number.
    inbox: String,
    /// By priority.
    subjects: Vec<Subject>,
    unacked: UnackedMessages,
    /// How many connections there had been at the last look.
    connects: u64,
    last_stored: Option<Instant>,
    channel: Arc<BackendChannel>,
    problems: ProblemLog,
}

impl NatsSession {
    async fn run(mut self) {
        let acks = self.client.subscribe(format!("{}.*", self.inbox)).await;
        let mut acks = acks.expect("the subject is valid, and the client never gives up");
        let mut taken = ToBackend::default();
        let mut checks = tokio::time::interval(CHECK_INTERVAL);
        checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = checks.tick() => self.check_connection().await,
                open = std::future::poll_fn(|context| self.channel.poll_take(context, &mut taken)) => {
                    if !open {
                        return;
                    }
                    let first = self.unacked.next();
                    taken.messages.iter().for_each(|(&info, frame)| self.unacked.push(info, frame));
                    self.publish(first).await;
                }
                Some(ack) = acks.next() => {
                    let more = std::iter::from_fn(|| acks.next().now_or_never().flatten());
                    [ack].into_iter().chain(more).for_each(|ack| self.note_ack(&ack));
                }
            }
            if !self.unacked.outcomes.is_empty() {
                self.channel.post(|to_worker| to_worker.outcomes.append(&mut self.unacked.outcomes));
            }
        }
    }

    /// While there is no connection messages stay in their chains, where the urgent ones can still overtake.
    async fn check_connection(&mut self) {
        let connected = self.client.connection_state() == State::Connected;
        let connects = self.client.statistics().connects.load(Relaxed);
        if connected && std::mem::replace(&mut self.connects, connects) != connects {
            self.unacked.restart();
        } else if connected && self.unacked.is_unanswered(Instant::now()) {
            self.problems.report_outage("does not acknowledge messages");
        }
        self.publish(0).await;
        self.channel.set_stuck(self.unacked.stuck());
        // A broker that refuses one priority and stores another is up.
        let is_storing = self.last_stored.is_some_and(|stored| stored.elapsed() < 2 * ACK_TIMEOUT);
        let is_down = !connected || (!self.unacked.stuck().is_empty() && !is_storing);
        self.channel.set_down_reason(self.problems.latest().filter(|_| is_down));
        self.channel.set_ready(connected);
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
        for (&number, pending) in self.unacked.due(first, now) {
            let subject = self.subjects[pending.priority()].clone();
            let reply = format!("{}.{number}", self.inbox);
            pending.sent(now + ACK_TIMEOUT);
            let published =
                self.client.publish_with_reply_and_headers(subject, reply, pending.headers(), pending.payload());
            if let Err(error) = published.await {
                self.problems.warn(&format!("cannot take a message, which is dropped: {error}"));
                failed.push(number);
            }
        }
        failed.into_iter().for_each(|number| self.unacked.end(number, Err(Reason::SendFailed)));
    }

    fn note_ack(&mut self, ack: &async_nats::Message) {
        let number = ack.subject.rsplit('.').next().and_then(|number| number.parse().ok());
        let Some((number, pending)) = number.and_then(|number| Some((number, self.unacked.get(number)?))) else {
            return;
        };
        let problem = match serde_json::from_slice::<Response<PublishAck>>(&ack.payload) {
            Ok(Response::Ok(_)) => {
                self.last_stored = Some(Instant::now());
                if self.channel.stuck().iter().all(|stuck| stuck == pending.priority()) {
                    self.problems.note_stored();
                }
                return self.unacked.end(number, Ok(()));
            }
            // No retry can mend this, and the message would hold up all others.
            Ok(Response::Err { error }) if error.error_code() == ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM => {
                self.problems.warn(&format!("refuses a message, which is dropped: {error}"));
                return self.unacked.end(number, Err(Reason::SendFailed));
            }
            Ok(Response::Err { error }) => format!("refuses messages: {error}"),
            Err(_) if ack.status == Some(StatusCode::NO_RESPONDERS) => {
                "has no stream ready for a subject (create one for those that `floodway check` shows)".into()
            }
            // A subscriber that is no stream has answered.
            Err(_) => return,
        };
        self.problems.report_outage(&problem);
        pending.refused(Instant::now() + RETRY);
    }
}
