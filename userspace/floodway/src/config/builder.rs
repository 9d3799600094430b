//! A config that is built in code. It is checked as a file would be.

use super::Config;
use crate::{Error, Result};
use std::net::SocketAddr;
use toml::{Table, Value};

/// ```
/// let config = floodway::Config::builder()
///     .listen("127.0.0.1:8583".parse()?)
///     .handler("cards")
///     .set("backend.in_flight", 16)
///     .priority("urgent")
///     .priority("bulk")
///     .set("priority.max_age", "2s")
///     .rule("alarm", "urgent", [r#"offset = 0, text = "ALARM""#])
///     .build()?;
/// assert!(config.settings.backends[0].priorities[1].max_age.is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    file: Table,
    /// The first thing that went wrong.
    error: Option<String>,
}

impl Config {
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// Takes messages from an ordinary socket, which needs no privileges.
    pub fn listen(self, address: SocketAddr) -> Self {
        self.set("terminals.listen", address.to_string())
    }

    /// Takes messages from an interface by XDP, if they are `from` these networks, or from `"any"`.
    pub fn interface<'a>(self, name: &str, from: impl IntoIterator<Item = &'a str>) -> Self {
        self.set("terminals.interface", name).set("terminals.from", Vec::from_iter(from))
    }

    /// Adds a backend. [`set`](Self::set) says where it is.
    pub fn backend(self, name: &str) -> Self {
        self.add("backend", name)
    }

    /// Adds a backend that is a [`Handler`](crate::Handler).
    pub fn handler(self, name: &str) -> Self {
        self.backend(name).set("backend.handler", true)
    }

    /// The ports of the backend that was added last. With [`listen`](Self::listen) they default to its port.
    pub fn udp_ports(self, ports: impl IntoIterator<Item = u16>) -> Self {
        self.set("backend.udp_ports", Vec::from_iter(ports.into_iter().map(i64::from)))
    }

    /// Adds a priority that is less urgent than those before it.
    pub fn priority(self, name: &str) -> Self {
        self.add("priority", name)
    }

    pub fn source<'a>(self, name: &str, from: impl IntoIterator<Item = &'a str>) -> Self {
        self.add("source", name).set("source.from", Vec::from_iter(from))
    }

    /// Adds a rule after the others. Conditions are written as in the config, with or without their braces.
    pub fn rule<'a>(mut self, name: &str, priority: &str, conditions: impl IntoIterator<Item = &'a str>) -> Self {
        let parse = |text| {
            super::condition::WrittenCondition::parse(text)
                .map(|(written, _)| Value::try_from(written).expect("it came from TOML"))
        };
        let conditions = conditions.into_iter().map(parse).collect::<Result<Vec<_>, _>>().unwrap_or_else(|error| {
            self.error.get_or_insert(format!("in the rule {name:?}: {error}"));
            Vec::new()
        });
        self.add("rule", name).set("rule.priority", priority).set("rule.match", conditions)
    }

    /// Sets any key of the config file, like `"pool.frames"`. A key of a backend, priority, source or rule is set in
    /// the one that was added last.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        let mut path = key.split('.');
        let mut table = Some(&mut self.file);
        let last = path.next_back().unwrap_or(key);
        for step in path {
            table = table.and_then(|table| match table.entry(step).or_insert(Table::new().into()) {
                Value::Array(tables) => tables.last_mut()?.as_table_mut(),
                value => value.as_table_mut(),
            });
        }
        match table {
            Some(table) => drop(table.insert(last.into(), value.into())),
            None => drop(self.error.get_or_insert(format!("{key:?} is not a key of a table"))),
        }
        self
    }

    fn add(mut self, kind: &str, name: &str) -> Self {
        match self.file.entry(kind).or_insert(Value::Array(Vec::new())) {
            Value::Array(tables) => tables.push(Table::from_iter([("name".into(), name.into())]).into()),
            _ => drop(self.error.get_or_insert(format!("add a {kind} before setting its keys"))),
        }
        self
    }

    pub fn build(self) -> Result<Config> {
        self.error.map_or_else(|| Config::parse(&self.file.to_string()), |error| Err(Error::Config(error)))
    }
}
