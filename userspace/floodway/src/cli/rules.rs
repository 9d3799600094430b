//! Lists of rules, for people.

use crate::output::{list, table};
use floodway::RuleHits;
use floodway::config::plain;

/// One table for each list of rules. Where there are several, each says whose it is.
pub fn tables<const N: usize>(
    rules: &[RuleHits],
    headings: [&str; N],
    row: impl Fn(String, String, &RuleHits) -> [String; N],
) -> String {
    let lists: Vec<&[RuleHits]> = rules.chunk_by(|one, next| one.backends == next.backends).collect();
    let show = |rules: &&[RuleHits]| {
        let title = if lists.len() > 1 { plain(&list(&rules[0].backends)) + ":\n" } else { String::new() };
        let rows = rules.iter().map(|rule| {
            let name = rule.name.clone().unwrap_or("(no rule)".into());
            row(name, if rule.drops { "(drop)".into() } else { rule.priority.clone() }, rule)
        });
        title + &table(headings, rows)
    };
    lists.iter().map(show).collect::<Vec<_>>().join("\n")
}
