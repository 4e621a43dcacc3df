//! The `bpf` commands that aya does not offer.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use aya_obj::generated::{
    BPF_F_BEFORE, BPF_OBJ_NAME_LEN,
    bpf_attach_type::{BPF_TCX_EGRESS, BPF_TCX_INGRESS},
    bpf_cmd, bpf_prog_info,
};

use super::Hook;

fn bpf(command: bpf_cmd, words: &mut [u32]) -> io::Result<()> {
    call(command, words).map(drop)
}

fn call(command: bpf_cmd, words: &mut [u32]) -> io::Result<libc::c_long> {
    // SAFETY: the kernel takes the fields past the attributes' size as zero. It writes only within
    // them, and where `attached` and `program_name` point it to, up to the length given.
    let status = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            words.as_mut_ptr(),
            size_of_val(words),
        )
    };
    if status < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(status)
    }
}

fn number(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

fn attach_type(hook: Hook) -> u32 {
    match hook {
        Hook::Ingress => BPF_TCX_INGRESS as u32,
        Hook::Egress => BPF_TCX_EGRESS as u32,
    }
}

/// Asks what is attached to loopback. A kernel without TCX does not know the question.
pub fn has_tcx() -> bool {
    let mut query = [0; 16];
    query[..2].copy_from_slice(&[proxy_common::tables::LOOPBACK, BPF_TCX_INGRESS as u32]);
    bpf(bpf_cmd::BPF_PROG_QUERY, &mut query).is_ok()
}

/// The ids of the programs at a hook, in order. Unlike aya's query it needs no spare descriptor.
pub fn attached(interface: u32, hook: Hook) -> io::Result<Vec<u32>> {
    const MOST_PROGRAMS: u32 = 64;
    let (mut query, mut ids) = ([0; 16], vec![0_u32; MOST_PROGRAMS as usize]);
    let [a, b]: [u32; 2] = bytemuck::cast(ids.as_mut_ptr().expose_provenance() as u64);
    query[..7].copy_from_slice(&[interface, attach_type(hook), 0, 0, a, b, MOST_PROGRAMS]);
    bpf(bpf_cmd::BPF_PROG_QUERY, &mut query)?;
    ids.truncate(query[6] as usize);
    Ok(ids)
}

pub fn open_program(id: u32) -> io::Result<OwnedFd> {
    let fd = call(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut [id])?;
    // SAFETY: the command has returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

pub fn program_name(program: BorrowedFd<'_>) -> io::Result<String> {
    const NAME: usize = std::mem::offset_of!(bpf_prog_info, name);
    let mut info = [0_u8; NAME + BPF_OBJ_NAME_LEN as usize];
    let [a, b]: [u32; 2] = bytemuck::cast(info.as_mut_ptr().expose_provenance() as u64);
    let mut request = [number(program), info.len() as u32, a, b];
    bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut request)?;
    let name = info[NAME..].iter().take_while(|byte| **byte != 0);
    Ok(name.copied().map(char::from).collect())
}

/// Attaches ahead of all others. It makes no link, so the attachment outlives the process.
pub fn attach_first(interface: u32, hook: Hook, program: BorrowedFd<'_>) -> io::Result<()> {
    bpf(
        bpf_cmd::BPF_PROG_ATTACH,
        &mut [interface, number(program), attach_type(hook), BPF_F_BEFORE],
    )
}

pub fn detach(interface: u32, hook: Hook, program: BorrowedFd<'_>) -> io::Result<()> {
    bpf(
        bpf_cmd::BPF_PROG_DETACH,
        &mut [interface, number(program), attach_type(hook)],
    )
}

/// Makes a program hold a map that it does not use.
pub fn bind_map(program: BorrowedFd<'_>, map: BorrowedFd<'_>) -> io::Result<()> {
    bpf(
        bpf_cmd::BPF_PROG_BIND_MAP,
        &mut [number(program), number(map)],
    )
}

/// aya finds a program by id only by walking all of them.
pub fn program_info(id: u32) -> io::Result<aya::programs::ProgramInfo> {
    aya::programs::loaded_programs()
        .filter_map(Result::ok)
        .find(|program| program.id() == id)
        .ok_or_else(|| io::ErrorKind::NotFound.into())
}
