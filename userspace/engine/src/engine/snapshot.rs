//! Reading an engine's accounts.

use super::{Engine, HotCounters};
use crate::account::{Account, Reason, Snapshot, TopTerminal};
use crate::direction::{Direction, PerDirection};
use crate::packet::Packet;
use crate::pool::{FrameCache, Memory, Message};

/// How many of the fullest queues a snapshot names.
const MAX_HOLDERS: usize = 10;

impl Engine {
    /// By priority, direction and reason, the messages that it has dropped. Much cheaper than a snapshot.
    pub fn dropped(&self) -> Vec<PerDirection<[u64; Reason::ALL.len()]>> {
        self.tabulate(|priority, direction| self.directions[direction].accounts[priority].dropped)
    }

    pub fn snapshot<M: Memory>(&mut self, frames: &FrameCache<M>) -> Snapshot {
        self.sort();
        let counts = self.directions.iter().flat_map(|state| &state.counts);
        let messages: u32 = counts.map(|counts| counts.held as u32).sum();
        Snapshot {
            backend: self.backend,
            frames: self.frames,
            idle: self.thresholds.idle(),
            held: messages + self.continuations,
            paused: self.paused,
            accounts: self.tabulate(|priority, direction| self.account(priority, direction)),
            sources: self.directions.receive.chains.source_accounts(),
            top_terminals: self.top_terminals(frames),
        }
    }

    /// A value for each priority and direction.
    fn tabulate<T>(&self, value: impl Fn(usize, Direction) -> T) -> Vec<PerDirection<T>> {
        (0..self.priorities()).map(|priority| PerDirection::from_fn(|direction| value(priority, direction))).collect()
    }

    fn account(&self, priority: usize, direction: Direction) -> Account {
        let mut account = self.directions[direction].accounts[priority].clone();
        let HotCounters { offered, held, delivered } = self.directions[direction].counts[priority];
        account.offered += offered;
        account.queued = held;
        account.delivered = delivered;
        account.inhibited = self.thresholds.inhibits(priority, direction);
        if direction == Direction::Receive {
            self.spool.add_to(priority, &mut account);
        }
        account
    }

    fn top_terminals<M: Memory>(&self, frames: &FrameCache<M>) -> Vec<TopTerminal> {
        let sender =
            |message: &mut Message, _: &_| Some(Packet::parse_start(frames.memory.message(message)).ok()?.source());
        let mut top_terminals = Vec::new();
        for queue in self.directions.receive.chains.longest().into_iter().take(MAX_HOLDERS) {
            if let Some(terminal) = queue.chain.peek(self.metadata.view(), sender).flatten() {
                top_terminals.push(TopTerminal {
                    terminal,
                    priority: queue.class.priority(),
                    waiting: queue.chain.len(),
                });
            }
        }
        top_terminals
    }
}
