//! When the transport lets its worker sleep, which a caller of `Worker::poll` does not see.

use super::*;
use crate::Config;
use crate::memory;
use af_xdp::RingSizes;
use floodway_engine::{Envelope, Layout, NO_LINK};

const RING: u32 = 64;

#[test]
fn at_the_limit_the_worker_stays_awake_until_it_has_had_a_round_with_room() {
    let config = Config::parse(
        "terminals = { interface = 'in', from = 'any' }\npool = { frames = 4096 }\n\
         backend = [{ name = 'sink', udp_ports = [514], interface = 'out', rate = 'unlimited' }]\n\
         priority = [{ name = 'urgent' }, { name = 'bulk' }]",
    )
    .unwrap();
    let layout = Layout::single(&config.settings, RING);
    // SAFETY: there is no other pool.
    let (umem, mut pipelines) =
        unsafe { memory::pipelines(&config.settings, &layout, &Arc::new(config.rules.compile())) }.unwrap();
    let pipeline = &mut pipelines[0];
    let (socket, mut nic) = Socket::in_memory(&umem, RingSizes { receive: RING, transmit: IN_FLIGHT }, true).unwrap();
    let config = XskConfig {
        id: 0,
        interface: 0,
        ring: RING,
        driver_frames: 0,
        takes_jumbo: false,
        may_busy_poll: false,
        polls_to_send: false,
        arriving: Direction::Receive,
        backends: (0..1).collect(),
        carrier: Arc::new(Carrier { up: true.into(), megabits: 10.into(), ..Carrier::default() }),
        xdp_queue: None,
        mac_samples: None,
    };
    let mut transport = XskTransport::new(socket, config, umem.frames());
    transport.tick(pipeline);

    let envelope = Envelope { from: "192.0.2.1:9".parse().unwrap(), to: "192.0.2.2:514".parse().unwrap(), dscp: 0 };
    let mut frame = Vec::new();
    envelope.wrap(&NO_LINK, 0, b"message", &mut frame);
    while nic.receive(&frame) {}
    transport.receive(pipeline, 1);
    let mut batch = Vec::new();
    pipeline.dequeue(0, Direction::Receive, transport.room(), 1, &mut batch);
    transport.send(pipeline, &mut batch);
    assert_eq!(nic.transmit(u32::MAX, |_, _| {}), 32);

    transport.flush(pipeline);
    assert_eq!((transport.room(), transport.wakeup()), (0, Wakeup::Now));
    nic.complete();
    transport.flush(pipeline);
    assert_eq!((transport.room(), transport.wakeup()), (32, Wakeup::Now));
    transport.flush(pipeline);
    assert_eq!(transport.wakeup(), Wakeup::OnEvent);
}
