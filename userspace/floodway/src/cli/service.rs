//! What `floodway run` tells systemd. Under any other parent all of this does nothing.

use floodway::Control;
use sd_notify::NotifyState;

fn tell(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot reach the service manager: {error}");
    }
}

/// Says that traffic is being steered, and from then on feeds the watchdog whenever every worker has answered.
pub fn ready(control: Control) {
    tell(NotifyState::Ready);
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(limit / 4);
            // A worker answers between two rounds of its loop.
            match control.stats() {
                Ok(_) => tell(NotifyState::Watchdog),
                Err(error) => tracing::warn!("the watchdog goes unfed: {error}"),
            }
        }
    });
}

pub fn stopping() {
    tell(NotifyState::Stopping);
}
