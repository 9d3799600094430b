//! The thread that appends, syncs and deletes, and keeps the spool within its size.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use floodway_engine::batch::{BATCH_BYTES, Batch, Report};

use crate::folder::{self, Slot};
use crate::format::{HEADER, PREAMBLE};
use crate::ledger::{Job, Ticket};
use crate::panics::lock;
use crate::retake::retake;
use crate::segment::{Name, Open};
use crate::spool::Shared;
use crate::survey::Survey;
use crate::{Error, loss};

/// The most batches that wait for one sync.
const GROUP: usize = 128;
/// How often losses are looked for, cursors synced and delivered segments deleted.
const TIDY: Duration = Duration::from_secs(1);

struct Extent {
    /// With room for the index.
    bytes: u64,
    oldest: u64,
}

/// The writer's side of one queue.
pub struct Tail {
    rank: usize,
    segments: BTreeMap<Name, Extent>,
    open: Option<Open>,
    /// Appended to `open` and not yet answered.
    pending: Vec<Ticket>,
    next_serial: u64,
    /// The generation of the last cursor that was synced.
    synced: u64,
}

impl Tail {
    pub fn new(rank: usize, survey: &Survey) -> Self {
        let extents = survey.segments.iter();
        let extents =
            extents.map(|it| (it.name, Extent { bytes: it.bytes, oldest: it.first.map_or(0, |it| it.oldest) }));
        let next_serial = survey.cursor.next_serial.get();
        let synced = survey.cursor.generation.get();
        Self { rank, segments: extents.collect(), open: None, pending: Vec::new(), next_serial, synced }
    }

    fn bytes(&self) -> u64 {
        self.segments.values().map(|extent| extent.bytes).sum()
    }
}

pub struct Writer<'a> {
    shared: &'a Shared,
    tails: Vec<Tail>,
    /// What the tails' segments may take, and what they do.
    room: u64,
    used: u64,
    segment_size: u64,
    /// The folder that is held has been found writable, and made private.
    prepared: bool,
}

impl<'a> Writer<'a> {
    pub fn new(shared: &'a Shared, tails: Vec<Tail>, room: u64, prepared: bool) -> Self {
        let used = tails.iter().map(Tail::bytes).sum();
        Self { shared, tails, room, used, segment_size: (room / 64).clamp(64 << 10, 64 << 20), prepared }
    }

    /// Runs until the reader is done and nothing is left. Fails if the cursors could not be synced at the end.
    pub fn run(&mut self) -> io::Result<()> {
        let shared = self.shared;
        let mut tidy = Instant::now();
        loop {
            let closing = shared.is_closing();
            for job in std::iter::from_fn(|| shared.ledger.admit(&shared.inboxes.writer)).take(GROUP) {
                shared.health.step(Slot::Writer);
                self.write(job);
            }
            (0..self.tails.len()).for_each(|queue| self.commit(queue));
            if closing && shared.inboxes.writer.is_empty() {
                (0..self.tails.len()).for_each(|queue| self.seal(queue));
                self.audit();
                return self.tidy_all(true);
            }
            if Instant::now() >= tidy {
                self.audit();
                self.note(Self::secure);
                self.note(|writer| writer.tidy_all(true));
                tidy = Instant::now() + TIDY;
            }
            shared.health.rest(Slot::Writer);
            if shared.inboxes.writer.is_empty() {
                std::thread::park_timeout(tidy.saturating_duration_since(Instant::now()));
            }
        }
    }

    /// Takes every unanswered batch off the disk, and reports nothing.
    pub fn abandon(&mut self) {
        (0..self.tails.len()).for_each(|queue| self.end_segment(queue));
    }

    /// Logs the failure of a step that nothing waits for.
    fn note(&mut self, step: impl FnOnce(&mut Self) -> io::Result<()>) {
        step(self).unwrap_or_else(|error| self.shared.health.failing(&error));
    }

    fn audit(&self) {
        (0..self.tails.len()).for_each(|queue| loss::audit(self.shared, queue, Slot::Writer));
    }

    /// Makes sure that the folder at the spool's path is ours, and fit for new batches.
    fn secure(&mut self) -> io::Result<()> {
        let shared = self.shared;
        shared.health.step(Slot::Writer);
        if !shared.hold.is_held()? {
            self.prepared = false;
            let is_ours = |queue: usize, name| self.tails[queue].segments.contains_key(&name);
            self.room = retake(shared, is_ours).map_err(Error::into_cause)?;
        }
        if !self.prepared {
            folder::prepare(&shared.hold.directory).map_err(Error::into_cause)?;
            self.prepared = true;
        }
        Ok(())
    }

