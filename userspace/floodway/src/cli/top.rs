//! `floodway top`: the terminal, the keys, and asking the gateway.

mod recent;
mod screen;

use floodway::Request;
use floodway::stats::Stats;
use floodway::{Error, Result};
use nix::sys::signal::{SigSet, Signal};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use recent::RecentStats;
use screen::ScreenState;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(500);

enum TopEvent {
    Stats(Instant, Result<Stats>),
    Input(io::Result<Event>),
    Signal,
}

pub fn run(socket: &Path) -> Result<()> {
    if !io::stdout().is_terminal() {
        let remedy = "for a file or a pipe, use `floodway stats`; over ssh, add -t";
        return Err(Error::Failure(format!("`floodway top` needs a terminal, and stdout is not one; {remedy}")));
    }
    let recent = RecentStats::new(Instant::now(), Request::Stats.send(socket)?);
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT]);
    signals.thread_block().map_err(Error::cannot("block signals"))?;
    let terminal = ratatui::try_init().map_err(Error::cannot("set up the terminal"));
    let outcome = terminal.and_then(|terminal| watch(terminal, recent, &listen(socket, signals)));
    // It fails only when the terminal has gone.
    let _ = ratatui::try_restore();
    outcome
}

/// Each kind of updates has its thread, so that keys work while the gateway does not answer.
fn listen(socket: &Path, signals: SigSet) -> Receiver<TopEvent> {
    let (sender, updates) = mpsc::sync_channel(1);
    let socket = socket.to_owned();
    let ask = move || {
        thread::sleep(INTERVAL);
        let stats = Request::Stats.send(&socket);
        TopEvent::Stats(Instant::now(), stats)
    };
    let signal = move || signals.wait().map_or(TopEvent::Signal, |_| TopEvent::Signal);
    let sources: [Box<dyn Fn() -> TopEvent + Send>; 3] =
        [Box::new(ask), Box::new(signal), Box::new(|| TopEvent::Input(event::read()))];
    for next in sources {
        let sender = sender.clone();
        thread::spawn(move || while sender.send(next()).is_ok() {});
    }
    updates
}

fn watch(mut terminal: DefaultTerminal, mut recent: RecentStats, updates: &Receiver<TopEvent>) -> Result<()> {
    let mut view = ScreenState {
        colour: std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        ..ScreenState::default()
    };
    loop {
        terminal.draw(|frame| view.draw(frame, &recent)).map_err(Error::cannot("draw on the terminal"))?;
        match updates.recv_timeout(2 * INTERVAL) {
            Ok(TopEvent::Stats(when, stats)) => {
                recent.add(when, stats.map_err(|error| Error::Failure(format!("lost the gateway: {error}")))?);
            }
            Ok(TopEvent::Input(input)) => {
                let Event::Key(key) = input.map_err(Error::cannot("read the keyboard"))? else { continue };
                match key.code {
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                    KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
                    KeyCode::Char('d') => view.transmit ^= true,
                    KeyCode::Char('b') | KeyCode::Tab => view.backend += 1,
                    KeyCode::Down | KeyCode::Char('j') => view.first_priority += 1,
                    KeyCode::Up | KeyCode::Char('k') => view.first_priority = view.first_priority.saturating_sub(1),
                    _ => {}
                }
            }
            Ok(TopEvent::Signal) => return Ok(()),
            Err(_) => {}
        }
    }
}
