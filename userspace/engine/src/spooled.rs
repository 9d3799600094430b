//! An engine's side of the spool: each sweeping priority's list of swept batches, and the buffers that they travel in.

use crate::MAX_MESSAGE;
use crate::account::{Account, Reason};
use crate::batch::{Batch, Record, Report, Request, Summary};
use crate::class::{BUCKETS, Class, Direction, RETURNED, members, set_of};
use crate::settings::{Settings, SweepPolicy};
use std::collections::VecDeque;
use std::ops::RangeInclusive;

/// Buffers that all backends' sweeping shares, to ride out a slow sync.
const SHARED_BUFFERS: usize = 48;
/// Each priority can always have this many batches on their way to disk, and as many read ahead.
const OWN_BUFFERS: usize = 2;
/// How long before a batch that the spool refused is offered again.
const RETRY: u64 = 250_000_000;

/// A batch in the swept list.
struct Swept {
    /// `taken` counts its messages that have left for good.
    summary: Summary,
    synced: bool,
    /// The spool has a buffer of ours for it, to write or to fill.
    lent: bool,
    /// It was dropped, except for the messages that were in frames then.
    cut: bool,
    /// Its messages, when they were read back or could not be written.
    body: Option<Batch>,
}

/// One priority's backlog.
#[derive(Default)]
struct Backlog {
    list: VecDeque<Swept>,
    /// The batch being filled, whose id is `next_id`.
    open: Option<Batch>,
    next_id: u64,
    /// By bucket, the last batch that has a message of it.
    last_batch: Vec<u64>,
    /// Messages of the first batch that are in frames, and where in its body the next one starts, if that is known.
    out: u32,
    cursor: Option<usize>,
    /// The first of its messages that was put back at a stop.
    unfinished: Option<u32>,
    /// How far delivery has come, as last told to the spool and as it confirmed.
    told: (u64, u32),
    confirmed: (u64, u32),
    /// Buffers in use for writing and for reading.
    writing: usize,
    reading: usize,
    /// The spool's last word was a refusal, so no new batch is started.
    refusing: bool,
    /// While a refused batch is not on disk, when to try again.
    retry: Option<u64>,
    /// Queues to sweep, and how many messages from each.
    plan: Vec<(Class, u32)>,
    /// Messages dequeued since the monitor's last look, and since the last tick.
    taken: u32,
    read: bool,
    last_read: Option<u64>,
}

impl Backlog {
    /// Every batch before this one is done.
    fn first_id(&self) -> u64 {
        self.list.front().map_or(self.next_id, |batch| batch.summary.id)
    }

    /// How many messages at the start of the first batch have all left. A backend may finish them in any order.
    fn surely_taken(&self) -> u32 {
        let first = self.list.front().filter(|_| self.out == 0);
        first.map_or(0, |batch| batch.summary.taken.min(self.unfinished.unwrap_or(u32::MAX)))
    }

    fn find(&mut self, id: u64) -> Option<&mut Swept> {
        let at = self.list.binary_search_by_key(&id, |batch| batch.summary.id).ok()?;
        self.list.get_mut(at)
    }

    /// The next batch starts only once the spool has marked the last one done, so a crash repeats at most one.
    fn is_returnable(&self) -> bool {
        self.list.front().is_some_and(|Swept { summary, body, .. }| {
            body.is_some() && summary.taken + self.out < summary.messages && self.confirmed.0 == summary.id
        })
    }
}

pub(crate) struct Spooled {
    pub(crate) policy: SweepPolicy,
    pub(crate) next_look: u64,
    /// The longest message that the engine holds.
    pub(crate) longest: usize,
    pub(crate) requests: VecDeque<(usize, Request)>,
    backlogs: Vec<Backlog>,
    buffers: Vec<Batch>,
    shared_buffers: usize,
    /// Sets of priorities.
    sweeping: u64,
    backlog: u64,
    returnable: u64,
    /// Those that have been read from lately.
    flowing: u64,
    closing: u64,
}

