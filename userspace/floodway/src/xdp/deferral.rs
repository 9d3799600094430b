//! The two settings of a device without which its interrupts take the work away from a busy-polling worker.

use crate::host::Link;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Interrupts come back on after two empty polls by a timer of 50 µs. So when the worker sleeps or has died, a frame
/// waits 50 µs at most, and on a quiet link not at all.
const SETTINGS: [(&str, &str); 2] = [("gro_flush_timeout", "50000"), ("napi_defer_hard_irqs", "2")];

/// The settings that were 0, and are so again when this is dropped.
pub(super) struct IrqDeferral(Vec<File>);

fn read(folder: &Path, name: &str) -> io::Result<String> {
    fs::read_to_string(folder.join(name)).map(|text| text.trim().replace(':', ""))
}

/// The settings that are 0, each open for writing and with its value. What the operator has set is left alone.
fn open_unset(link: &Link) -> io::Result<Vec<(File, &'static str)>> {
    let folder = Path::new("/sys/class/net").join(&link.name);
    if read(&folder, "ifindex")? != link.index.to_string() || read(&folder, "address")? != hex::encode(link.mac) {
        return Err(io::Error::other("/sys shows another network namespace"));
    }
    let mut files = Vec::new();
    for (name, value) in SETTINGS {
        if read(&folder, name)? == "0" {
            files.push((File::options().write(true).open(folder.join(name))?, value));
        }
    }
    Ok(files)
}

impl IrqDeferral {
    /// Whether [`set`](Self::set) can work. It changes nothing.
    pub(super) fn check(link: &Link) -> io::Result<()> {
        open_unset(link).map(drop)
    }

    pub(super) fn set(link: &Link) -> io::Result<Self> {
        let mut changed = Self(Vec::new());
        for (file, value) in open_unset(link)? {
            file.write_all_at(value.as_bytes(), 0)?;
            changed.0.push(file);
        }
        Ok(changed)
    }
}

impl Drop for IrqDeferral {
    fn drop(&mut self) {
        // A device that has gone has nothing to put back.
        self.0.iter().for_each(|file| drop(file.write_all_at(b"0", 0)));
    }
}
