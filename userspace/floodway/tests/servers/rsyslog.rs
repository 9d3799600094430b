//! Real rsyslog as a collector, and certificates for it.

use crate::rig::spawn_listening;
use anyhow::Result;
use floodway_testbed::{Namespace, Process, output_of};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

/// A private CA, a server's certificate for the first two servers and for `localhost`, and a client's.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Result<Self> {
        let folder = TempDir::new()?;
        let make = |name: &str, extra: &str| {
            let request = format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -out {name}.pem -keyout {name}.key {extra}"
            );
            output_of(Command::new("openssl").current_dir(&folder).args(request.split_whitespace()))
        };
        let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
        make("ca", "")?;
        make("server", &format!("{signed} -addext subjectAltName=IP:198.51.100.1,IP:198.51.100.2,DNS:localhost"))?;
        make("client", signed)?;
        Ok(Self(folder))
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn trust(&self) -> String {
        format!("tls_ca = {:?}\n", self.path("ca.pem"))
    }

    pub fn identity(&self) -> String {
        format!("tls_cert = {:?}\ntls_key = {:?}\n", self.path("client.pem"), self.path("client.key"))
    }
}

/// It listens on port 514, and writes each line after its sender's address. Over TLS it demands a certificate.
pub struct Collector {
    namespace: Namespace,
    address: Ipv4Addr,
    folder: TempDir,
}

impl Collector {
    pub fn new(namespace: &Namespace, address: Ipv4Addr, scheme: &str, certificates: &Certificates) -> Result<Self> {
        let folder = TempDir::new()?;
        let [ca, certificate, key] = ["ca.pem", "server.pem", "server.key"].map(|file| certificates.path(file));
        let input = match scheme {
            "udp" => format!(
                r#"module(load="imudp") input(type="imudp" address="{address}" port="514" rcvbufSize="16m" ruleset="in")"#
            ),
            _ => {
                let tls = r#"StreamDriver.Name="ossl" StreamDriver.Mode="1" StreamDriver.AuthMode="x509/certvalid""#;
                let driver = if scheme == "tls" { tls } else { "" };
                format!(
                    r#"module(load="imtcp" {driver}) input(type="imtcp" address="{address}" port="514" ruleset="in")"#
                )
            }
        };
        let config = format!(
            r#"global(net.enableDNS="off" maxMessageSize="65536" defaultNetstreamDriverCAFile={ca:?}
                defaultNetstreamDriverCertFile={certificate:?} defaultNetstreamDriverKeyFile={key:?})
            {input}
            template(name="line" type="string" string="%fromhost-ip% %rawmsg%\n")
            ruleset(name="in") {{ action(type="omfile" file={:?} template="line") }}"#,
            folder.path().join("log")
        );
        std::fs::write(folder.path().join("rsyslog.conf"), config)?;
        Ok(Self { namespace: namespace.clone(), address, folder })
    }

    pub fn start(&self) -> Result<Process> {
        let command = format!("rsyslogd -n -iNONE -f {}", self.file("rsyslog.conf").display());
        spawn_listening(&self.namespace, &command, &format!("{}:514", self.address))
    }

    /// The lines that are complete.
    pub fn log(&self) -> String {
        let mut log = String::from_utf8_lossy(&std::fs::read(self.file("log")).unwrap_or_default()).into_owned();
        log.truncate(log.rfind('\n').map_or(0, |end| end + 1));
        log
    }

    fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }
}