impl Spooled {
    pub(crate) fn new(settings: &Settings) -> Self {
        let sweeping = set_of(settings.priorities.iter().map(|priority| priority.sweep));
        let mut backlogs: Vec<Backlog> = settings.priorities.iter().map(|_| Backlog::default()).collect();
        for priority in members(sweeping) {
            let (last_batch, plan) = (vec![0; BUCKETS], Vec::with_capacity(BUCKETS));
            backlogs[priority] =
                Backlog { next_id: 1, told: (1, 0), confirmed: (1, 0), last_batch, plan, ..Backlog::default() };
        }
        let shared_buffers = if sweeping == 0 { 0 } else { SHARED_BUFFERS / settings.backends.len() };
        let buffers = shared_buffers + 2 * OWN_BUFFERS * sweeping.count_ones() as usize;
        Self {
            policy: settings.sweep,
            next_look: 0,
            longest: MAX_MESSAGE,
            requests: VecDeque::with_capacity(2 * buffers),
            backlogs,
            buffers: (0..buffers).map(|_| Batch::with_room()).collect(),
            shared_buffers,
            sweeping,
            backlog: 0,
            returnable: 0,
            flowing: 0,
            closing: 0,
        }
    }

    #[inline]
    pub(crate) fn sweeping(&self) -> u64 {
        self.sweeping
    }

    /// The priorities with anything swept.
    #[inline]
    pub(crate) fn backlog(&self) -> u64 {
        self.backlog
    }

    /// The priorities that have a swept message at hand.
    #[inline]
    pub(crate) fn returnable(&self) -> u64 {
        self.returnable
    }

    #[inline]
    pub(crate) fn closing(&self) -> u64 {
        self.closing
    }

    pub(crate) fn close(&mut self) {
        self.closing = self.sweeping;
        // The disk gets a last chance, however lately it refused.
        for backlog in &mut self.backlogs {
            (backlog.refusing, backlog.retry) = (false, backlog.retry.map(|_| 0));
        }
    }

    /// Whether the spool knows how far delivery came, and has or refuses everything else, `held` frames included.
    pub(crate) fn is_settled(&self, priority: usize, held: u64) -> bool {
        let backlog = &self.backlogs[priority];
        let position = (backlog.first_id(), backlog.surely_taken());
        let writing = backlog.open.is_some() || backlog.list.iter().any(|batch| batch.lent && !batch.synced);
        let written = held == 0 && backlog.list.iter().all(|batch| batch.synced);
        backlog.confirmed >= position && backlog.out == 0 && !writing && (written || backlog.refusing)
    }

    /// The ids of the batches that are not on disk.
    pub(crate) fn unsynced(&self, priority: usize) -> Vec<u64> {
        let backlog = &self.backlogs[priority];
        backlog
            .list
            .iter()
            .filter(|batch| !batch.synced)
            .map(|batch| batch.summary.id)
            .chain([backlog.next_id])
            .collect()
    }

    /// Whether the spool may hold earlier messages of the class's source.
    #[inline(always)]
    pub(crate) fn is_ahead_of(&self, class: Class) -> bool {
        self.backlog >> class.priority() & 1 != 0
            && class.direction() == Direction::Receive
            && class.group() != RETURNED
            && {
                let backlog = &self.backlogs[class.priority()];
                backlog.last_batch[class.bucket()] >= backlog.first_id()
            }
    }

    pub(crate) fn first(&self, priority: usize) -> Option<&Summary> {
        self.backlogs[priority].list.front().map(|batch| &batch.summary)
    }

    pub(crate) fn plan(&mut self, priority: usize) -> &mut Vec<(Class, u32)> {
        &mut self.backlogs[priority].plan
    }

    #[inline]
    pub(crate) fn note_taken(&mut self, priority: usize, messages: usize) {
        let backlog = &mut self.backlogs[priority];
        backlog.taken = backlog.taken.saturating_add(messages as u32);
        backlog.read |= messages > 0;
        self.flowing |= u64::from(messages > 0) << priority;
    }

    /// A priority has not been read from for long, so others no longer wait for it.
    pub(crate) fn note_unread(&mut self, priority: usize) {
        self.flowing &= !(1 << priority);
    }

