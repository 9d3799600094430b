//! What `floodway doctor` finds out about each server. It sends them only what a running gateway would.

use super::config::{Check, Protocol, ServerOptions, ServersConfig};
use super::monitor::{Checker, UdpProber, connect, loop_fault, tls_connector, usable_route};
use super::url::{Scheme, ServerUrl};
use crate::host::{self, Findings, HostRoute, Interfaces, Verdict, shell_quote};
use crate::parse::text::plain;
use crate::thread::runtime;
use crate::{Error, Result};
use floodway_engine::forward::{LivenessVerdict, SourceAddress};
use ipnet::IpNet;
use std::time::Duration;

/// A UDP server is probed for so many rounds of this length.
const ROUND: Duration = Duration::from_millis(10);
const ROUNDS: u32 = 30;

pub(super) fn diagnose(config: &ServersConfig, name: &str, from: &[IpNet], findings: &mut Findings) {
    if let Err(error) = examine(config, from, findings) {
        findings.note(&format!("{name} servers"), Verdict::Fatal, error);
    }
}

fn examine(ServersConfig { servers, options }: &ServersConfig, from: &[IpNet], findings: &mut Findings) -> Result<()> {
    let tls = tls_connector(&options.tls, servers)?;
    let runtime = runtime()?;
    let interfaces = Interfaces::open().map_err(Error::cannot("open a netlink socket"))?;
    for url in servers {
        if let Protocol::Udp(source) = options.protocol {
            udp_server(url, source, options, from, &interfaces, findings);
        } else {
            let good = if url.scheme == Scheme::Tls { "connected, and its certificate is valid" } else { "connected" };
            note(findings, url, "", runtime.block_on(connect(url, tls.as_ref())).map(|_| good.into()));
        }
        if let Some(check) = &options.check {
            match runtime.block_on(Checker::new(check, url, &options.udp_ports).run()) {
                Err(cause) if matches!(check, Check::Preset(_)) => {
                    let effect = "the server is down while another answers it, unless `check = false`";
                    findings.note(&format!("{url} check"), Verdict::Warning, format!("{}; {effect}", plain(&cause)));
                }
                outcome => note(findings, url, " check", outcome.map(|()| "passes".into())),
            }
        }
    }
    Ok(())
}

/// A server that is down is no reason not to start.
fn note(findings: &mut Findings, url: &ServerUrl, topic: &str, outcome: Result<String, String>) {
    match outcome {
        Ok(good) => findings.note(&format!("{url}{topic}"), Verdict::Good, good),
        Err(cause) => {
            findings.note(&format!("{url}{topic}"), Verdict::Warning, format!("messages would wait: {}", plain(&cause)))
        }
    }
}

fn udp_server(
    url: &ServerUrl,
    source: SourceAddress,
    options: &ServerOptions,
    from: &[IpNet],
    interfaces: &Interfaces,
    findings: &mut Findings,
) {
    let address = url.udp_address().expect("it is a UDP server");
    if let Some(fault) = interfaces.route_to(address).ok().and_then(|route| loop_fault(url, &route, options)) {
        return findings.note(&url.to_string(), Verdict::Fatal, fault);
    }
    let route = match usable_route(interfaces, url, options) {
        Ok(route) => route,
        Err(cause) => return note(findings, url, " route", Err(cause)),
    };
    let via = if route.next_hop == address { String::new() } else { format!(" via {}", route.next_hop) };
    let is_bypassed = options.listen.is_none() && route.suits_xdp(&interfaces.all().unwrap_or_default());
    let how = if is_bypassed { "AF_XDP" } else { "the kernel" };
    note(
        findings,
        url,
        " route",
        Ok(format!("on {:?}{via}, from {}, MTU {}, by {how}", route.link.name, route.source, route.mtu)),
    );
    note(findings, url, "", probe(url, &route, options, interfaces));
    if source == SourceAddress::Terminal {
        return_route(url, &route, from, findings);
    }
}

fn probe(
    url: &ServerUrl,
    route: &HostRoute,
    options: &ServerOptions,
    interfaces: &Interfaces,
) -> Result<String, String> {
    let mut prober = UdpProber::open(url, options).map_err(|error| format!("it cannot be probed: {error}"))?;
    let mut verdict = LivenessVerdict::Unknown;
    for _ in 0..ROUNDS {
        verdict = prober.round(verdict == LivenessVerdict::Alive, route.mtu);
        std::thread::sleep(ROUND);
    }
    if route.is_plain_ethernet() && interfaces.resolve(route).is_none() {
        return Err(format!("{} does not answer on {:?}", route.next_hop, route.link.name));
    }
    prober
        .cause(verdict)
        .or_else(|| prober.describe_closed_ports())
        .map_or_else(|| Ok("nothing refuses its probes".into()), Err)
}

/// Nothing here can see the server's routes, so it names the ones that are needed.
fn return_route(url: &ServerUrl, route: &HostRoute, from: &[IpNet], findings: &mut Findings) {
    let own = route.source;
    let terminals = Vec::from_iter(from.iter().filter(|net| net.addr().is_ipv4() == own.is_ipv4()));
    let topic = format!("{url} replies");
    if terminals.is_empty() {
        return findings.note(
            &topic,
            Verdict::Warning,
            "it would get nothing, as no terminal in `from` is of its IP version",
        );
    }
    let commands = Vec::from_iter(terminals.iter().map(|net| format!("ip route add {net} via {own}"))).join(" && ");
    let place = if Some(route.next_hop) == url.udp_address() { "on the server" } else { "on the routers between" };
    findings.note(
        &topic,
        Verdict::Good,
        format!("if it sends any, they must come back through this host; {place}, run: {commands}"),
    );

    let interface = &route.link.name;
    let is = |setting: &str, value: &str| host::sysctl(setting).is_some_and(|found| found == value);
    let forwarding =
        if own.is_ipv4() { format!("ipv4/conf/{interface}/forwarding") } else { "ipv6/conf/all/forwarding".into() };
    let command = |setting: &str, value: u8| format!("sysctl -w {}={value}", shell_quote(&format!("net/{setting}")));
    let redirects = ["all", interface].map(|scope| format!("ipv4/conf/{scope}/send_redirects"));
    let is_one_armed = own.is_ipv4() && terminals.iter().any(|net| net.prefix_len() == 0 || is_reached_by(net, route));
    let troubles = [
        (
            is(&forwarding, "0"),
            format!(
                "off, so with that route all else that the server sends to terminals would end here; run: {}",
                command(&forwarding, 1)
            ),
        ),
        (
            is_one_armed && redirects.iter().any(|setting| is(setting, "1")),
            format!(
                "ICMP redirects would teach the server to reply past this host; run: {}",
                redirects.each_ref().map(|setting| command(setting, 0)).join(" && ")
            ),
        ),
    ];
    findings.advise(&format!("{url} forwarding"), troubles, "on, for all else that takes that route".into());
}

/// Whether terminals are behind the interface that a server's route takes.
fn is_reached_by(terminals: &IpNet, route: &HostRoute) -> bool {
    let terminal = terminals.hosts().next().unwrap_or(terminals.addr());
    Interfaces::open().and_then(|it| it.route_to(terminal)).is_ok_and(|other| other.link.index == route.link.index)
}
