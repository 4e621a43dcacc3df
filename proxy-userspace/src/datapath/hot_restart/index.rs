//! Fills the index of a table that no program uses yet.

use std::io;

use bytemuck::{bytes_of, pod_read_unaligned};
use proxy_common::{
    flow::{Handle, Tuple},
    index::{self, Bucket, Entry, Head, Salt},
};
use ring::rand::{SecureRandom, SystemRandom};

use crate::datapath::{
    error::{Doing, Error},
    kernel::{MapIds, RawMap},
};

pub struct Index {
    salt: Salt,
    buckets: RawMap,
    overflow: RawMap,
}

/// Readies the index of a new table.
pub fn salt(maps: &MapIds, flows: u32) -> Result<(), Error> {
    let mut salt = Salt {
        buckets: index::buckets(flows),
        ..Salt::default()
    };
    let filled = SystemRandom::new().fill(bytemuck::bytes_of_mut(&mut salt.words));
    (filled.map_err(|_| io::Error::last_os_error())).doing("draw the index's salt")?;
    RawMap::open(maps, "SALT")?.set(&0_u32.to_ne_bytes(), bytes_of(&salt))
}

impl Index {
    pub fn open(maps: &MapIds) -> Result<Self, Error> {
        Ok(Self {
            salt: pod_read_unaligned(&RawMap::open(maps, "SALT")?.at(0)?),
            buckets: RawMap::open(maps, "BUCKETS")?,
            overflow: RawMap::open(maps, "OVERFLOW")?,
        })
    }

    /// The tuple's last holder may still have it, and must then be removed before the table is used.
    pub fn insert(&self, tuple: &Tuple, handle: &Handle) -> Result<(), Error> {
        let location = self.salt.locate(tuple);
        let mut bucket: Bucket = pod_read_unaligned(&self.buckets.at(location.bucket)?);
        if let Some(at) = bucket.head.vacancy(location.tag) {
            bucket.entries[at] = Entry::of(handle);
            bucket.head.0 += Head::mark(at, location.tag);
        } else {
            if self.overflow.get(bytes_of(tuple))?.is_none() {
                bucket.head.0 += Head::OVERFLOW;
            }
            self.overflow.set(bytes_of(tuple), bytes_of(handle))?;
        }
        (self.buckets).set(&location.bucket.to_ne_bytes(), bytes_of(&bucket))
    }

    /// Leaves the tuple alone where it has passed to another flow.
    pub fn remove(&self, tuple: &Tuple, handle: &Handle) -> Result<(), Error> {
        let location = self.salt.locate(tuple);
        let mut bucket: Bucket = pod_read_unaligned(&self.buckets.at(location.bucket)?);
        let position = bucket.head.position(location.tag);
        if let Some(at) = position.filter(|at| bucket.entries[*at] == Entry::of(handle)) {
            bucket.entries[at] = Entry::EMPTY;
            bucket.head.0 -= Head::mark(at, location.tag);
        } else if self.overflow.get(bytes_of(tuple))?.as_deref() == Some(bytes_of(handle)) {
            self.overflow.remove(bytes_of(tuple))?;
            bucket.head.0 -= Head::OVERFLOW;
        }
        (self.buckets).set(&location.bucket.to_ne_bytes(), bytes_of(&bucket))
    }
}
