//! The Debian package, unpacked into a temporary folder, and the gateway under what its unit grants.

mod appliance;

use anyhow::{Context, Result};
use appliance::{FLOODWAY, lines, syslog};
use floodway_testbed::*;
use nix::sys::signal::Signal;
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use tempfile::TempDir;

const UNIT: &str = include_str!("../../../packaging/floodway.service");

fn setting(key: &str) -> Vec<&'static str> {
    let values = UNIT.lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    values.flat_map(str::split_whitespace).collect()
}

/// `floodway run` with the unit's capabilities, and the socket on which systemd would listen to it.
struct Service {
    process: Process,
    manager: UnixDatagram,
    socket: PathBuf,
}

impl Service {
    /// `tracer` goes ahead of the command, and must leave it its process id.
    fn start(testbed: &Testbed, tracer: &[&str], binary: &Path, directory: &Path, config: &str) -> Result<Self> {
        let [path, socket, notify] = ["floodway.toml", "socket", "notify"].map(|name| directory.join(name));
        std::fs::write(&path, format!("{config}[control]\nsocket = {socket:?}\nmetrics = '[::1]:9464'\n"))?;
        let manager = UnixDatagram::bind(&notify)?;
        manager.set_read_timeout(Some(Duration::from_secs(1)))?;
        let granted = setting("CapabilityBoundingSet").concat().replace("CAP_", ",+").to_lowercase();
        let mut command = testbed.gateway.command("env");
        command.args(tracer).args(["setpriv", "--no-new-privs", "--inh-caps=-all"]);
        command.arg(format!("--bounding-set=-all{granted}")).arg(binary).arg("run").arg(path);
        command.current_dir("/").env("NOTIFY_SOCKET", notify).env("WATCHDOG_USEC", "400000");
        let service = Self { process: Process::spawn(&mut command)?, manager, socket };
        service.wait_for(Some("READY=1"))?;
        Ok(service)
    }

    /// `None` is a second of silence.
    fn wait_for(&self, news: Option<&str>) -> Result<()> {
        let mut bytes = [0; 256];
        let heard =
            || self.manager.recv(&mut bytes).ok().map(|size| bytes[..size].trim_ascii()) == news.map(str::as_bytes);
        wait_until(news.unwrap_or("silence"), heard).with_context(|| self.process.log())
    }

    fn floodway(&self, arguments: &[&str]) -> Result<String> {
        output_of(Command::new(FLOODWAY).env("FLOODWAY_SOCKET", &self.socket).args(arguments))
    }

    fn stop(&mut self) -> Result<()> {
        self.process.signal(Signal::SIGTERM)?;
        self.wait_for(Some("STOPPING=1"))?;
        assert!(self.process.wait()?.success());
        Ok(())
    }
}

/// Packages the binary under test, and gives the package's path.
fn build_package(directory: &Path, variables: &[(&str, &str)]) -> Result<String> {
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/deb"));
    // Under sudo, rustup would look for a toolchain and for the crates in root's home.
    let tools = Path::new(env!("CARGO")).with_file_name("");
    script.env("PATH", format!("{}:{}", tools.display(), std::env::var("PATH")?));
    script.envs(option_env!("CARGO_HOME").map(|home| ("CARGO_HOME", home)));
    script.env_remove("DEBFULLNAME").env_remove("DEBEMAIL").envs(variables.iter().copied());
    let printed = output_of(script.args(["--binary", FLOODWAY, "--output"]).arg(directory))?;
    Ok(printed.trim().to_owned())
}

#[test]
fn lintian_finds_no_error() -> Result<()> {
    let directory = TempDir::new()?;
    let package = build_package(directory.path(), &[])?;
    let verdict =
        Command::new("lintian").args(["--no-cfg", "--allow-root", "--fail-on", "error", &package]).output()?;
    assert!(verdict.status.success(), "{}", String::from_utf8_lossy(&[verdict.stdout, verdict.stderr].concat()));
    Ok(())
}

