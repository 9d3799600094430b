//! What an operator sees and relies on: `doctor`, the log, and the privileges that are kept.

use crate::*;
use floodway_testbed::{BRIDGE, output_of, wait_until};

/// The exit status, and the lines of the checks that did not come out well.
fn doctor(testbed: &Testbed, wrapper: &[&str], config: &str) -> Result<(i32, Vec<String>)> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("floodway.toml");
    std::fs::write(&path, format!("{config}\n[control]\nsocket = {:?}", folder.path().join("socket")))?;
    let output = testbed.gateway.command("env").args(wrapper).args([FLOODWAY, "doctor"]).arg(path).output()?;
    let report = String::from_utf8(output.stdout)?;
    assert!(report.contains("kernel") && report.contains("offloads"), "{report}");
    let troubles = report.lines().filter(|line| line.contains(" PROBLEM ") || line.contains(" warning "));
    Ok((output.status.code().unwrap(), troubles.map(Into::into).collect()))
}

#[test]
fn the_doctor_s_commands_mend_what_it_finds() -> Result<()> {
    let testbed = Testbed::with_links(LinkOptions { queues: 4, mtu: 1500 }, LinkOptions { queues: 1, mtu: 1500 })?;
    let good = config("1000/s", "[workers]\ncpus = [0, 1]");
    let shell = |script: &str| output_of(testbed.gateway.command("sh").args(["-c", script]));
    assert_eq!(doctor(&testbed, &[], &good)?, (0, vec![]));
    for (fault, status) in [
        (format!("ip link set {BRIDGE} type bridge stp_state 1"), 1),
        (format!("ip link set {TO_BACKEND} nomaster"), 1),
        (format!("ip link set {TO_BACKEND} down"), 0),
        (format!("ip link set {TO_BACKEND} mtu 1400"), 0),
        (format!("ethtool -K {TO_TERMINALS} rx-udp-gro-forwarding on"), 0),
    ] {
        shell(&fault)?;
        let (found, troubles) = doctor(&testbed, &[], &good)?;
        assert_eq!((found, troubles.len()), (status, 1), "{fault}: {troubles:?}");
        shell(troubles[0].rsplit(": ").next().unwrap())?;
        assert_eq!(doctor(&testbed, &[], &good)?, (0, vec![]), "{fault}");
    }
    assert!(!is_attached(&testbed)?);

    let finds = |wrapper: &[&str], config: &str, status, words: &str| -> Result<()> {
        let (found, troubles) = doctor(&testbed, wrapper, config)?;
        assert!(found == status && troubles.iter().any(|line| line.contains(words)), "{found} {troubles:?}");
        Ok(())
    };
    let sweeping = |table: &str| config("1000/s", &format!("sweep = true\n[sweep]\n{table}"));
    finds(&["setpriv", "--bounding-set=-net_admin"], &good, 1, "CAP_NET_ADMIN")?;
    finds(&["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"], &good, 1, "ulimit -l")?;
    finds(&[], &good.replace("[0, 1]", "[0]"), 0, "combined 1")?;
    finds(&[], &sweeping("directory = '/dev/null/spool'"), 1, "sweep.directory")?;
    finds(
        &[],
        &sweeping(&format!("directory = {:?}\nmax_size = '900 PiB'", env!("CARGO_TARGET_TMPDIR"))),
        0,
        "sweep.max_size",
    )?;
    let _running = GatewayProcess::start(FLOODWAY, &testbed.gateway, &good)?;
    finds(&[], &good, 1, "displaces none")
}

#[test]
fn each_episode_is_one_line_at_its_start_and_one_at_its_end() -> Result<()> {
    let spool = tempfile::tempdir()?;
    let rig = Rig::new(&config(
        "20000/s",
        &format!("sweep = true\n[pool]\nframes = 1024\n[sweep]\ndirectory = {:?}", spool.path()),
    ))?;
    rig.gateway.run(&["pause"])?;
    rig.send(load([urgent(), bulk()], 20_000, 6000))?;
    let lines = |words: &str| rig.gateway.process.log().matches(words).count();
    wait_until("the sweep to be logged", || lines("\"bulk\" messages are swept to disk") == 1)?;
    rig.gateway.run(&["resume"])?;
    let account = rig.gateway.account_when(|account| account.receive("bulk").delivered == 3000)?;
    let released =
        format!("\"urgent\" messages are released, after {} were dropped", account.receive("urgent").dropped);
    wait_until("both to be over", || lines(&released) + lines("no \"bulk\" messages are left to return") == 2)?;
    assert_eq!(
        (lines("\"urgent\" messages are inhibited"), lines("swept to disk"), lines("\"bulk\" messages are inhibited")),
        (1, 1, 0)
    );

    (0..120).try_for_each(|_| rig.gateway.run(&["pause"]).map(drop))?;
    assert_eq!((lines("is paused") + lines("is resumed"), lines("is left out for the next")), (100, 1));
    Ok(())
}

#[test]
fn only_the_needed_capabilities_are_kept_and_workers_keep_none() -> Result<()> {
    let rig = Rig::new(&config("1000/s", ""))?;
    // NET_ADMIN, NET_RAW, IPC_LOCK, PERFMON and BPF.
    let needed: u64 = [12, 13, 14, 38, 39].map(|bit| 1 << bit).iter().sum();
    let mut workers = 0;
    for thread in std::fs::read_dir(format!("/proc/{}/task", rig.gateway.process.id()))? {
        let status = std::fs::read_to_string(thread?.path().join("status"))?;
        let is_worker = status.starts_with("Name:\tworker-");
        workers += u32::from(is_worker);
        let expected = format!("CapPrm:\t{:016x}", if is_worker { 0 } else { needed });
        assert!(status.contains(&expected) && status.contains("NoNewPrivs:\t1"), "{status}");
    }
    assert_eq!(workers, 1);
    rig.gateway.run(&["rule", "add", "later", "urgent", "dscp = 46", "--save"]).map(drop)
}

#[test]
fn a_config_in_another_user_s_private_folder_can_still_be_saved_and_reloaded() -> Result<()> {
    use std::os::unix::fs::{MetadataExt, chown};
    let testbed = Testbed::new()?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("floodway.toml");
    let socket = folder.path().join("socket");
    std::fs::write(&path, format!("{}\n[control]\nsocket = {socket:?}", config("1000/s", "")))?;
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    [folder.path(), &path].into_iter().try_for_each(|path| chown(path, Some(4321), Some(4321)))?;
    let mut gateway = floodway_testbed::Process::spawn(testbed.gateway.command(FLOODWAY).arg("run").arg(&path))?;
    let run = |arguments: &[&str]| {
        output_of(std::process::Command::new(FLOODWAY).args(arguments).env("FLOODWAY_SOCKET", &socket))
    };
    gateway.wait_until_ready(|_| run(&["stats"]).is_ok())?;
    run(&["rule", "add", "later", "urgent", "dscp = 46", "--save"])?;
    run(&["reload"])?;
    assert_eq!((run(&["rule", "list"])?.contains("later"), path.metadata()?.uid()), (true, 4321));
    Ok(())
}
