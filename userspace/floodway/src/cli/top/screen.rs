//! What `floodway top` draws. Colour only repeats what the words say.

use super::recent::{RecentStats, WINDOW, quantile};
use crate::output::list;
use floodway::stats::{Backend, Flow, Stats};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};

/// The rows that are not about one priority. Each priority takes two.
const FIXED_ROWS: u16 = 13;
/// The width of a name at 80 columns, and of a number.
const NAME: u16 = 13;
const NUMBER: u16 = 7;

/// What the user has chosen to look at.
#[derive(Default)]
pub struct ScreenState {
    pub backend: usize,
    pub first_priority: usize,
    pub transmit: bool,
    pub colour: bool,
}

/// Three digits at most, with a prefix.
fn count(number: f64) -> String {
    let (scale, prefix) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|&(scale, _)| number >= scale * 0.9995)
        .unwrap_or((1.0, ""));
    // Rounded up below one, so that a rare drop does not read as none.
    let number = if number < 1.0 { number.ceil() } else { number / scale };
    format!("{number:.*}{prefix}", usize::from(scale > 1.0 && number < 99.95))
}

fn time(seconds: f64) -> String {
    let (scale, unit) = [(3600.0, "h"), (60.0, "min"), (1.0, "s"), (1e-3, "ms")]
        .into_iter()
        .find(|&(scale, _)| seconds >= scale)
        .unwrap_or((1e-6, "µs"));
    format!("{:.*}{unit}", usize::from(seconds / scale < 9.95), seconds / scale)
}

/// The first `names` cells are aligned to the left, the others to the right.
fn row<const N: usize>(names: usize, cells: [impl Into<String>; N]) -> Row<'static> {
    let lines = cells.into_iter().map(|cell| Line::from(cell.into())).enumerate();
    Row::new(lines.map(|(at, line)| if at < names { line } else { line.right_aligned() }))
}

impl ScreenState {
    pub fn draw(&mut self, frame: &mut Frame, recent: &RecentStats) {
        self.backend %= recent.now().backends.len();
        let priorities = self.of(recent.now()).priorities.len();
        let rows = (frame.area().height.saturating_sub(FIXED_ROWS) / 2).clamp(1, priorities as u16);
        self.first_priority = self.first_priority.min(priorities - usize::from(rows));
        let [head, flows, idle, holders] =
            Layout::vertical([Length(2), Length(rows + 1), Length(rows + 1), Fill(1)]).spacing(1).areas(frame.area());
        let [holders, host, keys] = Layout::vertical([Fill(1), Length(1), Length(1)]).areas(holders);
        let shown = self.first_priority..self.first_priority + usize::from(rows);

        frame.render_widget(ratatui::text::Text::from(vec![self.title(recent), self.backlog(recent)]), head);
        frame.render_widget(self.flows(recent, shown.clone(), flows), flows);
        frame.render_widget(self.thresholds(recent.now(), shown.clone(), idle), idle);
        let holders = self.servers(frame, recent, holders);
        self.holders(frame, recent, holders);
        frame.render_widget(self.host(recent), host);
        let mut hints = vec!["q quit".to_owned(), "d direction".into()];
        if recent.now().backends.len() > 1 {
            hints.push(format!("b backend {}/{}", self.backend + 1, recent.now().backends.len()));
        }
        if shown.len() < priorities {
            hints.push(format!("↑↓ priorities {}-{}/{priorities}", shown.start + 1, shown.end));
        }
        hints.push(format!("last {}s", WINDOW.as_secs()));
        frame.render_widget(Line::from(hints.join("   ")).dim(), keys);
    }

