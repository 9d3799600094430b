//! Reading capture files: pcap and pcapng, gzipped or not.

mod link;
mod tunnel;
mod writer;

pub use link::as_ethernet;
pub use tunnel::mirrored;
pub use writer::CaptureWriter;

use flate2::read::MultiGzDecoder;
use floodway::{Error, Result};
use pcap_file::pcap::{PcapReadError, PcapReader, PcapTsResolution};
use pcap_file::pcapng::blocks::{ENHANCED_PACKET_BLOCK, PACKET_BLOCK, SIMPLE_PACKET_BLOCK};
use pcap_file::pcapng::{Block, PcapNgReadError, PcapNgReader};
use std::io::{self, Cursor, ErrorKind, Read};
use std::time::Duration;

/// No capture program keeps more of a frame.
const MAX_SNAP_LENGTH: u32 = 256 * 1024;
/// Holds the longest frame with its header, and stays in the cache. A pcapng block may need far more.
const PCAP_BUFFER: usize = MAX_SNAP_LENGTH as usize + 16;

type Stream = Box<dyn Read>;

pub enum Capture {
    Pcap(PcapReader<Stream>),
    PcapNg(PcapNgReader<Stream>),
}

/// A frame as it was captured.
pub struct CapturedFrame<'a> {
    /// Since 1970. One kind of pcapng block has no time.
    pub time: Option<Duration>,
    pub link_type: u32,
    pub bytes: &'a [u8],
    /// How long it was on the wire.
    pub whole_len: u32,
}

/// How a capture ended.
pub enum CaptureEnd {
    Whole,
    /// In the middle of a frame, as when its writer is killed.
    CutShort,
    Damaged(String),
}

/// The first bytes of a stream, and the stream with them put back. It may be a pipe.
fn peek(mut stream: Stream) -> io::Result<(Vec<u8>, Stream)> {
    let mut magic = Vec::new();
    stream.by_ref().take(4).read_to_end(&mut magic)?;
    Ok((magic.clone(), Box::new(Cursor::new(magic).chain(stream))))
}

/// The innermost cause, as pcap-file's outer ones only say that reading failed.
fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

impl Capture {
    pub fn open(stream: impl Read + 'static, name: impl std::fmt::Display) -> Result<Self> {
        Self::recognise(Box::new(stream)).map_err(|error| Error::cannot(format!("read {name}"))(cause(&*error)))
    }

    fn recognise(stream: Stream) -> Result<Self, Box<dyn std::error::Error>> {
        let (mut magic, mut stream) = peek(stream)?;
        if magic.starts_with(&[0x1f, 0x8b]) {
            (magic, stream) = peek(Box::new(MultiGzDecoder::new(stream)))?;
        }
        Ok(match magic[..] {
            [0x0a, 0x0d, 0x0d, 0x0a] => Self::PcapNg(PcapNgReader::new(stream)?),
            [0xa1, 0xb2, _, _] | [_, _, 0xb2, 0xa1] => Self::Pcap(PcapReader::with_capacity(stream, PCAP_BUFFER)?),
            [] => return Err("it is empty".into()),
            _ => {
                return Err(
                    "it is not pcap or pcapng, plain or gzipped; unpack it, or convert it with `editcap`".into()
                );
            }
        })
    }

    /// Shows each frame to `visit`, until the capture ends or `visit` fails.
    pub fn read(self, visit: impl FnMut(CapturedFrame<'_>) -> Result<()>) -> Result<CaptureEnd> {
        let (end, mut rest) = match self {
            Self::Pcap(mut reader) => (read_pcap(&mut reader, visit)?, reader.into_inner()),
            Self::PcapNg(mut reader) => (read_pcapng(&mut reader, visit)?, reader.into_inner()),
        };
        // A length that is beyond the reader's buffer looks like the end of the file to it.
        let misled = matches!(end, CaptureEnd::CutShort) && rest.read_exact(&mut [0]).is_ok();
        Ok(if misled { CaptureEnd::Damaged("a frame has an impossible length".into()) } else { end })
    }
}

fn read_pcap(
    reader: &mut PcapReader<Stream>,
    mut visit: impl FnMut(CapturedFrame<'_>) -> Result<()>,
) -> Result<CaptureEnd> {
    let header = reader.header();
    // The upper bits say whether frames end with their FCS.
    let link_type = u32::from(header.datalink) & 0xffff;
    let tick = if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
    // Raw, because many programs write frames longer than the snap length that they declare.
    while let Some(packet) = reader.next_raw_packet() {
        let packet = match packet {
            Ok(packet) => packet,
            Err(PcapReadError::Io(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                return Ok(CaptureEnd::CutShort);
            }
            Err(error) => return Ok(CaptureEnd::Damaged(cause(&error))),
        };
        let time = Duration::from_secs(packet.ts_sec.into()) + Duration::from_nanos(u64::from(packet.ts_frac) * tick);
        visit(CapturedFrame { time: Some(time), link_type, bytes: &packet.data, whole_len: packet.orig_len })?;
    }
    Ok(CaptureEnd::Whole)
}

fn read_pcapng(
    reader: &mut PcapNgReader<Stream>,
    mut visit: impl FnMut(CapturedFrame<'_>) -> Result<()>,
) -> Result<CaptureEnd> {
    // Raw, so that only the blocks that matter have to be well-formed.
    while let Some(block) = reader.next_raw_block() {
        let (block, state) = match block {
            Ok(read) => read,
            Err(PcapNgReadError::Io(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                return Ok(CaptureEnd::CutShort);
            }
            Err(error) => return Ok(CaptureEnd::Damaged(cause(&error))),
        };
        if ![ENHANCED_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, PACKET_BLOCK].contains(&block.type_) {
            continue;
        }
        let (interface, time, bytes, whole_len) = match block.try_into_block(state) {
            Ok(Block::EnhancedPacket(it)) => (it.interface_id, Some(it.timestamp), it.data, it.original_len),
            Ok(Block::Packet(it)) => (it.interface_id.into(), Some(it.timestamp), it.data, it.original_len),
            Ok(Block::SimplePacket(it)) => (0, None, it.data, it.original_len),
            Ok(_) => continue,
            Err(error) => return Ok(CaptureEnd::Damaged(cause(&error))),
        };
        let Some(interface) = state.interfaces().get(interface as usize) else {
            return Ok(CaptureEnd::Damaged("a frame comes from an interface that is not described".into()));
        };
        visit(CapturedFrame { time, link_type: interface.linktype.into(), bytes: &bytes, whole_len })?;
    }
    Ok(CaptureEnd::Whole)
}
