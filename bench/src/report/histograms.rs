//! Latencies in the two text forms that HdrHistogram's tools read.

use std::fmt::Write;
use std::time::SystemTime;

use anyhow::{Context, Result};
use floodway_testbed::Latencies;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use hdrhistogram::serialization::{Deserializer, V2DeflateSerializer};

use super::LoadSeries;

/// Those tools expect histograms in nanoseconds, and text in milliseconds.
const NANOS_PER_MILLI: f64 = 1e6;

/// An .hgrm file.
pub fn percentiles(latencies: &Latencies) -> Result<String> {
    let mut text = String::new();
    let mut total = 0;
    writeln!(text, "{:>12} {:>14} {:>10} {:>14}\n", "Value", "Percentile", "TotalCount", "1/(1-Percentile)")?;
    for step in latencies.iter_quantiles(5) {
        let value = step.value_iterated_to() as f64 / NANOS_PER_MILLI;
        let quantile = step.quantile_iterated_to();
        total += step.count_since_last_iteration();
        write!(text, "{value:12.4} {quantile:.12} {total:10}")?;
        if quantile < 1.0 {
            write!(text, " {:14.2}", 1.0 / (1.0 - quantile))?;
        }
        text.push('\n');
    }
    let [mean, deviation, max] =
        [latencies.mean(), latencies.stdev(), latencies.max() as f64].map(|nanos| nanos / NANOS_PER_MILLI);
    let buckets = usize::from(latencies.buckets());
    writeln!(text, "#[Mean    = {mean:12.4}, StdDeviation   = {deviation:12.4}]")?;
    writeln!(text, "#[Max     = {max:12.4}, Total count    = {total:12}]")?;
    let sub_buckets = 2 * latencies.distinct_values() / (buckets + 1);
    writeln!(text, "#[Buckets = {buckets:12}, SubBuckets     = {sub_buckets:12}]")?;
    Ok(text)
}

/// An .hlog file: every second of every run, tagged with the class's name.
pub fn log(series: &LoadSeries) -> Result<Vec<u8>> {
    let intervals =
        || series.runs.iter().flat_map(|run| run.observations.intervals.iter().map(move |interval| (run, interval)));
    let start = intervals().next().map_or(SystemTime::now(), |(_, interval)| interval.start);
    let mut log = Vec::new();
    let mut serializer = V2DeflateSerializer::new();
    let mut writer = IntervalLogWriterBuilder::new()
        .with_start_time(start)
        .with_base_time(start)
        .with_max_value_divisor(NANOS_PER_MILLI)
        .begin_log_with(&mut log, &mut serializer)?;
    for (run, interval) in intervals() {
        // Somebody else's datagram can claim any class.
        let Some(class) = run.classes.get(usize::from(interval.class)) else { continue };
        let latencies: Latencies = Deserializer::new().deserialize(&mut &interval.compressed[..])?;
        let tag = Tag::new(&class.name).context("a name has no comma or space")?;
        let since = interval.start.duration_since(start).unwrap_or_default();
        writer.write_histogram(&latencies, since, interval.length, Some(tag))?;
    }
    Ok(log)
}