    /// The sweeping priorities that give way to a more urgent backlog, which is between two batches and so not `waiting`.
    #[inline]
    pub(crate) fn giving_way(&self, waiting: u64) -> u64 {
        let between = self.backlog & self.flowing & !waiting;
        self.sweeping & (between ^ between.wrapping_neg())
    }

    /// The messages dequeued since this was last asked.
    pub(crate) fn interval_taken(&mut self, priority: usize) -> u32 {
        std::mem::take(&mut self.backlogs[priority].taken)
    }

    /// How long the priority has had messages that nobody read.
    pub(crate) fn unread_for(&mut self, priority: usize, idle: bool, now: u64) -> u64 {
        let backlog = &mut self.backlogs[priority];
        if std::mem::take(&mut backlog.read) || idle {
            backlog.last_read = None;
        }
        now.saturating_sub(*backlog.last_read.get_or_insert(now))
    }

    /// Adds what is in batches to an account that has the frames.
    pub(crate) fn add_to(&self, priority: usize, account: &mut Account) {
        let backlog = &self.backlogs[priority];
        account.queued += backlog.open.as_ref().map_or(0, |batch| batch.summary.messages.into());
        for (at, Swept { summary, synced, .. }) in backlog.list.iter().enumerate() {
            let left = summary.messages - summary.taken - if at == 0 { backlog.out } else { 0 };
            *(if *synced { &mut account.swept } else { &mut account.queued }) += u64::from(left);
        }
        account.oldest_swept = backlog.list.iter().map(|batch| batch.summary.oldest).min();
    }
}

/// The way to the disk.
impl Spooled {
    pub(crate) fn adopt(&mut self, priority: usize, batches: &[Summary], next_id: u64) {
        let backlog = &mut self.backlogs[priority];
        backlog.list = batches
            .iter()
            .map(|&summary| Swept { summary, synced: true, lent: false, cut: false, body: None })
            .collect();
        // Whose messages they are is not known without reading them, so every source waits for them all.
        backlog.last_batch.fill(next_id - 1);
        backlog.next_id = next_id;
        backlog.told = (backlog.first_id(), batches.first().map_or(0, |batch| batch.taken));
        backlog.confirmed = backlog.told;
        self.settle(priority);
    }

    /// Whether [`append`](Self::append) has room for a message.
    #[inline]
    pub(crate) fn takes(&self, priority: usize) -> bool {
        let backlog = &self.backlogs[priority];
        let has_buffer = || {
            let borrowed = |priority: usize| self.backlogs[priority].writing.saturating_sub(OWN_BUFFERS);
            backlog.writing < OWN_BUFFERS || members(self.sweeping).map(borrowed).sum::<usize>() < self.shared_buffers
        };
        self.sweeping >> priority & 1 != 0 && (backlog.open.is_some() || (!backlog.refusing && has_buffer()))
    }

    pub(crate) fn append(&mut self, class: Class, record: Record<'_>) {
        let backlog = &mut self.backlogs[class.priority()];
        let batch = backlog.open.get_or_insert_with(|| {
            let mut batch = self.buffers.pop().expect("there is a buffer for every allowed use");
            batch.reset(backlog.next_id);
            backlog.writing += 1;
            batch
        });
        batch.push(record);
        backlog.last_batch[class.bucket()] = backlog.next_id;
        self.backlog |= 1 << class.priority();
        if !batch.fits(self.longest) {
            self.seal(class.priority());
        }
    }

    /// Links the open batch into the swept list, and sends it to the disk.
    pub(crate) fn seal(&mut self, priority: usize) {
        let backlog = &mut self.backlogs[priority];
        if let Some(batch) = backlog.open.take() {
            backlog.list.push_back(Swept { summary: batch.summary, synced: false, lent: true, cut: false, body: None });
            backlog.next_id += 1;
            self.requests.push_back((priority, Request::Write(batch)));
        }
    }

