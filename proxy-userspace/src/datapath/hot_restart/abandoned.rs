//! Reads the flows of a data plane, in whatever layout, that is removed and not taken over.

use std::collections::{HashMap, hash_map::Entry};

use bytemuck::{Zeroable, bytes_of_mut};
use proxy_common::{flow::Flow, tables::Path};

use super::{flows, plane::Plane};
use crate::datapath::{Error, kernel::RawMap, network::Netlink};

pub struct Abandoned {
    plane: Plane,
    /// The kernel frees a map with the last program or descriptor that refers to it.
    _maps: Vec<RawMap>,
}

impl Abandoned {
    /// The plane that forwards here. It stays readable after its programs are detached.
    pub fn find(netlink: &mut Netlink) -> Result<Option<Self>, Error> {
        let Some(plane) = Plane::find(netlink)? else {
            return Ok(None);
        };
        let maps = ["FLOWS", "CURSORS", "PATHS"].map(|name| plane.map(name));
        let _maps = maps.into_iter().collect::<Result<_, _>>()?;
        Ok(Some(Self { plane, _maps }))
    }

    pub fn each_live_flow(&self, mut visit: impl FnMut(&Flow, &Path)) -> Result<(), Error> {
        let plane = &self.plane;
        let (to_flow, to_path) = (plane.conversion("FLOWS")?, plane.conversion("PATHS")?);
        let (path_map, mut paths) = (plane.map("PATHS")?, HashMap::new());
        flows::scan(plane, |_, held| {
            let Some((_, bytes)) = held.filter(|(state, _)| state.is_live()) else {
                return Ok(());
            };
            let mut flow = Flow::zeroed();
            to_flow.apply(bytes, bytes_of_mut(&mut flow));
            let path = match paths.entry(flow.path) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => {
                    let mut path = Path::zeroed();
                    to_path.apply(&path_map.at(flow.path.0.into())?, bytes_of_mut(&mut path));
                    unknown.insert(path)
                }
            };
            visit(&flow, path);
            Ok(())
        })
    }
}
