//! The `bpf` commands that aya does not offer.

use std::{
    io, mem,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use aya_obj::generated::{
    BPF_F_BEFORE,
    bpf_attach_type::{BPF_TCX_EGRESS, BPF_TCX_INGRESS},
    bpf_attr, bpf_cmd, bpf_prog_info,
};
use nix::errno::Errno;
use proxy_common::maps::LOOPBACK;

use super::Hook;

pub(super) fn attributes() -> bpf_attr {
    // SAFETY: it holds only integers.
    unsafe { mem::zeroed() }
}

/// # Safety
/// Each address in `attributes` must be good for all that the command reads or writes there.
pub(super) unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<libc::c_long> {
    let size = size_of::<bpf_attr>();
    // SAFETY: the attributes have that size, and the caller answers for what they point at.
    let status =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut *attributes, size) };
    Ok(Errno::result(status)?)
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
    attached(LOOPBACK, Hook::Ingress).is_ok()
}

/// The ids of the programs at a hook, in order. Unlike aya's query it needs no spare descriptor.
pub fn attached(interface: u32, hook: Hook) -> io::Result<Vec<u32>> {
    const MOST_PROGRAMS: u32 = 64;
    let (mut attributes, mut ids) = (attributes(), vec![0_u32; MOST_PROGRAMS as usize]);
    attributes.query.__bindgen_anon_1.target_ifindex = interface;
    attributes.query.attach_type = attach_type(hook);
    attributes.query.prog_ids = ids.as_mut_ptr() as u64;
    attributes.query.__bindgen_anon_2.count = MOST_PROGRAMS;
    // SAFETY: `ids` has room for that count, which the kernel overwrites with its own.
    let count = unsafe {
        bpf(bpf_cmd::BPF_PROG_QUERY, &mut attributes)?;
        attributes.query.__bindgen_anon_2.count
    };
    ids.truncate(count as usize);
    Ok(ids)
}

pub fn open_program(id: u32) -> io::Result<OwnedFd> {
    let mut attributes = attributes();
    attributes.__bindgen_anon_6.__bindgen_anon_1.prog_id = id;
    // SAFETY: the command takes no address, and returns a new descriptor that nothing else owns.
    unsafe {
        let fd = bpf(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut attributes)?;
        Ok(OwnedFd::from_raw_fd(fd as i32))
    }
}

pub fn program_name(program: BorrowedFd<'_>) -> io::Result<String> {
    // SAFETY: it holds only integers.
    let (mut attributes, mut info) = (attributes(), unsafe { mem::zeroed::<bpf_prog_info>() });
    attributes.info.bpf_fd = number(program);
    attributes.info.info_len = size_of_val(&info) as u32;
    attributes.info.info = &raw mut info as u64;
    // SAFETY: `info` has that length, and its own addresses are null.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attributes) }?;
    let name = info.name.iter().take_while(|byte| **byte != 0);
    Ok(name.map(|byte| char::from(byte.to_ne_bytes()[0])).collect())
}

/// Attaches ahead of all others. It makes no link, so the attachment outlives the process.
pub fn attach_first(interface: u32, hook: Hook, program: BorrowedFd<'_>) -> io::Result<()> {
    change_hook(
        bpf_cmd::BPF_PROG_ATTACH,
        interface,
        hook,
        program,
        BPF_F_BEFORE,
    )
}

pub fn detach(interface: u32, hook: Hook, program: BorrowedFd<'_>) -> io::Result<()> {
    change_hook(bpf_cmd::BPF_PROG_DETACH, interface, hook, program, 0)
}

fn change_hook(
    command: bpf_cmd,
    interface: u32,
    hook: Hook,
    program: BorrowedFd<'_>,
    flags: u32,
) -> io::Result<()> {
    let mut attributes = attributes();
    attributes.__bindgen_anon_5.__bindgen_anon_1.target_ifindex = interface;
    attributes.__bindgen_anon_5.attach_bpf_fd = number(program);
    attributes.__bindgen_anon_5.attach_type = attach_type(hook);
    attributes.__bindgen_anon_5.attach_flags = flags;
    // SAFETY: neither command takes an address.
    unsafe { bpf(command, &mut attributes) }.map(drop)
}

/// Makes a program hold a map that it does not use.
pub fn bind_map(program: BorrowedFd<'_>, map: BorrowedFd<'_>) -> io::Result<()> {
    let mut attributes = attributes();
    attributes.prog_bind_map.prog_fd = number(program);
    attributes.prog_bind_map.map_fd = number(map);
    // SAFETY: the command takes no address.
    unsafe { bpf(bpf_cmd::BPF_PROG_BIND_MAP, &mut attributes) }.map(drop)
}

/// aya finds a program by id only by walking all of them.
pub fn program_info(id: u32) -> io::Result<aya::programs::ProgramInfo> {
    aya::programs::loaded_programs()
        .filter_map(Result::ok)
        .find(|program| program.id() == id)
        .ok_or_else(|| io::ErrorKind::NotFound.into())
}
