//! What only the ethtool call tells of an interface.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

const GET_CHANNELS: u32 = 0x3c;

/// Runs a command whose structure is all `u32`s, the first being the command. Any socket of the namespace will do.
#[allow(unsafe_code)]
fn call<const N: usize>(socket: BorrowedFd<'_>, interface: &str, mut words: [u32; N]) -> io::Result<[u32; N]> {
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() },
    };
    request.ifr_name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(interface.bytes())
        .for_each(|(to, byte)| *to = byte as libc::c_char);
    // SAFETY: `request` and the `words` that it points to outlive the call, and callers give the command's full size.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(words) }
}

/// The queues in use for receiving and for sending. A driver that cannot say has one of each.
pub(super) fn queues(socket: BorrowedFd<'_>, interface: &str) -> io::Result<(u32, u32)> {
    match call(socket, interface, [GET_CHANNELS, 0, 0, 0, 0, 0, 0, 0, 0]) {
        Ok([.., receive, transmit, _, combined]) => Ok(((receive + combined).max(1), (transmit + combined).max(1))),
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok((1, 1)),
        Err(error) => Err(error),
    }
}
