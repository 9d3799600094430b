//! `floodway replay`, on captures that are built here.

mod offline;

use anyhow::Result;
use etherparse::PacketBuilder;
use floodway_testbed::{Fragmenter, Process, output_of, wait_until};
use nix::sys::signal::Signal;
use offline::{BACKEND, Frames, START, pcap, pcap_with, prepare, replay, request, spaced, tshark_counts, udp};
use pcap_file::pcap::{PcapHeader, PcapTsResolution};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionBlock;
use pcap_file::{DataLink, Endianness};
use std::io::Write;
use std::time::Duration;

const MICROSECOND: Duration = Duration::from_micros(1);
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// `bulk` continues the last priority's table.
fn config(rate: &str, bulk: &str) -> String {
    format!(
        "terminals = {{ interface = 'in', from = ['192.0.2.0/25', '2001:db8::/64'] }}\n\
         backend = [{{ name = 'collector', interface = 'out', udp_ports = [514], rate = '{rate}' }}]\n\
         rule = [{{ name = 'alarm', priority = 'urgent', match = [{{ offset = 0, text = 'ALARM' }}] }}]\n\
         pool = {{ frames = 1024 }}\n[[priority]]\nname = 'urgent'\n[[priority]]\nname = 'bulk'\n{bulk}\n"
    )
}

fn unlimited() -> String {
    config("unlimited", "")
}

/// Numbered messages, every hundredth an alarm.
fn flood(count: u32, gap: Duration) -> Frames {
    let payload = |at| format!("{} {at:0150}", if at % 100 == 99 { "ALARM" } else { "state" });
    spaced(gap, (0..count).map(|at| request(514, payload(at))))
}

fn starting<'a>(word: &'a str, frames: &'a Frames) -> impl Iterator<Item = &'a (Duration, Vec<u8>)> {
    frames.iter().filter(|(_, frame)| frame[42..].starts_with(word.as_bytes()))
}

