//! Looks up a map's entry.

use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray};

/// `bpf_map_lookup_elem`, with a reference for a result.
pub trait Lookup<K, V> {
    fn pointer(&self, key: K) -> Option<*mut V>;

    #[inline(always)]
    fn lookup(&self, key: K) -> Option<&'static mut V> {
        // SAFETY: the kernel keeps a map's entry in place while the program runs. Any bytes are a
        // valid `V`, but for the scratch space: that starts as zeros, which are valid, and only the
        // programs write it. Other CPUs may write an entry too: fields that must be exact go through
        // the atomics in `kernel`, and for the rest either CPU's value will do.
        self.pointer(key).map(|pointer| unsafe { &mut *pointer })
    }
}

macro_rules! lookup_by {
    ($key:ty: $(<$($generic:ident),+> $map:ty),+) => { $(
        impl<$($generic),+> Lookup<$key, V> for $map {
            #[inline(always)]
            fn pointer(&self, key: $key) -> Option<*mut V> {
                self.get_ptr_mut(key)
            }
        }
    )+ };
}
lookup_by!(u32: <V> Array<V>, <V> PerCpuArray<V>);
lookup_by!(&K: <K, V> HashMap<K, V>, <K, V> LruHashMap<K, V>);
