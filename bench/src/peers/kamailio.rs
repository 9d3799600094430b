//! Kamailio as registrar and stateful proxy, whose REGISTER waits as it would for a database.

use std::time::Duration;

use anyhow::Result;
use floodway_testbed::Endpoint;

use super::daemon::Daemon;

pub const PORT: u16 = 5060;

const WORKERS: u32 = 4;
const REGISTER_TIME: Duration = Duration::from_millis(5);
/// Registrations a second.
pub const CAPACITY: f64 = WORKERS as f64 / REGISTER_TIME.as_secs_f64();

pub fn start(end: &Endpoint) -> Result<Daemon> {
    let address = format!("{}:{PORT}", end.host.v4);
    // SIPp keeps no route set, so requests within a call are looked up like the first.
    let config = format!(
        r#"#!KAMAILIO
        listen = udp:{address}
        children = {WORKERS}
        disable_tcp = yes
        auto_aliases = no
        loadmodule "tm.so"
        loadmodule "sl.so"
        loadmodule "pv.so"
        loadmodule "usrloc.so"
        loadmodule "registrar.so"
        loadmodule "cfgutils.so"
        request_route {{
            if (method == "REGISTER") {{
                usleep("{microseconds}");
                save("location");
            }} else if (lookup("location")) {{
                t_relay();
            }} else {{
                sl_send_reply("404", "Not Found");
            }}
        }}
        "#,
        microseconds = REGISTER_TIME.as_micros(),
    );
    let command = "kamailio -DD -E -m 256 -f kamailio.cfg -w . -Y .";
    Daemon::start(&end.namespace, command, &[("kamailio.cfg", &config)], &address)
}
