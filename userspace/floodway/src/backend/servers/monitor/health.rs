//! Puts together all that is known of a server. It is down at the first fault, and up once it has had none for a while.

use super::context::ServerHandle;
use crate::backend::servers::egress::Server;
use crate::parse::text::plain;
use floodway_engine::forward::HoldDown;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};
use tokio::sync::watch;

/// What can be wrong. The first that is gives the reason.
#[derive(Clone, Copy)]
pub(super) enum Aspect {
    /// The route, or the connection.
    Path,
    /// Whether it takes what it is sent.
    Service,
    Check,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    Unknown,
    Good,
    Fault(String),
}

/// By [`Aspect`].
type Conditions = [Condition; 3];

fn overall(conditions: &Conditions) -> Condition {
    let fault = conditions.iter().find(|condition| matches!(condition, Condition::Fault(_)));
    fault.or_else(|| conditions.iter().find(|it| **it == Condition::Unknown)).cloned().unwrap_or(Condition::Good)
}

pub(super) struct Health {
    conditions: watch::Sender<Conditions>,
    is_up: watch::Sender<bool>,
    /// It changes whenever a check has passed.
    pub checks_passed: watch::Sender<()>,
    /// Whether it has answered a terminal since the last check.
    pub has_replied: AtomicBool,
}

impl Health {
    pub(super) fn new(has_check: bool) -> Self {
        let check = if has_check { Condition::Unknown } else { Condition::Good };
        let conditions = watch::Sender::new([Condition::Unknown, Condition::Unknown, check]);
        Self {
            conditions,
            is_up: watch::Sender::new(false),
            checks_passed: watch::Sender::new(()),
            has_replied: false.into(),
        }
    }

    pub(super) fn set(&self, aspect: Aspect, new: Condition) {
        self.conditions.send_if_modified(|all| std::mem::replace(&mut all[aspect as usize], new.clone()) != new);
    }

    pub(super) fn is_up(&self) -> bool {
        *self.is_up.borrow()
    }

    /// Keeps the worker informed.
    pub(super) async fn publish(&self, server: &ServerHandle) -> ! {
        let tell = |cause: Option<String>| {
            self.is_up.send_replace(cause.is_none());
            server.tell(|member, now| Server::set_health(member, cause, now));
        };
        let mut conditions = self.conditions.subscribe();
        let mut hold_down = HoldDown::default();
        let mut up_since: Option<Instant> = None;
        loop {
            let condition = overall(&conditions.borrow_and_update());
            match condition {
                Condition::Fault(cause) => {
                    if let Some(since) = up_since.take() {
                        hold_down.note_failure(since.elapsed().as_nanos() as u64);
                    }
                    tell(Some(plain(&cause)));
                }
                Condition::Good if up_since.is_none() => {
                    if tokio::time::timeout(Duration::from_nanos(hold_down.time()), conditions.changed()).await.is_err()
                    {
                        up_since = Some(Instant::now());
                        tell(None);
                    }
                    continue;
                }
                Condition::Good | Condition::Unknown => {}
            }
            conditions.changed().await.expect("the sender is borrowed here");
        }
    }
}
