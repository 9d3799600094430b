//! What `doctor` finds out about this host.

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Good,
    /// The gateway runs, but slower or less safely than it could.
    Warning,
    /// The gateway would not start.
    Fatal,
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub topic: String,
    pub verdict: Verdict,
    /// What was found and, unless that is good, what mends it.
    pub text: String,
}

#[derive(Default)]
pub(crate) struct Findings(pub Vec<Finding>);

impl Findings {
    pub(crate) fn note(&mut self, topic: &str, verdict: Verdict, text: impl ToString) {
        self.0.push(Finding { topic: topic.into(), verdict, text: text.to_string() });
    }

    /// Notes a check that `run` makes, and gives its value if it passed.
    pub(crate) fn require<T>(
        &mut self,
        topic: &str,
        check: Result<T, impl Into<Error>>,
        good: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match check {
            Ok(value) => {
                self.note(topic, Verdict::Good, good(&value));
                return Some(value);
            }
            Err(error) => self.note(topic, Verdict::Fatal, error.into()),
        }
        None
    }

    /// Notes the first of the `troubles` that applies, or else what is `good`.
    pub(crate) fn advise(&mut self, topic: &str, troubles: impl IntoIterator<Item = (bool, String)>, good: String) {
        match troubles.into_iter().find(|(applies, _)| *applies) {
            Some((_, advice)) => self.note(topic, Verdict::Warning, advice),
            None => self.note(topic, Verdict::Good, good),
        }
    }
}
