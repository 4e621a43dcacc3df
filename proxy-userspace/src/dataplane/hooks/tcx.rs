//! Attachments by TCX.

use std::{io, os::fd::AsFd};

use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType};

use super::Filter;
use crate::dataplane::{
    kernel::{Hook, syscall},
    network::Link,
};

fn programs(link: &Link, hook: Hook) -> io::Result<Vec<ProgramInfo>> {
    let place = match hook {
        Hook::Ingress => TcAttachType::Ingress,
        Hook::Egress => TcAttachType::Egress,
    };
    let query = SchedClassifier::query_tcx(&link.name, place);
    Ok(query.map_err(io::Error::other)?.1)
}

pub fn list(link: &Link, hook: Hook) -> io::Result<Vec<Filter>> {
    let filter = |program: ProgramInfo| Filter {
        name: String::from_utf8_lossy(program.name()).into_owned(),
        program: Some(program.id()),
        hook,
        place: None,
    };
    Ok(programs(link, hook)?.into_iter().map(filter).collect())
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
