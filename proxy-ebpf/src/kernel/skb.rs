//! The packet buffer.

use core::{arch::asm, hint::cold_path, mem::offset_of, ptr};

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_ADJ_ROOM_ENCAP_L2_SHIFT, BPF_F_ADJ_ROOM_ENCAP_L2_ETH,
        BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L4_UDP, BPF_F_ADJ_ROOM_FIXED_GSO,
        BPF_F_INGRESS, BPF_F_RECOMPUTE_CSUM, TC_ACT_REDIRECT,
        bpf_adj_room_mode::{BPF_ADJ_ROOM_MAC, BPF_ADJ_ROOM_NET},
    },
    helpers::generated as helpers,
    programs::TcContext,
};
use proxy_common::{
    address::{Address, Family},
    checksum::Sum,
    reason::{Reason, Step},
};

use super::helpers::opaque;

const AF_INET: u32 = 2;
const AF_INET6: u32 = 10;

/// The program's context. The verifier rejects any use of a header after a call that may move it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Skb(*mut __sk_buff);

macro_rules! fields {
    ($($getter:ident: $field:ident),*) => { $(
        #[inline(always)]
        pub fn $getter(self) -> u32 {
            // SAFETY: the pointer is the program's context.
            unsafe { ptr::read_volatile(&raw const (*self.0).$field) }
        }
    )* };
}

#[inline(always)]
fn done(status: i64) -> Step {
    if status == 0 {
        Ok(())
    } else {
        cold_path();
        Err(Reason::Kernel)
    }
}

#[inline(always)]
fn redirected(verdict: i64) -> Step {
    done(verdict - i64::from(TC_ACT_REDIRECT))
}

impl Skb {
    #[inline(always)]
    pub fn new(ctx: &TcContext) -> Self {
        Self(aya_ebpf::EbpfContext::as_ptr(ctx).cast())
    }

    #[inline(always)]
    pub fn raw(self) -> *mut __sk_buff {
        self.0
    }

    fields!(len: len, ethertype: protocol, kind: pkt_type, interface: ifindex);
    fields!(has_vlan_tag: vlan_present, segment_size: gso_size, mark: mark);
    fields!(tc_index: tc_index, vlan_tag: vlan_tci, class_id: tc_classid);