    fn of<'a>(&self, stats: &'a Stats) -> &'a Backend {
        &stats.backends[self.backend]
    }

    fn flow<'a>(&self, stats: &'a Stats, priority: usize) -> &'a Flow {
        let priority = &self.of(stats).priorities[priority];
        if self.transmit { &priority.transmit } else { &priority.receive }
    }

    fn sum(&self, stats: &Stats, term: fn(&Flow) -> u64) -> f64 {
        (0..self.of(stats).priorities.len()).map(|at| term(self.flow(stats, at)) as f64).sum()
    }

    fn paint(&self, colour: Color, when: bool) -> Style {
        if self.colour && when { Style::new().fg(colour) } else { Style::new() }
    }

    fn title(&self, recent: &RecentStats) -> Line<'static> {
        let Backend { name, rate, pace, paused, .. } = self.of(recent.now());
        if recent.silence() > WINDOW {
            let silence = format!("the gateway has not answered for {}", time(recent.silence().as_secs_f64()));
            return Line::styled(silence, self.paint(Color::Red, true).bold());
        }
        if let Some(down) = crate::show::down(self.of(recent.now())).filter(|_| !self.transmit) {
            return Line::styled(format!("{name} is {down}"), self.paint(Color::Red, true).bold());
        }
        let terms: [fn(&Flow) -> u64; 3] = [|flow| flow.offered, |flow| flow.delivered, Flow::dropped_in_all];
        let [offered, delivered, dropped] = terms.map(|term| count(recent.rate(|stats| self.sum(stats, term))));
        let way = match (self.transmit, paused) {
            (true, _) => format!("from {name}"),
            (false, true) => format!("to {name}, PAUSED"),
            (false, false) => format!("to {name} at {}", crate::show::rate(rate, *pace)),
        };
        Line::from(format!("floodway {way}: {offered}/s in, {delivered}/s out, {dropped}/s dropped")).bold()
    }

    fn backlog(&self, recent: &RecentStats) -> Line<'static> {
        let stats = recent.now();
        let backend = self.of(recent.now());
        let queued = self.sum(stats, |flow| flow.queued);
        let swept = self.sum(stats, |flow| flow.swept);
        let mut parts = vec![format!("{} in memory", count(queued)), format!("{} on disk", count(swept))];
        if !self.transmit && queued + swept > 0.0 {
            parts.extend(backend.swept_age().map(|age| format!("the oldest {} old", time(age))));
            parts.extend(backend.drain_seconds.map(|drain| format!("{} to drain", time(drain))));
        }
        Line::from(format!("backlog: {}", list(parts)))
    }

    fn flows(&self, recent: &RecentStats, shown: std::ops::Range<usize>, area: Rect) -> Table<'static> {
        let rows = shown.map(|at| {
            let before = self.flow(recent.before(), at);
            let now = self.flow(recent.now(), at);
            let rate = |term: fn(&Flow) -> u64| recent.rate(|stats| term(self.flow(stats, at)) as f64);
            let wait = |at| quantile(&before.wait, &now.wait, at).map_or("-".into(), time);
            // Inhibit comes and goes many times a second in an overload; a snapshot may fall between.
            let inhibited = now.inhibited || now.dropped.get("inhibited") > before.dropped.get("inhibited");
            let dropped = rate(Flow::dropped_in_all);
            let cells = [
                self.of(recent.now()).priorities[at].name.clone(),
                count(rate(|flow| flow.offered)),
                count(rate(|flow| flow.delivered)),
                count(dropped),
                count(now.queued as f64),
                count(now.swept as f64),
                wait(0.5),
                wait(0.99),
                if inhibited { "INHIBITED" } else { "" }.into(),
            ];
            let style = self.paint(Color::Yellow, inhibited || now.swept > 0);
            row(1, cells).style(style.patch(self.paint(Color::Red, dropped > 0.0)))
        });
        let widths = [vec![Length(name_width(area))], vec![Length(NUMBER); 7], vec![Length(10)]].concat();
        let headings = ["priority", "in/s", "out/s", "drop/s", "queued", "on disk", "p50", "p99", ""];
        Table::new(rows, widths).header(row(1, headings).reversed())
    }

    /// The idle count as a bar, and under it, on the same scale, where each priority stops and starts again.
    fn thresholds(&self, stats: &Stats, shown: std::ops::Range<usize>, area: Rect) -> Table<'static> {
        const FIGURES: u16 = 27;
        let Backend { frames, idle, priorities, .. } = self.of(stats);
        let width = area.width.saturating_sub(name_width(area) + FIGURES + 2).max(1);
        let cell = |at: u32| (u64::from(at.min(*frames)) * u64::from(width - 1) / u64::from(*frames)) as usize;
        let bar = "█".repeat(cell(*idle) + 1) + &"░".repeat(cell(*frames) - cell(*idle));
        let figures = format!("{} of {}", count((*idle).into()), count((*frames).into()));
        let rows = shown.map(|at| {
            let &Flow { inhibit_start, inhibit_release, inhibited, .. } = self.flow(stats, at);
            let start = cell(inhibit_start);
            let release = cell(inhibit_release);
            let span = (release - start).checked_sub(1).map_or("│".into(), |gap| format!("├{}┤", "─".repeat(gap)));
            let figures = format!("stops {}, resumes {}", count(inhibit_start.into()), count(inhibit_release.into()));
            row(3, [priorities[at].name.clone(), " ".repeat(start) + &span, figures])
                .style(self.paint(Color::Yellow, inhibited))
        });
        Table::new(rows, [name_width(area), width, FIGURES]).header(row(3, ["idle frames".into(), bar, figures]))
    }

    /// Draws the backend's servers at the top of `area`, those that are down first, and gives the rest of it.
    fn servers(&self, frame: &mut Frame, recent: &RecentStats, area: Rect) -> Rect {
        let mut servers = Vec::from_iter(&self.of(recent.now()).servers);
        let Some(width) = servers.iter().map(|server| server.address.len() as u16).max() else { return area };
        servers.sort_by_key(|server| server.up);
        let [own, rest] = Layout::vertical([Length(servers.len() as u16 + 1), Fill(1)]).spacing(1).areas(area);
        let rows = servers.into_iter().map(|server| {
            let sent = recent.rate(|stats| {
                // One that a reload has just added has no rate yet.
                self.of(stats).servers.iter().find(|it| it.address == server.address).unwrap_or(server).sent as f64
            });
            let mut state = crate::show::server_state(server);
            if server.up && server.pace.is_some() {
                state += &format!(", {}", crate::show::rate(&server.rate, server.pace));
            }
            let cells = [server.address.clone(), state, count(sent)];
            row(2, cells).style(self.paint(Color::Red, !server.up))
        });
        let header = row(2, ["server", "state", "out/s"]).reversed();
        frame.render_widget(Table::new(rows, [Length(width), Fill(1), Length(NUMBER)]).header(header), own);
        rest
    }

    fn holders(&self, frame: &mut Frame, recent: &RecentStats, area: Rect) {
        let Backend { top_terminals, sources, .. } = self.of(recent.now());
        let address = top_terminals.iter().map(|top| top.address.to_string().len()).fold(15, usize::max) as u16;
        let [left, right] = Layout::horizontal([Length(address + 18), Fill(1)]).spacing(3).areas(area);
        let rows = top_terminals
            .iter()
            .map(|top| row(2, [top.address.to_string(), top.priority.clone(), count(top.waiting.into())]));
        let header = row(2, ["holding most", "priority", "waiting"]).reversed();
        frame.render_widget(Table::new(rows, [address, 9, NUMBER]).header(header), left);

        let figures = |at: usize| {
            let served = recent.rate(|stats| self.of(stats).sources[at].served as f64);
            let refused = recent.rate(|stats| self.of(stats).sources[at].refused as f64);
            (sources[at].name.as_deref().unwrap_or("(unnamed)"), sources[at].waiting, served, refused)
        };
        let mut busiest: Vec<_> = (0..sources.len()).map(figures).collect();
        busiest.sort_by_key(|&(_, waiting, served, refused)| std::cmp::Reverse(waiting + (served + refused) as u64));
        let rows = busiest.into_iter().map(|(name, waiting, served, refused)| {
            row(1, [name.into(), count(waiting as f64), count(served), count(refused)])
                .style(self.paint(Color::Red, refused > 0.0))
        });
        let header = row(1, ["source", "waiting", "out/s", "refused/s"]).reversed();
        frame.render_widget(
            Table::new(rows, [Fill(1), Length(NUMBER), Length(NUMBER), Length(9)]).header(header),
            right,
        );
    }

    /// Trouble comes first, as a narrow terminal cuts the end off.
    fn host(&self, recent: &RecentStats) -> Line<'static> {
        let Stats { interfaces, workers, .. } = recent.now();
        let down = interfaces.iter().filter(|interface| !interface.carrier || interface.xdp_mode.is_none());
        let mut parts: Vec<_> = down.map(|interface| format!("{} is DOWN", interface.name)).collect();
        parts.extend(interfaces.iter().flat_map(crate::show::unranked));
        for interface in interfaces {
            let dropped = recent.rate(|stats| {
                // One that has just appeared has no rate yet.
                stats.interfaces.iter().find(|it| it.name == interface.name).unwrap_or(interface).nic_dropped as f64
            });
            parts.extend((dropped > 0.0).then(|| format!("{}/s lost in the NIC {}", count(dropped), interface.name)));
        }
        let lost = recent.rate(|stats| stats.kernel_dropped as f64);
        let style = self.paint(Color::Red, lost > 0.0 || !parts.is_empty());
        let passed = recent.rate(|stats| stats.passed.values().sum::<u64>() as f64);
        let busy = (0..workers.len()).map(|at| recent.rate(|stats| stats.workers[at].busy_seconds)).fold(0.0, f64::max);
        parts.push(format!("{}/s lost in the kernel, {}/s passed unranked", count(lost), count(passed)));
        let policed = recent.rate(|stats| stats.policed.values().sum::<u64>() as f64);
        parts.extend((policed > 0.0).then(|| format!("{}/s policed", count(policed))));
        parts.push(format!("busiest worker {:.0}%", 100.0 * busy.min(1.0)));
        Line::styled(list(parts), style)
    }
}