/// Each list of frames comes from an interface of its own.
fn pcapng(endianness: Endianness, interfaces: &[(DataLink, &Frames)]) -> Vec<u8> {
    let mut writer = PcapNgWriter::with_endianness(Vec::new(), endianness).unwrap();
    for (interface_id, &(link, frames)) in (0..).zip(interfaces) {
        writer.write_pcapng_block(InterfaceDescriptionBlock::new(link, 0)).unwrap();
        for (timestamp, frame) in frames.clone() {
            let original_len = frame.len() as u32;
            let data = frame.into();
            let block = EnhancedPacketBlock { interface_id, timestamp, original_len, data, options: Vec::new() };
            writer.write_pcapng_block(block).unwrap();
        }
    }
    writer.into_inner()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn formats(frames: &Frames) -> Vec<Vec<u8>> {
    let mut files = Vec::new();
    for endianness in [Endianness::Little, Endianness::Big] {
        for ts_resolution in [PcapTsResolution::MicroSecond, PcapTsResolution::NanoSecond] {
            files.push(pcap_with(PcapHeader { endianness, ts_resolution, ..PcapHeader::default() }, frames));
        }
        files.push(pcapng(endianness, &[(DataLink::ETHERNET, frames)]));
    }
    files.iter().flat_map(|file| [gzip(file), file.clone()]).collect()
}

/// The stderr of a replay that must fail.
fn refusal(capture: &[u8], arguments: &[&str]) -> Result<String> {
    let (folder, mut command) = prepare(&unlimited(), capture)?;
    std::fs::hard_link(folder.path().join("capture"), folder.path().join("alias"))?;
    let output = command.args(arguments).output()?;
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(std::fs::read(folder.path().join("capture"))?, capture);
    Ok(String::from_utf8(output.stderr)?)
}

#[test]
fn every_format_gives_the_same_frames_at_the_same_times() -> Result<()> {
    let frames = flood(200, 1234 * MICROSECOND);
    for file in formats(&frames) {
        let replayed = replay(&unlimited(), &file)?;
        assert_eq!((&replayed.delivered, &*replayed.warnings), (&frames, ""));
    }
    let fine = flood(10, Duration::from_nanos(7));
    assert_eq!(replay(&unlimited(), &pcap(&fine))?.delivered, fine);
    Ok(())
}

#[test]
fn every_link_gives_the_same_frames() -> Result<()> {
    let host = |last: u16| std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last).octets();
    let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]);
    let mut v6 = Vec::new();
    ethernet.ipv6(host(1), host(200), 64).udp(40_000, 514).write(&mut v6, b"ALARM")?;
    for (frame, family, own_link) in [(request(514, "ALARM"), 2, DataLink::IPV4), (v6, 30, DataLink::IPV6)] {
        let attribute_len = frame.len() as u16 - 10;
        let links = [
            (DataLink::LINUX_SLL, [&[0, 0, 0, 1, 0, 6][..], &[2; 8], &frame[12..14]].concat()),
            (DataLink::LINUX_SLL2, [&frame[12..14], &[0, 0, 0, 0, 0, 2, 0, 1, 0, 6], &[2; 8]].concat()),
            (DataLink::NULL, vec![family, 0, 0, 0]),
            (DataLink::LOOP, vec![0, 0, 0, family]),
            (DataLink::RAW, vec![]),
            (
                DataLink::NFLOG,
                [&[2, 0, 0, 1, 5, 0, 10, 0, 0, 0, 0, 0][..], &attribute_len.to_le_bytes(), &[9, 0]].concat(),
            ),
            (
                DataLink::NFLOG,
                [&[2, 0, 0, 1, 0, 5, 0, 10, 0, 0, 0, 0][..], &attribute_len.to_be_bytes(), &[0, 9]].concat(),
            ),
            (own_link, vec![]),
        ];
        for (datalink, header) in links {
            let frames = vec![(START, [&header, &frame[14..]].concat()), (START, vec![0x45])];
            let replayed = replay(&unlimited(), &pcap_with(PcapHeader { datalink, ..PcapHeader::default() }, &frames))?;
            assert_eq!(replayed.delivered, [(START, frame.clone())], "{datalink:?}");
        }
    }
    Ok(())
}

