//! A spool that is lost, full, frozen or read-only.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::*;
use nix::sys::signal::Signal;
use std::path::Path;

#[test]
fn a_deleted_spool_is_counted_as_lost_and_new_messages_go_to_new_files() -> Result<()> {
    for victims in ["spool", "spool/*/*.seg"] {
        let mut rig = Rig::bridged("50000/s")?;
        let _listener = rig.listen(514)?;
        rig.pile_up(1, BACKEND, 1000)?;
        // A batch that was read ahead is in memory, and is counted as lost all the same.
        on_disk(rig.spool.parent().expect("it is in a folder"), &format!("rm -r {victims}"))?;
        rig.send(2, BACKEND, 20_000)?;
        pause(2500);
        let account = rig.gateway.account()?;
        let log = rig.gateway.process.log();
        rig.stop()?;
        rig.restart()?;
        rig.assert_whole(2, 20_000)?;
        assert_eq!((account.dropped("bulk", "spool_damaged"), rig.service.received(1)), (1000, 0));
        assert!(log.contains("1000 messages are lost"), "{log}");
    }
    Ok(())
}

fn on(disk: &Path, rate: &str) -> Result<Rig> {
    let text = config(&bridged(rate), Some(&disk.join("spool")), "[pool]\nframes = 65536");
    Rig::start(Testbed::new()?, |_| text)
}

/// Sends far more than the pace lets out, and stops the gateway.
fn stop_with_backlog(rig: &mut Rig) -> Result<()> {
    rig.send(1, BACKEND, 20_000)?;
    rig.gateway.account_when(|account| account.receive("bulk").offered == 20_000)?;
    rig.gateway.process.signal(Signal::SIGTERM)?;
    rig.assert_whole(1, 20_000)?;
    rig.wait_for_log("was offered 20000: 20000 delivered, 0 in the spool, 0 dropped, 0 left undelivered")
}

#[test]
fn at_a_stop_the_backend_gets_what_a_full_disk_refuses() -> Result<()> {
    with_disk(|disk| {
        let mut rig = on(disk, "5000/s")?;
        let _listener = rig.listen(514)?;
        on_disk(disk, "fallocate -l 30M ballast || true; head -c 30M /dev/zero >>ballast || true")?;
        stop_with_backlog(&mut rig)
    })
}

#[test]
fn at_a_stop_the_backend_gets_what_a_frozen_disk_holds_up_and_gets_it_once() -> Result<()> {
    with_disk(|disk| {
        let mut rig = on(disk, "5000/s")?;
        let _listener = rig.listen(514)?;
        let frozen = Frozen::new(disk)?;
        stop_with_backlog(&mut rig)?;
        drop(frozen);
        rig.gateway.process.wait()?;
        rig.restart()?;
        rig.send(2, BACKEND, 100)?;
        rig.assert_whole(2, 100)?;
        rig.assert_whole(1, 20_000)
    })
}

#[test]
fn a_read_only_spool_keeps_nothing_from_being_steered() -> Result<()> {
    with_disk(|disk| {
        // The gateway has a mount namespace of its own, so it is the file system that must change.
        on_disk(disk, "mount -o remount,ro .")?;
        let rig = on(disk, "50000/s")?;
        let _listener = rig.listen(514)?;
        rig.send(1, BACKEND, 1000)?;
        rig.assert_whole(1, 1000)?;
        rig.wait_for_log("sweeping waits")
    })
}

#[test]
fn at_a_stop_urgent_messages_still_make_room_in_a_spool_that_bulk_has_filled() -> Result<()> {
    let text = |spool: &Path| {
        let text = config("local = true", Some(spool), "[pool]\nframes = 65536");
        let text = text.replace("[sweep]", "[sweep]\nmax_size = '16 MiB'\ninterval = '1h'");
        text.replace("name = \"urgent\"\n", "name = 'urgent'\nsweep = true\n")
    };
    let mut rig = Rig::start(Testbed::without_bridge()?, text)?;
    let send = |id, count| {
        load([TrafficClass { size: 1200, ..class(id) }], GATEWAY, 40_000, count).run(&rig.testbed.terminals)
    };
    send(1, 32_000)?;
    rig.wait_for_log("has reached sweep.max_size")?;
    send(URGENT, 1000)?;
    rig.gateway.account_when(|account| account.receive("urgent").offered == 1000)?;
    rig.stop()?;
    let _listener = rig.listen(514)?;
    rig.restart()?;
    rig.assert_whole(URGENT, 1000)
}
