//! A floating group whose owner is the middle of a lane.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::lane::Lane;
use crate::{Config, Proxy, eventually, floating::KEY};

pub struct Group {
    /// It is on no lane, and reaches the owner through the lab's node.
    pub standby: Option<Proxy>,
    _keys: TempDir,
}

impl Group {
    /// The lane must be a [`Lane::floating`].
    pub fn start(lane: &mut Lane, mut standby: Option<Proxy>, config: Config) -> Self {
        let keys = TempDir::with_prefix("outfall-keys-").expect("make a directory");
        let key_file = keys.path().join("key");
        fs::write(&key_file, KEY).expect("write a key file");
        let members = [&lane.middle].into_iter().chain(&standby);
        let members = Vec::from_iter(members.map(|member| member.address()));
        let config = config
            .set("floating.addresses", json!(lane.proxy_addresses()))
            .set("floating.members", json!(members))
            .set("floating.keyFile", json!(key_file));
        lane.middle.start(&config);
        eventually("the lane's proxy is the owner", || {
            status(&lane.middle)["announced"] == true
        });
        if let Some(standby) = &mut standby {
            standby.start(config);
        }
        Self {
            standby,
            _keys: keys,
        }
    }

    pub fn await_sync(&self, lane: &Lane) {
        if let Some(standby) = &self.standby {
            eventually("the standby is in sync", || {
                let (owner, standby) = (status(&lane.middle), status(standby));
                let is_whole = owner["inSync"] == true && owner["flows"] == standby["flows"];
                owner["role"] == "owner" && is_whole
            });
        }
    }
}

fn status(member: &Proxy) -> Value {
    member.status()["floating"].take()
}