    /// Each tick: seals a batch that has stopped growing, and offers refused ones again.
    pub(crate) fn tend(&mut self, priority: usize, now: u64) {
        // While the disk is busy a batch can go on filling, which makes fewer and larger ones.
        if self.backlogs[priority].writing == 1 || self.closing != 0 {
            self.seal(priority);
        }
        let backlog = &mut self.backlogs[priority];
        if backlog.retry.is_some_and(|retry| now >= retry) {
            let mut any = false;
            for (at, batch) in backlog.list.iter_mut().enumerate().filter(|(_, batch)| !batch.synced) {
                any = true;
                // The first may be on its way out of memory, and then needs its body.
                let returning = at == 0 && self.closing == 0 && backlog.last_read.is_none_or(|read| now - read < RETRY);
                if !returning && let Some(body) = batch.body.take() {
                    batch.lent = true;
                    self.requests.push_back((priority, Request::Write(body)));
                }
            }
            // With nothing to offer again, only a new batch can show that the disk has recovered.
            backlog.refusing &= backlog.list.iter().any(|batch| batch.lent && !batch.synced);
            backlog.retry = any.then_some(now + RETRY);
            self.settle(priority);
        }
    }

    /// Takes a report. If it tells of a loss, says which batches and why.
    pub(crate) fn report(&mut self, priority: usize, report: Report) -> Option<(RangeInclusive<u64>, Reason)> {
        let backlog = &mut self.backlogs[priority];
        let (batch, synced, lost) = match report {
            Report::Advanced { id, taken } => {
                backlog.confirmed = (id, taken);
                return None;
            }
            Report::Evicted { first, last } => return Some((first..=last, Reason::SpoolFull)),
            Report::Synced(batch) => {
                (backlog.writing, backlog.refusing) = (backlog.writing - 1, false);
                if let Some(swept) = backlog.find(batch.summary.id) {
                    (swept.synced, swept.lent) = (true, false);
                }
                self.buffers.push(batch);
                return None;
            }
            Report::Refused(batch) => (batch, false, false),
            Report::Read(batch) => (batch, true, false),
            Report::Unreadable(batch) => (batch, true, true),
        };
        let id = batch.summary.id;
        if !synced {
            backlog.refusing = true;
            backlog.retry.get_or_insert(0);
        }
        match backlog.find(id) {
            Some(swept) if !lost && batch.summary.messages >= swept.summary.messages => {
                (swept.lent, swept.body) = (false, Some(batch))
            }
            _ => {
                *(if synced { &mut backlog.reading } else { &mut backlog.writing }) -= 1;
                self.buffers.push(batch);
                return Some((id..=id, Reason::SpoolDamaged));
            }
        }
        None
    }
}

/// The way back.
impl Spooled {
    pub(crate) fn out(&self, priority: usize) -> u32 {
        self.backlogs[priority].out
    }

