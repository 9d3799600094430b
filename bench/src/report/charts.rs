//! The report's charts, as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::{LoadSeries, time};
use crate::results::IdleFrameHistory;
use crate::results::{ClassResult, LoadResult};

const SIZE: (u32, u32) = (560, 380);
const FONT: &str = "sans-serif";
/// Okabe and Ito's, which most colour-blind readers can tell apart.
const COLOURS: [u32; 7] = [0xd55e00, 0x0072b2, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x555555];

#[derive(Clone, Copy)]
enum Axis {
    /// From zero, with its title.
    Linear(&'static str),
    Percent,
    /// The logarithm of microseconds.
    Latency(&'static str),
    /// The number of nines in a percentile.
    Nines,
}

impl Axis {
    fn title(self) -> &'static str {
        match self {
            Self::Linear(title) | Self::Latency(title) => title,
            Self::Percent => "delivered",
            Self::Nines => "percentile",
        }
    }

    /// Its extent for these values, and how many labels it may have.
    fn fit(self, values: impl Iterator<Item = f64> + Clone) -> (std::ops::Range<f64>, usize) {
        let least = values.clone().reduce(f64::min).unwrap_or(0.0);
        let most = values.fold(1.0, f64::max);
        let decades = |from: f64, to: f64| (from..to, (to - from) as usize + 1);
        match self {
            Self::Linear(_) => (0.0..most * 1.04, 8),
            Self::Percent => (0.0..104.0, 6),
            Self::Latency(_) => decades(least.floor(), most.floor() + 1.0),
            Self::Nines => decades(0.0, most.ceil()),
        }
    }

    fn label(self, value: f64) -> String {
        let short = |value: f64| (value * 1e4).round() / 1e4;
        match self {
            Self::Linear(_) if value >= 1e6 => format!("{}M", short(value / 1e6)),
            Self::Linear(_) if value >= 1e3 => format!("{}k", short(value / 1e3)),
            Self::Linear(_) => short(value).to_string(),
            Self::Percent => format!("{value:.0}%"),
            Self::Latency(_) => time(10_f64.powf(value)),
            Self::Nines => format!("{}%", short(100.0 - 100.0 / 10_f64.powf(value))),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stroke {
    Plain,
    Dotted,
    Dashed,
}

struct Curve {
    /// Without one it is left out of the legend.
    name: Option<String>,
    colour: usize,
    stroke: Stroke,
    points: Vec<(f64, f64)>,
}

impl Curve {
    fn new(name: &str, colour: usize, stroke: Stroke, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        Self { name: Some(name.into()), colour, stroke, points: points.into_iter().collect() }
    }
}

fn svg(size: (u32, u32), draw: impl FnOnce(&DrawingArea<SVGBackend, Shift>) -> Result<()>) -> Result<String> {
    let mut text = String::new();
    {
        let area = SVGBackend::with_string(&mut text, size).into_drawing_area();
        area.fill(&WHITE)?;
        draw(&area)?;
        area.present()?;
    }
    Ok(text)
}

fn single(title: &str, x: Axis, y: Axis, curves: &[Curve]) -> Result<String> {
    svg(SIZE, |area| draw(area, title, x, y, curves))
}

fn draw(area: &DrawingArea<SVGBackend, Shift>, title: &str, x: Axis, y: Axis, curves: &[Curve]) -> Result<()> {
    let colour = |curve: &Curve| {
        let [_, red, green, blue] = COLOURS[curve.colour % COLOURS.len()].to_be_bytes();
        RGBColor(red, green, blue)
    };
    // The legend goes below, where it hides no curve.
    let mut left = 70;
    let mut top = 0;
    let width = area.dim_in_pixel().0 as i32;
    let mut entries = Vec::new();
    for (curve, name) in curves.iter().filter_map(|curve| Some((curve, curve.name.as_ref()?))) {
        let length = 40 + 7 * name.chars().count() as i32;
        if left + length > width && left > 70 {
            left = 70;
            top += 18;
        }
        entries.push((left, top + 8, curve, name));
        left += length;
    }
    let (area, legend) = area.split_vertically(area.dim_in_pixel().1 as i32 - (top + 24).min(150));
    for (left, top, curve, name) in entries {
        legend.draw(&PathElement::new([(left, top), (left + 18, top)], colour(curve).stroke_width(3)))?;
        legend.draw(&Text::new(name.clone(), (left + 24, top - 6), (FONT, 16)))?;
    }

    let points = curves.iter().flat_map(|curve| &curve.points);
    let (xs, x_labels) = x.fit(points.clone().map(|at| at.0));
    let (ys, y_labels) = y.fit(points.map(|at| at.1));
    let mut chart = ChartBuilder::on(&area)
        .caption(title, (FONT, 20))
        .margin(8)
        .margin_right(30)
        .x_label_area_size(42)
        .y_label_area_size(68)
        .build_cartesian_2d(xs, ys)?;
    let mut mesh = chart.configure_mesh();
    mesh.x_labels(x_labels).y_labels(y_labels).x_desc(x.title()).y_desc(y.title()).label_style((FONT, 15));
    mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.1));
    mesh.x_label_formatter(&|&value| x.label(value)).y_label_formatter(&|&value| y.label(value)).draw()?;
    // The first, which matters most, ends up on top.
    for curve in curves.iter().rev() {
        let points = curve.points.iter().copied();
        let colour = colour(curve);
        match curve.stroke {
            Stroke::Dashed => chart.draw_series(DashedLineSeries::new(points, 6, 4, colour.stroke_width(1)))?,
            Stroke::Plain => chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?,
            Stroke::Dotted => {
                chart.draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?
            }
        };
    }
    Ok(())
}

const OFFERED: Axis = Axis::Linear("offered a second, in all");

fn by_load(name: &str, colour: usize, series: &LoadSeries, figure: impl Fn(&LoadResult) -> Option<f64>) -> Curve {
    let points = series.rising().into_iter().filter_map(|run| Some((run.offered_per_second, figure(run)?)));
    Curve::new(name, colour, Stroke::Dotted, points)
}

fn decade(micros: f64) -> f64 {
    micros.max(1.0).log10()
}

pub fn delivered(series: &LoadSeries) -> Result<String> {
    let most = series.runs.iter().map(|run| run.delivered_per_second).fold(0.0, f64::max) * 1.2;
    let curves = [
        by_load("delivered", 1, series, |run| Some(run.delivered_per_second)),
        Curve::new("no loss", 6, Stroke::Dashed, [(0.0, 0.0), (most, most)]),
    ];
    single("Delivered against offered load", OFFERED, Axis::Linear("delivered a second"), &curves)
}

pub fn shares(series: &LoadSeries) -> Result<String> {
    let curve = |(at, class): (usize, &ClassResult)| by_load(&class.name, at, series, |run| run.classes[at].percent());
    let curves: Vec<_> = series.featured().classes.iter().enumerate().map(curve).collect();
    single("Share delivered, by priority", OFFERED, Axis::Percent, &curves)
}

pub fn latency(run: &LoadResult) -> Result<String> {
    let curve = |(at, class): (usize, &ClassResult)| {
        // Beyond one in so many, a percentile is only the maximum.
        let steps = ((class.latencies.len() as f64).log10().min(6.0) * 20.0) as u32;
        let point =
            |nines: f64| (nines, decade(class.latencies.value_at_quantile(1.0 - 0.1_f64.powf(nines)) as f64 / 1e3));
        Curve::new(&class.name, at, Stroke::Plain, (0..=steps).map(|step| point(f64::from(step) / 20.0)))
    };
    let curves: Vec<_> = run.classes.iter().enumerate().filter(|(_, class)| class.delivered > 0).map(curve).collect();
    single("Latency by percentile", Axis::Nines, Axis::Latency("since it was due to be sent"), &curves)
}

pub fn idle(pool: &IdleFrameHistory) -> Result<String> {
    let end = pool.idle.last().map_or(0.0, |&(seconds, _)| seconds);
    let level = |frames: u32| [(0.0, frames.into()), (end, frames.into())];
    let mut curves = vec![Curve::new("idle", 6, Stroke::Plain, pool.idle.iter().map(|&(at, idle)| (at, idle.into())))];
    for (at, threshold) in pool.thresholds.iter().enumerate() {
        curves.push(Curve::new(&threshold.priority, at, Stroke::Plain, level(threshold.start)));
        curves.push(Curve { name: None, ..Curve::new("", at, Stroke::Dashed, level(threshold.release)) });
    }
    single("Idle frames against the thresholds", Axis::Linear("seconds"), Axis::Linear("frames"), &curves)
}

/// How the first priority fares on each path.
pub fn comparison(all: &[LoadSeries]) -> Result<String> {
    let curves = |figure: fn(&ClassResult) -> Option<f64>| -> Vec<Curve> {
        let curve =
            |(at, series): (usize, &LoadSeries)| by_load(&series.name, at, series, |run| figure(&run.classes[0]));
        all.iter().enumerate().map(curve).collect()
    };
    let name = &all[0].featured().classes[0].name;
    let p99 = |class: &ClassResult| Some(decade(class.latency_us?.p99));
    svg((2 * SIZE.0, SIZE.1), |area| {
        let (left, right) = area.split_horizontally(SIZE.0);
        draw(
            &left,
            &format!("Share of {name} messages delivered"),
            OFFERED,
            Axis::Percent,
            &curves(ClassResult::percent),
        )?;
        draw(&right, &format!("Latency of {name} messages"), OFFERED, Axis::Latency("p99"), &curves(p99))
    })
}
