//! The few `bpf` commands that scenarios need.

use std::{
    ffi::CStr,
    fs, io,
    net::Ipv4Addr,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use crate::Proxy;

const MAP_UPDATE_ELEM: u32 = 2;
const MAP_GET_NEXT_KEY: u32 = 4;
const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_TEST_RUN: u32 = 10;
const PROG_GET_FD_BY_ID: u32 = 13;
const MAP_GET_FD_BY_ID: u32 = 14;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const TYPE_SCHED_CLS: u32 = 3;
const TYPE_CGROUP_SOCK_ADDR: u32 = 18;
const CGROUP_INET4_CONNECT: u32 = 10;
const TCX_INGRESS: u32 = 46;
const F_BEFORE: u32 = 1 << 3;
const EXIT: [u8; 8] = [0x95, 0, 0, 0, 0, 0, 0, 0];
const REDIRECT: i32 = 7;

/// A `union bpf_attr`, filled in by byte offset.
struct Attributes([u8; 128]);

impl Attributes {
    fn new() -> Self {
        Self([0; 128])
    }

    fn word(mut self, at: usize, value: u32) -> Self {
        self.0[at..at + 4].copy_from_slice(&value.to_ne_bytes());
        self
    }

    fn pointer<T>(mut self, at: usize, to: *const T) -> Self {
        self.0[at..at + 8].copy_from_slice(&(to as u64).to_ne_bytes());
        self
    }

    fn read(&self, at: usize) -> u32 {
        u32::from_ne_bytes(self.0[at..at + 4].try_into().expect("four bytes"))
    }

    /// # Safety
    /// Each pointer must be good for what `command` reads or writes through it.
    unsafe fn call(&mut self, command: u32) -> io::Result<i32> {
        // SAFETY: the size is that of the buffer, and the caller answers for the pointers in it.
        match unsafe { libc::syscall(libc::SYS_bpf, command, self.0.as_mut_ptr(), self.0.len()) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result as i32),
        }
    }
}

/// The gateway's map with these lines in its `fdinfo`.
fn held_map(proxy: &Proxy, properties: &[(&str, u32)]) -> OwnedFd {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", proxy.process().id()));
    let id = descriptors
        .expect("list the gateway's descriptors")
        .find_map(|entry| {
            let info = fs::read_to_string(entry.ok()?.path()).ok()?;
            let number = |name| {
                info.lines()
                    .find_map(|line| line.strip_prefix(name))?
                    .trim()
                    .parse()
                    .ok()
            };
            number("map_id:").filter(|_| {
                properties
                    .iter()
                    .all(|&(name, value)| number(name) == Some(value))
            })
        });
    let mut open = Attributes::new().word(0, id.expect("the gateway holds such a map"));
    // SAFETY: there is no pointer, and the result is a new descriptor.
    unsafe { OwnedFd::from_raw_fd(open.call(MAP_GET_FD_BY_ID).expect("open a map")) }
}

/// Counts the keys in the gateway's hash map of this shape.
pub fn count_keys(proxy: &Proxy, capacity: u32, value_size: u32) -> usize {
    let map = held_map(
        proxy,
        &[("max_entries:", capacity), ("value_size:", value_size)],
    );
    let mut key = [0_u8; 512];
    let key = key.as_mut_ptr();
    let mut next = Attributes::new()
        .word(0, map.as_raw_fd().cast_unsigned())
        .pointer(16, key);
    let mut count = 0;
    // SAFETY: no key is longer than the buffer.
    while unsafe { next.call(MAP_GET_NEXT_KEY) }.is_ok() {
        (next, count) = (next.pointer(8, key), count + 1);
    }
    count
}

/// Overwrites the description that a gateway's data plane keeps of its maps.
pub fn redescribe(proxy: &Proxy, text: &str) {
    let mut value = [0_u8; 8192];
    value[..text.len()].copy_from_slice(text.as_bytes());
    let map = held_map(proxy, &[("value_size:", value.len() as u32)]);
    let mut update = Attributes::new()
        .word(0, map.as_raw_fd().cast_unsigned())
        .pointer(8, &0_u32)
        .pointer(16, &value);
    // SAFETY: the key and the value have the map's sizes.
    unsafe { update.call(MAP_UPDATE_ELEM) }.expect("write a map");
}

/// A loaded program.
pub(crate) struct Program(OwnedFd);

impl Program {
    /// Loads `r0 = verdict; exit`.
    pub fn returning(verdict: u8) -> Self {
        Self::load(&[[0xb7, 0, 0, 0, verdict, 0, 0, 0], EXIT])
    }

    /// Loads `return bpf_redirect(interface, 0)`.
    pub fn redirecting(interface: u32) -> Self {
        let [a, b, c, d] = interface.to_le_bytes();
        Self::load(&[
            [0xb7, 1, 0, 0, a, b, c, d],
            [0xb7, 2, 0, 0, 0, 0, 0, 0],
            [0x85, 0, 0, 0, 23, 0, 0, 0],
            EXIT,
        ])
    }

