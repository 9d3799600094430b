//! The account as Prometheus metrics. `docs/monitoring.md` lists them.

use floodway::stats::{Backend, Flow, Interface, Pace, PaceState, Reasons, Server, Stats, Wait, WorkerStats};
use floodway::{Error, Result};
use floodway_engine::{PassReason, Reason};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;
use std::fmt;

/// The histogram's bounds, in microseconds. Each is one of [`Wait::bounds`], so that the counts are exact.
const BUCKETS: [u64; 17] = [
    10,
    30,
    100,
    300,
    1_000,
    3_000,
    10_000,
    30_000,
    100_000,
    300_000,
    1_000_000,
    3_000_000,
    10_000_000,
    30_000_000,
    100_000_000,
    300_000_000,
    3_000_000_000,
];

type Labels = Vec<(&'static str, String)>;
/// A metric's name, type and help, and how to read it from one of the things that have it.
type Family<T> = (&'static str, MetricType, &'static str, fn(&T) -> f64);

const FLOWS: [Family<Flow>; 7] = [
    ("messages_offered", Counter, "Messages that were ranked.", |flow| flow.offered as f64),
    ("messages_delivered", Counter, "Messages that were sent on.", |flow| flow.delivered as f64),
    ("messages_queued", Gauge, "Messages in memory.", |flow| flow.queued as f64),
    ("messages_swept", Gauge, "Messages that are only on disk.", |flow| flow.swept as f64),
    ("inhibited", Gauge, "1 while new messages are refused frames.", |flow| flow.inhibited.into()),
    ("inhibit_start_frames", Gauge, "Idle frames at which inhibit starts.", |flow| flow.inhibit_start.into()),
    ("inhibit_release_frames", Gauge, "Idle frames at which it is released.", |flow| flow.inhibit_release.into()),
];
const BACKENDS: [Family<Backend>; 6] = [
    ("backend_up", Gauge, "1 while a backend is up.", |backend| backend.up.into()),
    ("backend_unreachable_addresses", Gauge, "Addresses that take nothing.", |backend| {
        backend.unreachable.len() as f64
    }),
    ("backend_frames", Gauge, "A backend's share of the pool.", |backend| backend.frames.into()),
    ("backend_idle_frames", Gauge, "The idle part of that share.", |backend| backend.idle.into()),
    ("backend_paused", Gauge, "1 while a backend is paused.", |backend| backend.paused.into()),
    ("spool_age_seconds", Gauge, "Age of the oldest message on disk.", |backend| backend.swept_age().unwrap_or(0.0)),
];
const SERVERS: [Family<Server>; 5] = [
    ("server_up", Gauge, "1 while a server is up.", |server| server.up.into()),
    ("server_paused", Gauge, "1 while a server is paused.", |server| server.paused.into()),
    ("server_sent_messages", Counter, "Messages that left for a server.", |server| server.sent as f64),
    ("server_resent_messages", Counter, "Messages sent again after its connection broke.", |server| {
        server.resent as f64
    }),
    ("server_discarded_replies", Counter, "Its replies that were damaged or had no flow.", |server| {
        server.discarded_replies as f64
    }),
];
/// A figure that is not known yet is NaN.
const PACES: [Family<Pace>; 4] = [
    ("pace_messages_per_second", Gauge, "The rate that was last learned.", |pace| pace.per_second.unwrap_or(f64::NAN)),
    ("pace_reply_seconds", Gauge, "The mean time that replies take.", |pace| pace.reply_seconds.unwrap_or(f64::NAN)),
    ("pace_limited", Gauge, "1 while a learned rate is in force.", |pace| (pace.state == PaceState::Limited).into()),
    ("pace_unanswered", Gauge, "1 while no replies are seen.", |pace| (pace.state == PaceState::Unanswered).into()),
];
const SOURCES: [Family<floodway::stats::Source>; 3] = [
    ("source_waiting_messages", Gauge, "A source's messages that wait.", |source| source.waiting as f64),
    ("source_served_messages", Counter, "Its messages that were sent on.", |source| source.served as f64),
    ("source_refused_messages", Counter, "Its messages refused or displaced.", |source| source.refused as f64),
];
const WORKERS: [Family<WorkerStats>; 4] = [
    ("worker_busy_seconds", Counter, "Time spent on messages, not spinning or asleep.", |worker| worker.busy_seconds),
    ("worker_received_messages", Counter, "Messages from a worker's own queues.", |worker| worker.received as f64),
    ("worker_collected_messages", Counter, "Messages from other workers.", |worker| worker.collected as f64),
    ("worker_sent_messages", Counter, "Messages that a worker sent.", |worker| worker.sent as f64),
];
const INTERFACES: [Family<Interface>; 6] = [
    ("interface_carrier", Gauge, "1 while the link is up.", |interface| interface.carrier.into()),
    ("interface_queues", Gauge, "The interface's queues.", |interface| interface.queues.into()),
    ("interface_zero_copy", Gauge, "1 if frames are not copied.", |interface| interface.zero_copy.into()),
    ("interface_busy_polling", Gauge, "1 if workers poll the driver.", |interface| interface.busy_polling.into()),
    ("interface_unseen", Gauge, "1 while XDP misses traffic for a backend.", |interface| interface.unseen.into()),
    ("nic_dropped", Counter, "Frames that the NIC had no buffer for.", |interface| interface.nic_dropped as f64),
];

/// `spool` is its size and the limit to that, in bytes.
pub fn page(stats: Stats, spool: Option<(u64, u64)>) -> Result<String> {
    let mut registry = Registry::with_prefix("floodway");
    let mut page = String::new();
    registry.register_collector(Box::new(MetricsSnapshot { stats, spool }));
    prometheus_text::encode(&mut page, &registry).map_err(Error::cannot("write the metrics"))?;
    Ok(page)
}

#[derive(Debug)]
struct MetricsSnapshot {
    stats: Stats,
    spool: Option<(u64, u64)>,
}

fn with(labels: &[(&'static str, String)], name: &'static str, value: impl ToString) -> Labels {
    [labels, &[(name, value.to_string())]].concat()
}

struct MetricsEncoder<'a>(DescriptorEncoder<'a>);

impl MetricsEncoder<'_> {
    fn family(
        &mut self,
        name: &str,
        kind: MetricType,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        samples.into_iter().try_for_each(|(labels, value)| match kind {
            Counter => family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, f64>(&value, None),
            _ => family.encode_family(&labels)?.encode_gauge(&value),
        })
    }

    fn families<T>(&mut self, families: &[Family<T>], things: &[(Labels, &T)]) -> fmt::Result {
        families.iter().try_for_each(|&(name, kind, help, read)| {
            self.family(name, kind, help, things.iter().map(|(labels, thing)| (labels.clone(), read(thing))))
        })
    }

    fn flows(&mut self, flows: &[(Labels, &Flow)]) -> fmt::Result {
        self.families(&FLOWS, flows)?;
        // Zeros too: Prometheus sees no increase in a series that starts with the first drop.
        let drops = flows.iter().flat_map(|(labels, flow)| {
            Reason::ALL
                .map(|why| (with(labels, "reason", why.name()), *flow.dropped.get(why.name()).unwrap_or(&0) as f64))
        });
        self.family("messages_dropped", Counter, "Messages that were dropped.", drops)?;
        let mut family = self.0.encode_descriptor("wait_seconds", "Time spent in the gateway.", None, Histogram)?;
        flows.iter().try_for_each(|(labels, Flow { wait, .. })| {
            let sum = wait.sum_us / 1e6;
            let count = wait.buckets.values().sum();
            family.encode_family(labels)?.encode_histogram::<NoLabelSet>(sum, count, &buckets(wait), None)
        })
    }
}

fn buckets(wait: &Wait) -> Vec<(f64, u64)> {
    let bounds = BUCKETS.iter().map(|&bound| bound as f64 / 1e6).chain([f64::INFINITY]);
    let mut buckets: Vec<_> = bounds.map(|bound| (bound, 0)).collect();
    for (&fine, count) in &wait.buckets {
        buckets[BUCKETS.partition_point(|&bound| bound < fine)].1 += count;
    }
    buckets
}

impl Collector for MetricsSnapshot {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let Self { stats, spool } = self;
        let mut page = MetricsEncoder(encoder);
        let backends: Vec<_> = stats.backends.iter().map(|it| (with(&[], "backend", &it.name), it)).collect();
        let mut flows = Vec::new();
        let mut ranks = Vec::new();
        let mut sources = Vec::new();
        let mut servers = Vec::new();
        for (labels, backend) in &backends {
            for (rank, priority) in backend.priorities.iter().enumerate() {
                let labels = with(labels, "priority", &priority.name);
                flows.push((with(&labels, "direction", "receive"), &priority.receive));
                flows.push((with(&labels, "direction", "transmit"), &priority.transmit));
                ranks.push((labels, rank as f64));
            }
            let named = backend.sources.iter().map(|it| (with(labels, "source", it.name.as_deref().unwrap_or("")), it));
            sources.extend(named);
            servers.extend(backend.servers.iter().map(|it| (with(labels, "server", &it.address), it)));
        }
        let of_backends =
            backends.iter().filter_map(|(labels, it)| Some((with(labels, "server", ""), it.pace.as_ref()?)));
        let of_servers = servers.iter().filter_map(|(labels, it)| Some((labels.clone(), it.pace.as_ref()?)));
        page.families(&PACES, &Vec::from_iter(of_backends.chain(of_servers)))?;
        page.flows(&flows)?;
        page.family("priority_rank", Gauge, "A priority's place; 0 is the most urgent.", ranks)?;
        page.families(&BACKENDS, &backends)?;
        page.families(&SERVERS, &servers)?;
        page.families(&SOURCES, &sources)?;

        let by_reason = |counts: &Reasons, why: PassReason| {
            (with(&[], "reason", why.name()), *counts.get(why.name()).unwrap_or(&0) as f64)
        };
        let passed = PassReason::ALL.map(|why| by_reason(&stats.passed, why));
        page.family("messages_passed", Counter, "Messages left to the kernel, unranked.", passed)?;
        let policed =
            PassReason::ALL.into_iter().filter(|why| why.is_policed()).map(|why| by_reason(&stats.policed, why));
        page.family("messages_policed", Counter, "Unranked messages dropped beyond the pace.", policed)?;
        let ignored = [(Vec::new(), stats.ignored_fragments as f64)];
        page.family("fragments_ignored", Counter, "IP fragments that were duplicates or damaged.", ignored)?;
        let lost = [(Vec::new(), stats.kernel_dropped as f64)];
        page.family("kernel_dropped_messages", Counter, "Messages lost before they could be ranked.", lost)?;
        if let Some((bytes, max_bytes)) = *spool {
            page.family("spool_size_bytes", Gauge, "The size of the spool's files.", [(Vec::new(), bytes as f64)])?;
            page.family("spool_max_size_bytes", Gauge, "The limit to that size.", [(Vec::new(), max_bytes as f64)])?;
        }

        let workers = stats.workers.iter().enumerate();
        let workers = workers.map(|(index, worker)| (with(&with(&[], "worker", index), "cpu", worker.cpu), worker));
        page.families(&WORKERS, &workers.collect::<Vec<_>>())?;
        let interfaces: Vec<_> = stats.interfaces.iter().map(|it| (with(&[], "interface", &it.name), it)).collect();
        page.families(&INTERFACES, &interfaces)?;
        let modes = interfaces.iter().flat_map(|(labels, interface)| {
            let actual = interface.xdp_mode.as_deref().unwrap_or("detached");
            ["native", "generic", "detached"].map(|mode| (with(labels, "mode", mode), (mode == actual).into()))
        });
        page.family("interface_xdp_mode", Gauge, "1 for the mode that XDP is in.", modes)?;
        let all_passed = interfaces.iter().flat_map(|(labels, interface)| {
            let actual = interface.all_passed.as_deref();
            PassReason::ALL.map(|why| (with(labels, "reason", why.name()), (actual == Some(why.name())).into()))
        });
        page.family("interface_all_passed", Gauge, "1 for the main reason, while all passes unranked.", all_passed)?;
        let version = [(with(&[], "version", env!("CARGO_PKG_VERSION")), 1.0)];
        page.family("build_info", Gauge, "Always 1.", version)
    }
}

#[test]
fn every_bucket_ends_where_one_of_the_account_does() {
    assert!(BUCKETS.iter().all(|&bucket| Wait::bounds().any(|bound| bound == bucket)));
}
