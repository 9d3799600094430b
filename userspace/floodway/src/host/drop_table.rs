//! Which of a driver's counters are frames that its NIC lost for lack of buffers.
//!
//! The link's `rx_dropped` is never among them. The kernel adds unhandled protocols to it, and some drivers add what
//! XDP has shed.

use netlink_packet_route::link::Stats64;
use std::io;

/// What `ethtool -S` prints.
pub(super) type DriverCounters = Vec<(String, u64)>;

/// `ask_driver` is slow, so it is called only for the drivers that need it.
pub(super) fn lost_frames(
    driver: &str,
    link: &Stats64,
    ask_driver: impl FnOnce() -> io::Result<DriverCounters>,
) -> io::Result<u64> {
    Ok(match driver {
        "ixgbe" => link.rx_missed_errors + sum(&ask_driver()?, "rx_no_dma_resources"),
        // The first is the port's, and the second its queues'.
        "ice" => link.rx_missed_errors + sum(&ask_driver()?, "rx_dropped"),
        "i40e" => {
            let counters = ask_driver()?;
            // A driver that has the first counter uses the second for other faults.
            let is_split = counters.iter().any(|(name, _)| name == "rx_missed_errors");
            sum(&counters, if is_split { "rx_missed_errors" } else { "rx_dropped" })
        }
        "mlx5_core" => {
            let counters = ask_driver()?;
            sum(&counters, "rx_out_of_buffer") + sum(&counters, "rx_discards_phy")
        }
        "gve" => sum(&ask_driver()?, "rx_no_buffers_posted"),
        // Not their sum, as igb and igc count a missed frame in both.
        _ => link.rx_missed_errors.max(link.rx_fifo_errors),
    })
}

/// The counter of that name, or those of all queues if each has one, like `name[0]`.
fn sum(counters: &DriverCounters, wanted: &str) -> u64 {
    counters.iter().filter(|(name, _)| name.split('[').next() == Some(wanted)).map(|(_, count)| count).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The link also has 9,000 in `rx_dropped`. Without `printed`, the driver must not be asked.
    fn lost(driver: &str, missed: u64, fifo: u64, printed: Option<&str>) -> u64 {
        let mut link = Stats64::default();
        link.rx_missed_errors = missed;
        link.rx_fifo_errors = fifo;
        link.rx_dropped = 9000;
        let counter = |line: &str| line.split_once(": ").map(|(name, count)| (name.into(), count.parse().unwrap()));
        lost_frames(driver, &link, || Ok(printed.unwrap().split(", ").filter_map(counter).collect())).unwrap()
    }

    #[test]
    fn each_lost_frame_counts_once_and_nothing_else_does() {
        let ixgbe = "rx_dropped: 9000, rx_missed_errors: 3, rx_no_buffer_count: 500, rx_no_dma_resources: 40";
        assert_eq!(lost("ixgbe", 3, 0, Some(ixgbe)), 43);
        assert_eq!(lost("ice", 3, 0, Some("rx_dropped: 40, rx_unknown_protocol: 500, rx_dropped.nic: 3")), 43);
        assert_eq!(lost("i40e", 0, 0, Some("rx_dropped: 40, rx_unknown_protocol: 500")), 40);
        assert_eq!(lost("i40e", 40, 0, Some("rx_dropped: 500, rx_missed_errors: 40")), 40);
        for missed in [0, 40] {
            let mlx5 = "rx_xdp_drop: 500, rx_out_of_buffer: 40, rx_discards_phy: 3, tx_discards_phy: 500";
            assert_eq!(lost("mlx5_core", missed, 0, Some(mlx5)), 43);
        }
        let gve = "rx_dropped: 500, rx_no_buffers_posted[0]: 40, rx_xdp_drop[0]: 500, rx_no_buffers_posted[1]: 3";
        assert_eq!(lost("gve", 0, 0, Some(gve)), 43);
        assert_eq!(["igb", "igc"].map(|driver| lost(driver, 3, 43, None)), [43; 2]);
        assert_eq!(["bnxt_en", "unheard_of"].map(|driver| lost(driver, 40, 0, None)), [40; 2]);
        assert_eq!(["ena", "virtio_net"].map(|driver| lost(driver, 0, 0, None)), [0; 2]);
    }
}
