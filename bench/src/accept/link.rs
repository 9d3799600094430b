//! One of this host's interfaces, as `ip` describes it.

use std::process::Command;

use anyhow::Result;
use floodway_testbed::output_of;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

#[derive(Clone, Deserialize)]
pub struct Link {
    #[serde(rename = "ifname")]
    pub name: String,
    #[serde(default)]
    pub altnames: Vec<String>,
    pub mtu: usize,
    pub flags: Vec<String>,
    #[serde(default)]
    pub link_type: String,
    pub master: Option<String>,
    /// The interface that it is stacked on, or a veth's other end.
    pub link: Option<String>,
    #[serde(default)]
    pub linkinfo: LinkInfo,
    pub xdp: Option<IgnoredAny>,
    /// Its SR-IOV virtual functions.
    #[serde(default)]
    pub vfinfo_list: Vec<IgnoredAny>,
    address: Option<String>,
    permaddr: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
pub struct LinkInfo {
    pub info_kind: Option<String>,
}

/// Runs `ip` in this process's own namespace, and reads what it prints.
pub fn ask_ip<T: DeserializeOwned>(arguments: &[&str]) -> Result<T> {
    Ok(serde_json::from_str(&output_of(Command::new("ip").arg("-json").args(arguments))?)?)
}

impl Link {
    pub fn all() -> Result<Vec<Self>> {
        ask_ip(&["-details", "link", "show"])
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.iter().any(|own| own == flag)
    }

    /// Takes its MAC addresses out of a text. A name like `enx0200c0ffee00` holds one too.
    pub fn hide_macs(&self, text: &str) -> String {
        let macs = self.address.iter().chain(&self.permaddr);
        let spellings = macs.flat_map(|mac| [mac.clone(), mac.replace(':', "")]);
        spellings.fold(text.to_owned(), |text, mac| text.replace(&mac, "MAC"))
    }
}
