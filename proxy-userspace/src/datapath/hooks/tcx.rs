//! Attachments by TCX.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{Mutex, PoisonError},
};

use super::Filter;
use crate::datapath::{
    kernel::{Hook, syscall},
    network::Link,
};

const REMEMBERED: usize = 1024;
/// By a program's id. Reading a name takes a descriptor, and a process that has run out of them
/// must not conclude that it is detached.
static NAMES: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());

pub fn list(link: &Link, hook: Hook) -> io::Result<Vec<Filter>> {
    let ids = syscall::attached(link.index, hook)?;
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    if names.len() > REMEMBERED && !ids.iter().all(|id| names.contains_key(id)) {
        names.clear();
    }
    for &id in &ids {
        if let Entry::Vacant(unknown) = names.entry(id) {
            unknown.insert(syscall::program_name(syscall::open_program(id)?.as_fd())?);
        }
    }
    let filter = |id| Filter {
        name: names[&id].clone(),
        program: Some(id),
        hook,
        place: None,
        class: 0,
    };
    Ok(ids.into_iter().map(filter).collect())
}

pub fn attach_first(link: &Link, hook: Hook, program: BorrowedFd<'_>) -> io::Result<()> {
    syscall::attach_first(link.index, hook, program)?;
    // Learns its name now, for the checks to come. They learn it themselves if this fails.
    let _ = list(link, hook);
    Ok(())
}

pub fn detach(link: &Link, filter: &Filter) -> io::Result<()> {
    let attached = syscall::attached(link.index, filter.hook)?;
    match filter.program.filter(|id| attached.contains(id)) {
        Some(id) => syscall::detach(link.index, filter.hook, syscall::open_program(id)?.as_fd()),
        None => Ok(()),
    }
}
