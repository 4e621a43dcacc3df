//! A backend keeps its id while it has flows, so a team whose targets keep changing could gather
//! them all. Namespaces therefore share the ids by the rule of `proxy_common::quota`.

use std::collections::HashMap;

use proxy_common::{maps::BackendId, quota};

#[derive(Default)]
pub struct Shares {
    /// The namespace that first asked this process for each.
    owners: HashMap<BackendId, String>,
    held: HashMap<String, u32>,
}

impl Shares {
    pub fn may_take(&self, namespace: &str, free: u32) -> bool {
        let held = self.held.get(namespace).copied().unwrap_or(0);
        quota::slots_left(free, held, true) > 0
    }

    pub fn take(&mut self, id: BackendId, namespace: &str) {
        self.owners.entry(id).or_insert_with(|| {
            *self.held.entry(namespace.to_owned()).or_default() += 1;
            namespace.to_owned()
        });
    }

    pub fn release(&mut self, id: BackendId) {
        if let Some(namespace) = self.owners.remove(&id)
            && let Some(held @ 2..) = self.held.remove(&namespace)
        {
            self.held.insert(namespace, held - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_stops_at_seven_eighths_and_goes_on_when_its_flows_end() {
        let (mut shares, mut free) = (Shares::default(), 800);
        while shares.may_take("greedy", free) {
            // Each reconcile asks for it again.
            (0..2).for_each(|_| shares.take(BackendId(free as u16), "greedy"));
            free -= 1;
        }
        assert_eq!(free, 100);
        assert!(shares.may_take("modest", free));

        shares.release(BackendId(800));
        assert!(shares.may_take("greedy", free + 1));
    }
}
