//! `floodway top` in a real terminal of 80 by 24, which tmux provides.

mod appliance;

use anyhow::{Context, Result};
use appliance::{FLOODWAY, lines, syslog};
use floodway_testbed::*;
use nix::sys::signal::Signal;
use std::process::Command;
use tempfile::TempDir;

/// Runs `top`, then says how it ended and whether the terminal's modes are as they were.
const SCRIPT: &str =
    r#"modes=$(stty -g); "$0" top; echo "status $?"; [ "$modes" = "$(stty -g)" ] && echo restored; read -r _"#;

/// A name that stays as it is.
const SOURCE: &str = r#"é "*.>" \e[2J%s"#;

/// A tmux server of its own, which ends with it.
struct Terminal {
    directory: TempDir,
    _server: Process,
}

impl Terminal {
    fn open(gateway: &GatewayProcess, no_color: &str) -> Result<Self> {
        let directory = TempDir::new()?;
        let aimed = gateway.command();
        let socket = directory.path().join("tmux");
        let mut server = Command::new("tmux");
        server.envs(aimed.get_envs().filter_map(|(name, value)| Some((name, value?)))).env("NO_COLOR", no_color);
        let mut server = Process::spawn(server.args(["-D", "-f", "/dev/null", "-S"]).arg(&socket))?;
        server.wait_until_ready(|_| socket.exists())?;
        let terminal = Self { directory, _server: server };
        terminal.tmux(&["new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", SCRIPT, FLOODWAY])?;
        Ok(terminal)
    }

    fn tmux(&self, arguments: &[&str]) -> Result<String> {
        output_of(Command::new("tmux").args(["-N", "-u", "-S"]).arg(self.directory.path().join("tmux")).args(arguments))
    }

    fn wait_for(&self, holds: impl Fn(&str) -> bool) -> Result<String> {
        let mut screen = String::new();
        let waited = wait_until("the screen", || {
            screen = self.tmux(&["capture-pane", "-p", "-J"]).unwrap_or_else(|error| error.to_string());
            holds(&screen)
        });
        waited.with_context(|| screen.clone()).map(|()| screen)
    }

    fn has_colour(&self) -> Result<bool> {
        let screen = self.tmux(&["capture-pane", "-p", "-e"])?;
        Ok((31..=38).any(|colour| screen.contains(&format!("\x1b[{colour}"))))
    }

    /// Waits for `top` to end, and gives what is left on the screen.
    fn wait_for_end(&self, status: u8) -> Result<String> {
        let screen = self.wait_for(|screen| screen.contains("restored"))?;
        assert!(screen.contains(&format!("status {status}")), "{screen}");
        assert_eq!(self.tmux(&["display-message", "-p", "#{alternate_on} #{cursor_flag}"])?, "0 1\n");
        Ok(screen)
    }
}

/// A priority's figures: in, out, dropped, queued, on disk, p50, p99 and its state.
fn figures<'a>(screen: &'a str, priority: &str) -> Vec<&'a str> {
    screen.lines().find_map(|line| line.strip_prefix(priority)).unwrap_or("").split_whitespace().collect()
}

#[test]
fn it_shows_an_overload_and_then_forgets_it() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let config = syslog(FLOODWAY, directory.path(), "5000/s")?.replace("\"debug\"\nsweep = true", "\"debug\"");
    let config = config + &format!("[[source]]\nname = '{SOURCE}'\nfrom = '192.0.2.1'\n");
    let gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &config)?;
    let coloured = Terminal::open(&gateway, "")?;
    let plain = Terminal::open(&gateway, "1")?;
    let load = lines(30_000, 900_000).start(&testbed.terminals)?;
    for (terminal, colour) in [(&coloured, true), (&plain, false)] {
        terminal.wait_for(|screen| {
            let unharmed = matches!(figures(screen, "critical")[..], [_, _, "0", _, "0", _, p99] if p99.ends_with('s'));
            let refused = matches!(figures(screen, "debug")[..], [_, _, dropped, .., "INHIBITED"] if dropped != "0");
            unharmed
                && refused
                && figures(screen, "192.0.2.1").first() == Some(&"debug")
                && screen.contains(SOURCE)
                && screen.contains("q quit")
        })?;
        assert_eq!(terminal.has_colour()?, colour);
    }
    load.stop()?;
    plain.wait_for(|screen| figures(screen, "debug") == ["0", "0", "0", "0", "0", "-", "-"])?;

    plain.tmux(&["send-keys", "d", "b"])?;
    plain.wait_for(|screen| screen.contains("floodway from syslog"))?;
    plain.tmux(&["resize-window", "-x", "3", "-y", "2", ";", "send-keys", "Down"])?;
    plain.wait_for(|screen| screen.lines().count() == 2)?;
    plain.tmux(&["resize-window", "-x", "80", "-y", "17", ";", "send-keys", "-N", "9", "Down"])?;
    plain.wait_for(|screen| screen.contains("priorities 4-5/5") && !screen.contains("critical"))?;
    for (terminal, key) in [(&plain, "q"), (&coloured, "C-c")] {
        terminal.tmux(&["send-keys", key])?;
        terminal.wait_for_end(0)?;
    }
    Ok(())
}

#[test]
fn it_says_when_there_is_no_terminal_and_when_the_gateway_hangs_or_goes() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let mut gateway =
        GatewayProcess::start(FLOODWAY, &testbed.gateway, &syslog(FLOODWAY, directory.path(), "5000/s")?)?;
    assert!(gateway.run(&["top"]).unwrap_err().to_string().contains("needs a terminal"));

    let terminal = Terminal::open(&gateway, "")?;
    terminal.wait_for(|screen| screen.contains("floodway to syslog at 5000/s"))?;
    gateway.process.signal(Signal::SIGSTOP)?;
    terminal.wait_for(|screen| screen.contains("the gateway has not answered for"))?;
    gateway.process.signal(Signal::SIGKILL)?;
    assert!(terminal.wait_for_end(1)?.contains("error: lost the gateway"));
    Ok(())
}

#[test]
fn it_shows_each_server() -> Result<()> {
    let testbed = Testbed::routed(LinkOptions::default())?;
    let _listener = testbed.backend.namespace.enter(|| std::net::TcpListener::bind((Host::server(1).v4, 514)))?;
    let config = format!(
        "terminals = {{ interface = '{TO_TERMINALS}', from = ['any'] }}\npriority = [{{ name = 'all' }}]\n\
         backend = [{{ name = 'logs', udp_ports = [514], servers = ['tcp://198.51.100.1', 'tcp://198.51.100.2'] }}]"
    );
    let gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &config)?;
    let screen = Terminal::open(&gateway, "1")?.wait_for(|screen| {
        figures(screen, "tcp://198.51.100.1:514") == ["up", "0"]
            && figures(screen, "tcp://198.51.100.2:514").starts_with(&["down", "for"])
    })?;
    assert!(screen.contains("holding most") && screen.contains("q quit"), "{screen}");
    Ok(())
}

#[test]
fn it_shows_what_a_learned_rate_is_doing() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &syslog(FLOODWAY, directory.path(), "auto")?)?;
    Terminal::open(&gateway, "")?.wait_for(|screen| screen.contains("floodway to syslog at auto (keeps up): "))?;
    Ok(())
}
