//! A load's classes, and the rules that tell their messages apart.

use floodway_testbed::TrafficClass;

/// The classes of a load. Their ids are indices into `names`.
pub struct MessageMix {
    pub names: Vec<String>,
    pub classes: Vec<TrafficClass>,
}

impl MessageMix {
    /// As much of the start of a class's payload as tells it from those of other names, and 8 bytes at least.
    pub fn key(&self, class: &TrafficClass) -> Vec<u8> {
        let padded = |class: &TrafficClass| class.prefix.clone().into_iter().chain(std::iter::repeat(b' '));
        let length = class.prefix.len().max(8);
        let shared =
            |other: &TrafficClass| padded(class).zip(padded(other)).take(length).take_while(|(a, b)| a == b).count();
        let others = self.classes.iter().filter(|other| other.id != class.id);
        let needed = others.map(|other| shared(other) + 1).max().unwrap_or(0);
        padded(class).take(needed.clamp(8, length)).collect()
    }

    /// A priority for each name, and rules for all but the last.
    pub(super) fn rules(&self) -> toml::Table {
        let mut rules = Vec::new();
        let mut seen = Vec::new();
        let varies =
            |field: fn(&TrafficClass) -> u16| self.classes.iter().any(|class| field(class) != field(&self.classes[0]));
        for class in self.classes.iter().filter(|class| usize::from(class.id) + 1 < self.names.len()) {
            let key = self.key(class);
            let priority = self.names[usize::from(class.id)].as_str();
            // The end of a long key is where payloads differ.
            let offset = key.len().saturating_sub(64);
            let mut conditions = vec![toml::toml! { offset = (offset as u32) hex = (hex::encode(&key[offset..])) }];
            conditions.extend(varies(|class| class.port).then(|| toml::toml! { port = (class.port) }));
            conditions.extend(varies(|class| class.dscp.into()).then(|| toml::toml! { dscp = (class.dscp) }));
            if !seen.contains(&conditions) {
                seen.push(conditions.clone());
                rules.push(
                    toml::toml! { name = (format!("rule-{}", seen.len())) priority = priority match = conditions },
                );
            }
        }
        let priorities: Vec<_> = self.names.iter().map(|name| toml::toml! { name = (name.as_str()) }).collect();
        toml::toml! { priority = priorities rule = rules }
    }
}
