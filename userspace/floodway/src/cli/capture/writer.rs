//! Writing Ethernet frames to a pcap file, with times in nanoseconds.

use super::{MAX_SNAP_LENGTH, cause};
use floodway::{Error, Result};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use std::fs::{File, Permissions};
use std::io::{self, BufWriter};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct CaptureWriter {
    pcap: PcapWriter<BufWriter<File>>,
    path: PathBuf,
}

fn failed<E: std::error::Error + 'static>(path: &Path) -> impl FnOnce(E) -> Error {
    move |error| Error::Failure(format!("cannot write {}: {}", path.display(), cause(&error)))
}

impl CaptureWriter {
    pub fn create(path: &Path) -> Result<Self> {
        Self::start(File::create(path), path)
    }

    /// Only its owner can read it, even if it was there before.
    pub fn create_private(path: &Path) -> Result<Self> {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        let restrict = |file: File| {
            if file.metadata()?.is_file() {
                file.set_permissions(Permissions::from_mode(0o600))?;
            }
            Ok(file)
        };
        Self::start(file.and_then(restrict), path)
    }

    fn start(file: io::Result<File>, path: &Path) -> Result<Self> {
        let header = PcapHeader {
            snaplen: MAX_SNAP_LENGTH,
            ts_resolution: PcapTsResolution::NanoSecond,
            ..PcapHeader::default()
        };
        let file = BufWriter::with_capacity(1 << 18, file.map_err(failed(path))?);
        Ok(Self { pcap: PcapWriter::with_header(file, header).map_err(failed(path))?, path: path.into() })
    }

    pub fn write(&mut self, time: u64, frame: &[u8]) -> Result<()> {
        let packet = PcapPacket::new(Duration::from_nanos(time), frame.len() as u32, frame);
        self.pcap.write_packet(&packet.map_err(failed(&self.path))?).map(drop).map_err(failed(&self.path))
    }

    pub fn finish(mut self) -> Result<()> {
        self.pcap.flush().map_err(failed(&self.path))
    }
}
