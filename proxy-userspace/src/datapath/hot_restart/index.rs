//! Fills the index of a table that no program uses yet.

use std::{
    array,
    hash::{BuildHasher, RandomState},
};

use bytemuck::{bytes_of, pod_read_unaligned};
use proxy_common::{
    flow::{Handle, Key},
    index::{self, Bucket, Head, Salt, Seat},
};

use crate::datapath::{
    error::Error,
    kernel::{MapIds, RawMap},
};

pub struct Index {
    salt: Salt,
    buckets: RawMap,
    spilled: RawMap,
}

/// Readies the index of a new table.
pub fn salt(maps: &MapIds, flows: u32) -> Result<(), Error> {
    // The standard hasher has a secret key from the kernel.
    let secret = RandomState::new();
    let salt = Salt {
        words: array::from_fn(|at| secret.hash_one(at) as u32),
        buckets: index::buckets(flows),
    };
    RawMap::open(maps, "SALT")?.set(&0_u32.to_ne_bytes(), bytes_of(&salt))
}

impl Index {
    pub fn open(maps: &MapIds) -> Result<Self, Error> {
        Ok(Self {
            salt: pod_read_unaligned(&RawMap::open(maps, "SALT")?.at(0)?),
            buckets: RawMap::open(maps, "BUCKETS")?,
            spilled: RawMap::open(maps, "SPILLED")?,
        })
    }

    /// The key's last holder may still have it, and must then be removed before the table is used.
    pub fn enter(&self, key: &Key, handle: &Handle) -> Result<(), Error> {
        let home = self.salt.home(key);
        let mut bucket: Bucket = pod_read_unaligned(&self.buckets.at(home.bucket)?);
        if let Some(at) = bucket.head.vacancy(home.tag) {
            bucket.seats[at] = Seat::of(handle);
            bucket.head.0 += Head::mark(at, home.tag);
        } else {
            if self.spilled.get(bytes_of(key))?.is_none() {
                bucket.head.0 += Head::SPILL;
            }
            self.spilled.set(bytes_of(key), bytes_of(handle))?;
        }
        (self.buckets).set(&home.bucket.to_ne_bytes(), bytes_of(&bucket))
    }

    /// Leaves the key alone where it has passed to another flow.
    pub fn remove(&self, key: &Key, handle: &Handle) -> Result<(), Error> {
        let home = self.salt.home(key);
        let mut bucket: Bucket = pod_read_unaligned(&self.buckets.at(home.bucket)?);
        let seat = bucket.head.seat_of(home.tag);
        if let Some(at) = seat.filter(|at| bucket.seats[*at] == Seat::of(handle)) {
            bucket.seats[at] = Seat::EMPTY;
            bucket.head.0 -= Head::mark(at, home.tag);
        } else if self.spilled.get(bytes_of(key))?.as_deref() == Some(bytes_of(handle)) {
            self.spilled.remove(bytes_of(key))?;
            bucket.head.0 -= Head::SPILL;
        }
        (self.buckets).set(&home.bucket.to_ne_bytes(), bytes_of(&bucket))
    }
}
