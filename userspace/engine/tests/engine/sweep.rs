//! When the engine sweeps, how much, and who has to wait for it.

use crate::disk::Disk;
use crate::rig::{MS, Note, Rig, assert_near, reply, request, settings};
use floodway_engine::Direction::Receive;
use floodway_engine::settings::SweepPolicy;
use floodway_engine::{Rate, Reason};
use std::time::Duration;

const LIMIT: u32 = 100;
const KEEP: u32 = 10;

/// Priority 1 sweeps, and has half of what is sent even while priority 0 waits. The monitor has just looked.
fn sweeping(frames: u32) -> (Rig, Disk) {
    let mut settings = settings(2, frames, Rate::Unlimited);
    settings.backends[0].priorities[1].sweep = true;
    settings.backends[0].priorities[1].min_share = 0.5;
    settings.sweep = SweepPolicy { limit: LIMIT, keep: KEEP, ..SweepPolicy::default() };
    let mut rig = Rig::new(settings);
    rig.workers[0].tick(rig.now);
    (rig, Disk::default())
}

fn take(rig: &mut Rig, room: usize) -> Vec<Note> {
    rig.deliver_at(0, 0, Receive, room)
}

/// Offers messages of priority 1 as fast as a worker could sweep them.
fn pile_up(rig: &mut Rig, disk: &mut Disk, messages: usize) {
    for _ in 0..messages / 50 {
        rig.offer(50, request(1));
        disk.run(rig, MS);
    }
}

#[test]
fn the_monitor_sweeps_a_head_that_is_both_long_and_served_slowly() {
    let cases = [(LIMIT, 0, 0), (LIMIT + 1, 0, LIMIT + 1 - KEEP), (300, 600, 0), (300, 598, 299), (300, 100, 50)];
    for (head, taken, swept) in cases {
        let (mut rig, mut disk) = sweeping(8192);
        rig.offer((head + taken) as usize, request(1));
        take(&mut rig, taken as usize);
        disk.run(&mut rig, 90 * MS);
        assert_eq!(rig.account(1).swept, 0);
        disk.run(&mut rig, 20 * MS);
        assert_eq!((rig.account(1).swept, rig.audit()[0].held), (swept.into(), head - swept), "{head}, {taken}");
    }
}

#[test]
fn the_monitor_sweeps_a_long_tail_down_to_keep() {
    let (mut rig, mut disk) = sweeping(8192);
    for (more, held) in [(200, KEEP), (LIMIT - KEEP, LIMIT), (1, KEEP)] {
        rig.offer(more as usize, request(1));
        disk.run(&mut rig, 100 * MS);
        assert_eq!(rig.audit()[0].held, held);
    }
}

#[test]
fn the_monitor_takes_from_the_sources_that_hold_most() {
    let (mut rig, mut disk) = sweeping(8192);
    rig.offer(400, request(1));
    take(&mut rig, 400);
    (0..).zip([300, 200, 20]).for_each(|(terminal, count)| rig.offer(count, Note { terminal, ..request(1) }));
    disk.run(&mut rig, 110 * MS);
    assert_eq!(
        Vec::from_iter(rig.audit()[0].top_terminals.iter().map(|terminal_queue| terminal_queue.waiting)),
        [150, 150, 20]
    );
}

#[test]
fn a_queue_that_is_unread_for_a_second_is_swept_whole() {
    let (mut rig, mut disk) = sweeping(8192);
    disk.run(&mut rig, 2000 * MS);
    rig.offer(9, request(1));
    // The second time, they have returned into frames.
    for (before, after) in [(0, 8), (0, 7)] {
        assert_eq!(take(&mut rig, 1).len(), 1);
        disk.run(&mut rig, 950 * MS);
        assert_eq!(rig.account(1).swept, before);
        disk.run(&mut rig, 200 * MS);
        assert_eq!((rig.account(1).swept, rig.audit()[0].held), (after, 0));
    }
    assert_eq!(disk.backlog(1)[0].1.len(), 7, "the spool knows how far delivery came");
}

#[test]
fn a_backlog_of_a_hundred_pools_comes_back_whole_behind_urgent_messages() {
    let (mut rig, mut disk) = sweeping(256);
    rig.settings.backends[0].priorities[1].min_share = 0.0;
    rig.retune();
    pile_up(&mut rig, &mut disk, 25_600);
    for _ in 0..3000 {
        let urgent = rig.offer_at(0, request(0));
        assert_eq!(take(&mut rig, 50)[0], urgent);
        disk.run(&mut rig, MS);
    }
    assert_eq!((rig.account(1).delivered, disk.stored.len()), (25_600, 0));
    rig.finish();
}

#[test]
fn a_quiet_terminal_does_not_wait_behind_a_loud_ones_backlog_whoever_fills_the_pool() {
    for urgent in [0, 20] {
        let (mut rig, mut disk) = sweeping(1024);
        pile_up(&mut rig, &mut disk, 10_000);
        let mut waiting = None;
        for step in 0..1000 {
            rig.offer(urgent, request(0));
            rig.offer(5, request(1));
            if step % 20 == 19 {
                assert_eq!(waiting.replace(rig.offer_at(0, Note { terminal: 1, ..request(1) })), None, "step {step}");
            }
            take(&mut rig, 2).into_iter().for_each(|note| _ = waiting.take_if(|quiet| *quiet == note));
            disk.run(&mut rig, MS);
        }
        assert_eq!(rig.dropped(1), 0);
    }
}

