//! Backlogs on a real disk, through pauses, restarts, crashes and damage.

use crate::*;
use floodway_testbed::{BACKEND, STAMP_SIZE, output_of};
use nix::sys::signal::Signal;
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use std::collections::HashSet;
use std::net::UdpSocket;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

const POOL: u64 = 2048;
const SIZE: usize = 200;
/// The most messages of that size in a batch.
const BATCH: u64 = (floodway_engine::batch::BATCH_BYTES / (SIZE + 42 + 12)) as u64;

fn sweeping(spool: &Path, rate: &str) -> String {
    config(rate, &format!("sweep = true\n[pool]\nframes = {POOL}\n[sweep]\ndirectory = {spool:?}"))
}

fn logs(id: u8) -> TrafficClass {
    TrafficClass { size: SIZE, terminals: 3, ..TrafficClass::new(id, "quiet") }
}

impl Rig {
    /// A paused gateway with `count` messages on disk.
    fn with_backlog(rate: &str, count: u64) -> Result<(Self, TempDir)> {
        let spool = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
        let rig = Self::new(&sweeping(spool.path(), rate))?;
        rig.gateway.run(&["pause"])?;
        rig.spool(BULK, count)?;
        Ok((rig, spool))
    }

    /// Slowly enough for the sweep's buffers to ride out a sync of a second.
    fn spool(&self, id: u8, count: u64) -> Result<()> {
        let before = self.gateway.account()?.receive("bulk").swept;
        self.send(load([logs(id)], 50_000, count))?;
        self.gateway
            .account_when(|account| account.receive("bulk").swept == before + count && account.is_at_rest())
            .map(drop)
    }

    fn end(&mut self, signal: Signal) -> Result<()> {
        self.gateway.process.signal(signal)?;
        assert_eq!(self.gateway.process.wait()?.success(), signal == Signal::SIGTERM, "{}", self.gateway.process.log());
        Ok(())
    }

    fn restart(&mut self, config: &str) -> Result<()> {
        self.gateway = GatewayProcess::start(FLOODWAY, &self.testbed.gateway, config)?;
        Ok(())
    }

    fn drained(&self) -> Result<StatsSnapshot> {
        let account =
            self.gateway.account_when(|account| account.sum(|flow| flow.swept) == 0 && account.is_at_rest())?;
        self.sink.wait_for_silence().map(|()| account)
    }

    fn peak_memory(&self) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.gateway.process.id()))?;
        Ok(status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>()? << 10)
    }
}

fn segments(spool: &Path) -> Result<Vec<PathBuf>> {
    let found = output_of(std::process::Command::new("find").arg(spool).args(["-type", "f", "-size", "+20k"]))?;
    let mut files: Vec<PathBuf> = found.lines().map(Into::into).collect();
    files.sort();
    Ok(files)
}

#[test]
fn a_backlog_of_a_hundred_pools_returns_whole_and_holds_up_nobody() -> Result<()> {
    let memory_without_backlog = Rig::with_backlog("1000/s", 1)?.0.peak_memory()?;
    let (rig, spool) = Rig::with_backlog("1000/s", 100 * POOL)?;
    assert!(rig.gateway.run(&["stats"])?.contains("backlog on disk: 204800 messages"));
    rig.gateway.run(&["resume"])?;
    // At this rate the backlog would take minutes.
    rig.send(load(
        [urgent(), TrafficClass { first_terminal: [198, 18, 0, 1].into(), ..TrafficClass::new(2, "quiet") }],
        400,
        200,
    ))?;
    floodway_testbed::wait_until("the others to overtake", || rig.sink.received(URGENT) + rig.sink.received(2) == 200)?;
    rig.gateway.run(&["rate", "200k/s"])?;
    rig.drained()?;
    let growth = rig.peak_memory()?.saturating_sub(memory_without_backlog);
    assert!(growth < 16 << 20, "{growth}");
    floodway_testbed::wait_until("the space to be given back", || {
        segments(spool.path()).is_ok_and(|left| left.is_empty())
    })?;
    let (_, received) = rig.reconcile(100 * POOL + 200)?;
    assert_eq!(received.class(BULK).received, 100 * POOL);
    Ok(())
}

