//! The fragments that have come of one datagram, and the rules by which they make a whole.
//!
//! Receivers disagree on what overlapping fragments mean. So, as RFC 5722 says and Linux does, such a datagram is
//! refused, and what is forwarded is always a set that every receiver reads alike.

use crate::limits::MAX_PARTS;
use crate::packet::{Fragment, Packet};
use crate::pool::{Chain, FrameCache, FrameMetaView, Memory, Message, MessageSize};
use crate::sweep::batch::MAX_RECORD;
use std::ops::Range;

/// An IP header's length field counts no more.
const MAX_IP_LEN: usize = u16::MAX as usize;

/// A fragment without padding, and what its headers say.
pub(crate) struct ArrivingFragment {
    pub message: Message,
    pub facts: FragmentFacts,
}

#[derive(Clone)]
pub(crate) struct FragmentFacts {
    span: Range<usize>,
    is_last: bool,
    balance: i32,
    /// Only the first fragment tells: the lengths that the datagram may have, by its IP and UDP headers.
    possible_lens: Option<Range<usize>>,
}

impl FragmentFacts {
    pub(crate) fn of(fragment: &Fragment<'_>, bytes: &[u8]) -> Self {
        let lens = |packet: Packet<'_>| {
            let udp_end = packet.payload_start() + packet.declared_len() - fragment.data_start();
            udp_end..MAX_IP_LEN - fragment.counted_header_len() + 1
        };
        Self {
            span: fragment.span(),
            is_last: fragment.is_last(),
            balance: fragment.balance(),
            possible_lens: fragment.is_first().then(|| Packet::parse_start(bytes).map_or(0..0, lens)),
        }
    }

    fn is_malformed(&self) -> bool {
        // Only the last may end between two offsets.
        self.span.is_empty() || self.span.end > MAX_IP_LEN || (!self.is_last && !self.span.len().is_multiple_of(8))
    }
}

pub(super) enum Insertion {
    Added,
    Completed,
    /// All of its bytes were there already.
    Duplicate,
    Contradiction,
}

#[derive(Default)]
pub(crate) struct FragmentSet {
    /// In the order of their offsets. No two overlap.
    chain: Chain,
    size: MessageSize,
    /// The bytes of the datagram that are here, and where the furthest of them ends.
    received: usize,
    end: usize,
    has_last: bool,
    possible_lens: Option<Range<usize>>,
    balance: i32,
}

impl FragmentSet {
    pub(crate) fn frames(&self) -> u32 {
        self.size.frames
    }

    pub(crate) fn has_first(&self) -> bool {
        self.possible_lens.is_some()
    }

    /// The sum of its fragments' [balances](Fragment::balance).
    pub(crate) fn balance(&self) -> i32 {
        self.balance
    }

    /// In the order of their offsets.
    pub(crate) fn into_fragments(self, metadata: FrameMetaView<'_>) -> impl Iterator<Item = Message> {
        self.chain.into_messages(metadata)
    }

    /// Takes a fragment. One that contradicts the rest is taken too, as it may be the only one that shows the ports.
    pub(super) fn insert<M: Memory>(
        &mut self,
        ArrivingFragment { message, facts }: ArrivingFragment,
        metadata: FrameMetaView<'_>,
        frames: &mut FrameCache<M>,
    ) -> Insertion {
        let FragmentFacts { span, is_last, .. } = facts.clone();
        let disputes_end = (self.has_last && span.end > self.end) || (is_last && span.end < self.end);
        let mut is_possible = !facts.is_malformed() && !disputes_end;
        let overlap = if span.start < self.end { self.overlap(&span, metadata) } else { 0 };
        if is_possible && overlap == span.len() {
            frames.free_message(message.frame);
            return Insertion::Duplicate;
        }

        self.size += metadata.size(&message);
        self.link_in(message, &span, metadata);
        self.received += span.len();
        self.end = self.end.max(span.end);
        self.has_last |= is_last;
        self.balance += facts.balance;
        self.possible_lens = facts.possible_lens.or(self.possible_lens.take());
        is_possible &= overlap == 0 && self.size.frames <= MAX_PARTS && self.size.bytes as usize <= MAX_RECORD;
        let is_complete = self.has_last && self.received == self.end;
        match &self.possible_lens {
            Some(lens) if is_possible && is_complete && lens.contains(&self.end) => Insertion::Completed,
            _ if is_possible && !is_complete => Insertion::Added,
            _ => Insertion::Contradiction,
        }
    }

    /// How many bytes of `span` are here already.
    fn overlap(&self, span: &Range<usize>, metadata: FrameMetaView<'_>) -> usize {
        let common = |held: Range<u16>| span.end.min(held.end.into()).saturating_sub(span.start.max(held.start.into()));
        self.chain.iter(metadata).map(|meta| common(meta.span())).sum()
    }

    fn link_in(&mut self, message: Message, span: &Range<usize>, metadata: FrameMetaView<'_>) {
        let frame = metadata.label_fragment(message, span.start as u16..span.end as u16);
        if span.start >= self.end {
            self.chain.push(frame, metadata);
        } else {
            self.chain.insert_before(frame, metadata, |other| usize::from(other.span().start) > span.start);
        }
    }

    /// Makes one message of a complete set.
    pub(super) fn link<M: Memory>(self, metadata: FrameMetaView<'_>, frames: &FrameCache<M>) -> Message {
        let list = self.into_fragments(metadata).fold(None, |list, fragment| Some(frames.add_fragment(list, fragment)));
        frames.finish(list.expect("a complete set has fragments"))
    }
}
