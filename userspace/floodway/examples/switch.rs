//! A switch from terminal to terminal. `HELLO ann` signs a terminal on; `ann: text` is passed to it, and
//! `!ann: text` overtakes whatever else waits.
//!
//!     cargo run --example switch [ADDRESS]         # on 127.0.0.1:7000 by default, without privileges

use floodway::handler::{Direction, Lost};
use floodway::{Config, Gateway, Handler, Message};
use std::collections::HashMap;
use std::net::SocketAddr;

const MOST_TERMINALS: usize = 10_000;

#[derive(Default)]
struct Switch {
    terminals: HashMap<String, SocketAddr>,
}

impl Handler for Switch {
    fn handle(&mut self, message: Message) {
        let text = String::from_utf8_lossy(message.payload());
        let sent = if let Some(name) = text.strip_prefix("HELLO ").map(str::trim) {
            let has_room = name.len() <= 32 && self.terminals.len() < MOST_TERMINALS;
            self.terminals.extend(has_room.then(|| (name.to_owned(), message.terminal())));
            message.reply(if has_room { b"OK\n" } else { b"NO\n" })
        } else {
            match text.trim_start_matches('!').split_once(':').and_then(|(name, _)| self.terminals.get(name)) {
                Some(&terminal) => message.send_to(terminal, message.payload()),
                None => message.reply(b"WHO?\n"),
            }
        };
        if let Err(error) = sent {
            eprintln!("cannot serve {}: {error}", message.terminal());
        }
    }

    fn lost(&mut self, lost: Lost<'_>) {
        if lost.direction == Direction::Transmit {
            eprintln!("a {} message for {} was lost: {}", lost.priority, lost.terminal, lost.reason.name());
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into()).parse()?;
    let config = Config::builder()
        .listen(address)
        .set("terminals.rate", "10000/s")
        .handler("switch")
        .priority("flash")
        .priority("routine")
        .set("priority.max_age", "5s")
        .rule("flash", "flash", [r#"offset = 0, text = "!""#])
        .build()?;
    let gateway = Gateway::with_handler(config, Switch::default())?;
    println!("switching on {address}");
    Ok(gateway.wait().map(drop)?)
}
