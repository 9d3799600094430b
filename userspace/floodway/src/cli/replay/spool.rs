//! A real spool in a temporary folder, for which the capture's clock stands still.

use floodway::{Config, Error, Result};
use floodway_engine::Engine;
use floodway_engine::batch::SpoolReport;
use floodway_spool::Spool;
use nix::sys::signal::{SigSet, Signal};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, channel};
use tempfile::TempDir;

pub(super) struct TemporarySpool<'a> {
    config: &'a Config,
    /// Most replays never sweep, and need no folder.
    open: Option<OpenSpool>,
}

struct OpenSpool {
    /// Before the folder, so that it closes before that is removed.
    spool: Spool,
    _descriptor: File,
    _folder: TempDir,
    reports: Receiver<(usize, SpoolReport)>,
    /// The backend and priority of each queue.
    addresses: Vec<(usize, usize)>,
    /// Reports that one engine's write brought about for another's.
    evictions: Vec<(usize, SpoolReport)>,
}

impl<'a> TemporarySpool<'a> {
    pub(super) fn new(config: &'a Config) -> Self {
        Self { config, open: None }
    }

    /// Carries out an engine's requests one by one. Says whether there was anything to do.
    #[inline]
    pub(super) fn answer(&mut self, engine: &mut Engine) -> Result<bool> {
        let mut any = self.open.as_mut().is_some_and(|open| open.pass_on_evictions(engine));
        while let Some((priority, request)) = engine.next_request() {
            let open = match &mut self.open {
                Some(open) => open,
                none => none.insert(OpenSpool::new(self.config)?),
            };
            let queue = open.addresses.binary_search(&(engine.backend(), priority));
            let submitted = open.spool.handle().submit(queue.expect("only sweeping priorities ask"), request);
            assert!(submitted.is_ok(), "the spool is open, and has no other request");
            loop {
                match open.reports.recv().map_err(Error::cannot("hear from the spool"))? {
                    eviction @ (_, SpoolReport::Evicted { .. } | SpoolReport::Lost { .. }) => {
                        open.evictions.push(eviction)
                    }
                    (_, answer) => break engine.report(priority, answer),
                }
            }
            open.pass_on_evictions(engine);
            any = true;
        }
        Ok(any)
    }
}

impl OpenSpool {
    fn new(config: &Config) -> Result<Self> {
        let (addresses, queues) = config.spool_queues();
        let what = "make a temporary spool (set TMPDIR to a folder with room)";
        let folder = TempDir::with_prefix("floodway-replay-").map_err(Error::cannot(what))?;
        remove_on_interrupt(&folder)?;
        // A spool makes its folder anew if that is removed. Through a descriptor, it cannot.
        let descriptor = File::open(&folder).map_err(Error::cannot(what))?;
        let path = PathBuf::from(format!("/proc/self/fd/{}/spool", descriptor.as_raw_fd()));
        // The spool logs a disk that is full or failing, which would change the account.
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).without_time().init();
        let (report, reports) = channel();
        let (spool, _) =
            Spool::open(&path, config.spool_size, &queues, move |queue, it| drop(report.send((queue, it))))
                .map_err(Error::cannot(what))?;
        Ok(Self { spool, _descriptor: descriptor, _folder: folder, reports, addresses, evictions: Vec::new() })
    }

    fn pass_on_evictions(&mut self, engine: &mut Engine) -> bool {
        let addresses = &self.addresses;
        let backend = engine.backend();
        let mut any = false;
        for (queue, report) in self.evictions.extract_if(.., |(queue, _)| addresses[*queue].0 == backend) {
            engine.report(addresses[queue].1, report);
            any = true;
        }
        any
    }
}

/// Ctrl-C would otherwise leave gigabytes behind. Call it before other threads start, so that they block signals too.
fn remove_on_interrupt(folder: &TempDir) -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    let path = folder.path().to_owned();
    signals.thread_block().map_err(Error::cannot("block signals"))?;
    std::thread::spawn(move || {
        if let Ok(signal) = signals.wait() {
            // The spool may add a file while the others are being removed.
            let _ = (0..10).find(|_| std::fs::remove_dir_all(&path).is_ok());
            std::process::exit(128 + signal as i32);
        }
    });
    Ok(())
}
