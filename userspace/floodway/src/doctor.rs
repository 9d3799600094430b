//! Whether this host can run a config, and run it well. It changes nothing, and `run` makes the same fatal checks.

use crate::control::ControlServer;
use crate::host::{self, Finding, Findings, HostProblem, Interfaces, Link, Verdict, shell_quote};
use crate::plan::{WorkerPlan, fits_a_frame};
use crate::{Config, Error, Result};
use bytesize::ByteSize;
use floodway_engine::Router;
use floodway_xdp::Program;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::unistd::{AccessFlags, eaccess};

/// Checks this host against a config.
pub fn doctor(config: &Config) -> Result<Vec<Finding>> {
    let mut findings = Findings::default();
    let names = config.interface_names();
    let interfaces = Interfaces::open().map_err(Error::cannot("open a netlink socket"))?;
    let all = interfaces.all().map_err(Error::cannot("list the interfaces"))?;
    let mut bridged = true;
    if !names.is_empty() {
        let privileged = findings.require("privileges", host::privileges(), |()| "enough to steer traffic".into());
        kernel(&mut findings, config, privileged.is_some());
        let plain = |(_, bridge): &(_, Option<&Link>)| {
            bridge.map_or("none is needed".into(), |bridge| format!("{:?} is a plain bridge of {names:?}", bridge.name))
        };
        bridged = findings.require("bridge", host::find_bridge(&all, &names), plain).is_some();
    }
    let ports: Vec<&Link> = names.iter().filter_map(|name| all.iter().find(|link| link.name == *name)).collect();
    let cpus = |plan: &WorkerPlan| format!("on CPUs {:?}", plan.cpus);
    let plan = bridged.then(|| findings.require("workers", config.plan(&interfaces), cpus)).flatten();
    let planned = plan.iter().flat_map(|plan| &plan.ports).skip(names.len());
    let toward_servers: Vec<&Link> =
        planned.filter_map(|port| all.iter().find(|link| link.name == port.name)).collect();
    if let Some(plan) = plan.filter(|plan| !plan.ports.is_empty()) {
        let bytes = plan.pool_bytes();
        findings.require("memlock", host::memlock(bytes), |()| format!("the pool's {} can be locked", ByteSize(bytes)));
        let memory = plan.describe_memory();
        findings.advise(
            "memory",
            plan.memory_advice().map(|advice| (true, format!("{memory}; {advice}"))),
            memory.clone(),
        );
        queues(&mut findings, config, &plan);
    }
    for link in ports.iter().chain(&toward_servers) {
        // Only a bridge needs the same MTU on both sides.
        let bridged: &[&Link] = if ports.contains(link) { &ports } else { &[] };
        let devices = interfaces.devices_of(link).map_err(Error::cannot("list the interfaces"))?;
        if link.bond.is_some() {
            let members = Vec::from_iter(devices.iter().map(|device| &device.name));
            let none = (members.is_empty(), "it has no members, so messages would wait".into());
            findings.advise(
                &format!("{} bond", link.name),
                [none],
                format!("floodway steers on its members, {members:?}"),
            );
        }
        devices.iter().for_each(|device| interface(&mut findings, config, device, bridged));
    }
    backends(&mut findings, config);
    if let Some(socket) = &config.socket {
        findings
            .require("control socket", ControlServer::check_free(socket), |()| format!("{} is free", socket.display()));
    }
    if config.sweeps() {
        spool(&mut findings, config);
    }
    Ok(findings.0)
}

/// Loading the program is the test that counts, as distributions backport features.
fn kernel(findings: &mut Findings, config: &Config, privileged: bool) {
    let release = nix::sys::utsname::uname().map_or_else(|_| "?".into(), |name| name.release().display().to_string());
    if !privileged {
        return findings.note(
            "kernel",
            Verdict::Warning,
            format!("Linux {release} was not tried, which takes privileges; floodway needs 6.1 or later"),
        );
    }
    let loaded = Program::load(&config.settings, &Router::new(&config.settings), 1, 1);
    let refusal =
        |error| Error::Failure(format!("Linux {release} refuses the XDP program: {error}; use Linux 6.1 or later"));
    findings.require("kernel", loaded.map_err(refusal), |_| format!("Linux {release} takes the XDP program"));
}

fn queues(findings: &mut Findings, config: &Config, plan: &WorkerPlan) {
    let name = &plan.ports[0].name;
    let workers = plan.cpus.len();
    let queues = plan.ports[0].sockets as usize;
    let listed = config.cpus.as_ref().map_or(workers, Vec::len);
    let mend = |count: usize| {
        let command = |device: &String| format!("ethtool -L {} combined {count}", shell_quote(device));
        Vec::from_iter(plan.ports[0].device_names.iter().map(command)).join(" && ")
    };
    let troubles = [
        (
            listed > queues,
            format!(
                "{listed} CPUs are listed, but {name:?} has queues for {queues}; add queues with: {}",
                mend(listed)
            ),
        ),
        (
            queues > 2 * workers,
            format!(
                "{name:?} has {queues} queues for {workers} workers, which makes each ring shallower; use: {}",
                mend(workers)
            ),
        ),
    ];
    findings.advise(
        "queues",
        troubles,
        format!("{queues} on {name:?}, for {workers} worker{}", if workers == 1 { "" } else { "s" }),
    );
}

