//! A card authoriser in front of a slow issuer. A request is an ISO 8583 message type and then anything, as text.
//!
//!     cargo run --example authoriser               # on 127.0.0.1:8583, without privileges
//!     authoriser '[::]:8583'                       # on another address
//!     authoriser eth1 192.0.2.0/24                 # by XDP, for those terminals

use floodway::{Config, Gateway, Message};
use std::hash::{BuildHasher, RandomState};
use std::sync::mpsc;
use std::time::Duration;

fn main() -> floodway::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let place = arguments.next().unwrap_or("127.0.0.1:8583".into());
    let from = Vec::from_iter(arguments);
    let terminals = match place.parse() {
        Ok(address) => Config::builder().listen(address).handler("issuer"),
        Err(_) => {
            Config::builder().interface(&place, from.iter().map(String::as_str)).handler("issuer").udp_ports([8583])
        }
    };
    let config = terminals
        .set("backend.in_flight", 32)
        .priority("network")
        .priority("payment")
        .priority("batch")
        .rule("echo", "network", [r#"offset = 0, text = "08""#])
        .rule("request", "payment", ["offset = 0, u16 = '0x3031..=0x3032'"])
        // Order is kept within a terminal's priority. In a higher one, a reversal could overtake its request.
        .rule("reversal", "payment", [r#"offset = 0, text = "04""#])
        .build()?;

    let lines = [(); 8].map(|()| {
        let (line, requests) = mpsc::channel::<Message>();
        std::thread::spawn(move || requests.into_iter().for_each(|request| ask_issuer(&request)));
        line
    });
    // For the same reason a terminal always uses the same line to the issuer.
    let hasher = RandomState::new();
    let handler = move |request: Message| match request.priority() {
        "network" => answer(&request),
        _ => lines[hasher.hash_one(request.terminal()) as usize % lines.len()].send(request).expect("lines stay open"),
    };
    let gateway = Gateway::with_handler(config, handler)?;
    println!("authorising on {place}");
    gateway.wait().map(drop)
}

fn ask_issuer(request: &Message) {
    std::thread::sleep(Duration::from_millis(20));
    answer(request);
}

/// `0100 …` is answered by `0110 … 00`, where 00 approves.
fn answer(request: &Message) {
    let reply = match request.payload() {
        [b'0', class, function @ (b'0' | b'2'), rest @ ..] => [&[b'0', *class, function + 1], rest, b" 00"].concat(),
        _ => return,
    };
    if let Err(error) = request.reply(&reply) {
        eprintln!("cannot answer {}: {error}", request.terminal());
    }
}