#[test]
fn the_most_urgent_priority_gains_nothing_from_frames_that_a_floor_lends_to_returns() {
    let (mut rig, mut disk) = sweeping(256);
    pile_up(&mut rig, &mut disk, 10_000);
    for _ in 0..300 {
        rig.offer(20, request(1));
        let in_flight = rig.dequeue(0, 0, Receive, 16);
        // Nothing leaves toward the terminals.
        rig.offer(50, reply(0));
        rig.complete(0, in_flight.into_iter().map(|(_, frame)| frame), Ok(()));
        disk.run(&mut rig, MS);
        rig.audit();
    }
}

#[test]
fn sweeping_resumes_soon_after_the_disk_does_even_while_a_refused_batch_is_being_delivered() {
    let (mut rig, mut disk) = sweeping(2048);
    disk.refusing = true;
    rig.offer(500, request(1));
    for step in 0..300 {
        disk.refusing &= step < 20;
        rig.offer(if step < 100 { 0 } else { 20 }, request(1));
        take(&mut rig, usize::from(step >= 10));
        disk.run(&mut rig, 10 * MS);
    }
    assert_eq!(rig.dropped(1), 0);
}

#[test]
fn closing_sweeps_everything_to_a_disk_that_has_just_recovered() {
    let (mut rig, mut disk) = sweeping(2048);
    disk.refusing = true;
    rig.offer(500, request(1));
    disk.run(&mut rig, 200 * MS);
    disk.refusing = false;
    while disk.stored.is_empty() {
        disk.run(&mut rig, 10 * MS);
    }
    disk.close(&mut rig);
    assert_eq!((rig.account(1).swept, rig.dropped(1)), (500, 0));
}

#[test]
fn closing_ends_when_the_batch_that_was_returning_has_been_evicted() {
    let (mut rig, mut disk) = sweeping(2048);
    rig.offer(500, request(1));
    disk.run(&mut rig, 200 * MS);
    assert_eq!(take(&mut rig, 1).len(), 1);
    disk.evict(1);
    disk.exchange(&mut rig);
    disk.close(&mut rig);
    let account = rig.account(1);
    assert_eq!(account.swept, KEEP.into());
    assert!(account.dropped[Reason::SpoolFull as usize] > 400);
}

#[test]
fn max_age_empties_the_disk_while_nothing_is_read() {
    let (mut rig, mut disk) = sweeping(1024);
    rig.settings.backends[0].priorities[1].max_age = Some(Duration::from_secs(2));
    rig.retune();
    pile_up(&mut rig, &mut disk, 5000);
    disk.run(&mut rig, 1800 * MS);
    assert_eq!(rig.account(1).swept, 5000);
    disk.run(&mut rig, 300 * MS);
    assert_eq!((rig.account(1).dropped[Reason::Expired as usize], disk.stored.len()), (5000, 0));
}

#[test]
fn min_share_covers_a_backlog_on_a_slow_disk() {
    let (mut rig, _) = sweeping(1024);
    rig.settings.backends[0].priorities[1].min_share = 0.05;
    rig.settings.backends[0].rate = Rate::Messages(5000.0);
    rig.retune();
    let mut disk = Disk::new(1);
    disk.stall_percent = 80;
    for _ in 0..4000 {
        rig.offer(50, request(0));
        rig.offer(5, request(1));
        rig.deliver();
        disk.run(&mut rig, MS);
    }
    assert_near(rig.account(1).delivered as f64, 1000.0, 0.1);
    assert_eq!(rig.dropped(1), 0);
}

#[test]
fn quiet_terminals_may_together_have_most_of_the_pace_beside_a_backlog() {
    let (mut rig, mut disk) = sweeping(8192);
    rig.settings.sweep = SweepPolicy { limit: 500, ..SweepPolicy::default() };
    rig.retune();
    pile_up(&mut rig, &mut disk, 10_000);
    let mut terminals = (1..=100).cycle();
    let mut quiet = 0;
    for _ in 0..2000 {
        rig.offer(20, request(1));
        terminals.by_ref().take(8).for_each(|terminal| rig.offer(1, Note { terminal, ..request(1) }));
        quiet += take(&mut rig, 10).iter().filter(|note| note.terminal > 0).count();
        disk.run(&mut rig, MS);
    }
    assert_near(quiet as f64, 16_000.0, 0.02);
    assert!(rig.account(1).delivered > 19_900);
}

#[test]
fn an_interval_of_centuries_is_never_due_again() {
    let (mut rig, mut disk) = sweeping(8192);
    rig.settings.sweep.interval = Duration::from_secs(600 * 365 * 86_400);
    rig.retune();
    disk.run(&mut rig, 200 * MS);
    rig.offer(2 * LIMIT as usize, request(1));
    disk.run(&mut rig, 200 * MS);
    assert_eq!(rig.account(1).swept, 0);
}

#[test]
fn expiry_takes_many_queues_a_few_at_a_time_and_a_snapshot_still_finds_the_fullest() {
    let mut settings = settings(1, 65_536, Rate::Unlimited);
    settings.backends[0].priorities[0].max_age = Some(Duration::from_secs(1));
    let mut rig = Rig::new(settings);
    (0..20_000).for_each(|terminal| _ = rig.offer_at(0, Note { terminal, ..request(0) }));
    rig.offer(500, Note { terminal: 7, ..request(0) });
    assert!(rig.audit()[0].top_terminals[0].waiting >= 500);
    rig.now += 2000 * MS;
    rig.workers[0].tick(rig.now);
    assert!((1..=1024).contains(&rig.dropped(0)));
    rig.workers[0].each_engine(|engine, frames| while engine.sweep(frames) {});
    assert_eq!(rig.dropped(0), 20_500);
}
