//! A map as plain bytes, for one whose layout is known only at run time.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    ptr,
};

use aya::maps::{MapData, MapType};
use aya_obj::generated::bpf_cmd;
use bytemuck::Pod;

use super::{MapIds, syscall};
use crate::datapath::error::{Doing, Error, absent};

pub struct RawMap {
    data: MapData,
    name: String,
    pub key_size: usize,
    pub value_size: usize,
    pub entries: u32,
    /// Of a per-CPU map, how many values an entry has. Each is padded to eight bytes.
    cpus: Option<usize>,
}

impl RawMap {
    pub fn open(maps: &MapIds, name: &str) -> Result<Self, Error> {
        let action = &format!("open the map {name}");
        let id = maps.get(name).ok_or_else(|| absent("such map"));
        let data = MapData::from_id(*id.doing(action)?).doing(action)?;
        let info = data.info().doing(action)?;
        let is_per_cpu = info.map_type().doing(action)? == MapType::PerCpuArray;
        let cpus = is_per_cpu.then(aya::util::nr_cpus).transpose();
        Ok(Self {
            name: name.to_owned(),
            key_size: info.key_size() as usize,
            value_size: info.value_size() as usize,
            entries: info.max_entries(),
            cpus: cpus.map_err(|(_, error)| error).doing(action)?,
            data,
        })
    }

    pub fn into_data(self) -> MapData {
        self.data
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.data.fd().as_fd()
    }

    /// The bytes from one value of an entry to the next.
    pub fn stride(&self) -> usize {
        match self.cpus {
            Some(_) => self.value_size.next_multiple_of(8),
            None => self.value_size,
        }
    }

    /// An entry of zeros.
    pub fn blank(&self) -> Vec<u8> {
        vec![0; self.stride() * self.cpus.unwrap_or(1)]
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        let mut value = self.blank();
        let found = self.call(bpf_cmd::BPF_MAP_LOOKUP_ELEM, Some(key), &mut value)?;
        Ok(found.then_some(value))
    }

    /// An entry of an array.
    pub fn at(&self, index: u32) -> Result<Vec<u8>, Error> {
        let value = self.get(&index.to_ne_bytes())?;
        let value = value.ok_or_else(|| absent("such entry"));
        value.doing(&format!("read the map {}", self.name))
    }

    /// Writes an entry. A queue takes an empty key, and appends.
    pub fn set(&self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        let key = Some(key).filter(|key| !key.is_empty());
        self.call(bpf_cmd::BPF_MAP_UPDATE_ELEM, key, &mut value.to_vec())
            .map(drop)
    }

    pub fn remove(&self, key: &[u8]) -> Result<(), Error> {
        self.call(bpf_cmd::BPF_MAP_DELETE_ELEM, Some(key), &mut [])
            .map(drop)
    }

    /// Takes the oldest entry of a queue.
    pub fn pop(&self) -> Result<Option<Vec<u8>>, Error> {
        let mut value = self.blank();
        let found = self.call(bpf_cmd::BPF_MAP_LOOKUP_AND_DELETE_ELEM, None, &mut value)?;
        Ok(found.then_some(value))
    }

    pub fn keys(&self) -> Result<Vec<Vec<u8>>, Error> {
        self.first_keys(usize::MAX)
    }

    pub fn first_keys(&self, most: usize) -> Result<Vec<Vec<u8>>, Error> {
        let mut keys: Vec<Vec<u8>> = Vec::new();
        let mut next = vec![0; self.key_size];
        while keys.len() < most
            && self.call(
                bpf_cmd::BPF_MAP_GET_NEXT_KEY,
                keys.last().map(Vec::as_slice),
                &mut next,
            )?
        {
            keys.push(next.clone());
        }
        Ok(keys)
    }

    /// Visits the entries of a hash map or a trie, which it reads many at a time.
    pub fn each<K: Pod, V: Pod>(&self, mut visit: impl FnMut(K, V)) -> Result<(), Error> {
        const BATCH: usize = 1024;
        let action = &format!("read the map {}", self.name);
        let sizes = (self.key_size, self.value_size, self.cpus);
        if sizes != (size_of::<K>(), size_of::<V>(), None) {
            return Err(io::Error::other("its entries have another size")).doing(action);
        }
        let (mut keys, mut values) = (vec![K::zeroed(); BATCH], vec![V::zeroed(); BATCH]);
        // Where the kernel goes on: the number of a bucket, or a key.
        let mut cursor = vec![0_u8; self.key_size.max(4)];
        let mut attributes = syscall::attributes();
        loop {
            attributes.batch.map_fd = self.fd().as_raw_fd().cast_unsigned();
            attributes.batch.count = BATCH as u32;
            attributes.batch.keys = keys.as_mut_ptr() as u64;
            attributes.batch.values = values.as_mut_ptr() as u64;
            attributes.batch.out_batch = cursor.as_mut_ptr() as u64;
            // SAFETY: `keys` and `values` have room for that count of entries, for which any bytes
            // are valid, and `cursor` has room for either kind.
            let (read, count) = unsafe {
                let read = syscall::bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attributes);
                (read, attributes.batch.count as usize)
            };
            let is_last = match read {
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                read => read.map(|_| false).doing(action)?,
            };
            (keys.iter().zip(&values).take(count)).for_each(|(key, value)| visit(*key, *value));
            if is_last {
                return Ok(());
            }
            attributes.batch.in_batch = cursor.as_ptr() as u64;
        }
    }

    /// False if there is no such entry.
    fn call(&self, command: bpf_cmd, key: Option<&[u8]>, value: &mut [u8]) -> Result<bool, Error> {
        let expected = match command {
            bpf_cmd::BPF_MAP_GET_NEXT_KEY => self.key_size,
            bpf_cmd::BPF_MAP_DELETE_ELEM => 0,
            _ => self.stride() * self.cpus.unwrap_or(1),
        };
        let fail = |error: io::Error| Err(error).doing(&format!("use the map {}", self.name));
        if value.len() != expected || key.is_some_and(|key| key.len() != self.key_size) {
            return fail(io::Error::other("its entries have another size"));
        }
        let value = if expected == 0 {
            ptr::null_mut()
        } else {
            value.as_mut_ptr()
        };
        let mut attributes = syscall::attributes();
        attributes.__bindgen_anon_2.map_fd = self.fd().as_raw_fd().cast_unsigned();
        attributes.__bindgen_anon_2.key = key.map_or(ptr::null(), <[u8]>::as_ptr) as u64;
        attributes.__bindgen_anon_2.__bindgen_anon_1.value = value as u64;
        // SAFETY: each pointer is null, or leads to as many bytes as the kernel uses for this map
        // and command.
        match unsafe { syscall::bpf(command, &mut attributes) } {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(error) => fail(error),
        }
    }
}