#[test]
fn every_mirror_gives_the_frame_inside_as_tshark_finds_it() -> Result<()> {
    let frame = request(514, "ALARM");
    let outer = || PacketBuilder::ethernet2([2; 6], [4; 6]);
    let gre = |header: &[u8], inner: &[u8]| -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        outer().ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).write(&mut bytes, 47.into(), &[header, inner].concat())?;
        Ok(bytes)
    };
    let vxlan = [&[8, 0, 0, 0, 0, 0, 7, 0], &frame[..]].concat();
    let mut vxlan_v6 = Vec::new();
    outer().single_vlan(7.try_into()?).ipv6([0x20; 16], [0x21; 16], 64).udp(9, 4789).write(&mut vxlan_v6, &vxlan)?;
    let erspan_3 =
        |last: &[u8]| [&[0x10, 0, 0x22, 0xeb, 0, 0, 0, 1, 0x20, 0, 0, 1, 0, 0, 0, 0, 0, 0][..], last].concat();
    let mirrors = [
        request(4789, &vxlan),
        request(8472, &vxlan),
        vxlan_v6,
        gre(&[0, 0, 8, 0], &frame[14..])?,
        gre(&[0x30, 0, 0x65, 0x58, 0, 0, 0, 7, 0, 0, 0, 1], &frame)?,
        gre(&[0, 0, 0x88, 0xbe], &frame)?,
        gre(&[0x10, 0, 0x88, 0xbe, 0, 0, 0, 1, 0x10, 0, 0, 1, 0, 0, 0, 0], &frame)?,
        gre(&erspan_3(&[0, 0]), &frame)?,
        gre(&erspan_3(&[0, 1, 0, 0, 0, 0, 0, 0, 0, 0]), &frame)?,
    ];
    let count = mirrors.len();
    let cut = mirrors.iter().flat_map(|mirror| (0..mirror.len()).map(|len| mirror[..len].to_vec()));
    let replayed = replay(&unlimited(), &pcap(&spaced(SECOND, mirrors.iter().cloned().chain(cut))))?;
    assert_eq!(replayed.delivered, spaced(SECOND, vec![frame; count]));

    let long = request(514, [b'x'; 1450]);
    let fragments = Fragmenter::new(&request(4789, [&vxlan[..8], &long].concat()), 1).every(1480);
    let truncated = gre(&[0, 0, 0x88, 0xbe], &long[..128])?;
    let replayed = replay(&unlimited(), &pcap(&spaced(SECOND, fragments.into_iter().chain([truncated]))))?;
    assert!(replayed.warnings.contains("2 of 3 frames are mirrors with only the start"), "{}", replayed.warnings);

    let capture = pcap(&spaced(SECOND, mirrors));
    let (folder, _) = prepare("", &capture)?;
    // tshark takes port 8472 for another protocol.
    assert_eq!(tshark_counts(&folder.path().join("capture"), &["udp.dstport == 514".into()])?, [count as u64 - 1]);
    // A backend that has the tunnel's port gets the tunnel's datagrams.
    let replayed = replay(&unlimited().replace("[514]", "[514, 8472]"), &capture)?;
    assert_eq!((replayed.count("mirrored"), replayed.account.receive("bulk").delivered), (count as u64 - 1, 1));
    Ok(())
}

#[test]
fn an_unknown_link_is_left_out_or_refused() -> Result<()> {
    let frames = flood(3, SECOND);
    let mixed = pcapng(Endianness::Little, &[(DataLink::IEEE802_11, &frames), (DataLink::ETHERNET, &frames)]);
    let replayed = replay(&unlimited(), &mixed)?;
    assert_eq!((replayed.count("unknown_link"), replayed.delivered), (3, frames.clone()));
    assert!(refusal(&pcapng(Endianness::Little, &[(DataLink::IEEE802_11, &frames)]), &[])?.contains("link type 105"));
    Ok(())
}

#[test]
fn frames_are_steered_as_by_the_gateway() -> Result<()> {
    let changed = |at: usize, byte: u8| {
        let mut frame = request(514, "state");
        frame[at] = byte;
        frame
    };
    let reply = |payload: &[u8]| udp((BACKEND, 514), ([192, 0, 2, 1], 514), payload);
    let stranger = udp(([198, 51, 100, 1], 40_000), (BACKEND, 514), b"ALARM");
    let multicast = changed(0, 1);
    let frames =
        [request(514, "ALARM"), reply(b"done"), reply(&[0; 20_000]), stranger, multicast, request(53, "ALARM")];
    let capture = pcap(&spaced(SECOND, frames));
    let replayed = replay(&unlimited(), &capture)?;
    let account = &replayed.account;
    assert_eq!((account.receive("urgent").delivered, account.transmit("urgent").delivered), (1, 1));
    assert_eq!(["oversize", "outside_from", "multicast"].map(|reason| account.passed(reason)), [1; 3]);
    assert_eq!(replayed.count("unrelated"), 1);
    assert_eq!((&account.0["rules"][0]["name"], &account.0["rules"][0]["hits"]), (&"alarm".into(), &1.into()));
    assert!(replayed.warnings.contains("terminals.from"));

    let (_folder, mut command) = prepare(&unlimited(), &capture)?;
    let text = output_of(&mut command)?;
    assert!(text.lines().any(|line| line.split_whitespace().eq(["alarm", "urgent", "1"])), "{text}");
    Ok(())
}