    /// Ends an open segment that is no longer at its path, so that the next batch starts a new one.
    fn leave_if_gone(&mut self, queue: usize) -> io::Result<()> {
        let Some(open) = &self.tails[queue].open else { return Ok(()) };
        if !open.is_in(&self.shared.queues[queue].0)? {
            self.seal(queue);
            self.audit();
        }
        Ok(())
    }

    fn write(&mut self, Job { ticket, queue, batch }: Job) {
        let appended = self.store(queue, &batch);
        // While this share lasts, an answer would have to copy the batch.
        drop(batch);
        match appended {
            Ok(true) => return self.tails[queue].pending.push(ticket),
            Ok(false) => {}
            Err(error) => {
                self.shared.health.failing(&error);
                self.seal(queue);
                self.note(|writer| writer.tidy_all(false));
            }
        }
        self.refuse(queue, ticket);
    }

    fn refuse(&self, queue: usize, ticket: Ticket) {
        if let Some((batch, _answering)) = self.shared.ledger.claim(ticket) {
            (self.shared.report)(queue, Report::Refused(batch));
        }
    }

    /// Returns whether the batch was appended.
    fn store(&mut self, queue: usize, batch: &Batch) -> io::Result<bool> {
        if self.shared.ledger.is_recalled() {
            return Ok(false);
        }
        self.leave_if_gone(queue)?;
        self.secure()?;
        let bytes = (2 * HEADER + batch.body.len()) as u64;
        if !self.make_room(queue, bytes + PREAMBLE as u64)? {
            return Ok(false);
        }
        self.append(queue, batch, bytes)
    }

    fn append(&mut self, queue: usize, batch: &Batch, mut bytes: u64) -> io::Result<bool> {
        if batch.body.len() > BATCH_BYTES {
            return Err(io::Error::new(ErrorKind::InvalidInput, "the batch is too large"));
        }
        if self.tails[queue].open.as_ref().is_some_and(|open| open.is_full(self.segment_size)) {
            self.seal(queue);
        }
        let tail = &mut self.tails[queue];
        let (folder, catalog) = &self.shared.queues[queue];
        let serial = tail.next_serial;
        tail.next_serial = serial.saturating_add(1);
        let open = match &mut tail.open {
            Some(open) => open,
            None => {
                // The cursor gets its place on the disk before any batch can fill it.
                folder::create(&folder.0)?;
                let is_first = tail.segments.is_empty() || !folder.cursor_path().exists();
                let cursor = lock(catalog).snapshot();
                let file = folder.save(Slot::Writer, cursor)?;
                if is_first {
                    file.sync_data()?;
                }
                let name = Name { serial, marker: getrandom::u64()? };
                // Entered first, so that a file left by a failure is deleted like a delivered one.
                tail.segments.insert(name, Extent { bytes: 0, oldest: batch.summary.oldest });
                bytes += PREAMBLE as u64;
                tail.open.insert(Open::create(folder, name)?)
            }
        };
        // The steps above may have outlasted a recall.
        if self.shared.ledger.is_recalled() {
            return Ok(false);
        }
        open.append(serial, batch)?;
        tail.segments.entry(open.name).and_modify(|extent| extent.bytes += bytes);
        self.used += bytes;
        Ok(true)
    }

    /// Syncs a queue's pending batches and answers for them.
    fn commit(&mut self, queue: usize) {
        if self.tails[queue].pending.is_empty() {
            return;
        }
        self.shared.health.step(Slot::Writer);
        let mut pending = std::mem::take(&mut self.tails[queue].pending).into_iter().peekable();
        match self.sync(queue) {
            Ok(true) => while pending.next_if(|&ticket| self.confirm(queue, ticket)).is_some() {},
            Ok(false) => {}
            Err(error) => self.shared.health.failing(&error),
        }
        if pending.peek().is_some() {
            // The file is gone, or holds recalled batches, or failed a sync and cannot be trusted.
            self.end_segment(queue);
            pending.for_each(|ticket| self.refuse(queue, ticket));
        }
    }

    /// Syncs the fresh batches and enters them in the catalog. Returns whether they may be reported as synced.
    fn sync(&self, queue: usize) -> io::Result<bool> {
        let shared = self.shared;
        let Some(open) = &self.tails[queue].open else { return Ok(false) };
        if shared.ledger.is_recalled() {
            return Ok(false);
        }
        open.sync()?;
        let (folder, catalog) = &shared.queues[queue];
        if !(open.is_in(folder)? && shared.hold.is_held()?) {
            return Ok(false);
        }
        let mut catalog = lock(catalog);
        open.fresh().iter().for_each(|header| catalog.insert(open.name, header));
        drop(catalog);
        shared.health.synced();
        shared.save_cursor(queue, Slot::Writer);
        Ok(true)
    }

