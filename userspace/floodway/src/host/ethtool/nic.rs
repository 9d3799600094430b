//! A NIC's driver, ring size, speed and RSS table.

use super::Device;
use crate::host::Link;
use std::io;

const GET_SETTINGS: u32 = 0x01;
const GET_RINGS: u32 = 0x10;
const COUNT_FLOW_RULES: u32 = 0x2e;
const GET_RSS_TABLE: u32 = 0x38;
const SET_RSS_TABLE: u32 = 0x39;

/// What decides how a device's queues are served.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NicSettings {
    pub driver: String,
    /// Entries in each of its own RX rings, or 0 if it does not say.
    pub hardware_ring: u32,
    /// How many of the first queues RSS spreads over evenly. None if it has no table, or the operator steers by hand.
    pub rss_queues: Option<u32>,
}

impl Device {
    fn rss_table(&self) -> io::Result<Vec<u32>> {
        let size = self.call(&[GET_RSS_TABLE, 0], 0)?[1];
        Ok(self.call(&[GET_RSS_TABLE, size], size as usize)?.split_off(2))
    }

    /// An empty table stands for the driver's default.
    fn set_rss_table(&self, table: &[u32]) -> io::Result<()> {
        self.call(&[&[SET_RSS_TABLE, table.len() as u32], table].concat(), 0).map(drop)
    }

    /// Like those of `ethtool -N`, which may name any queue.
    fn has_flow_rules(&self) -> bool {
        /// The words in `struct ethtool_rxnfc`, and which of them is `rule_cnt`.
        const WORDS: usize = 48;
        const RULE_COUNT: usize = 46;
        self.call(&[COUNT_FLOW_RULES], WORDS - 1).is_ok_and(|answer| answer[RULE_COUNT] > 0)
    }
}

/// The number of queues, if the table names each of the first so many equally often.
fn even_spread(table: &[u32]) -> Option<u32> {
    let queues = table.iter().max()? + 1;
    let least = table.len() / queues as usize;
    let is_even = |queue| (least.max(1)..=least + 1).contains(&table.iter().filter(|&&entry| entry == queue).count());
    (0..queues).all(is_even).then_some(queues)
}

/// An RSS table that comes back when this is dropped.
struct RssRestoreGuard(Device, Vec<u32>);

impl Drop for RssRestoreGuard {
    fn drop(&mut self) {
        // A device that has gone has nothing to put back.
        let _ = self.0.set_rss_table(&self.1);
    }
}

impl Link {
    pub(crate) fn nic_settings(&self) -> io::Result<NicSettings> {
        let device = Device::new(self)?;
        let table = device.rss_table().unwrap_or_default();
        Ok(NicSettings {
            driver: device.driver(),
            hardware_ring: device.call(&[GET_RINGS], 8).map_or(0, |rings| rings[5]),
            rss_queues: even_spread(&table).filter(|_| !device.has_flow_rules()),
        })
    }

    /// Its speed in megabits a second, or 0 if that is unknown.
    pub(crate) fn megabits(&self) -> u32 {
        let Ok(settings) = Device::new(self).and_then(|device| device.call(&[GET_SETTINGS], 10)) else { return 0 };
        // `speed` and `speed_hi` in `struct ethtool_cmd` each start a word.
        let [low, high] = [settings[3], settings[7]].map(|word| {
            let [first, _]: [u16; 2] = zerocopy::transmute!(word);
            u32::from(first)
        });
        Some(high << 16 | low).filter(|&speed| speed != u32::MAX).unwrap_or(0)
    }

    /// Has RSS use only the first `used` of the device's `queues`, until the result is dropped.
    pub(crate) fn narrow_rss(&self, used: u32, queues: u32) -> io::Result<impl Send + use<>> {
        let device = Device::new(self)?;
        let before = device.rss_table()?;
        device.set_rss_table(&Vec::from_iter((0..used).cycle().take(before.len())))?;
        // A table that is written back would count as the operator's, and keep `ethtool -L` from removing queues.
        let is_default = even_spread(&before) == Some(queues);
        Ok(RssRestoreGuard(device, if is_default { Vec::new() } else { before }))
    }
}

#[cfg(test)]
mod tests {
    use super::even_spread;

    #[test]
    fn only_a_table_that_names_the_first_queues_equally_often_is_even() {
        assert_eq!(even_spread(&[0, 1, 2, 0, 1, 2, 0, 1]), Some(3));
        assert_eq!(even_spread(&[0, 0, 1, 1]), Some(2));
        assert_eq!(even_spread(&[0; 8]), Some(1));
        for by_hand in [&[][..], &[0, 0, 0, 1], &[2, 3, 2, 3]] {
            assert_eq!(even_spread(by_hand), None);
        }
    }
}
