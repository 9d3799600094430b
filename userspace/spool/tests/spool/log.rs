//! What the spools of all tests have logged.

use std::io::{self, Write};
use std::path::Path;
use std::sync::{Mutex, Once};

static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().push(String::from_utf8_lossy(line).into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn subscribe() {
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| tracing_subscriber::fmt().with_writer(|| Log).init());
}

/// How many lines name the path and hold the words.
pub fn count(path: &Path, words: &str) -> usize {
    let path = path.to_str().unwrap();
    LOG.lock().unwrap().iter().filter(|line| line.contains(path) && line.contains(words)).count()
}
