//! A worker that panics, which takes reaching into a running gateway.

use super::*;
use crate::memory::Pipeline;
use crate::transport::{BackendStatus, Egress, Transport};
use floodway_engine::Message;
use floodway_testbed::{LinkOptions, Load, Sink, TO_BACKEND, TO_TERMINALS, Testbed, TrafficClass, wait_until};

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

impl Egress for Broken {
    fn transport(&mut self) -> Option<&mut dyn Transport> {
        Some(self)
    }

    fn status(&mut self, _: u64) -> BackendStatus {
        BackendStatus::default()
    }
}

impl Transport for Broken {
    fn receive(&mut self, _: &mut Pipeline, _: u64) -> u32 {
        panic!("this transport is broken")
    }

    fn room(&self) -> usize {
        0
    }

    fn send(&mut self, _: &mut Pipeline, _: &mut Vec<Message>) {}

    fn flush(&mut self, _: &mut Pipeline) {}
}

#[test]
fn a_worker_s_panic_costs_no_other_its_backlog_nor_itself_if_it_can_go_on() -> anyhow::Result<()> {
    for keeps_panicking in [false, true] {
        let link = LinkOptions { queues: 2, ..LinkOptions::default() };
        let testbed = Testbed::with_links(link, link)?;
        let spool = tempfile::tempdir()?;
        let gateway = start(&testbed, spool.path())?;
        let sink = Sink::start(&testbed.backend)?;
        ["514", "515"].into_iter().try_for_each(|backend| gateway.control().set_paused(Some(backend), true))?;
        let classes = [0, 1].map(|id| TrafficClass { port: 514 + u16::from(id), ..TrafficClass::new(id, "line") });
        Load { rate: Some(20_000), count: 400, ..Load::new(classes) }.run(&testbed.terminals)?;
        let offered = |stats: Stats| stats.backends.iter().map(|it| it.priorities[0].receive.offered).sum::<u64>();
        wait_until("the messages", || gateway.control().stats().is_ok_and(|stats| offered(stats) == 400))?;
        gateway.running.as_ref().expect("it runs").workers.send(0, move |worker| {
            assert!(keeps_panicking, "this command panics");
            worker.replace_egress(0, Box::new(Broken));
        });
        assert_eq!(gateway.wait().unwrap_err().to_string(), "worker 0 panicked");

        let _gateway = start(&testbed, spool.path())?;
        let expected = [if keeps_panicking { 0 } else { 200 }, 200];
        wait_until("the backlogs", || sink.received(0) >= expected[0] && sink.received(1) == expected[1])?;
    }
    Ok(())
}
