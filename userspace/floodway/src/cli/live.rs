//! The commands that reach a running gateway.

use crate::output::{print, print_json};
use floodway::Request;
use floodway::stats::Stats;
use floodway::{Error, Result, RuleEdit, RuleHits};
use std::path::Path;

#[derive(clap::Subcommand)]
pub enum LiveCommand {
    /// Print the account of the running gateway
    Stats {
        #[arg(long)]
        json: bool,
    },
    /// Watch the running gateway, on one screen
    Top,
    /// List or edit the rules in force
    #[command(subcommand)]
    Rule(RuleCommand),
    /// Drop what waits at this priority and below, in memory and on disk
    Discard {
        priority: String,
        #[command(flatten)]
        of: BackendOption,
    },
    /// Hold back a backend's messages, or take one of its servers out of use
    Pause(ServerOption),
    /// Undo a pause
    Resume(ServerOption),
    /// Change the pace of a backend or a server, until the next reload or restart
    Rate {
        /// Like 50000/s, "400 Mbit/s", auto or unlimited
        rate: String,
        #[command(flatten)]
        of: ServerOption,
    },
    /// Read the config file again
    Reload,
}

#[derive(clap::Args)]
pub struct BackendOption {
    /// Which backend, where there are several
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
}

#[derive(clap::Args)]
pub struct ServerOption {
    #[command(flatten)]
    of: BackendOption,
    /// Only this one of the backend's servers, by its URL or its host
    #[arg(long, value_name = "URL")]
    server: Option<String>,
}

impl ServerOption {
    fn pause(self, paused: bool) -> Request {
        let backend = self.of.backend;
        match self.server {
            Some(server) => Request::PauseServer { backend, server, paused },
            None => Request::Pause { backend, paused },
        }
    }

    fn rate(self, rate: String) -> Request {
        let backend = self.of.backend;
        match self.server {
            Some(server) => Request::RateServer { backend, server, rate },
            None => Request::Rate { backend, rate },
        }
    }
}

#[derive(clap::Subcommand)]
pub enum RuleCommand {
    /// List the rules in order, with their hits
    List {
        #[arg(long)]
        json: bool,
        /// Only this backend's
        #[arg(long, value_name = "NAME")]
        backend: Option<String>,
    },
    /// Add a rule, ahead of all others
    Add(RuleDefinition),
    /// Replace a rule, in its place
    Set(RuleDefinition),
    /// Remove a rule
    Remove {
        name: String,
        /// Also remove it from the config file
        #[arg(long)]
        save: bool,
        #[command(flatten)]
        of: BackendOption,
    },
}

#[derive(clap::Args)]
pub struct RuleDefinition {
    name: String,
    /// A priority's name, or `drop`
    priority: String,
    /// As in the config, like '{ offset = 0, text = "ALARM" }'
    #[arg(required = true, value_name = "CONDITION")]
    conditions: Vec<String>,
    /// Put it right after this rule
    #[arg(long, value_name = "NAME")]
    after: Option<String>,
    /// Also write the edit to the config file
    #[arg(long)]
    save: bool,
    #[command(flatten)]
    of: BackendOption,
}

impl LiveCommand {
    pub fn run(self, socket: &Path) -> Result<()> {
        let request = match self {
            Self::Stats { json } => return crate::show::stats(&Request::Stats.send::<Stats>(socket)?, json),
            Self::Top => return crate::top::run(socket),
            Self::Rule(RuleCommand::List { json, backend }) => {
                return list_rules(Request::Rules.send(socket)?, backend, json);
            }
            Self::Discard { priority, of: BackendOption { backend } } => {
                let discarded: u64 = Request::Discard { backend, priority }.send(socket)?;
                return print(&format!("{discarded} messages discarded\n"));
            }
            Self::Rule(RuleCommand::Add(RuleDefinition { name, priority, conditions, after, save, of })) => {
                Request::EditRule {
                    backend: of.backend,
                    edit: RuleEdit::Add { name, priority, conditions, after },
                    save,
                }
            }
            Self::Rule(RuleCommand::Set(RuleDefinition { name, priority, conditions, after, save, of })) => {
                Request::EditRule {
                    backend: of.backend,
                    edit: RuleEdit::Set { name, priority, conditions, after },
                    save,
                }
            }
            Self::Rule(RuleCommand::Remove { name, save, of }) => {
                Request::EditRule { backend: of.backend, edit: RuleEdit::Remove { name }, save }
            }
            Self::Pause(of) => of.pause(true),
            Self::Resume(of) => of.pause(false),
            Self::Rate { rate, of } => of.rate(rate),
            Self::Reload => Request::Reload,
        };
        request.send(socket)
    }
}

fn list_rules(mut rules: Vec<RuleHits>, backend: Option<String>, json: bool) -> Result<()> {
    if let Some(name) = backend {
        rules.retain(|rule| rule.backends.contains(&name));
        if rules.is_empty() {
            return Err(Error::Failure(format!("there is no backend named {name:?}; `floodway stats` shows them")));
        }
    }
    if json {
        return print_json(&rules);
    }
    print(&crate::rules::tables(&rules, ["rule", "priority", ">hits", "conditions"], |name, action, rule| {
        [name, action, rule.hits.to_string(), rule.conditions.join(" ")]
    }))
}