    /// The first batch's next message, which from now on counts as being in a frame.
    pub(crate) fn next_record(&mut self, priority: usize) -> Option<Record<'_>> {
        let backlog = &mut self.backlogs[priority];
        let Swept { summary, body, .. } = backlog.list.front().filter(|_| self.returnable >> priority & 1 != 0)?;
        let (body, index) = (body.as_ref()?, summary.taken + backlog.out);
        let at = backlog.cursor.or_else(|| (0..index).try_fold(0, |at, _| Some(body.record(at)?.1)))?;
        let (record, next) = body.record(at)?;
        (backlog.cursor, backlog.out) = (Some(next), backlog.out + 1);
        self.returnable &= !(u64::from(index + 1 == summary.messages) << priority);
        Some(record)
    }

    /// Whether the first batch still has the messages that are in frames.
    pub(crate) fn can_take_back(&self, priority: usize) -> bool {
        self.backlogs[priority].list.front().is_some_and(|batch| batch.body.is_some())
    }

    /// Whether the first batch's messages in frames are all that is left of it.
    pub(crate) fn is_cut(&self, priority: usize) -> bool {
        self.backlogs[priority].list.front().is_some_and(|batch| batch.cut)
    }

    /// The last `count` records are no longer in frames. Delivery has paused, so the spool is told how far it came.
    pub(crate) fn take_back(&mut self, priority: usize, count: u32) {
        let backlog = &mut self.backlogs[priority];
        (backlog.out, backlog.cursor) = (backlog.out - count, None);
        let taken = backlog.surely_taken();
        self.tell(priority, taken);
        self.settle(priority);
    }

    /// A message of the first batch was dequeued and not finished, though later ones may have been.
    pub(crate) fn note_unfinished(&mut self, priority: usize, record: Record<'_>) {
        let backlog = &mut self.backlogs[priority];
        let body = backlog.list.front().and_then(|batch| batch.body.as_ref());
        let index = body.and_then(|body| body.records().position(|other| other == record)).unwrap_or(0) as u32;
        backlog.unfinished = Some(backlog.unfinished.map_or(index, |earlier| earlier.min(index)));
    }

    /// A returned message has left. Says whether it was its batch's last.
    pub(crate) fn note_left(&mut self, priority: usize) -> bool {
        let backlog = &mut self.backlogs[priority];
        let summary = &mut backlog.list.front_mut().expect("a batch stays while its messages are in frames").summary;
        (summary.taken, backlog.out) = (summary.taken + 1, backlog.out - 1);
        summary.taken == summary.messages
    }

    /// Ends the `doomed` batches after the messages that are in frames, and says how many messages that drops.
    pub(crate) fn cut(&mut self, priority: usize, doomed: impl Fn(&Summary) -> bool) -> u64 {
        if self.backlogs[priority].open.as_ref().is_some_and(|open| doomed(&open.summary)) {
            self.seal(priority);
        }
        let (backlog, mut dropped) = (&mut self.backlogs[priority], 0);
        for (at, batch) in backlog.list.iter_mut().enumerate().filter(|(_, batch)| doomed(&batch.summary)) {
            let kept = batch.summary.taken + if at == 0 { backlog.out } else { 0 };
            batch.cut = true;
            dropped += u64::from(std::mem::replace(&mut batch.summary.messages, kept) - kept);
            if let Some(body) = batch.body.take() {
                *(if batch.synced { &mut backlog.reading } else { &mut backlog.writing }) -= 1;
                self.buffers.push(body);
            }
        }
        // The first stays for `settle`, which moves the spool's mark past it.
        let first = backlog.first_id();
        backlog.list.retain(|Swept { summary, .. }| summary.id == first || summary.taken < summary.messages);
        dropped
    }

    /// Forgets the batches that are done and reads ahead. Says whether any was done.
    pub(crate) fn settle(&mut self, priority: usize) -> bool {
        let backlog = &mut self.backlogs[priority];
        let first = backlog.first_id();
        while let Some(done) = backlog.list.pop_front_if(|batch| batch.summary.taken == batch.summary.messages) {
            (backlog.cursor, backlog.unfinished) = (None, None);
            if let Some(body) = done.body {
                *(if done.synced { &mut backlog.reading } else { &mut backlog.writing }) -= 1;
                self.buffers.push(body);
            }
        }
        // In order, or a later batch could take the buffer that the first one needs.
        for batch in backlog.list.iter_mut().take(OWN_BUFFERS).take_while(|batch| batch.synced) {
            if !batch.lent
                && !batch.cut
                && batch.body.is_none()
                && batch.summary.taken < batch.summary.messages
                && backlog.reading < OWN_BUFFERS
            {
                let mut buffer = self.buffers.pop().expect("there is a buffer for every allowed use");
                (buffer.summary, batch.lent, backlog.reading) = (batch.summary, true, backlog.reading + 1);
                self.requests.push_back((priority, Request::Read(buffer)));
            }
        }
        let (bit, moved) = (1 << priority, backlog.first_id() != first);
        self.backlog = self.backlog & !bit | if backlog.list.is_empty() && backlog.open.is_none() { 0 } else { bit };
        self.returnable = self.returnable & !bit | if backlog.is_returnable() { bit } else { 0 };
        self.tell(priority, 0);
        moved
    }

    /// Moves the spool's mark forward, one request at a time.
    fn tell(&mut self, priority: usize, taken: u32) {
        let backlog = &mut self.backlogs[priority];
        let id = backlog.first_id();
        if backlog.told == backlog.confirmed && (id, taken) > backlog.told {
            backlog.told = (id, taken);
            self.requests.push_back((priority, Request::Advance { id, taken }));
        }
    }
}
