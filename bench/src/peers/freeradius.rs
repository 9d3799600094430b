//! FreeRADIUS with a small thread pool, whose accounting waits as it would for a database.

use std::time::Duration;

use anyhow::Result;
use floodway_testbed::Endpoint;

use super::daemon::Daemon;

pub const AUTH_PORT: u16 = 1812;
pub const ACCOUNTING_PORT: u16 = 1813;
pub const SECRET: &str = "shared";
/// Every user's.
pub const PASSWORD: &str = "right";

const THREADS: u32 = 4;
const ACCOUNTING_TIME: Duration = Duration::from_millis(5);
/// Accounting requests a second.
pub const CAPACITY: f64 = THREADS as f64 / ACCOUNTING_TIME.as_secs_f64();

pub fn start(end: &Endpoint) -> Result<Daemon> {
    let address = end.host.v4;
    // `max_requests` and `cleanup_delay` are as in the radiusd.conf that it ships with.
    let config = format!(
        r#"libdir = /usr/lib/freeradius
        logdir = .
        run_dir = .
        max_requests = 16384
        cleanup_delay = 5
        thread pool {{
            start_servers = {THREADS}
            max_servers = {THREADS}
            min_spare_servers = {THREADS}
            max_spare_servers = {THREADS}
        }}
        client all {{
            ipaddr = 0.0.0.0/0
            secret = {SECRET}
        }}
        modules {{
            perl {{
                filename = ./database.pl
            }}
        }}
        server default {{
            listen {{
                type = auth
                ipaddr = {address}
                port = {AUTH_PORT}
            }}
            listen {{
                type = acct
                ipaddr = {address}
                port = {ACCOUNTING_PORT}
            }}
            authorize {{
                if (&User-Password == "{PASSWORD}") {{
                    update control {{
                        Auth-Type := Accept
                    }}
                }}
            }}
            accounting {{
                perl
            }}
        }}
        "#
    );
    // 2 is RLM_MODULE_OK.
    let database = format!("sub accounting {{ select(undef, undef, undef, {}); 2 }}", ACCOUNTING_TIME.as_secs_f64());
    let files = [("radiusd.conf", &*config), ("database.pl", &*database)];
    Daemon::start(&end.namespace, "freeradius -f -l stdout -d .", &files, &format!("{address}:{ACCOUNTING_PORT}"))
}
