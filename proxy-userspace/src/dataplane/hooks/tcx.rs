//! Attachments by TCX.

use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{Mutex, PoisonError},
};

use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType};

use super::Filter;
use crate::dataplane::{
    kernel::{Hook, syscall},
    network::Link,
};

const REMEMBERED: usize = 1024;
/// By a program's id. Reading a name takes a descriptor, and a process that has run out of them
/// must not conclude that it is detached.
static NAMES: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());

fn programs(link: &Link, hook: Hook) -> io::Result<Vec<ProgramInfo>> {
    let place = match hook {
        Hook::Ingress => TcAttachType::Ingress,
        Hook::Egress => TcAttachType::Egress,
    };
    let query = SchedClassifier::query_tcx(&link.name, place);
    Ok(query.map_err(io::Error::other)?.1)
}

pub fn list(link: &Link, hook: Hook) -> io::Result<Vec<Filter>> {
    let mut ids = syscall::attached(link.index, hook)?;
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    if !ids.iter().all(|id| names.contains_key(id)) {
        if names.len() > REMEMBERED {
            names.clear();
        }
        let programs = programs(link, hook)?;
        ids = programs.iter().map(ProgramInfo::id).collect();
        let name = |it: &ProgramInfo| (it.id(), String::from_utf8_lossy(it.name()).into_owned());
        names.extend(programs.iter().map(name));
    }
    let filter = |id| Filter {
        name: names[&id].clone(),
        program: Some(id),
        hook,
        place: None,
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
    match programs(link, filter.hook)?
        .iter()
        .find(|program| Some(program.id()) == filter.program)
    {
        Some(program) => syscall::detach(
            link.index,
            filter.hook,
            program.fd().map_err(io::Error::other)?.as_fd(),
        ),
        None => Ok(()),
    }
}