#[test]
fn a_frame_cut_by_the_snap_length_is_reported_not_ranked() -> Result<()> {
    let frames = spaced(SECOND, [request(514, "ALARM"), request(514, "ALARM".repeat(20))]);
    let replayed = replay(&unlimited(), &pcap_with(PcapHeader { snaplen: 64, ..PcapHeader::default() }, &frames))?;
    assert_eq!((replayed.count("cut_by_snap_length"), &replayed.delivered[..]), (1, &frames[..1]));
    assert!(replayed.warnings.contains("1 of 2 frames were cut by the snap length"));
    Ok(())
}

#[test]
fn a_file_cut_short_is_replayed_as_far_as_it_goes() -> Result<()> {
    let frames = flood(200, MILLISECOND);
    for file in formats(&frames) {
        let replayed = replay(&unlimited(), &file[..file.len() - 30])?;
        assert!((100..200).contains(&replayed.delivered.len()) && frames.starts_with(&replayed.delivered));
        assert_eq!(replayed.account.0["capture"]["cut_short"], true);
        assert!(replayed.warnings.contains("cut short"));
    }
    Ok(())
}

#[test]
fn bad_input_is_refused_with_its_cause() -> Result<()> {
    assert!(refusal(b"", &[])?.contains("empty"));
    assert!(refusal(b"some text", &[])?.contains("not pcap or pcapng"));
    let mut file = pcap(&flood(50_000, MILLISECOND));
    for output in ["capture", "./alias", "config"] {
        assert!(refusal(&file, &["--output", output])?.contains("would overwrite"));
    }
    assert!(refusal(&file, &["--output", "/dev/full"])?.contains("No space left"));
    let second_length = 24 + 16 + flood(1, SECOND)[0].1.len() + 8;
    file[second_length..][..4].fill(0x7f);
    assert!(refusal(&file, &[])?.contains("damaged after frame 1,"));
    Ok(())
}

#[test]
fn no_damage_makes_it_crash_or_hang() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let files = formats(&flood(4, MILLISECOND));
    for mut file in files.iter().cycle().take(240).cloned() {
        for _ in 0..random.usize(1..8) {
            let at = random.usize(..file.len()).min(random.usize(..file.len()));
            file[at] = random.u8(..);
        }
        let (_folder, mut command) = prepare(&config("10/s", ""), &file)?;
        let mut process = Process::spawn(&mut command)?;
        assert!(matches!(process.wait()?.code(), Some(0 | 1)), "{}", process.log());
    }
    Ok(())
}

#[test]
fn the_pace_is_kept_and_alarms_overtake() -> Result<()> {
    let frames = flood(400, 100 * MICROSECOND);
    let delivered = replay(&config("100/s", ""), &pcap(&frames))?.delivered;
    assert!(starting("ALARM", &delivered).eq(starting("ALARM", &frames)), "an alarm waited");
    let bulk: Vec<_> = starting("state", &delivered).collect();
    assert!(bulk.iter().map(|(_, frame)| frame).eq(starting("state", &frames).map(|(_, frame)| frame)));
    assert!(bulk[100..].windows(2).all(|pair| pair[1].0 - pair[0].0 == 10 * MILLISECOND));
    Ok(())
}

#[test]
fn thresholds_refuse_bulk_and_no_alarm_and_alike_every_time() -> Result<()> {
    let mut frames = flood(5000, MICROSECOND);
    frames.iter_mut().zip((0..128).cycle()).for_each(|((_, frame), terminal)| frame[29] = terminal);
    let run = |start: u32| {
        let inhibit = format!("receive_inhibit = {{ start = {start}, release = 1000 }}");
        replay(&config("100/s", &inhibit), &pcap(&frames))
    };
    let early = run(900)?;
    let late = run(400)?;
    assert_eq!([&early, &late].map(|run| run.account.receive("urgent").delivered), [50, 50]);
    assert_eq!(late.account.receive("bulk").delivered - early.account.receive("bulk").delivered, 500);
    assert_eq!(run(400)?.delivered, late.delivered);
    Ok(())
}

