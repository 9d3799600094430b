//! The library's interface for an application that is a backend itself.

mod message;
mod sender;

pub use floodway_engine::{Direction, Reason};
pub use message::{Lost, Message};
pub use sender::{SendError, Sender};

use crate::Control;
use crate::transport::{MessageInfo, ToBackend};
use floodway_engine::{MessageBuffer, Packet};

/// So that news of a flood's losses does not keep urgent messages waiting.
const LOSSES_IN_A_ROW: u32 = 16;

/// Takes a backend's messages, most urgent first, on a thread of its own. A closure that takes a [`Message`] is one.
///
/// However slow it is, reception goes on: messages wait, and are refused or swept by priority. If it panics, the
/// gateway ends, and [`Gateway::wait`](crate::Gateway::wait) gives an error.
pub trait Handler: Send + 'static {
    /// Called once, before any message. `control` edits rules and discards; `sender` sends unasked.
    fn start(&mut self, _control: Control, _sender: Sender) {}

    /// The message counts against `in_flight` until it is dropped, here or later on any thread.
    fn handle(&mut self, message: Message);

    /// Tells of a request that expired, was displaced or was discarded while it waited, and of anything that the
    /// handler sent which was refused or dropped. Requests that were refused on arrival are only counted.
    fn lost(&mut self, _lost: Lost<'_>) {}
}

impl<F: FnMut(Message) + Send + 'static> Handler for F {
    fn handle(&mut self, message: Message) {
        self(message);
    }
}

/// A handler's thread.
pub(crate) fn run(mut handler: Box<dyn Handler>, sender: Sender, control: Control) {
    handler.start(control, sender.clone());
    let channel = sender.channel();
    let mut taken = ToBackend::default();
    channel.set_ready(true);
    let handle = |handler: &mut dyn Handler, messages: &MessageBuffer<MessageInfo>| {
        for (&info, frame) in messages.iter().take_while(|_| !channel.is_closed()) {
            match Packet::verified(frame) {
                Some(packet) => handler.handle(Message::new(info, &packet, sender.clone())),
                None => channel.post(|to_worker| to_worker.outcomes.push((info.id, Err(Reason::BadChecksum)))),
            }
        }
    };
    while pollster::block_on(std::future::poll_fn(|context| channel.poll_take(context, &mut taken))) {
        handle(&mut *handler, &taken.messages);
        for (at, (loss, frame)) in (1..).zip(taken.losses.iter()) {
            Packet::verified(frame).into_iter().for_each(|packet| handler.lost(Lost::new(loss, &packet, &sender)));
            if at % LOSSES_IN_A_ROW == 0 {
                channel.take_messages(&mut taken.messages);
                handle(&mut *handler, &taken.messages);
            }
        }
    }
}
