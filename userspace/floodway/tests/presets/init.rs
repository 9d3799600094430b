//! What `floodway init` prints.

use crate::offline::floodway;
use anyhow::Result;
use floodway::Config;
use floodway::config::PRESETS;
use floodway_engine::Rate;

/// The exit status, stdout and stderr.
fn init(arguments: &str) -> Result<(i32, String, String)> {
    let output = floodway().arg("init").args(arguments.split(' ')).output()?;
    Ok((output.status.code().unwrap(), String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?))
}

#[test]
fn all_presets_fit_in_one_config_and_mean_the_same_written_out() -> Result<()> {
    let names = PRESETS.each_ref().map(|preset| preset.name).join(" ");
    let short = Config::parse(&init(&names)?.1)?;
    let long = Config::parse(&init(&format!("--expand {names}"))?.1)?;
    assert_eq!((short.settings.backends.len(), &short.settings.backends), (PRESETS.len(), &long.settings.backends));
    for (one, other) in short.rules.sets().iter().zip(long.rules.sets()) {
        assert_eq!((one.list(), one.default_priority()), (other.list(), other.default_priority()));
    }
    Ok(())
}

#[test]
fn each_place_gets_the_keys_and_the_rate_that_it_needs() -> Result<()> {
    let [auto, fixed] = [Rate::Auto(Default::default()), Rate::Messages(50_000.0)];
    let cases = [
        ("--local", "on this host", [Rate::Unlimited, auto], ""),
        ("--bridge b --from any --rate 50k/s", "b", [fixed, fixed], ""),
        ("--bridge b --from any --rate auto", "b", [fixed, auto], "--rate"),
        ("--bridge b", "b", [fixed, auto], "--from, --rate"),
        ("--from 10.0.0.0/8,::1 --server udp://192.0.2.1 --source gateway", "source gateway", [fixed, auto], "--rate"),
    ];
    for (options, place, rates, examples) in cases {
        let (_, text, note) = init(&format!("syslog sip --interface a\"#\\ {options}"))?;
        let config = Config::parse(&text)?;
        assert_eq!(config.ingress.interface(), Some("a\"#\\"));
        assert!(config.kinds.describe(1).contains(place), "{text}");
        assert_eq!(Vec::from_iter(config.settings.backends.iter().map(|backend| backend.rate)), rates, "{text}");
        assert!(note.is_empty() == examples.is_empty() && note.contains(examples), "{options}: {note}");
    }
    let (_, text, note) = init("syslog --interface a --from any --server tcp://a.example --server tls://b.example")?;
    assert!(Config::parse(&text)?.settings.backends[0].rate == Rate::Unlimited && note.is_empty(), "{note}");
    assert!(init("radius --server udp://192.0.2.1:1812 --source gateway")?.2.contains("1812, 1813 all go to"));
    assert_eq!(init("syslog --interface eth2")?.0, 0);
    Ok(())
}

#[test]
fn options_that_cannot_run_print_no_config() -> Result<()> {
    let cases = [
        ("sip --local --bridge b", "cannot be used with"),
        ("sip --source terminal", "--server"),
        ("sip --server udp://192.0.2.1", "`--source terminal`"),
        ("sip --local --source terminal", "cannot be used with"),
        ("dns --server tcp://192.0.2.1:53", "give a udp:// server"),
        ("sip --from 192.0.2.9/24", "192.0.2.0/24"),
        ("sip --rate 50,000/s", "50,000/s"),
        ("sip sip", "an earlier backend has this name"),
    ];
    for (arguments, cause) in cases {
        let (status, text, message) = init(arguments)?;
        assert!(status != 0 && text.is_empty() && message.contains(cause), "{arguments}: {message}");
    }
    Ok(())
}
