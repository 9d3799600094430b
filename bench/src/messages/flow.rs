//! NetFlow v5 and v9, IPFIX and sFlow, in datagrams that exporters have filled.

use super::{WeightedMessages, be16};

/// Each field's type and length: addresses, ports, interfaces, counters, times, and then one-byte fields.
const FIELDS: [[usize; 2]; 14] = [
    [8, 4],
    [12, 4],
    [7, 2],
    [11, 2],
    [10, 4],
    [14, 4],
    [1, 8],
    [2, 8],
    [21, 4],
    [22, 4],
    [4, 1],
    [5, 1],
    [6, 1],
    [61, 1],
];
const RECORD: usize = 48;
const TEMPLATE_ID: usize = 256;

fn set(id: usize, contents: &[u8]) -> Vec<u8> {
    [&be16(id), &be16(4 + contents.len()), contents].concat()
}

fn template(set_id: usize) -> Vec<u8> {
    let fields = FIELDS.as_flattened().iter().flat_map(|&number| be16(number));
    set(set_id, &Vec::from_iter([TEMPLATE_ID, FIELDS.len()].into_iter().flat_map(be16).chain(fields)))
}

fn records(count: usize) -> Vec<u8> {
    set(TEMPLATE_ID, &vec![1; count * RECORD])
}

fn netflow_9(count: usize, sets: &[u8]) -> Vec<u8> {
    [&be16(9)[..], &be16(count), &[1; 16], sets].concat()
}

fn ipfix(sets: &[u8]) -> Vec<u8> {
    [&be16(10)[..], &be16(16 + sets.len()), &[1; 12], sets].concat()
}

fn sflow() -> Vec<u8> {
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_be_bytes()));
    // A sample of counters, with one record of an interface's.
    let sample = [words(&[2, 108, 1180, 3, 1, 1, 88]), vec![0; 88]].concat();
    [words(&[5, 1, 0xc000_0229, 0, 1180, 48_211, 11]), sample.repeat(11)].concat()
}

pub(super) fn mix() -> WeightedMessages {
    vec![
        (1, netflow_9(1, &template(0)), "templates"),
        (1, ipfix(&[template(2), records(26)].concat()), "templates"),
        (1, ipfix(&[records(26), template(2)].concat()), "templates"),
        (35, netflow_9(28, &records(28)), "records"),
        (25, ipfix(&records(28)), "records"),
        (12, ipfix(&[records(14), records(8), records(6)].concat()), "records"),
        (8, [&be16(5)[..], &be16(30), &[0; 20], &[1; 30 * RECORD]].concat(), "records"),
        (17, sflow(), "records"),
    ]
}
