//! What the log says of each fault: its likely cause, and the remedy.

use crate::control::drop_log::LogLine::{self, Info, Warning};
use crate::host::shell_quote;
use floodway_engine::PassReason;

pub(super) fn nic_drops(name: &str) -> LogLine {
    Warning(format!(
        "{name:?}: the NIC is dropping frames of any priority, as it runs out of buffers; deepen its ring \
         (`ethtool -g {}` shows the limit), or add queues and workers",
        shell_quote(name)
    ))
}

pub(super) fn nic_drops_over(name: &str, lost: u64) -> LogLine {
    Info(format!("{name:?}: the NIC has stopped dropping frames, after {lost}"))
}

pub(super) fn all_passed(name: &str, why: PassReason) -> LogLine {
    let advice = match why {
        PassReason::Fragment | PassReason::Oversize => {
            "its frames are too long for the way out, or are jumbo frames, which need Linux 6.6; check the backend's MTU"
        }
        PassReason::Stranger => "its senders are outside `terminals.from`; add their networks there",
        PassReason::Multicast => "it is broadcast or multicast; have the terminals send to the backend's own address",
        PassReason::Host => {
            "it is sent to this host's own MAC address, the way that a cloud network or a router delivers it, and a \
             bridge cannot work there; if the service runs on this host, give its backend `local = true`"
        }
        PassReason::NoWorker => "a worker hangs or a queue has no socket; check that the workers' CPUs are free",
        PassReason::OtherPort => {
            "the bridge does not know its destination to be behind the backend's interface; check \
             `backend.interface` against `bridge fdb show`"
        }
    };
    Warning(format!("{name:?}: all traffic for the backends passes unranked ({}), as {advice}", why.name()))
}

pub(super) fn all_passed_over(name: &str, has_ranked: bool) -> LogLine {
    let outcome = if has_ranked { "is being ranked" } else { "that passed unranked has stopped" };
    Info(format!("{name:?}: traffic for the backends {outcome}"))
}

pub(super) fn unseen(name: &str) -> LogLine {
    Warning(format!(
        "{name:?}: traffic for the backends reaches the kernel unseen by XDP, and is not ranked; it probably arrives \
         on another device, like a virtual function, a device below this one or the source of a tc redirect; name \
         that device in `terminals.interface`, or take it out of the path"
    ))
}

pub(super) fn unseen_over(name: &str) -> LogLine {
    Info(format!("{name:?}: no more traffic for the backends goes unseen by XDP"))
}

pub(super) fn cannot_count(name: &str, error: &std::io::Error) -> LogLine {
    Warning(format!(
        "cannot open a packet socket on {name:?}: {error}; traffic that XDP does not see will go unnoticed; add \
         AF_PACKET to any RestrictAddressFamilies"
    ))
}