#[test]
fn sigterm_repeats_and_loses_nothing_whatever_the_next_config() -> Result<()> {
    let (mut rig, spool) = Rig::with_backlog("5000/s", 20_000)?;
    rig.gateway.run(&["resume"])?;
    rig.send(load([logs(2)], 100_000, 500))?;
    rig.sink.wait_for(1500)?;
    rig.end(Signal::SIGTERM)?;

    // Neither a config that no longer sweeps the priority nor one that has renamed it costs its messages.
    let text = sweeping(spool.path(), "5000/s");
    for other in [text.replace("sweep = true", ""), text.replace("\"bulk\"", "\"other\"")] {
        rig.restart(&other)?;
        rig.end(Signal::SIGTERM)?;
        assert!(
            rig.gateway.process.log().contains("\"bulk\" messages for \"collector\", which this config does not sweep")
        );
    }

    let reordered =
        text.replace("[[priority]]\nname = \"urgent\"\n", "") + "[[priority]]\nname = 'urgent'\n[workers]\ncpus = [0]";
    rig.restart(&format!(
        "default_priority = 'bulk'\n{}",
        reordered.replace(&format!("frames = {POOL}"), "frames = 9000")
    ))?;
    rig.send(load([TrafficClass { first_terminal: [198, 18, 0, 1].into(), ..logs(3) }], 100_000, 10))?;
    rig.gateway.run(&["rate", "100k/s"])?;
    rig.drained()?;
    let received = rig.sink.finish()?;
    assert_eq!([BULK, 2, 3].map(|id| received.class(id).received), [20_000, 500, 10]);
    assert_eq!(received.all().faults(), 0);
    assert!(
        received.class(3).first() > received.class(2).last()
            && received.class(2).first() > received.class(BULK).first()
    );
    Ok(())
}

#[test]
fn kills_lose_nothing_swept_and_repeat_a_batch_at_most() -> Result<()> {
    let spool = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
    let mut random = fastrand::Rng::with_seed(5);
    let text = sweeping(spool.path(), "20k/s").replace("[sweep]", "[sweep]\ninterval = '5ms'\nlimit = 256\nkeep = 16");
    let testbed = Testbed::new()?;
    let tap = testbed.backend.namespace.enter(|| UdpSocket::bind("0.0.0.0:514"))?;
    setsockopt(&tap, RcvBufForce, &(64 << 20))?;
    tap.set_read_timeout(Some(Duration::from_millis(20)))?;
    let mut seen = HashSet::new();
    let mut owed = HashSet::new();
    let mut kills_with_backlog = 0;
    let kills = floodway_testbed::setting("FLOODWAY_RESTARTS", 30)?.min(u8::MAX.into()) as u8;
    for kill in 0..=kills {
        let mut gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &text)?;
        let mut shown = Default::default();
        if kill < kills {
            let flood = Load { to: Some(BACKEND), ..load([logs(kill)], 60_000, random.u64(500..3000)) };
            flood.run(&testbed.terminals)?;
            std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
            shown = gateway.account()?.receive("bulk");
            kills_with_backlog += u32::from(shown.swept > 0);
        } else {
            gateway.run(&["rate", "100k/s"])?;
            gateway.account_when(|account| account.receive("bulk").swept == 0 && account.is_at_rest())?;
        }
        gateway.process.signal(Signal::SIGKILL)?;
        gateway.process.wait()?;

        // A message's stamp tells it from all others.
        let stamp = |message: &[u8]| message[message.len() - STAMP_SIZE..].to_vec();
        let mut buffer = [0; SIZE];
        let mut arrived = HashSet::new();
        let mut repeated = 0;
        while tap.recv(&mut buffer).is_ok() {
            assert!(arrived.insert(stamp(&buffer)), "kill {kill}: a message came twice in one run");
            repeated += u64::from(!seen.insert(stamp(&buffer)));
        }
        assert!(repeated <= BATCH, "kill {kill}: {repeated} messages came again");
        let queues = floodway_spool::list(spool.path())?;
        let on_disk: HashSet<_> =
            queues.iter().flat_map(|queue| queue.records()).flatten().map(|record| stamp(&record.bytes)).collect();
        assert!(arrived.union(&on_disk).count() as u64 >= shown.delivered + shown.swept, "kill {kill}: {shown:?}");
        assert!(owed.iter().all(|message| seen.contains(message) || on_disk.contains(message)), "kill {kill}");
        owed = on_disk;
    }
    assert!(owed.is_subset(&seen));
    assert!(kills_with_backlog > u32::from(kills) / 3, "{kills_with_backlog}");
    Ok(())
}

