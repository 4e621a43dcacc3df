//! The clock, atomics and loops.

use core::{
    arch::asm,
    hint::cold_path,
    intrinsics::{AtomicOrdering::SeqCst, atomic_and, atomic_cxchg, atomic_or, atomic_xadd},
    ptr,
};

use aya_ebpf::helpers::generated as helpers;
use proxy_common::{checksum::Sum, flow::State, time::Tick};

/// As map calls return them.
pub const ENOENT: i32 = -2;
pub const EEXIST: i32 = -17;

#[inline(always)]
pub fn nanos() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { helpers::bpf_ktime_get_coarse_ns() }
}

/// Asks the kernel for the time only once in each timer tick, since that takes a call, while the
/// verifier turns `bpf_jiffies64` into a load.
#[repr(C)]
pub struct Clock {
    jiffies: u64,
    now: Tick,
}

impl Clock {
    #[inline(always)]
    pub fn now(&mut self) -> Tick {
        // SAFETY: the helper takes no argument.
        let jiffies = unsafe { helpers::bpf_jiffies64() };
        if jiffies != self.jiffies {
            cold_path();
            (self.jiffies, self.now) = (jiffies, Tick::from_nanos(nanos()));
        }
        self.now
    }
}

/// Keeps the compiler from moving reads and writes across it.
#[inline(always)]
pub fn barrier() {
    // SAFETY: there is no instruction.
    unsafe { asm!("", options(nostack)) };
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no argument.
    unsafe { helpers::bpf_get_prandom_u32() }
}

/// Adds atomically, and returns the value before.
#[inline(always)]
pub fn add<T: Copy>(counter: &mut T, amount: T) -> T {
    // SAFETY: a reference is valid and aligned, and the intrinsic compiles only for integers.
    unsafe { atomic_xadd::<T, T, { SeqCst }>(counter, amount) }
}

#[inline(always)]
pub fn set_bits(word: &mut u64, bits: u64) {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_or::<u64, u64, { SeqCst }>(word, bits) };
}

#[inline(always)]
pub fn keep_bits(word: &mut u64, bits: u64) {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_and::<u64, u64, { SeqCst }>(word, bits) };
}

/// Reads a word that other CPUs write.
#[inline(always)]
pub fn load<T: Copy>(word: &T) -> T {
    // SAFETY: a reference is valid and aligned.
    unsafe { ptr::read_volatile(word) }
}

/// Writes `new` if the word is still `old`.
#[inline(always)]
pub fn exchange<T: Copy>(word: &mut T, old: T, new: T) -> bool {
    // SAFETY: a reference is valid and aligned, and the intrinsic compiles only for integers.
    unsafe { atomic_cxchg::<T, { SeqCst }, { SeqCst }>(word, old, new).1 }
}

#[inline(always)]
pub fn swap(state: &mut State, old: State, new: State) -> bool {
    exchange(&mut state.0, old.0, new.0)
}

/// Makes this CPU's writes visible to the others before it reads on. BPF has no instruction for
/// that but an atomic one, on any word.
#[inline(always)]
pub fn fence(word: &mut u32) {
    exchange(word, 0, 1);
}

/// Hides a value from the optimizer, so that a bounds check after it is left for the verifier.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: the instruction changes nothing.
    unsafe { asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
    value
}

/// Has a value read again from memory, where the optimizer would keep a copy on the stack.
#[inline(always)]
pub fn reread<T>(value: &T) -> &T {
    let mut pointer = ptr::from_ref(value);
    // SAFETY: the instruction changes nothing, so the pointer is still that reference.
    unsafe {
        asm!("{0} = {0}", inout(reg) pointer, options(readonly, nostack));
        &*pointer
    }
}

/// Has the sum so far worked out here, and not put off.
#[inline(always)]
pub fn settled(sum: Sum) -> Sum {
    Sum(opaque(sum.0 as usize) as u64)
}

/// What the body of a loop says after each round.
#[repr(u64)]
pub enum Round {
    Again = 0,
    Done = 1,
}

/// Runs `body` up to `times` times, and gives the context back. The verifier checks it as one round,
/// whatever the bound.
#[inline(always)]
pub fn repeat<T>(times: u32, mut context: T, body: extern "C" fn(u32, &mut T) -> Round) -> T {
    // SAFETY: the kernel calls `body` with the round and `context`, which outlives the call.
    unsafe { helpers::bpf_loop(times, body as *mut _, (&raw mut context).cast(), 0) };
    context
}

/// The one's complement sum of a value whose size is a multiple of four.
#[inline(always)]
pub fn sum<T>(value: &T) -> Sum {
    let (words, len) = (
        ptr::from_ref(value).cast_mut().cast(),
        size_of::<T>() as u32,
    );
    // SAFETY: the helper only reads, and `len` is the value's size.
    Sum::ZERO.plus(unsafe { helpers::bpf_csum_diff(ptr::null_mut(), 0, words, len, 0) } as u32)
}
