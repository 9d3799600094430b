//! Network namespaces without names. Only descriptors hold them, so they end with this process, however it ends.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

use crate::process::output_of;

/// One frame that a timer sends on the forwarder's core would draw a veth's polling, and with it XDP, to that core for
/// as long as a flood lasts. So an interface says all that it has to within a tick of coming up.
const QUIET_IPV6: [(&str, &str); 3] =
    [("accept_dad", "0"), ("router_solicitations", "0"), ("mldv2_unsolicited_report_interval", "1")];

/// None stands for the one that this process is in.
#[derive(Clone)]
pub struct Namespace(Option<Arc<File>>);

impl Namespace {
    pub(crate) const CURRENT: Self = Self(None);

    /// A namespace with loopback up, whose IPv6 addresses are usable at once.
    pub fn new() -> Result<Self> {
        let namespace = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context(
                "cannot make a private network namespace: run as root (or with CAP_SYS_ADMIN and CAP_NET_ADMIN)",
            )?;
            for (setting, value) in QUIET_IPV6 {
                std::fs::write(format!("/proc/sys/net/ipv6/conf/default/{setting}"), value)
                    .context("cannot set up IPv6 in a private network namespace")?;
            }
            anyhow::Ok(Self(Some(Arc::new(File::open("/proc/thread-self/ns/net")?))))
        })?;
        namespace.ip("link set lo up")?;
        Ok(namespace)
    }

    /// Runs `work` on a thread in this namespace. Sockets made there stay in it, whichever thread uses them later.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            if let Some(namespace) = &self.0 {
                setns(namespace, CloneFlags::CLONE_NEWNET).expect("whoever made a namespace may enter it");
            }
            work()
        })
    }

    /// A command that runs in this namespace and sees its interfaces under /sys. The kernel kills it when the
    /// *thread* that spawned it ends, so do not spawn a lasting one inside [`Self::enter`].
    #[allow(unsafe_code)]
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let Some(namespace) = self.0.clone() else { return Command::new(program) };
        let move_in = move || {
            setns(&namespace, CloneFlags::CLONE_NEWNET)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;
            mount(Some("testbed"), "/sys", Some("sysfs"), MsFlags::empty(), None::<&str>)?;
            Ok(set_pdeathsig(Signal::SIGKILL)?)
        };
        let mut command = Command::new(program);
        // SAFETY: the hook only makes system calls. It takes no lock, and nix keeps such short paths on the stack.
        unsafe { command.pre_exec(move_in) };
        command
    }

    /// Runs `ip` here with these space-separated arguments, and returns what it printed.
    pub fn ip(&self, arguments: &str) -> Result<String> {
        output_of(self.command("ip").args(arguments.split_whitespace()))
    }

    /// A path by which other programs can name this namespace while it lives.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_ref().expect("the testbed made it").as_raw_fd())
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