#[test]
fn nothing_leaves_older_than_max_age() -> Result<()> {
    let replayed = replay(&config("100/s", "max_age = '1s'"), &pcap(&flood(400, Duration::ZERO)))?;
    let last = replayed.delivered.last().unwrap().0 - START;
    assert!((990 * MILLISECOND..=SECOND).contains(&last), "{last:?}");
    assert_eq!(replayed.account.dropped("bulk", "expired"), 400 - replayed.delivered.len() as u64);
    Ok(())
}

#[test]
fn a_sweeping_priority_loses_nothing_and_leaves_the_configured_spool_alone() -> Result<()> {
    let frames = flood(30_000, 10 * MICROSECOND);
    let parent = tempfile::tempdir()?;
    let sweep = format!("sweep = true\n[sweep]\ndirectory = {:?}", parent.path().join("spool"));
    let delivered = replay(&config("2000/s", &sweep), &pcap(&frames))?.delivered;
    let bulk = |frames| starting("state", frames).map(|(_, frame)| frame);
    assert!(bulk(&delivered).eq(bulk(&frames)));
    assert_eq!((delivered.last().unwrap().0 - START).as_secs(), 14);
    assert_eq!(parent.path().read_dir()?.count(), 0);
    Ok(())
}

#[test]
fn a_full_spool_gives_way_to_the_more_urgent_alike_every_time() -> Result<()> {
    let config =
        config("100/s", "sweep = true\n[sweep]\nmax_size = '2 MiB'").replace("'urgent'\n", "'urgent'\nsweep = true\n");
    let alarms = (0..4000).map(|at| request(514, format!("ALARM {at:0150}")));
    let capture =
        pcap(&spaced(10 * MICROSECOND, flood(40_000, SECOND).into_iter().map(|(_, frame)| frame).chain(alarms)));
    let replayed = replay(&config, &capture)?;
    assert_eq!(replayed.account.receive("urgent").delivered, 4400);
    assert!(replayed.account.dropped("bulk", "spool_full") > 0);
    assert!(replay(&config, &capture)?.delivered == replayed.delivered);
    Ok(())
}

#[test]
fn an_interrupted_replay_removes_its_spool() -> Result<()> {
    let (folder, mut command) = prepare(&config("10/s", "sweep = true"), &pcap(&flood(5000, MICROSECOND)))?;
    // Nobody reads from the pipe, so the replay waits in the middle of its backlog.
    let pipe = folder.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU)?;
    let mut process = Process::spawn(command.args(["--output", "pipe"]))?;
    let _reader = std::fs::File::open(pipe)?;
    let folders = || folder.path().read_dir().unwrap().filter_map(|entry| entry.ok()?.path().read_dir().ok());
    wait_until("a spool", || folders().flatten().count() > 0)?;
    process.signal(Signal::SIGTERM)?;
    assert_eq!((process.wait()?.code(), folders().count()), (Some(143), 0));
    Ok(())
}

#[test]
fn idle_years_and_a_slow_pace_take_no_time() -> Result<()> {
    let sparse = flood(500, 30 * 86_400 * SECOND);
    assert_eq!(replay(&config("100/s", "sweep = true"), &pcap(&sparse))?.delivered, sparse);
    // A frame of 1,000 bytes takes 8 s, in which its queue counts as unread and is swept whole.
    let large = spaced(MICROSECOND, (0..40).map(|at| request(514, [at; 958])));
    let slow = replay(&config("1 kbit/s", "sweep = true"), &pcap(&large))?.delivered;
    assert!(slow.iter().map(|(_, frame)| frame).eq(large.iter().map(|(_, frame)| frame)));
    assert!(slow[1..].windows(2).all(|pair| pair[1].0 - pair[0].0 == 8 * SECOND));
    Ok(())
}