#[test]
fn damage_costs_only_the_batches_that_it_touches() -> Result<()> {
    let (mut rig, spool) = Rig::with_backlog("100k/s", 20_000)?;
    rig.end(Signal::SIGKILL)?;
    let segment = segments(spool.path())?.remove(0);
    let mut bytes = std::fs::read(&segment)?;
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    std::fs::write(&segment, &bytes[..bytes.len() - 100])?;

    rig.restart(&sweeping(spool.path(), "100k/s"))?;
    let account = rig.drained()?;
    let lost = account.dropped("bulk", "spool_damaged");
    assert!((1..=2 * BATCH).contains(&lost), "{lost}");
    assert!(rig.gateway.process.log().contains(segment.file_name().unwrap().to_str().unwrap()));
    let received = rig.sink.finish()?.all();
    assert_eq!((received.received + lost, received.faults()), (20_000, 0));
    Ok(())
}

#[test]
fn discard_and_max_age_reach_the_disk() -> Result<()> {
    let (mut rig, spool) = Rig::with_backlog("100k/s", 5000)?;
    assert_eq!(rig.gateway.run(&["discard", "bulk"])?, "5000 messages discarded\n");
    rig.spool(2, 3000)?;
    rig.end(Signal::SIGTERM)?;
    rig.restart(&sweeping(spool.path(), "100k/s").replace("sweep = true", "sweep = true\nmax_age = '500ms'"))?;
    assert_eq!(rig.drained()?.dropped("bulk", "expired"), 3000);
    assert_eq!(rig.sink.total(), 0);
    Ok(())
}

/// A small ext4 in a mount namespace of this thread's own, which its children share and which ends with them.
fn small_disk(folder: &Path) -> Result<PathBuf> {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)?;
    let script = "mount --make-rprivate / && truncate -s 24M image && mkfs.ext4 -qm0 image && mkdir disk && mount -o loop image disk";
    output_of(std::process::Command::new("sh").args(["-c", script]).current_dir(folder))?;
    Ok(folder.join("disk"))
}

#[test]
fn a_full_or_stalled_disk_is_ordinary_inhibit_and_mends_by_itself() -> Result<()> {
    let folder = TempDir::new()?;
    let test = |folder: &Path| -> Result<()> {
        let disk = small_disk(folder)?;
        // The freeze ends by itself, so that a failing test leaves nothing stuck.
        let faults = [
            ("fallocate -l 30M ballast; head -c 30M /dev/zero >>ballast; true", "rm ballast"),
            ("fsfreeze -f .; (sleep 15; fsfreeze -u .) >/dev/null 2>&1 &", "fsfreeze -u . || true"),
        ];
        for (fault, repair) in faults {
            let shell = |script: &str| {
                output_of(std::process::Command::new("sh").args(["-c", &format!("{script}\n")]).current_dir(&disk))
            };
            let rig = Rig::new(&sweeping(&disk.join("spool"), "100k/s"))?;
            rig.gateway.run(&["rate", "2000/s"])?;
            shell(fault)?;
            let sent = rig.send(load([urgent(), TrafficClass { weight: 99, ..logs(BULK) }], 50_000, 100_000))?;
            let account =
                rig.gateway.account_when(|account| account.receive("urgent").delivered == sent.class(URGENT))?;
            assert!(account.dropped("bulk", "inhibited") > 0);
            floodway_testbed::wait_until("the warning", || rig.gateway.process.log().contains("ERROR"))?;
            shell(repair)?;
            rig.gateway.run(&["rate", "100k/s"])?;
            rig.drained()?;
            assert_eq!(rig.gateway.process.log().matches("ERROR").count(), 1, "{}", rig.gateway.process.log());
            rig.gateway.run(&["pause"])?;
            rig.spool(2, 10_000)?;
            rig.gateway.run(&["resume"])?;
            rig.drained()?;
            assert_eq!(rig.reconcile(110_000)?.1.class(2).received, 10_000);
        }
        Ok(())
    };
    std::thread::scope(|scope| scope.spawn(|| test(folder.path())).join().unwrap())
}
