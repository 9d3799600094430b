//! What a stopping gateway asks of a worker.

use super::{RunState, Worker};
use floodway_engine::{Direction, Engine};

impl Worker {
    /// Whether `holds` is true of every engine. A broken worker is not waited for.
    pub(crate) fn all_engines(&mut self, holds: impl Fn(&Engine) -> bool) -> bool {
        let mut all = true;
        self.pipeline.each_engine(|engine, _| all &= holds(engine));
        all || self.state == RunState::Broken
    }

    /// For each engine that has not swept everything, whether its backend would take the rest.
    pub(crate) fn could_deliver_unswept(&mut self) -> Vec<bool> {
        let statuses = self.statuses();
        let mut answers = Vec::new();
        for path in self.transports.paths.clone().into_iter().filter(|path| path.direction == Direction::Receive) {
            let Some((engine, _)) = self.pipeline.engine(path.backend) else { continue };
            if engine.is_refused() || !engine.has_swept() {
                let has_link = !path.is_xsk() || self.transports.room(path) > 0;
                let status = statuses[path.backend].as_ref();
                let is_up = status.is_some_and(|status| status.down.is_none() && status.unreachable.is_empty());
                answers.push(has_link && is_up && !engine.is_paused());
            }
        }
        answers
    }

    /// Whether nothing is on its way to an engine.
    pub(crate) fn is_quiet(&mut self) -> bool {
        self.state == RunState::Broken || (self.receive() == 0 && self.pipeline.handed_off() == 0)
    }

    pub(crate) fn has_delivered(&mut self) -> bool {
        let has_unconfirmed = self.transports.egresses.iter().flatten().any(|egress| egress.has_unconfirmed());
        let is_waiting = has_unconfirmed && self.state != RunState::Broken;
        self.is_quiet() && self.all_engines(Engine::has_delivered) && !is_waiting
    }

    /// Takes back what is not delivered, and lets nothing more in or out but by AF_XDP.
    pub(crate) fn recall(&mut self) {
        self.pipeline.close_reassembly(self.now);
        for egress in self.transports.egresses.iter_mut().flatten() {
            egress.recall(&mut self.pipeline);
        }
        if let Some(udp) = &mut self.transports.udp {
            udp.close(&mut self.pipeline, self.now);
        }
    }
}
