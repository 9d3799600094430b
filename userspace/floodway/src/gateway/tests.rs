//! What takes a hand inside a running gateway: a worker that panics, and a NIC that is faster than a worker.

use super::line::Line;
use super::*;
use crate::memory::Core;
use floodway_engine::{BATCH, Direction, Envelope, Memory, Message, NO_LINK};
use floodway_testbed::{Class, Link, Load, Sink, TO_BACKEND, TO_TERMINALS, Testbed, wait_until};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Two workers, each the owner of one backend.
fn start(testbed: &Testbed, spool: &std::path::Path) -> Result<Gateway> {
    let backend =
        |port: u16| format!("{{ name = '{port}', udp_ports = [{port}], interface = '{TO_BACKEND}', rate = '50k/s' }}");
    let config = Config::parse(&format!(
        "terminals = {{ interface = '{TO_TERMINALS}', from = 'any' }}\nworkers = {{ cpus = [0, 1] }}\n\
         backend = [{}, {}]\npriority = [{{ name = 'all', sweep = true }}]\nsweep = {{ directory = {spool:?} }}",
        backend(514),
        backend(515)
    ))?;
    testbed.gateway.enter(|| Gateway::start(Config { socket: None, ..config }))
}

/// Panics whenever it is asked to receive.
struct Broken;

impl Line for Broken {
    fn receive(&mut self, _: &mut Core, _: u64) -> u32 {
        panic!("this line is broken")
    }

    fn carries(&self, _: usize, _: Direction) -> bool {
        false
    }

    fn room(&mut self, _: u64) -> usize {
        0
    }

    fn send(&mut self, _: &mut Core, _: &mut Vec<Message>) {}

    fn flush(&mut self, _: &mut Core) {}
}

#[test]
fn a_worker_s_panic_costs_no_other_its_backlog_nor_itself_if_it_can_go_on() -> anyhow::Result<()> {
    for keeps_panicking in [false, true] {
        let link = Link { queues: 2, ..Link::default() };
        let testbed = Testbed::with_links(link, link)?;
        let spool = tempfile::tempdir()?;
        let gateway = start(&testbed, spool.path())?;
        let sink = Sink::start(&testbed.backend)?;
        ["514", "515"].into_iter().try_for_each(|backend| gateway.control().set_paused(Some(backend), true))?;
        let classes = [0, 1].map(|id| Class { port: 514 + u16::from(id), ..Class::new(id, "line") });
        Load { rate: Some(20_000), count: 400, ..Load::new(classes) }.run(&testbed.terminals)?;
        let offered = |stats: Stats| stats.backends.iter().map(|it| it.priorities[0].receive.offered).sum::<u64>();
        wait_until("the messages", || gateway.control().stats().is_ok_and(|stats| offered(stats) == 400))?;
        gateway.running.as_ref().expect("it runs").crew.tell(0, move |worker| {
            assert!(keeps_panicking, "this order panics");
            worker.plug(None, vec![Box::new(Broken)]);
        });
        assert_eq!(gateway.wait().unwrap_err().to_string(), "worker 0 panicked");

        let _gateway = start(&testbed, spool.path())?;
        let expected = [if keeps_panicking { 0 } else { 200 }, 200];
        wait_until("the backlogs", || sink.received(0) >= expected[0] && sink.received(1) == expected[1])?;
    }
    Ok(())
}

/// Always has a full ring of messages, and takes whatever it is sent.
struct FastNic {
    frame: Vec<u8>,
    batch: Vec<Message>,
    /// Messages received and sent.
    counts: Arc<[AtomicU64; 2]>,
}

impl Line for FastNic {
    fn port(&self) -> Option<usize> {
        Some(1)
    }

    fn receive(&mut self, core: &mut Core, now: u64) -> u32 {
        if self.counts[0].load(Relaxed) >= 5_000_000 {
            return 0;
        }
        for _ in 0..BATCH {
            for _ in 0..BATCH {
                let frame = core.frames.take().expect("the reserve of the rings is idle");
                self.batch.push(core.frames.memory.write(frame, &self.frame));
            }
            core.receive(Direction::Receive, &mut self.batch, now);
        }
        self.counts[0].fetch_add((BATCH * BATCH) as u64, Relaxed);
        (BATCH * BATCH) as u32
    }

    fn carries(&self, _: usize, direction: Direction) -> bool {
        direction == Direction::Receive
    }

    fn room(&mut self, _: u64) -> usize {
        BATCH
    }

    fn send(&mut self, core: &mut Core, messages: &mut Vec<Message>) {
        self.counts[1].fetch_add(messages.len() as u64, Relaxed);
        core.complete_all(messages.drain(..).map(|message| message.frame), Ok(()));
    }

    fn flush(&mut self, _: &mut Core) {}
}

#[test]
fn a_nic_that_outruns_the_worker_leaves_it_time_to_send() -> anyhow::Result<()> {
    let testbed = Testbed::new()?;
    let config = Config::parse(&format!(
        "terminals = {{ interface = '{TO_TERMINALS}', from = 'any' }}\npriority = [{{ name = 'all' }}]\n\
         backend = [{{ name = 'sink', udp_ports = [514], interface = '{TO_BACKEND}', rate = 'unlimited' }}]"
    ))?;
    let gateway = testbed.gateway.enter(|| Gateway::start(Config { socket: None, ..config }))?;
    let mut frame = Vec::new();
    let counts = Arc::<[AtomicU64; 2]>::default();
    Envelope { from: "192.0.2.1:9".parse()?, to: "192.0.2.2:514".parse()?, dscp: 0 }
        .wrap(&NO_LINK, 0, b"x", &mut frame);
    let nic = FastNic { frame, batch: Vec::new(), counts: counts.clone() };
    gateway.running.as_ref().expect("it runs").crew.tell(0, |worker| {
        worker.unplug(1);
        worker.plug(Some(1), vec![Box::new(nic)]);
    });
    wait_until("the flood", || counts[0].load(Relaxed) >= 5_000_000)?;
    // One batch for each ring would be a 64th.
    let sent = counts[1].load(Relaxed);
    assert!(sent >= 5_000_000 / 16, "{sent}");
    Ok(())
}