#[test]
fn a_clock_that_goes_back_makes_no_flood() -> Result<()> {
    let once = flood(2000, 20 * MILLISECOND);
    let mut frames = [once.clone(), once].concat();
    frames[10].0 -= 30 * MILLISECOND;
    frames[20].0 = Duration::ZERO;
    let replayed = replay(&config("100/s", "max_age = '100ms'"), &pcap(&frames))?;
    assert_eq!((replayed.count("out_of_order"), replayed.delivered.len()), (3, 4000));
    assert_eq!(replayed.delivered[3999].0 - START, 2 * 1999 * 20 * MILLISECOND);
    Ok(())
}

#[test]
fn long_messages_are_ranked_in_both_directions_whatever_the_order_of_their_fragments() -> Result<()> {
    let long = |start: &str| format!("{start:5000}").into_bytes();
    let alarm = udp(([192, 0, 2, 1], 40_000), (BACKEND, 514), &long("ALARM"));
    let reply = udp((BACKEND, 514), ([192, 0, 2, 1], 40_000), &long("done"));
    let unrelated = udp(([192, 0, 2, 1], 40_000), (BACKEND, 53), &long("ALARM"));
    let cut = |frame: &[u8], id| Fragmenter::new(frame, id).every(1480);
    let reversed = |frame: &[u8], id| Vec::from_iter(cut(frame, id).into_iter().rev());
    let sound = [cut(&alarm, 1), cut(&alarm, 2), vec![alarm.clone()], cut(&reply, 3), cut(&reply, 4)].concat();
    let frames = [
        cut(&alarm, 1),
        reversed(&alarm, 2),
        vec![alarm.clone()],
        cut(&reply, 3),
        reversed(&reply, 4),
        reversed(&unrelated, 5),
        cut(&alarm, 6)[..3].into(),
        cut(&alarm, 7)[1..].into(),
    ];
    let replayed = replay(&unlimited(), &pcap(&spaced(SECOND / 10, frames.concat())))?;
    let account = &replayed.account;
    assert_eq!((account.receive("urgent").delivered, account.transmit("urgent").delivered), (3, 2));
    assert_eq!((account.dropped("urgent", "incomplete"), account.sum(|flow| flow.dropped)), (1, 2));
    assert_eq!((replayed.count("unrelated"), replayed.count("later_fragments")), (4, 17));
    assert!(replayed.delivered.iter().map(|(_, frame)| frame).eq(&sound));
    Ok(())
}

#[test]
fn strangers_are_kept_to_the_pace() -> Result<()> {
    let stranger = udp(([198, 51, 100, 1], 40_000), (BACKEND, 514), b"ALARM");
    let config = unlimited().replace("unlimited", "1000/s");
    let account = replay(&config, &pcap(&spaced(SECOND / 10_000, vec![stranger; 20_000])))?.account;
    assert!((2000..2030).contains(&account.passed("outside_from")), "{}", account.0["passed"]);
    assert_eq!(account.passed("outside_from") + account.policed("outside_from"), 20_000);
    Ok(())
}

#[test]
fn a_fragment_that_was_left_over_joins_no_later_datagram_with_its_id() -> Result<()> {
    let cut = |fill: u8| Fragmenter::new(&udp(([192, 0, 2, 1], 40_000), (BACKEND, 514), &[fill; 2000]), 7).every(1480);
    let mut frames = spaced(SECOND, [cut(1).remove(1)]);
    frames.extend(spaced(Duration::ZERO, cut(2)).into_iter().map(|(time, frame)| (time + 10 * SECOND, frame)));
    let replayed = replay(&unlimited(), &pcap(&frames))?;
    assert!(replayed.delivered.iter().map(|(_, frame)| frame).eq(&cut(2)));
    assert_eq!(replayed.account.sum(|flow| flow.dropped), 1);
    Ok(())
}
