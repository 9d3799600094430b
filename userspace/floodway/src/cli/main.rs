//! The `floodway` command.

mod capture;
mod check;
mod doctor;
mod health;
mod init;
mod live;
mod log;
mod metrics;
mod output;
mod replay;
mod rules;
mod run;
mod service;
mod show;
mod spool;
mod top;

use clap::{CommandFactory, Parser};
use floodway::{Error, Result};
use std::path::PathBuf;
use std::process::ExitCode;

/// The exit status for a bad config, from sysexits.h.
const EX_CONFIG: u8 = 78;

/// A kernel-bypass gateway that lets urgent messages through any flood
#[derive(Parser)]
#[command(name = "floodway", version)]
struct Arguments {
    /// The control socket of the running gateway
    #[arg(long, global = true, env = "FLOODWAY_SOCKET", default_value = floodway::config::DEFAULT_SOCKET, value_name = "PATH")]
    socket: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print a config for one or more protocols
    Init(init::InitArgs),
    /// Validate a config, and print the settings in effect
    Check { config: PathBuf },
    /// Check this host against a config, and print the command that mends each problem
    Doctor { config: PathBuf },
    /// Run the gateway until SIGTERM or Ctrl-C; SIGHUP reloads
    Run { config: PathBuf },
    /// Run a capture through the engine, on its own clock and without root
    Replay(replay::ReplayArgs),
    /// Say in one line whether the gateway steers and its backends are up, and exit with 0 only then
    Health {
        /// Only this backend counts
        #[arg(long, value_name = "NAME")]
        backend: Option<String>,
    },
    #[command(flatten)]
    Live(live::LiveCommand),
    /// Look into a spool
    #[command(subcommand)]
    Spool(spool::SpoolCommand),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { directory: PathBuf },
}

fn main() -> ExitCode {
    let status = execute(Arguments::parse()).unwrap_or_else(|error| {
        log::write_error(&error);
        if matches!(error, Error::Config(_)) { EX_CONFIG.into() } else { ExitCode::FAILURE }
    });
    log::finish();
    status
}

fn execute(Arguments { socket, command }: Arguments) -> Result<ExitCode> {
    let outcome = match command {
        Command::Health { backend } => return health::run(&socket, backend.as_deref()),
        Command::Init(options) => init::run(&options),
        Command::Check { config } => check::run(&config),
        Command::Doctor { config } => doctor::run(&config),
        Command::Run { config } => run::run(&config),
        Command::Replay(options) => replay::run(&options),
        Command::Live(command) => command.run(&socket),
        Command::Spool(command) => command.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "floodway", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
        Command::Man { directory } => std::fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(Arguments::command(), &directory))
            .map_err(Error::cannot(format!("write man pages into {}", directory.display()))),
    };
    outcome.map(|()| ExitCode::SUCCESS)
}