#[test]
fn the_package_is_whole_and_its_contents_carry_traffic() -> Result<()> {
    let directory = TempDir::new()?;
    let root = directory.path().join("root");
    let package = build_package(directory.path(), &[("DEBFULLNAME", "Operations"), ("DEBEMAIL", "ops@example.org")])?;
    output_of(Command::new("dpkg-deb").args(["--raw-extract", &package]).arg(&root))?;
    let read = |path: &str| std::fs::read_to_string(root.join(path));
    assert!(read("DEBIAN/control")?.lines().any(|line| line.starts_with("Depends: ") && line.contains("libelf1")));
    assert!(read("DEBIAN/control")?.contains("Maintainer: Operations <ops@example.org>\n"));
    let copyright = read("usr/share/doc/floodway/copyright")?;
    for notice in [
        "The floodway authors",
        "\nasync-nats ",
        "\naws-lc-sys ",
        "Amazon.com",
        "The Libbpf Authors",
        "UNICODE LICENSE",
    ] {
        assert!(copyright.contains(notice), "{notice}");
    }
    assert!(!copyright.contains("anyhow"), "only tests use it");
    for script in ["postinst", "prerm", "postrm"] {
        let script = read(&format!("DEBIAN/{script}"))?;
        assert!(
            !script.lines().any(|line| !line.starts_with('#') && (line.contains("start") || line.contains("enable")))
        );
    }
    assert_eq!(root.join("etc/floodway").read_dir()?.count(), 0);

    let shell = r#"source usr/share/bash-completion/completions/floodway; COMP_WORDS=(floodway to) COMP_CWORD=1
        _floodway floodway to floodway; echo "${COMPREPLY[@]}"; man --manpath usr/share/man floodway-rule-add"#;
    let answer = output_of(Command::new("bash").args(["-ec", shell]).current_dir(&root))?;
    assert!(answer.starts_with("top\n") && answer.contains("--save"), "{answer}");

    // It looks for the unit's program and man page, so it is shown where they are.
    let binary = root.join("usr/bin/floodway");
    let unit = directory.path().join("floodway.service");
    let text = read("usr/lib/systemd/system/floodway.service")?;
    std::fs::write(&unit, text.replace("/usr/bin/floodway", &binary.display().to_string()))?;
    let verdict =
        Command::new("systemd-analyze").env("MANPATH", root.join("usr/share/man")).arg("verify").arg(unit).output()?;
    assert!(verdict.status.success() && !String::from_utf8_lossy(&verdict.stderr).contains("floodway"), "{verdict:?}");

    output_of(Command::new(&binary).arg("check").arg(root.join("usr/share/floodway/floodway.toml")))?;
    let testbed = Testbed::new()?;
    let config = syslog(&binary, directory.path(), "20000/s")?;
    let path = directory.path().join("filled.toml");
    std::fs::write(&path, &config)?;
    output_of(testbed.gateway.command(&binary).arg("doctor").arg(path))?;
    let mut service = Service::start(&testbed, &[], &binary, directory.path(), &config)?;
    let sink = Sink::start(&testbed.backend)?;
    sink.wait_for(lines(50_000, 20_000).run(&testbed.terminals)?.total())?;
    service.stop()?;
    assert!(service.process.log().contains("offered 20000: 20000 delivered"));
    Ok(())
}

#[test]
fn the_watchdog_goes_unfed_while_a_worker_hangs() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let config = syslog(FLOODWAY, directory.path(), "20000/s")?;
    let mut service = Service::start(&testbed, &[], FLOODWAY.as_ref(), directory.path(), &config)?;
    service.wait_for(Some("WATCHDOG=1"))?;
    let mut threads = std::fs::read_dir(format!("/proc/{}/task", service.process.id()))?.flatten();
    let worker =
        threads.find(|thread| std::fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"worker-0\n"));
    // Holds that one thread at its next sleep.
    let mut strace = Command::new("strace");
    strace
        .args(["--trace=ppoll", "--inject=ppoll:delay_enter=60s", "-p"])
        .arg(worker.context("no worker")?.file_name());
    let mut hold = Process::spawn(&mut strace)?;
    hold.wait_until_ready(|hold| hold.log().contains("ppoll("))?;
    service.wait_for(None)?;
    drop(hold);
    service.wait_for(Some("WATCHDOG=1"))?;
    service.stop()
}

#[test]
fn the_journal_gets_levels_and_no_second_time() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let [path, log] = ["floodway.toml", "log"].map(|name| directory.path().join(name));
    // It logs its pool, and then fails.
    std::fs::write(&path, syslog(FLOODWAY, directory.path(), "20000/s")? + "[control]\nsocket = '/dev/null/socket'")?;
    for is_journal in [true, false] {
        let file = std::fs::File::create(&log)?;
        let stream = format!("{}:{}", file.metadata()?.dev(), file.metadata()?.ino() + u64::from(!is_journal));
        testbed.gateway.command(FLOODWAY).arg("run").arg(&path).env("JOURNAL_STREAM", stream).stderr(file).status()?;
        let log = std::fs::read_to_string(&log)?;
        let signs = if is_journal { ["<6>pool of", "\n<3>error: "] } else { ["Z  INFO pool of", "\nerror: "] };
        assert!(signs.iter().all(|sign| log.contains(sign)) && log.starts_with('<') == is_journal, "{log}");
    }
    Ok(())
}