fn interface(findings: &mut Findings, config: &Config, link: &Link, ports: &[&Link]) {
    let name = shell_quote(&link.name);
    let mtu = link.mtu;
    let topic = |about: &str| format!("{} {about}", link.name);
    if link.has_xdp {
        let taken = HostProblem {
            cause: "an XDP program is attached, and floodway displaces none".into(),
            remedy: "stop what loaded it, which may be a running floodway; find it with: bpftool net".into(),
        };
        findings.note(&topic("XDP"), Verdict::Fatal, Error::from(taken));
    }
    let down = format!("no carrier, so messages would wait; check the cable, and run: ip link set {name} up");
    findings.advise(&topic("link"), [(!link.carrier, down)], "up".into());

    let features = host::xdp_features(link.index).ok();
    let native = features.is_none_or(|features| features.native);
    let zero_copy = config.xdp_options().zero_copy_chunks(link, &link.nic_settings().unwrap_or_default());
    let good = match (features, zero_copy) {
        (None, _) => "this kernel does not say what it can do; `floodway run` logs the mode that it gets".into(),
        (Some(_), Ok(_)) => "native XDP and zero-copy".into(),
        (Some(_), Err(cause)) => format!("native XDP, in copy mode, as {cause}"),
    };
    let generic =
        format!("no native XDP, so the slower generic mode is used; see which driver it is with: ethtool -i {name}");
    findings.advise(&topic("driver"), [(!native, generic)], good);

    let largest = ports.iter().map(|port| port.mtu).max().unwrap_or(mtu);
    let troubles = [
        (
            mtu < largest,
            format!(
                "{mtu}, so longer frames from the other side are lost; raise it with: ip link set {name} mtu {largest}"
            ),
        ),
        (
            !fits_a_frame(mtu),
            format!(
                "{mtu}, which rules out zero-copy, and before Linux 6.6 lets jumbo frames pass unranked; if none are sent, use: ip link set {name} mtu 1500"
            ),
        ),
    ];
    findings.advise(&topic("MTU"), troubles, mtu.to_string());

    let merging =
        link.offloads_among(&["rx-lro", "rx-gro-hw", "rx-udp-gro-forwarding", "rx-gro-list"]).unwrap_or_default();
    let advice = format!(
        "{merging:?} can merge frames before XDP sees them; use: ethtool -K {name} {} off",
        merging.join(" off ")
    );
    findings.advise(&topic("offloads"), [(!merging.is_empty(), advice)], "none merges frames".into());
}

fn backends(findings: &mut Findings, config: &Config) {
    if let Some(bound) = config.open_udp().transpose() {
        findings.require("UDP ports", bound, |_| "those that end in floodway are free".into());
    }
    for (backend, kind) in config.kinds.iter().enumerate() {
        kind.diagnose(backend, &config.settings, findings);
    }
}

fn spool(findings: &mut Findings, config: &Config) {
    let directory = &config.spool_directory;
    let most = ByteSize(config.spool_size);
    let nearest = directory.ancestors().find(|path| path.exists()).unwrap_or(".".as_ref());
    let disk = eaccess(nearest, AccessFlags::W_OK | AccessFlags::X_OK).and_then(|()| statfs(nearest));
    let Some(disk) = disk.ok().filter(|_| nearest.is_dir()) else {
        let remedy = format!(
            "choose another `sweep.directory`, or run: sudo install -d -m 700 -o \"$USER\" {}",
            shell_quote(&directory.to_string_lossy())
        );
        let (verdict, effect) =
            if nearest.is_dir() { (Verdict::Warning, ", so sweeping would wait") } else { (Verdict::Fatal, "") };
        return findings.note(
            "spool",
            verdict,
            format!("{nearest:?} is no folder that this user can write{effect}; {remedy}"),
        );
    };
    let held: u64 = floodway_spool::list(directory).unwrap_or_default().iter().map(|queue| queue.bytes).sum();
    let room = ByteSize(held + disk.blocks_available() * disk.block_size() as u64);
    let troubles = [
        (
            disk.filesystem_type() == TMPFS_MAGIC,
            format!("{directory:?} is in memory, so a reboot would lose it; put `sweep.directory` on a disk"),
        ),
        (room < most, format!("its disk has room for {room}, less than {most}; free some, or lower `sweep.max_size`")),
    ];
    findings.advise("spool", troubles, format!("room for {most} in {directory:?}"));
}
