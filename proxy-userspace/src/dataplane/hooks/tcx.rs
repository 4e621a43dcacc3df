//! Attachments by TCX.

use std::{io, os::fd::AsFd};

use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType};

use super::Filter;
use crate::dataplane::{kernel::syscall, network::Link};

fn programs(link: &Link) -> io::Result<Vec<ProgramInfo>> {
    let query = SchedClassifier::query_tcx(&link.name, TcAttachType::Ingress);
    Ok(query.map_err(io::Error::other)?.1)
}

pub fn list(link: &Link) -> io::Result<Vec<Filter>> {
    let filter = |program: ProgramInfo| Filter {
        name: String::from_utf8_lossy(program.name()).into_owned(),
        program: Some(program.id()),
        place: None,
    };
    Ok(programs(link)?.into_iter().map(filter).collect())
}

pub fn detach(link: &Link, filter: &Filter) -> io::Result<()> {
    match programs(link)?
        .iter()
        .find(|program| Some(program.id()) == filter.program)
    {
        Some(program) => {
            syscall::detach(link.index, program.fd().map_err(io::Error::other)?.as_fd())
        }
        None => Ok(()),
    }
}
