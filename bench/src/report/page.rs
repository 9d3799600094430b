//! One HTML page that needs no other file, no script and no network.

use anyhow::Result;
use maud::{DOCTYPE, Html, html};

use super::{CLASS_COLUMNS, LoadSeries, RUN_COLUMNS, charts, command_line};

const STYLE: &str = "
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1160px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 2em; border-bottom: 1px solid #ccc; font-size: 1.25em }
code, h2 { overflow-wrap: anywhere }
.table { overflow-x: auto; margin: 1em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2em .9em; text-align: right; border-bottom: 1px solid #e4e4e4 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
figure { display: inline-block; vertical-align: top; max-width: 100%; margin: .5em 0 }
figcaption { max-width: 520px; margin-left: 1em; font-size: .85em; color: #555 }
svg { max-width: 100%; height: auto }
.remark { border-left: 4px solid #e69f00; padding-left: .7em }
";

pub fn render(all: &[LoadSeries]) -> Result<String> {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "floodway load test" }
                style { (Html::from_already_escaped_const(STYLE)) }
            }
            body {
                h1 { "floodway load test" }
                p { code { (command_line()) } br; (humantime::format_rfc3339_seconds(std::time::SystemTime::now())) }
                @if all.len() > 1 { (figure(charts::comparison(all)?, "")) }
                @for series in all { (section(series)?) }
            }
        }
    };
    Ok(page.into_string())
}

fn section(series: &LoadSeries) -> Result<Html> {
    let run = series.featured();
    let at = format!("With {:.0} offered a second.", run.offered_per_second);
    Ok(html! {
        h2 { (series.heading()) }
        @for remark in series.remarks() { p.remark { (remark) } }
        (table(CLASS_COLUMNS, series.class_rows()))
        (figure(charts::latency(run)?, &format!("{at} Lost messages have no latency.")))
        @for pool in &run.observations.pools {
            @let lines = "A priority is refused from its solid line until its dashed one.";
            (figure(charts::idle(pool)?, &format!("{at} Of {} for \"{}\". {lines}", pool.frames, pool.backend)))
        }
        div {
            (figure(charts::delivered(series)?, "While each load lasted."))
            (figure(charts::shares(series)?, "With what arrived after each load's end."))
        }
        @if series.runs.len() > 1 { (table(RUN_COLUMNS, series.run_rows())) }
    })
}

/// The charts escape their own text.
fn figure(svg: String, caption: &str) -> Html {
    html! { figure { (Html::from_already_escaped(svg)) figcaption { (caption) } } }
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Html {
    html! {
        .table { table {
            tr { @for name in header { th { (name) } } }
            @for row in rows { tr { @for cell in row { td { (cell) } } } }
        } }
    }
}