    /// Has `connect` swap one IPv4 address for another, for the processes of a cgroup.
    pub fn rewrite_connect(cgroup: &fs::File, from: Ipv4Addr, to: Ipv4Addr) {
        let with =
            |head: [u8; 4], value: [u8; 4]| std::array::from_fn(|n| [head, value][n / 4][n % 4]);
        let code = [
            // if (ctx->user_ip4 == from) ctx->user_ip4 = to; return 1;
            [0x61, 0x12, 4, 0, 0, 0, 0, 0],
            with([0x56, 0x02, 2, 0], from.octets()),
            with([0xb4, 0x02, 0, 0], to.octets()),
            [0x63, 0x21, 4, 0, 0, 0, 0, 0],
            [0xb7, 0, 0, 0, 1, 0, 0, 0],
            EXIT,
        ];
        let program = Self::load_as(TYPE_CGROUP_SOCK_ADDR, CGROUP_INET4_CONNECT, &code);
        let mut attach = Attributes::new()
            .word(0, cgroup.as_raw_fd().cast_unsigned())
            .word(4, program.descriptor())
            .word(8, CGROUP_INET4_CONNECT);
        // SAFETY: there is no pointer.
        unsafe { attach.call(PROG_ATTACH) }.expect("attach to a cgroup");
    }

    fn load(code: &[[u8; 8]]) -> Self {
        Self::load_as(TYPE_SCHED_CLS, 0, code)
    }

    fn load_as(kind: u32, hook: u32, code: &[[u8; 8]]) -> Self {
        let mut load = Attributes::new()
            .word(0, kind)
            .word(68, hook)
            .word(4, code.len() as u32)
            .pointer(8, code.as_ptr())
            .pointer(16, c"MIT".as_ptr());
        load.0[48..55].copy_from_slice(b"foreign");
        // SAFETY: the kernel reads the instructions and a C string, and returns a new descriptor.
        Self(unsafe { OwnedFd::from_raw_fd(load.call(PROG_LOAD).expect("load a program")) })
    }

    /// The newest program of this name among the gateway's own file descriptors. Other labs on
    /// the machine have programs of the same name.
    pub fn held_by(proxy: &Proxy, name: &CStr) -> Self {
        let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", proxy.process().id()));
        let mut ids: Vec<u32> = descriptors
            .expect("list the gateway's descriptors")
            .filter_map(|entry| {
                let info = fs::read_to_string(entry.ok()?.path()).ok()?;
                let id = info
                    .lines()
                    .find_map(|line| line.strip_prefix("prog_id:"))?;
                id.trim().parse().ok()
            })
            .collect();
        ids.sort_unstable();
        let mut programs = ids.into_iter().rev().map(Self::open);
        programs
            .find(|program| program.is_named(name))
            .unwrap_or_else(|| panic!("the gateway holds no program named {name:?}"))
    }

    fn open(id: u32) -> Self {
        let mut open = Attributes::new().word(0, id);
        // SAFETY: there is no pointer, and the result is a new descriptor.
        Self(unsafe { OwnedFd::from_raw_fd(open.call(PROG_GET_FD_BY_ID).expect("open a program")) })
    }

    fn is_named(&self, name: &CStr) -> bool {
        // A `bpf_prog_info`, up to the end of its name.
        let mut info = [0_u8; 80];
        let mut query = Attributes::new()
            .word(0, self.descriptor())
            .word(4, info.len() as u32)
            .pointer(8, info.as_mut_ptr());
        // SAFETY: the kernel writes at most the length given.
        unsafe { query.call(OBJ_GET_INFO_BY_FD) }.expect("describe a program");
        CStr::from_bytes_until_nul(&info[64..]) == Ok(name)
    }

    pub fn descriptor(&self) -> u32 {
        self.0.as_raw_fd().cast_unsigned()
    }

    /// Attaches by TCX, ahead of all others, in the calling thread's namespace.
    pub fn attach_first(&self, interface: u32) -> io::Result<()> {
        let mut attach = Attributes::new()
            .word(0, interface)
            .word(4, self.descriptor())
            .word(8, TCX_INGRESS)
            .word(12, F_BEFORE);
        // SAFETY: there is no pointer.
        unsafe { attach.call(PROG_ATTACH) }.map(drop)
    }

    /// Runs it on a frame, as if from an interface of the calling thread's namespace. Returns the
    /// verdict, and the frame as the program left it.
    pub fn run(&self, frame: &[u8], interface: u32) -> io::Result<(i32, Vec<u8>)> {
        let (answer, out) = self.test(frame, interface)?;
        Ok((answer.read(4).cast_signed(), out))
    }

    /// The nanoseconds that it takes to forward a frame, by the kernel's own timing.
    pub fn time(&self, frame: &[u8], interface: u32) -> f64 {
        let (answer, out) = self.test(frame, interface).expect("run a program");
        assert_eq!(
            (answer.read(4).cast_signed(), out.len()),
            (REDIRECT, frame.len())
        );
        answer.read(36).into()
    }

    fn test(&self, frame: &[u8], interface: u32) -> io::Result<(Attributes, Vec<u8>)> {
        // A `__sk_buff`, up to `ingress_ifindex` and `ifindex`.
        let mut context = [0_u32; 11];
        context[9..].fill(interface);
        let mut out = vec![0_u8; frame.len() + 512];
        let mut run = Attributes::new()
            .word(0, self.descriptor())
            .word(8, frame.len() as u32)
            .word(12, out.len() as u32)
            .pointer(16, frame.as_ptr())
            .pointer(24, out.as_mut_ptr())
            .word(40, size_of_val(&context) as u32)
            .pointer(48, context.as_ptr());
        // SAFETY: each buffer goes with its length, and only `out` is written.
        unsafe { run.call(PROG_TEST_RUN) }?;
        out.truncate(run.read(12) as usize);
        Ok((run, out))
    }
}