    /// Reports the first fresh batch as synced, unless it was recalled.
    fn confirm(&mut self, queue: usize, ticket: Ticket) -> bool {
        let Some(open) = &mut self.tails[queue].open else { return false };
        let Some((batch, _answering)) = self.shared.ledger.claim(ticket) else { return false };
        open.keep();
        (self.shared.report)(queue, Report::Synced(batch));
        true
    }

    /// Ends a queue's open segment, with its pending batches if they can be synced.
    fn seal(&mut self, queue: usize) {
        self.commit(queue);
        self.end_segment(queue);
    }

    /// Ends a queue's open segment after the last batch that was reported as synced.
    fn end_segment(&mut self, queue: usize) {
        let Some(open) = self.tails[queue].open.take() else { return };
        self.shared.health.step(Slot::Writer);
        let mut catalog = lock(&self.shared.queues[queue].1);
        let removed = open.fresh().iter().filter(|header| catalog.remove(open.name, header)).count();
        drop(catalog);
        // The cursor goes first, or a crash would make the batches that are cut off look lost.
        if removed > 0 {
            self.shared.save_cursor(queue, Slot::Writer);
        }
        self.note(|_| open.seal());
    }

    /// Deletes the segments that hold nothing undelivered. With `cursors`, syncs every cursor that has changed.
    fn tidy_all(&mut self, cursors: bool) -> io::Result<()> {
        let results: Vec<_> = (0..self.tails.len()).map(|queue| self.tidy(queue, cursors)).collect();
        results.into_iter().collect()
    }

    fn tidy(&mut self, queue: usize, cursors: bool) -> io::Result<()> {
        let tail = &mut self.tails[queue];
        let (folder, catalog) = &self.shared.queues[queue];
        let awaited = tail.open.as_ref().filter(|_| !tail.pending.is_empty()).map(|open| open.name);
        let (dead, cursor) = {
            let mut catalog = lock(catalog);
            let names = tail.segments.keys().copied();
            let dead: Vec<_> = names.filter(|&name| !catalog.is_live(name) && Some(name) != awaited).collect();
            if dead.is_empty() && !(cursors && catalog.generation() != tail.synced) {
                return Ok(());
            }
            (dead, catalog.snapshot())
        };
        self.shared.health.step(Slot::Writer);
        if !self.shared.hold.is_held()? {
            return Ok(());
        }
        // The cursor goes first, or a power cut would make the deleted segments look lost. If it fails they go all
        // the same: that may be what frees the disk.
        let saved = unless_gone(folder.save(Slot::Writer, cursor).and_then(|file| file.sync_data()));
        for name in dead {
            self.shared.health.step(Slot::Writer);
            tail.open.take_if(|open| open.name == name);
            unless_gone(std::fs::remove_file(name.path(folder)))?;
            self.used -= tail.segments.remove(&name).map_or(0, |extent| extent.bytes);
        }
        saved.map(|()| tail.synced = cursor.generation.get())
    }

    /// Whether `bytes` more fit, if need be at the cost of less urgent queues. Nothing is evicted in vain.
    fn make_room(&mut self, queue: usize, bytes: u64) -> io::Result<bool> {
        if self.used + bytes > self.room {
            self.audit();
            self.tidy_all(false)?;
        }
        let rank = self.tails[queue].rank;
        while self.used + bytes > self.room {
            let lesser = self.tails.iter().enumerate().filter(|(_, tail)| tail.rank > rank);
            let spare: u64 = lesser.clone().map(|(_, tail)| tail.bytes()).sum();
            let firsts = lesser.filter_map(|(victim, tail)| {
                let (&name, extent) = tail.segments.first_key_value()?;
                Some((Reverse(tail.rank), extent.oldest, victim, name))
            });
            let Some((.., victim, name)) = firsts.min().filter(|_| self.used - spare + bytes <= self.room) else {
                self.shared.health.full();
                return Ok(false);
            };
            self.commit(victim);
            if self.shared.ledger.is_recalled() {
                return Ok(false);
            }
            let evicted = lock(&self.shared.queues[victim].1).evict(&[name]);
            let deleted = self.tidy(victim, false);
            for ids in evicted {
                (self.shared.report)(victim, Report::Evicted { first: *ids.start(), last: *ids.end() });
            }
            deleted?;
            // The segment is still there if the folder has just changed hands.
            if self.tails[victim].segments.contains_key(&name) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// A file that is not there needs neither deleting nor a cursor.
fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if folder::is_gone(&error) { Ok(()) } else { Err(error) })
}