/// The system calls that these names and groups of systemd's stand for.
fn system_calls(names: Vec<&str>) -> Result<BTreeSet<String>> {
    let (groups, calls): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| name.starts_with('@'));
    let mut calls: BTreeSet<_> = calls.into_iter().map(str::to_owned).collect();
    if !groups.is_empty() {
        let listing = output_of(Command::new("systemd-analyze").arg("syscall-filter").args(groups))?;
        calls.extend(system_calls(listing.lines().filter_map(|line| line.strip_prefix("    ")).collect())?);
    }
    Ok(calls)
}

/// The kernel enforces the capabilities. For the rest, a trace shows that nothing else was so much as tried.
#[test]
#[cfg(feature = "nats")]
fn every_backend_keeps_within_what_the_unit_grants() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let mut broker = Process::spawn(testbed.gateway.command("nats-server").args(["-js", "-sd"]).arg(directory.path()))?;
    broker.wait_until_ready(|broker| broker.log().contains("Server is ready"))?;
    testbed.gateway.enter(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let streams = async_nats::jetstream::new(async_nats::connect("127.0.0.1").await?);
            let name = "log".into();
            let subjects = vec!["floodway.>".into()];
            streams
                .create_stream(async_nats::jetstream::stream::Config { name, subjects, ..Default::default() })
                .await?;
            anyhow::Ok(())
        })
    })?;
    let daemon = testbed.gateway.enter(|| std::net::UdpSocket::bind((GATEWAY.v4, 515)))?;
    let config = syslog(FLOODWAY, directory.path(), "20000/s")?.replace("8192", "32768")
        + "[[backend]]\nname = 'daemon'\npreset = 'syslog'\nudp_ports = [515]\nlocal = true\n"
        + "[[backend]]\nname = 'broker'\npreset = 'syslog'\nudp_ports = [516]\nnats = 'nats://localhost:4222'\n";
    let trace = directory.path().join("trace").display().to_string();
    let tracer = ["strace", "-D", "-f", "-o", &trace];
    let mut service = Service::start(&testbed, &tracer, FLOODWAY.as_ref(), directory.path(), &config)?;

    for (port, to) in [(514, None), (515, Some(GATEWAY)), (516, Some(GATEWAY))] {
        Load { to, classes: vec![TrafficClass { port, ..TrafficClass::new(0, "<10>") }], ..lines(1_000, 20) }
            .run(&testbed.terminals)?;
    }
    daemon.set_read_timeout(Some(Duration::from_secs(20)))?;
    (0..20).try_for_each(|_| daemon.recv(&mut [0; 64]).map(drop))?;
    let account = || StatsSnapshot::new(serde_json::from_str(&service.floodway(&["stats", "--json"])?)?);
    wait_until("delivery", || account().is_ok_and(|account| account.sum(|flow| flow.delivered) == 60))
        .with_context(|| service.process.log())?;
    service.floodway(&["rule", "add", "noisy", "debug", "{ from = '192.0.2.66' }", "--backend=syslog", "--save"])?;
    service.floodway(&setting("ExecReload")[1..])?;
    service.stop()?;

    let trace = std::fs::read_to_string(&trace)?;
    let calls = trace.lines().skip_while(|line| !line.contains(&format!("execve({FLOODWAY:?}")));
    let calls = calls.filter_map(|line| line.split_once(' ')?.1.trim_start().split_once('('));
    let allowed = system_calls(setting("SystemCallFilter"))?;
    let mut families = BTreeSet::new();
    // strace prints "???" for a thread that the process's exit ends as it enters a call, which then never runs.
    for (name, arguments) in calls.filter(|&(name, _)| !name.contains(' ') && name != "???") {
        assert!(allowed.contains(name), "the unit does not allow {name}({arguments}");
        if name == "socket" {
            families.extend(arguments.split(',').next());
        } else if name == "openat" && !arguments.contains("O_RDONLY") {
            let places =
                [&*directory.path().to_string_lossy(), "/sys/class/net/", setting("DeviceAllow")[0]].map(String::from);
            assert!(
                places.iter().any(|place| arguments.contains(place)),
                "the unit does not allow writing {arguments}"
            );
        }
    }
    assert_eq!(families, setting("RestrictAddressFamilies").into_iter().collect());
    Ok(())
}
