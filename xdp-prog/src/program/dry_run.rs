//! Runs the loaded program on one frame, without an interface.

use super::Program;
use libbpf_rs::libbpf_sys;
use std::io;
use std::os::fd::AsRawFd;

/// What XDP did with a frame, numbered as in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpVerdict {
    Drop = 1,
    Pass = 2,
    Steer = 4,
}

impl XdpVerdict {
    fn from_action(action: u32) -> Option<Self> {
        [Self::Drop, Self::Pass, Self::Steer].into_iter().find(|&verdict| verdict as u32 == action)
    }
}

impl Program {
    /// Runs the program on a frame, as if it came in on the loopback interface, without sending it anywhere.
    #[allow(unsafe_code)]
    pub fn dry_run(&self, frame: &[u8]) -> io::Result<XdpVerdict> {
        let mut options = libbpf_sys::bpf_test_run_opts {
            sz: size_of::<libbpf_sys::bpf_test_run_opts>() as _,
            data_in: frame.as_ptr().cast(),
            data_size_in: frame.len() as u32,
            ..Default::default()
        };
        // SAFETY: `options` and the frame that it points to outlive the call.
        let result = unsafe { libbpf_sys::bpf_prog_test_run_opts(self.program.as_raw_fd(), &mut options) };
        match XdpVerdict::from_action(options.retval) {
            Some(verdict) if result == 0 => Ok(verdict),
            _ => Err(io::Error::from_raw_os_error(-result)),
        }
    }
}
