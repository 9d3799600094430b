//! nginx's UDP proxy, as one process on the forwarder's core, on a host without a bridge.
//!
//! The kernel puts datagrams in its socket on the sender's core, as it does for the AF_XDP peers. With RPS, that work
//! would starve nginx under a flood.

use anyhow::{Context, Result};
use floodway_testbed::{BACKEND, GATEWAY, Process, Testbed};
use tempfile::TempDir;

use super::router::remove_bridge;
use super::{Forwarder, ForwarderConfig};

pub struct Nginx {
    process: Process,
    _directory: TempDir,
}

impl Nginx {
    pub fn start(testbed: &Testbed, forwarder_config: &ForwarderConfig) -> Result<Self> {
        let host = GATEWAY.v4;
        let backend = BACKEND.v4;
        let cpu = forwarder_config.cpu;
        let port = forwarder_config.only_port()?;
        remove_bridge(testbed)?;

        // `proxy_responses 0` would end the session, and open a new socket, for every datagram.
        let config = format!(
            "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
            daemon off;
            master_process off;
            pid nginx.pid;
            events {{ worker_connections 16384; multi_accept on; }}
            stream {{ server {{ listen {host}:{port} udp rcvbuf=4m; proxy_pass {backend}:{port}; }} }}"
        );
        let directory = TempDir::new()?;
        std::fs::write(directory.path().join("nginx.conf"), config)?;
        let mut command = testbed.gateway.command("taskset");
        command.args(["--cpu-list", &cpu.to_string(), "nginx", "-e", "stderr", "-c", "nginx.conf", "-p"]);
        let mut process = Process::spawn(command.arg(directory.path()))?;
        // It writes this file once it listens.
        process
            .wait_until_ready(|_| directory.path().join("nginx.pid").exists())
            .context("nginx did not start: is it installed (apt-get install nginx-light libnginx-mod-stream)?")?;
        Ok(Self { process, _directory: directory })
    }
}

impl Forwarder for Nginx {
    fn stop(mut self: Box<Self>) -> Result<()> {
        self.process.ensure_running()
    }
}
