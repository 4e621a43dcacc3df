//! A node's CNI plugins and their config.

use std::{fs, os::unix::fs::symlink, path::Path};

use serde_json::{Value, json};

use super::{Layout, Plugin, switch, tools};

/// As a node sees it. Each has its own.
pub const CNI_BIN_DIR: &str = "/var/lib/cni/bin";
/// As a node sees it. Each has its own.
pub const CNI_CONF_DIR: &str = "/var/lib/cni/net.d";
const PLUGINS: &str = "/usr/lib/cni";

/// Fills the two directories on a new node's disk.
pub(super) fn install(layout: &Layout, number: u8, bin: &Path, conf: &Path) {
    for plugin in fs::read_dir(PLUGINS)
        .expect("list the CNI plugins")
        .flatten()
    {
        symlink(plugin.path(), bin.join(plugin.file_name())).expect("link a plugin");
    }
    tools::write(&conf.join("lab.conflist"), conflist(layout, number));
}

fn conflist(layout: &Layout, number: u8) -> Value {
    let ranges = switch::pod_ranges(number).map(|subnet| json!([{"subnet": subnet}]));
    let routes = ["0.0.0.0/0", "::/0"].map(|all| json!({"dst": all}));
    let mut plugin = match layout.plugin {
        Plugin::Ptp => json!({"type": "ptp"}),
        Plugin::Bridge => json!({"type": "bridge", "isGateway": true, "hairpinMode": true}),
    };
    plugin["mtu"] = json!(layout.pod_mtu());
    plugin["ipMasq"] = json!(layout.ip_masq);
    plugin["ipam"] = json!({
        "type": "host-local",
        "ranges": layout.in_use(ranges),
        "routes": layout.in_use(routes),
    });
    json!({"cniVersion": "0.4.0", "name": "lab", "plugins": [plugin]})
}
