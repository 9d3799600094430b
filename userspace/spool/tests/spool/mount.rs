//! A small ext4 filesystem in a private mount namespace. It needs root.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sched::{CloneFlags, unshare};

use crate::{log, rig};

fn run(program: &str, options: &[&str], paths: &[&Path]) {
    let output = Command::new(program).args(options).args(paths).output().expect(program);
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Mounted for this thread and those that it starts.
pub struct Disk {
    home: tempfile::TempDir,
    pub root: PathBuf,
    pub spool: PathBuf,
}

impl Disk {
    pub fn new() -> Self {
        log::subscribe();
        unshare(CloneFlags::CLONE_NEWNS).expect("a mount namespace needs root");
        run("mount", &["--make-rprivate", "/"], &[]);
        let home = tempfile::tempdir().unwrap();
        let image = home.path().join("image");
        let root = home.path().join("root");
        File::create(&image).unwrap().set_len(16 << 20).unwrap();
        fs::create_dir(&root).unwrap();
        run("mkfs.ext4", &["-q", "-m0", "-b4096"], &[&image]);
        let disk = Self { home, spool: root.join("var/spool"), root };
        disk.mount();
        disk
    }

    fn mount(&self) {
        run("mount", &["-o", "loop"], &[&self.home.path().join("image"), &self.root]);
    }

    /// Takes `ro` or `rw`.
    pub fn set_access(&self, access: &str) {
        // Another test's child may share one of our descriptors between its fork and its exec.
        let mut mount = Command::new("mount");
        mount.args(["-o", &format!("remount,{access}")]).arg(&self.root);
        rig::eventually("remounted", || mount.output().unwrap().status.success());
    }

    /// No signal ends a process that waits on a frozen filesystem, so the thaw is left to another, with a time limit.
    pub fn freeze(&self) -> Frozen {
        run("fsfreeze", &["-f"], &[&self.root]);
        let mut thaw = Command::new("sh");
        thaw.args(["-c", r#"timeout 60 cat; fsfreeze -u "$0""#]).arg(&self.root);
        Frozen(thaw.stdin(Stdio::piped()).process_group(0).spawn().unwrap())
    }

    /// Stops the filesystem dead, dropping whatever has not reached the device.
    #[allow(unsafe_code)]
    pub fn cut_power(&self) {
        const NO_LOG_FLUSH: u32 = 2;
        nix::ioctl_read!(shutdown, b'X', 125, u32);
        let root = File::open(&self.root).unwrap();
        let mut flags = NO_LOG_FLUSH;
        // SAFETY: the descriptor is open, and the call reads one `u32`, which outlives it.
        unsafe { shutdown(root.as_raw_fd(), &mut flags) }.unwrap();
    }

    pub fn remount(&self) {
        // Another test's child may share one of our descriptors between its fork and its exec.
        rig::eventually("unmounted", || Command::new("umount").arg(&self.root).output().unwrap().status.success());
        self.mount();
    }

    /// How many lines about this spool hold the words.
    pub fn logged(&self, words: &str) -> usize {
        log::count(&self.spool, words)
    }
}

pub struct Frozen(Child);

impl Drop for Frozen {
    fn drop(&mut self) {
        // This closes the child's input first.
        let _ = self.0.wait();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("-l").arg(&self.root).output();
    }
}