    /// The header at `offset`, if it lies in the linear part. This is the only bounds check.
    #[inline(always)]
    pub fn header<T>(self, offset: u32) -> Option<&'static mut T> {
        let (start, header_end, data_end): (*mut T, usize, usize);
        // SAFETY: the result points at `size_of::<T>()` bytes of the packet, and headers are plain
        // integers. The assembly hides how the three are related, so the optimizer cannot rewrite
        // the check into a form that the verifier does not know. BPF allows unaligned access to packets.
        unsafe {
            asm!(
                "{start} = *(u32 *)({skb} + {data})",
                "{start} += {offset}",
                "{offset} = {start}",
                "{offset} += {size}",
                "{end} = *(u32 *)({skb} + {data_end})",
                start = out(reg) start,
                end = lateout(reg) data_end,
                offset = inout(reg) (offset as usize & 0x3ff) => header_end,
                skb = in(reg) self.0,
                size = const size_of::<T>(),
                data = const offset_of!(__sk_buff, data),
                data_end = const offset_of!(__sk_buff, data_end),
                options(nostack),
            );
            (header_end <= data_end).then(|| &mut *start)
        }
    }

    /// As [`Self::header`], but pulls the bytes into the linear part if need be.
    #[inline(always)]
    pub fn pulled<T>(self, offset: u32) -> Option<&'static mut T> {
        self.header(offset).or_else(|| {
            cold_path();
            self.pull(offset + size_of::<T>() as u32).ok()?;
            self.header(offset)
        })
    }

    #[inline(never)]
    fn pull(self, len: u32) -> Step {
        // Pulling part of a UDP fraglist packet can crash kernels before 6.16.
        let len = if self.segment_size() == 0 {
            len
        } else {
            self.len()
        };
        // SAFETY: the pointer is the program's context.
        done(unsafe { helpers::bpf_skb_pull_data(self.0, len) })
    }

    /// Copies `len` bytes into the front of `buffer`.
    #[inline(always)]
    pub fn load<T>(self, offset: u32, buffer: &mut T, len: u32) -> Step {
        let len = fitting::<T>(len)?;
        let (skb, to) = (self.0.cast(), ptr::from_mut(buffer).cast());
        // SAFETY: `len` fits the buffer, which is plain integers.
        done(unsafe { helpers::bpf_skb_load_bytes(skb, offset, to, len) })
    }

    /// Copies the first `len` bytes of `buffer` into the packet, whose sum they leave as it was.
    #[inline(always)]
    pub fn store<T>(self, offset: u32, buffer: &T, len: u32) -> Step {
        self.store_with(offset, buffer, len, 0)
    }

    /// As [`Self::store`], for bytes that change the sum that a device took of the whole packet.
    #[inline(always)]
    pub fn overwrite<T>(self, offset: u32, buffer: &T, len: u32) -> Step {
        self.store_with(offset, buffer, len, BPF_F_RECOMPUTE_CSUM.into())
    }

    #[inline(always)]
    fn store_with<T>(self, offset: u32, buffer: &T, len: u32, flags: u64) -> Step {
        let (from, len) = (ptr::from_ref(buffer).cast(), fitting::<T>(len)?);
        // SAFETY: `len` fits the buffer.
        done(unsafe { helpers::bpf_skb_store_bytes(self.0, offset, from, len, flags) })
    }

    /// Patches a transport checksum, whether it is finished or left to the device.
    #[inline(always)]
    pub fn patch_checksum(self, offset: u32, change: Sum, flags: u32) -> Step {
        let change = change.word().into();
        // SAFETY: the pointer is the program's context.
        done(unsafe { helpers::bpf_l4_csum_replace(self.0, offset, 0, change, flags.into()) })
    }

    /// Tells the kernel of a change that was written directly, in case a device summed the packet.
    #[inline(always)]
    pub fn note_change(self, change: Sum) {
        // SAFETY: the pointer is the program's context.
        unsafe { helpers::bpf_csum_update(self.0, change.word()) };
    }

    #[inline(always)]
    pub fn resize(self, len: u32) -> Step {
        // SAFETY: the pointer is the program's context.
        done(unsafe { helpers::bpf_skb_change_tail(self.0, len, 0) })
    }

    /// Adds or removes bytes just after the link header.
    #[inline(always)]
    pub fn adjust_front(self, by: i32) -> Step {
        // SAFETY: the pointer is the program's context.
        done(unsafe { helpers::bpf_skb_adjust_room(self.0, by, BPF_ADJ_ROOM_MAC, 0) })
    }

    /// Makes room for outer IP and UDP headers, and a tunnel header that ends in an Ethernet one.
    /// The kernel then knows where to segment the packet, and where to finish its checksum.
    #[inline(always)]
    pub fn encapsulate(self, family: Family, len: u32) -> Step {
        const KINDS: u32 = BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L2_ETH;
        const INNER_LINK_LEN: u64 = 14 << BPF_ADJ_ROOM_ENCAP_L2_SHIFT;
        let network = BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 << family.index();
        let flags = u64::from(KINDS | network) | INNER_LINK_LEN;
        self.adjust_keeping_segments(len as i32, flags)
            .or_else(|reason| {
                cold_path();
                // It has come out of a tunnel, and is still marked so. One segment needs no mark.
                match self.segment_size() {
                    size if size != 0 && size < self.len() => Err(reason),
                    _ => self.adjust_keeping_segments(len as i32, 0),
                }
            })
    }

    /// Undoes [`Self::encapsulate`]. Only a recent kernel can also take the tunnel's marks off.
    #[inline(always)]
    pub fn decapsulate(self, len: u32) -> Step {
        const DECAP_L4_UDP: u64 = 1 << 10;
        let by = -(len as i32);
        (self.adjust_keeping_segments(by, DECAP_L4_UDP))
            .or_else(|_| self.adjust_keeping_segments(by, 0))
    }

    /// As [`Self::adjust_front`], but a GSO packet's segments keep their payload.
    #[inline(always)]
    pub fn adjust_keeping_segments(self, by: i32, flags: u64) -> Step {
        let flags = flags | u64::from(BPF_F_ADJ_ROOM_FIXED_GSO);
        // SAFETY: the pointer is the program's context.
        done(unsafe { helpers::bpf_skb_adjust_room(self.0, by, BPF_ADJ_ROOM_MAC, flags) })
    }

    /// Adds or removes bytes just after the fixed part of the IP header.
    #[inline(always)]
    pub fn adjust_after_header(self, by: i32) -> Step {
        if by == 0 {
            return Ok(());
        }
        // SAFETY: the pointer is the program's context.
        done(unsafe {
            helpers::bpf_skb_adjust_room(
                self.0,
                by,
                BPF_ADJ_ROOM_NET,
                BPF_F_ADJ_ROOM_FIXED_GSO.into(),
            )
        })
    }

    /// Gives the fixed part of the IP header the size that goes with `ethertype`.
    #[inline(always)]
    pub fn change_family(self, ethertype: u16) -> Step {
        // SAFETY: the pointer is the program's context.
        done(unsafe { helpers::bpf_skb_change_proto(self.0, ethertype, 0) })
    }

    /// Pulls all of a GSO packet into the linear part.
    #[inline(always)]
    pub fn flatten(self) -> Step {
        if self.segment_size() == 0 {
            Ok(())
        } else {
            self.pull(self.len())
        }
    }

    #[inline(always)]
    pub fn set_mark(self, mark: u32) {
        // SAFETY: the pointer is the program's context.
        unsafe { ptr::write_volatile(&raw mut (*self.0).mark, mark) }
    }

    #[inline(always)]
    pub fn set_tc_index(self, index: u32) {
        // SAFETY: the pointer is the program's context.
        unsafe { ptr::write_volatile(&raw mut (*self.0).tc_index, index) }
    }

    /// The control block, which a clone takes along.
    #[inline(always)]
    pub fn control_block(self) -> [u32; 5] {
        // SAFETY: the pointer is the program's context.
        [0, 1, 2, 3, 4].map(|word| unsafe { ptr::read_volatile(&raw const (*self.0).cb[word]) })
    }

    #[inline(always)]
    pub fn set_control_block(self, words: [u32; 5]) {
        for (word, value) in words.into_iter().enumerate() {
            // SAFETY: the pointer is the program's context.
            unsafe { ptr::write_volatile(&raw mut (*self.0).cb[word], value) }
        }
    }

    /// Queues a copy to arrive again on the same interface.
    #[inline(always)]
    pub fn clone_to_ingress(self) -> Step {
        // SAFETY: the pointer is the program's context.
        done(unsafe { helpers::bpf_clone_redirect(self.0, self.interface(), BPF_F_INGRESS.into()) })
    }

    /// Sends a copy out of the same interface at once, through its egress filters.
    #[inline(always)]
    pub fn clone_to_egress(self) -> Step {
        // SAFETY: the pointer is the program's context.
        done(unsafe { helpers::bpf_clone_redirect(self.0, self.interface(), 0) })
    }

    #[inline(always)]
    pub fn remove_vlan_tag(self) -> Step {
        // SAFETY: the pointer is the program's context.
        done(unsafe { helpers::bpf_skb_vlan_pop(self.0) })
    }

    #[inline(always)]
    pub fn add_link_header(self, len: u32) -> Step {
        // SAFETY: the pointer is the program's context.
        done(unsafe { helpers::bpf_skb_change_head(self.0, len, 0) })
    }

    /// Sends the frame as it is, once the program returns.
    #[inline(always)]
    pub fn redirect(self, interface: u32) -> Step {
        // SAFETY: the helper takes only numbers.
        redirected(unsafe { helpers::bpf_redirect(interface, 0) })
    }

    /// Has the frame arrive on an interface, once the program returns.
    #[inline(always)]
    pub fn redirect_to_ingress(self, interface: u32) -> Step {
        // SAFETY: the helper takes only numbers.
        redirected(unsafe { helpers::bpf_redirect(interface, BPF_F_INGRESS.into()) })
    }

    /// Has the kernel look up the route and the neighbour.
    #[inline(always)]
    pub fn redirect_by_route(self, interface: u32) -> Step {
        // SAFETY: the helper allows null with a length of zero.
        redirected(unsafe { helpers::bpf_redirect_neigh(interface, ptr::null_mut(), 0, 0) })
    }

    /// Has the kernel find the link address of `neighbour`, holding the packet meanwhile.
    #[inline(always)]
    pub fn redirect_to(self, interface: u32, family: Family, neighbour: &Address) -> Step {
        let [a, b, c, d] = neighbour.0;
        let mut hop = if family == Family::V4 {
            [AF_INET, d, 0, 0, 0]
        } else {
            [AF_INET6, a, b, c, d]
        };
        // SAFETY: the five words have the layout of `bpf_redir_neigh`.
        redirected(unsafe { helpers::bpf_redirect_neigh(interface, (&raw mut hop).cast(), 20, 0) })
    }
}

/// A length from 1 to the size of `T`, in a form that the verifier can follow.
#[inline(always)]
fn fitting<T>(len: u32) -> Result<u32, Reason> {
    let below = opaque(len.wrapping_sub(1) as usize);
    if below >= size_of::<T>() {
        return Err(Reason::Malformed);
    }
    Ok(opaque(below) as u32 + 1)
}