/// Names get what a wider terminal has to spare.
fn name_width(area: Rect) -> u16 {
    NAME + area.width.saturating_sub(80).min(20)
}

#[test]
fn an_interface_s_trouble_comes_first() {
    let stats = |nic_dropped, unseen| {
        let name = "eth1".into();
        let xdp_mode = Some("native".into());
        let interface =
            floodway::stats::Interface { name, carrier: true, xdp_mode, nic_dropped, unseen, ..Default::default() };
        Stats { interfaces: vec![interface], ..Stats::default() }
    };
    let start = std::time::Instant::now();
    let mut recent = RecentStats::new(start, stats(500, false));
    assert!(ScreenState::default().host(&recent).to_string().starts_with("0/s lost in the kernel"));
    recent.add(start + WINDOW, stats(800, true));
    let line = ScreenState::default().host(&recent).to_string();
    assert!(line.starts_with("eth1 has traffic that XDP does not see, 100/s lost in the NIC eth1, 0/s"), "{line}");
}

#[test]
fn numbers_fit_their_columns() {
    assert_eq!([0.0, 0.3, 999.4, 999.6, 99_960.0, 2.5e6].map(count), ["0", "1", "999", "1.0k", "100k", "2.5M"]);
    assert_eq!(
        [35e-6, 0.0025, 0.25, 59.0, 90.0, 7200.0].map(time),
        ["35µs", "2.5ms", "250ms", "59s", "1.5min", "2.0h"]
    );
}
