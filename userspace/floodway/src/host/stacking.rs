//! Refuses the stacked interfaces whose traffic XDP would not see, or not always.

use super::{HostProblem, Link, problem, shell_quote};
use netlink_packet_route::link::BondMode;

/// A VLAN device, a macvlan or a bridge is fine: generic XDP sees its frames.
pub(super) fn check_stacking(all: &[Link], link: &Link) -> Result<(), HostProblem> {
    let name = &link.name;
    let controller = all.iter().find(|other| Some(other.index) == link.controller);
    if let Some(bond) = controller.filter(|controller| controller.bond.is_some()) {
        let cause = format!("{name:?} is a member of the bond {:?}, whose other members would go unranked", bond.name);
        return problem(cause, format!("name {:?} in the config instead", bond.name));
    }
    if link.is_team {
        return problem(format!("{name:?} is a team device, which floodway cannot follow"), "use a bond in its place");
    }
    match link.bond {
        None | Some(BondMode::ActiveBackup | BondMode::Ieee8023Ad | BondMode::BalanceXor | BondMode::BalanceRr) => {
            Ok(())
        }
        // These copy or readdress what they send, and floodway sends past the bond.
        Some(mode) => problem(
            format!("the bond {name:?} is in the mode {mode}, which steered messages would skip"),
            format!(
                "use active-backup or 802.3ad; without its members, run: ip link set {} type bond mode active-backup",
                shell_quote(name)
            ),
        ),
    }
}
