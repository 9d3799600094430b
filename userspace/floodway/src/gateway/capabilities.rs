//! Which capabilities a gateway with a given config needs.

use crate::{Config, Error, Result, host};
use caps::Capability::{CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_NET_BIND_SERVICE};
use caps::CapsHashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Gives up, for good, every capability that a gateway with this config will not need.
///
/// Capabilities belong to threads, so call this before starting any. [`Gateway`](crate::Gateway) leaves the
/// application's own threads alone; its workers give up all.
pub fn keep_needed_capabilities(config: &Config) -> Result<()> {
    let mut needed = CapsHashSet::new();
    if config.ingress.interface().is_some() {
        needed.extend(host::steering_capabilities());
    }
    if config.terminated_ports().iter().any(|&port| port < 1024) {
        needed.insert(CAP_NET_BIND_SERVICE);
    }
    // As with `sudo floodway run ~/floodway.toml`.
    if config.files().filter_map(|path| std::path::absolute(path).ok()).any(|path| is_another_user_s(&path)) {
        needed.extend([CAP_DAC_OVERRIDE, CAP_CHOWN, CAP_FOWNER]);
    }
    host::keep_capabilities(&needed).map_err(Error::cannot("give up capabilities"))
}

fn is_another_user_s(path: &Path) -> bool {
    let own = [0, nix::unistd::geteuid().as_raw()];
    path.ancestors().flat_map(Path::metadata).any(|found| !own.contains(&found.uid()))
}
