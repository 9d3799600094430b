//! Timing requests and their replies, for a rate that is learned.

use super::Engine;
use crate::auto_rate::{Outcome, PaceReport, ReplyMatcher, Ticket};
use crate::class::Class;
use crate::packet::Packet;
use crate::pool::{Frame, Memory, Message};

impl Engine {
    /// None unless its own rate is learned.
    pub fn pace_report(&self) -> Option<PaceReport> {
        self.directions.receive.arbiter.pace.report()
    }

    /// Takes a reply, or the start of one, that has gone to its terminal by another way.
    pub fn note_reply(&mut self, frame: &[u8], now: u64) {
        self.matcher.iter_mut().for_each(|matcher| matcher.check(frame, now));
    }

    /// Takes replies that are about to be admitted.
    #[inline]
    pub(crate) fn note_replies(&mut self, replies: &[Message], classes: &[Class], memory: &impl Memory, now: u64) {
        let Some(matcher) = self.matcher.as_mut().filter(|matcher| matcher.expects_any()) else { return };
        for (reply, class) in replies.iter().zip(classes) {
            if matcher.expects(class.bucket()) {
                matcher.check(memory.message(reply), now);
            }
        }
    }

    /// The same for one that has its label.
    #[inline]
    pub(super) fn note_labelled_reply(&mut self, frame: Frame, memory: &impl Memory) -> Frame {
        let meta = self.metadata.view().of(&frame);
        let (class, arrived) = (meta.class(), meta.arrived());
        let reply = meta.message(frame);
        self.note_replies(std::slice::from_ref(&reply), &[class], memory, arrived);
        reply.frame
    }

    /// For a gate that keeps its servers' paces: the outcome of this request will come with the number `server`.
    pub fn expect_reply(&mut self, frame: &[u8], server: u32, ticket: Ticket) {
        let request = Packet::parse_start(frame).expect("it has been ranked");
        let bucket = self.router.bucket(request.source());
        self.matcher().expect(&request, bucket, server, ticket);
    }

    fn matcher(&mut self) -> &mut ReplyMatcher {
        self.matcher.as_mut().expect("a ticket comes only of a rate that is learned")
    }

    /// Those that have come since the last call.
    #[inline]
    pub fn outcomes(&mut self) -> impl Iterator<Item = (u32, Ticket, Outcome)> {
        self.matcher.iter_mut().flat_map(|matcher| matcher.outcomes())
    }

    /// Takes how many unranked messages have ever gone to the backend.
    pub fn note_unranked(&mut self, total: u64) {
        let count = total - std::mem::replace(&mut self.unranked, total);
        self.directions.receive.arbiter.pace.count_unranked(count);
    }

    /// Gives its own pace the outcomes so far.
    #[inline]
    pub(super) fn learn_from_replies(&mut self) {
        if let Some(matcher) = self.matcher.as_mut().filter(|_| !self.is_paced_by_gate) {
            let pace = &mut self.directions.receive.arbiter.pace;
            matcher.outcomes().for_each(|(_, ticket, outcome)| pace.note_outcome(ticket, outcome));
        }
    }

    /// Takes the requests that leave now, and starts timing some.
    #[inline]
    pub(super) fn time_requests(&mut self, mut requests: &[Message], memory: &impl Memory, now: u64) {
        while let Some(place) = self.directions.receive.arbiter.pace.count_sent(requests.len(), now) {
            self.time_request(&requests[place], memory, now);
            requests = &requests[place + 1..];
        }
    }

    #[inline(never)]
    fn time_request(&mut self, request: &Message, memory: &impl Memory, now: u64) {
        let packet = Packet::parse_start(memory.message(request)).expect("it has been ranked");
        let meta = self.metadata.view().of(&request.frame);
        // The class of one that has returned from the disk does not say.
        let bucket = self.router.bucket(packet.source());
        let ticket = self.directions.receive.arbiter.pace.sample(meta.class().priority(), bucket, meta.arrived(), now);
        self.matcher().expect(&packet, bucket, 0, ticket);
    }
}
