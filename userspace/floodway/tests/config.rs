//! Configs as people write them: what they mean, or why they are refused.

use floodway::Config;
use floodway_engine::{Inhibit, Rate};
use floodway_testbed::{GatewayProcess, TO_BACKEND, TO_TERMINALS, Testbed};

const GOOD: &str = r#"[terminals]
interface = "eth1"
from = ["192.0.2.0/24"]

[[backend]]
name = "collector"
udp_ports = [514]
interface = "eth2"
rate = "50000/s"

[[priority]]
name = "urgent"

[[priority]]
name = "normal"

[[priority]]
name = "bulk"
"#;

fn rule(name: &str, conditions: &str) -> String {
    format!("[[rule]]\nname = '{name}'\npriority = 'urgent'\nmatch = [{conditions}]\n")
}

fn with(more: &str) -> Config {
    Config::parse(&format!("hash_key = 1\n{GOOD}{more}")).unwrap()
}

#[track_caller]
fn refused(text: &str, line: usize, cause: &str) {
    let message = Config::parse(text).map(drop).expect_err(cause).to_string();
    assert!(message.starts_with(&format!("config:{line}:")) && message.contains(cause), "{message}");
    assert_eq!(message.lines().count(), 3, "{message}");
}

/// The exit status and all that `floodway check` prints.
fn check(bytes: &[u8]) -> (i32, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let output =
        std::process::Command::new(env!("CARGO_BIN_EXE_floodway")).arg("check").arg(file.path()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn spellings_of_one_value_mean_the_same() {
    let rate = |text: &str| Config::parse(&GOOD.replace("50000/s", text)).unwrap().settings.backends[0].rate;
    for text in ["50k/s", "50K/s", "50_000/s", "50 000 / s", "0.05M/s", "50kpps", "50\u{a0}000/s"] {
        assert_eq!(rate(text), Rate::Messages(50_000.0), "{text}");
    }
    for text in ["400 Mbit/s", "400Mbit/s", "400Mbps", "400 mbit/s", "0.4 Gbit/s", "400Mb/s"] {
        assert_eq!(rate(text), Rate::Bits(4e8), "{text}");
    }
    for (text, bytes) in
        [("10GB", 10_000_000_000), ("10 GiB", 10 << 30), ("10\u{a0}GiB", 10 << 30), ("1.5 gib", 3 << 29)]
    {
        assert_eq!(with(&format!("[sweep]\nmax_size = '{text}'")).spool_size, bytes);
    }
    let same = |spellings: &[&str]| {
        let rules: Vec<_> =
            spellings.iter().map(|condition| with(&rule("r", condition)).rules.of(0).list().to_vec()).collect();
        assert!(rules.iter().all(|rule| *rule == rules[0]), "{rules:?}");
    };
    same(
        &["0aff", "0A FF", "0x0aff", "0a:ff", "0x0a, 0xff"]
            .map(|hex| format!("{{ offset = 0, hex = '{hex}' }}"))
            .each_ref()
            .map(|text| &text[..]),
    );
    same(&[
        "{ offset = 1, u8 = '32..=37' }",
        "{ offset = 1, u8 = '0x20 ..= 0x25', mask = '0xff' }",
        "{ offset = 1, u8 = '32-37' }",
    ]);
    same(&["{ from = '192.0.2.7/32' }", "{ from = '192.0.2.7' }"]);
    assert_eq!(check(format!("\u{feff}{}", GOOD.replace('\n', "\r\n")).as_bytes()), check(GOOD.as_bytes()));
}

#[test]
fn mistakes_are_named_with_their_line_and_remedy() {
    for (good, bad, line, cause) in [
        ("udp_ports", "ports", 7, "unknown field `ports`, expected one of `name`, `preset`, `udp_ports`"),
        ("\"50000/s\"", "50000", 9, "has no unit"),
        ("50000/s", "50,000/s", 9, "comma"),
        ("50000/s", "50.000/s", 9, "point"),
        ("50000/s", "12.500/s", 9, "point"),
        ("50000/s", "40 MB/s", 9, "bytes or bits"),
        ("50000/s", "0/s", 9, "out of range"),
        ("rate = \"50000/s\"", "", 5, "needs a `rate`"),
        ("from = [\"192.0.2.0/24\"]", "", 1, "needs `from`"),
        ("192.0.2.0/24", "192.0.2.9/24", 3, "\"192.0.2.0/24\" or the one host \"192.0.2.9\""),
        ("eth2", "eth1", 8, "the terminals' interface"),
        ("\"normal\"", "\"urgent\"", 15, "has this name"),
        ("\"normal\"", "\"a\\u001b[2J\"", 15, "is not a name"),
        ("[514]", "[]", 7, "list the backend's UDP ports"),
    ] {
        refused(&GOOD.replace(good, bad), line, cause);
    }
    let second = "[[backend]]\nname = 'other'\ninterface = 'eth2'\nrate = '1/s'\n";
    for (more, line, cause) in [
        ("max_age = 2", 19, "with its unit"),
        ("min_share = 0.05", 19, "like \"5%\""),
        ("receive_inhibit = { start = '50%', release = '50%' }", 19, "must be above `start`"),
        ("receive_inhibit = { start = 10, release = 70000 }", 19, "only 65536 frames"),
        (
            "receive_inhibit = { start = 10, release = 20 }\ntransmit_inhibit = { start = 11, release = 20 }",
            20,
            "before receive",
        ),
        (
            "transmit_inhibit = { start = 90, release = 99 }\n[[priority]]\nname = 'x'\nreceive_inhibit = { start = 9, release = 99 }",
            22,
            "the more urgent \"bulk\"",
        ),
        (&format!("{second}udp_ports = [514]\nto = '192.0.2.200'"), 23, "has port 514 too"),
        (&format!("{second}udp_ports = [515]\npool_share = '100%'"), 5, "gets 0 frames"),
        (&rule("r", "{ offset = 0, text = 'A', mask = 1 }"), 22, "`mask` does not go with"),
        (&rule("r", "{ offset = 0, text = 'A', port = 1 }"), 22, "`port` does not go with"),
        (&rule("r", "{ offset = 0, hex = 'a b' }"), 22, "two digits for each byte"),
        (&rule("r", "{ offset = 0, hex = '81', mask = '80' }"), 22, "never match"),
        (&rule("r", "{ offset = 0, u8 = 256 }"), 22, "from 0 to 255"),
        (&rule("r", "{ offset = 0, u8 = '1..5' }"), 22, "FIRST..=LAST"),
        (&rule("r", "{ offset = 0, u8 = 2, mask = 0xe0 }"), 22, "not shifted"),
        (&rule("r", "{ offset = 0, u8 = 0, mask = '80' }"), 22, "decimal or hex"),
        (&rule("r", "{ offset = 1750, u8 = 0 }"), 22, "first 1750 bytes"),
    ] {
        refused(&format!("{GOOD}{more}"), line, cause);
    }
    let guessed = Config::parse(&GOOD.replace("udp_ports", "password = 'hunter2'\nudp_ports")).unwrap_err().to_string();
    assert!(guessed.contains("unknown field `password`") && !guessed.contains("hunter2"), "{guessed}");
    let nowhere = Config::parse(&GOOD.replace("interface = \"eth2\"", "")).unwrap_err().to_string();
    assert!(nowhere.contains("`nats = \"nats://host\"` and `handler = true`"), "{nowhere}");
    for urls in ["nats://joe:hunter2", "joe:hunter2@host:4222", "nats://joe:x@host,nats://joe:hunter2"] {
        let config = GOOD.replace("interface = \"eth2\"", &format!("nats = '{urls}'"));
        let refusal = Config::parse(&config).unwrap_err().to_string();
        assert!(refusal.contains("\"nats://host:4222\" or") && !refusal.contains("hunter2"), "{refusal}");
    }
    refused(&format!("{}sweep = true", GOOD.replace("50000/s", "unlimited")), 9, "set a rate");
    let utf16: Vec<u8> = format!("\u{feff}{GOOD}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(matches!(check(&utf16), (78, message) if message.contains("save the file as UTF-8")));
}

#[test]
fn what_pasting_and_typing_do_to_a_file_is_named() {
    for (good, bad, place, cause) in [
        ("[terminals]", "```toml\n[terminals]", "1:1", "Markdown fence"),
        ("[terminals]", "\u{feff}```\n[terminals]", "1:2", "Markdown fence"),
        ("\"bulk\"\n", "\"bulk\"\n```\n", "19:1", "Markdown fence"),
        ("\n", "\r", "1:12", "carriage return alone"),
        ("rate =", "rate\u{a0}=", "9:5", "no-break space (U+00A0)"),
        ("rate =", "\u{a0}\u{a0}rate =", "9:1", "no-break space"),
        ("/s\"", "/s\"\u{a0}# “fast”", "9:17", "no-break space"),
        ("[[backend]]", "\u{feff}[[backend]]", "5:1", "invisible character (U+FEFF)"),
        ("rate =", "\u{1b}[2Jrate =", "9:1", "invisible character (U+001B)"),
        ("rate =", "rate ＝", "9:6", "＝ (U+FF1D)"),
        ("\"50000/s\"", "“50000/s”", "9:8", "“ is a typographic quote"),
        ("\"50000/s\"", "\"50000/s” # fast", "9:16", "” is a typographic quote"),
        ("\"50000/s\"", "50k/s # “é”", "9:8", "this value needs quotes"),
        ("\"collector\"", "\"é\\\"“\" x", "6:15", "expected newline"),
        ("\"192.0.2.0/24\"", "192.0.2.7", "3:14", "this value needs quotes"),
        ("[[backend]]", "[backend]", "5:1", "double the brackets"),
        ("[514]", "514", "7:13", "square brackets"),
        ("[514]", "['514']", "7:14", "without quotes"),
        ("\"bulk\"", "'bulk'\nsweep = 'yes'", "19:9", "true or false"),
        ("\"eth1\"", "\"eth1\u{200b}\"", "2:13", "\"eth1\\u{200b}\" is not a name"),
        ("\"bulk\"", "'a\u{202e}b'", "18:8", "is not a name"),
        ("\"bulk\"", "\"a\\nb\"", "18:8", "is not a name"),
        ("\"bulk\"", "'bulk'\n[sweep]\ndirectory = '~/spool'", "20:13", "write the whole path"),
        ("\"bulk\"", "'bulk'\n[control]\nsocket = \"/\\u001b[2J\"", "20:10", "is not a path"),
    ] {
        let message = Config::parse(&GOOD.replace(good, bad)).map(drop).expect_err(bad).to_string();
        assert!(message.starts_with(&format!("config:{place}: ")) && message.contains(cause), "{message}");
        assert!(message.lines().count() == 3 && !message.contains(['\u{1b}', '\r', '\u{202e}']), "{message:?}");
    }
    refused(&format!("{GOOD}{}", rule("r", "{ offset = 0, hex = 0xdead }")), 22, "put it in quotes");
    let unmarked: Vec<u8> = GOOD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    assert!(matches!(check(&unmarked), (78, message) if message.contains("UTF-16")));
}

#[test]
fn odd_names_and_keys_are_shown_as_they_can_be_written() {
    let name = r#"a.b * > "é" \n नमस्ते"#;
    let key = r#"{ contains = "\r\n\t\"\\ é \u001B[2J \U0000009B \u202E \U000E0001" }"#;
    let (status, report) = check(format!("{GOOD}{}", rule(name, key)).as_bytes());
    assert_eq!(status, 0, "{report}");
    assert!(report.lines().any(|line| line.starts_with(name) && line.ends_with(key)), "{report}");

    let missing = std::process::Command::new(env!("CARGO_BIN_EXE_floodway")).args(["check", "\u{1b}[2J"]).output();
    let message = String::from_utf8(missing.unwrap().stderr).unwrap();
    assert!(message.starts_with("error: \u{fffd}[2J: ") && message.contains("floodway init"), "{message:?}");
}

#[test]
fn an_escape_that_looks_like_one_byte_is_refused() {
    let built = |condition: &str| {
        let builder = Config::builder().listen(([127, 0, 0, 1], 514).into()).handler("app").priority("urgent");
        builder.rule("r", "urgent", [condition]).build()
    };
    for key in ["contains", "offset = 0, text"] {
        for (string, escape) in [
            (r#""\u00ff""#, r"\u00ff"),
            (r#""\u0080""#, r"\u0080"),
            (r#""é\x7f\u0100\xFF""#, r"\xFF"),
            (r#""\\\x80""#, r"\x80"),
            (r#""""a"\u00E9""""#, r"\u00E9"),
        ] {
            let condition = format!("{{ {key} = {string} }}");
            for advice in [&format!("{escape} is a character"), "`hex` with an `offset`", r"long escape \U000000"] {
                refused(&format!("{GOOD}{}", rule("r", &condition)), 22, advice);
                assert!(built(&condition).unwrap_err().to_string().contains(advice), "{condition}");
            }
        }
        for (string, shown) in [
            (r#""é""#, r#""é""#),
            (r#""\U000000e9""#, r#""é""#),
            (r#""\x7f\u0100""#, r#""\u007FĀ""#),
            (r#""\\xff""#, r#""\\xff""#),
            (r"'\u00ff'", r#""\\u00ff""#),
            ("'\u{80}\u{a0}\u{ad}'", r#""\U00000080\U000000A0\U000000AD""#),
        ] {
            let condition = format!("{{ {key} = {string} }}");
            let rules = with(&rule("r", &condition)).rules.of(0).clone();
            assert_eq!(rules.written(0).conditions, [format!("{{ {key} = {shown} }}")]);
            assert_eq!(with(&rule("r", &rules.written(0).conditions[0])).rules.of(0).list(), rules.list());
            assert_eq!(built(&condition).unwrap().rules.of(0).list(), rules.list());
        }
    }
}

#[test]
fn numbers_are_shown_as_they_were_written() {
    let condition = "{ offset = 0x10, u32 = 0x2000_00Ab, mask = 0xf800_ffff }";
    let others = [r#"{ offset = 1, u8 = "0x20..=37", mask = 0b0011_1111 }"#, "{ port = 1_812, not = true }"];
    let rules = rule("r", &format!("{condition}, {}", others.join(", ")));
    let tables = "[[rule]]\nname = 't'\npriority = 'bulk'\n[[rule.match]]\ndscp = 0x2e # voice\n";
    let (status, report) = check(format!("\u{feff}# é\n{GOOD}{rules}{tables}").replace('\n', "\r\n").as_bytes());
    assert_eq!(status, 0, "{report}");
    for shown in [condition, others[0], others[1], "{ dscp = 0x2e }"] {
        assert!(report.contains(shown), "{report}");
    }
}

#[test]
fn edited_rules_are_listed_and_saved_as_they_can_be_read() -> anyhow::Result<()> {
    let testbed = Testbed::new()?;
    let config = GOOD.replace("eth1", TO_TERMINALS).replace("eth2", TO_BACKEND);
    let gateway = GatewayProcess::start(env!("CARGO_BIN_EXE_floodway"), &testbed.gateway, &config)?;
    let conditions = ["{ offset = 0, u8 = 0x40, mask = 0xe0 }", r#"{ contains = "é\U000000A0" }"#];
    gateway.run(&["rule", "add", "r", "urgent", conditions[0], conditions[1], "--save"])?;
    for (verb, name) in [("add", "other"), ("set", "r")] {
        let refusal = gateway.run(&["rule", verb, name, "urgent", r#"contains = "\xff""#]).unwrap_err().to_string();
        assert!(refusal.contains(r"\xff is a character"), "{refusal}");
    }
    let listed = gateway.run(&["rule", "list"])?;
    assert!(listed.contains(&conditions.join(" ")), "{listed}");
    assert_eq!(Config::load(gateway.config_path())?.rules.of(0).written(0).conditions, conditions);
    Ok(())
}

#[test]
#[cfg(feature = "nats")]
fn a_name_is_one_plain_word_of_a_subject() {
    let nats =
        |subject: &str| GOOD.replace("interface = \"eth2\"", &format!("nats = 'nats://a'\nsubject = '{subject}'"));
    let both = nats("log.{backend}.{priority}");
    for odd in ["a.b", "*", ">", "a b", "{priority}"] {
        refused(&both.replace("normal", odd), 9, &format!("the priority {odd:?}"));
        refused(&both.replace("collector", odd), 9, &format!("the backend {odd:?}"));
        assert!(Config::parse(&nats("log").replace("normal", odd).replace("collector", odd)).is_ok());
    }
    for subject in ["log.*", "log.>", "log..a", "log a", "{source}", ""] {
        refused(&nats(subject), 9, "is no subject");
    }
    let config = Config::parse(&both.replace("\"normal\"", "'é\"$/'")).unwrap();
    let Some(nats) = config.kinds.get::<floodway::config::NatsConfig>(0) else { panic!("{config:?}") };
    assert_eq!(nats.subjects[1], "log.collector.é\"$/");
}

#[test]
fn each_limit_is_reached_and_not_passed() {
    type Table<'a> = &'a dyn Fn(usize) -> String;
    let limits: [(usize, Table, &str); 4] = [
        (
            15,
            &|at| format!("[[backend]]\nname = 'b{at}'\nudp_ports = [{}]\ninterface = 'eth2'\nrate = '1/s'\n", at + 1),
            "16 [[backend]]",
        ),
        (61, &|at| format!("[[priority]]\nname = 'p{at}'\n"), "64 [[priority]]"),
        (256, &|at| format!("[[source]]\nname = 's{at}'\nfrom = '2001:db8::{at}'\n"), "256 [[source]]"),
        (8192, &|at| rule(&format!("r{at}"), &format!("{{ offset = 0, u16 = {at} }}")), "8192 rules"),
    ];
    for (most, table, cause) in limits {
        let fitting = GOOD.to_owned() + &(0..most).map(table).collect::<String>();
        assert!(Config::parse(&fitting).is_ok());
        refused(&(fitting.clone() + &table(most)), fitting.lines().count() + 1, cause);
    }
    let key = |len| format!("{{ offset = 0, text = '{}' }},", "k".repeat(len));
    assert_eq!(with(&rule("r", &key(64).repeat(8))).rules.of(0).list()[0].conditions.len(), 8);
    refused(&format!("{GOOD}{}", rule("r", &key(65))), 22, "1 to 64 bytes");
    refused(&format!("{GOOD}{}", rule("r", &key(1).repeat(9))), 22, "1 to 8 conditions");
    assert!(matches!(check(&vec![b'#'; (4 << 20) + 1]), (78, message) if message.contains("4 MiB")));
}

#[test]
fn default_thresholds_make_way_for_chosen_ones() {
    let starts = |config: Config| {
        config.settings.backends[0]
            .inhibit
            .iter()
            .map(|pair| [pair.receive, pair.transmit].map(|Inhibit { start, .. }| start))
            .collect::<Vec<_>>()
    };
    assert_eq!(starts(with("[pool]\nframes = 1000")), [[200, 20], [350, 70], [500, 120]]);
    assert_eq!(
        starts(with("receive_inhibit = { start = '10%', release = 150 }\n[pool]\nframes = 1000")),
        [[100, 20], [100, 70], [100, 100]]
    );
}

#[test]
fn check_prints_thresholds_in_frames_and_warns_of_rules() {
    let searches: String =
        (0..6).map(|at| rule(&format!("search-{at}"), &format!("{{ contains = 'word{at}' }}"))).collect();
    let text = format!(
        "{GOOD}{}{}{searches}",
        rule("short", "{ offset = 0, text = 'AL' }"),
        rule("long", "{ offset = 0, text = 'ALARM' }")
    );
    let (status, report) = check(text.as_bytes());
    assert_eq!(status, 0);
    assert!(report.contains("32768 / 36044"), "{report}");
    assert!(report.contains("\"long\" is hidden by the earlier rule \"short\""), "{report}");
    assert!(report.contains("earlier rule matches: search-4, search-5\n"), "{report}");
}

#[test]
fn a_learned_rate_takes_a_floor_and_a_ceiling_and_a_backend_that_answers() {
    let with = |rate: &str| GOOD.replace("50000/s", rate);
    for (written, shown) in [
        (" Auto ", "auto"),
        ("auto max 50k/s", "auto max 50000/s"),
        ("AUTO, max: 5 000 pps, Min 100/s", "auto min 100/s max 5000/s"),
    ] {
        let rate = Config::parse(&with(written)).unwrap().settings.backends[0].rate;
        assert_eq!(floodway::config::show_rate(rate), shown);
        assert_eq!(floodway::config::parse_rate(shown), Ok(rate));
    }
    for (written, cause) in [
        ("auto 5000/s", "something other than min or max"),
        ("auto max", "not in messages a second"),
        ("auto max 1 Gbit/s", "not in messages a second"),
        ("auto max 5,000/s", "not in messages a second"),
        ("auto max 9/s max 8/s", "a bound twice"),
        ("auto min 9/s max 8/s", "min above its max"),
        ("automatic", "\"auto\""),
    ] {
        refused(&with(written), 9, cause);
    }
    refused(&GOOD.replace("[terminals]", "[terminals]\nrate = 'auto'"), 2, "only a backend's rate can be learned");
    refused(
        &with("auto").replace("interface = \"eth2\"", "servers = ['tcp://192.0.2.1']"),
        9,
        "learns from UDP replies",
    );
}
